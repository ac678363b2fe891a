"""The generic path's scheduler."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass

import torch

from engine.errors import ModelError
from engine.generic.model import GenericModel
from engine.generic.passes import JobPasses, distinct_suffixes
from engine.hardware.devices import is_out_of_memory
from engine.runtime.backend import SMALLEST_RETRY, Backend, ModelInfo, retry_budget
from engine.runtime.job import Job


@dataclass
class _JobState:
    passes: Iterator[int]  # a suspended generator, which holds the job's KV cache
    budget: int
    left: int  # tokens to compute
    held: int = 0  # about how many tokens its cache has


class GenericScheduler(Backend):
    """Runs one job in each pass, and keeps nothing from one job to the next."""

    def __init__(self, model: GenericModel, info: ModelInfo, token_budget: int, forks_up_to: int) -> None:
        super().__init__(info, token_budget)
        self.model = model
        self.forks_up_to = forks_up_to  # a job with a longer prompt runs each prompt whole
        self._states: dict[Job, _JobState] = {}  # oldest first

    def admit(self, job: Job) -> None:
        self._begin(job, self.token_budget)
        self.jobs.append(job)

    def step(self) -> None:
        self._prune()
        if self.jobs:
            job, *_ = self._by_priority({job: state.left for job, state in self._states.items()})
            self._note_turn(oldest=self.jobs[0], served=[job])
            self._advance(job)
            self._prune()

    def _begin(self, job: Job, budget: int) -> None:
        """Start the job, or start it again without the suffixes already answered."""
        suffixes = [suffix for suffix in distinct_suffixes(job.suffixes) if suffix.prompts[0] not in job.rows]
        passes, own = JobPasses(self.model, job, budget), sum(len(suffix.tokens) for suffix in suffixes)
        if len(job.prefix) + len(suffixes[-1].tokens) <= self.forks_up_to:
            self._states[job] = _JobState(passes.forked(suffixes), budget, len(job.prefix) + own)
        else:
            self._states[job] = _JobState(
                passes.whole(suffixes), budget, len(job.prefix) * len(suffixes) + own
            )

    def _advance(self, job: Job) -> None:
        state = self._states[job]
        try:
            tokens = next(state.passes)
        except CancelledError:
            return
        except Exception as error:
            if is_out_of_memory(error):
                self._make_room(job, state.budget)
            elif isinstance(error, torch.AcceleratorError):
                raise
            else:  # the model keeps nothing between passes, so other jobs are unharmed
                job.settle(ModelError(f"the model failed on this request: {type(error).__name__}: {error}"))
            return
        state.left -= tokens
        state.held = min(state.held + tokens, len(job.prefix))
        self.totals.count_pass(1, tokens)
        self._settle_if_answered(job)

    def _make_room(self, job: Job, budget: int) -> None:
        """A pass ran out of memory and left its cache half written: restart the job in smaller passes."""
        if budget <= SMALLEST_RETRY:
            self._fail_largest({other: state.held for other, state in self._states.items()}, [job])
        self._begin(job, retry_budget(budget, budget // 4))

    def _prune(self) -> None:
        if self._drop_settled():
            self._states = {job: self._states[job] for job in self.jobs}

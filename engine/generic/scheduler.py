"""The generic path: any causal language model, run by transformers."""

import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.checkpoint.source import ModelSource
from engine.errors import ModelError, OutOfMemoryError
from engine.generic.config import load_config, steady_length
from engine.generic.loader import load_model, quantized_form
from engine.generic.model import GenericModel
from engine.generic.passes import Passes, distinct_suffixes
from engine.generic.selfcheck import checked_vocab, fork_fault
from engine.loading.settings import Settings
from engine.model.config import context
from engine.runtime.backend import Backend, EngineStats, ModelInfo
from engine.runtime.job import Job
from engine.runtime.scheduler import PATIENCE, SMALLEST_RETRY, is_out_of_memory, outcome

log = logging.getLogger("engine")


def start_generic(source: ModelSource, settings: Settings, tensors: Mapping[str, Tensor] | None) -> Backend:
    """Call this on the thread that will own the device."""
    config = load_config(source.folder, settings.trust_remote_code)
    dtype, quantized = settings.dtype, quantized_form(config, settings.quantize)
    try:
        loaded = load_model(
            source,
            config,
            tensors,
            device=settings.device,
            dtype=dtype,
            quantized=quantized,
            device_map=settings.device_map,
            trust_remote_code=bool(settings.trust_remote_code),
        )
        model = GenericModel(loaded)
        vocab = checked_vocab(model, dtype)
        fault = fork_fault(model, vocab, dtype)
    except Exception as error:  # transformers and the libraries below it raise many unrelated types
        raise ModelError(f"cannot load {source.name}: {str(error).strip()[:600]}") from error
    if fault:
        log.warning("%s reads the whole state again for each question: %s.", source.name, fault)
    fallback = "the state is read again for each question" if fault else None
    size = loaded.get_memory_footprint()
    info = ModelInfo(model.device, dtype, "generic", vocab, context(config), size, quantized, fallback)
    return GenericScheduler(model, info, settings.token_budget, 0 if fault else steady_length(config))


@dataclass
class _Progress:
    passes: Iterator[int]  # holds the job's cache
    budget: int
    left: int  # tokens
    held: int = 0  # about how many tokens its cache has


class GenericScheduler:
    """The `Backend` of the generic path. A pass serves one job, and nothing is kept from job to job."""

    def __init__(self, model: GenericModel, info: ModelInfo, token_budget: int, forks_up_to: int) -> None:
        self.model, self.info, self.token_budget = model, info, token_budget
        self.forks_up_to = forks_up_to  # a job with a longer prompt runs each prompt whole
        self.totals = EngineStats()
        self._progress: dict[Job, _Progress] = {}  # oldest first
        self._passed_over = 0
        self.jobs: list[Job] = []

    def admit(self, job: Job) -> None:
        self._begin(job, self.token_budget)
        self.jobs.append(job)

    def step(self) -> None:
        """One pass of the job with least work left, or of the oldest once it has waited."""
        self._sweep()
        if self.jobs:
            oldest, shortest = self.jobs[0], min(self.jobs, key=lambda job: self._progress[job].left)
            job = oldest if self._passed_over >= PATIENCE else shortest
            self._passed_over = 0 if job is oldest else self._passed_over + 1
            self._advance(job)
            self._sweep()

    def _begin(self, job: Job, budget: int) -> None:
        """Start the job, or start it again without the suffixes already answered."""
        suffixes = [suffix for suffix in distinct_suffixes(job.suffixes) if suffix.prompts[0] not in job.rows]
        passes, own = Passes(self.model, job, budget), sum(len(suffix.tokens) for suffix in suffixes)
        if len(job.prefix) + len(suffixes[-1].tokens) <= self.forks_up_to:
            self._progress[job] = _Progress(passes.forked(suffixes), budget, len(job.prefix) + own)
        else:
            self._progress[job] = _Progress(
                passes.whole(suffixes), budget, len(job.prefix) * len(suffixes) + own
            )

    def _advance(self, job: Job) -> None:
        progress = self._progress[job]
        try:
            tokens = next(progress.passes)
        except CancelledError:
            return
        except Exception as error:
            if is_out_of_memory(error):
                self._make_room(job)
            elif isinstance(error, torch.AcceleratorError):
                raise
            else:  # the model keeps nothing between passes, so other jobs are unharmed
                job.settle(ModelError(f"the model failed on this request: {type(error).__name__}: {error}"))
            return
        progress.left -= tokens
        progress.held = min(progress.held + tokens, len(job.prefix))
        self.totals.passes += 1
        self.totals.jobs_in_passes += 1
        self.totals.computed_tokens += tokens
        if len(job.rows) == job.suffixes.sequences:
            job.settle(outcome(job, self.info.dtype))

    def _make_room(self, job: Job) -> None:
        """A failed pass leaves the cache half written, so the job starts again, in smaller passes."""
        budget = self._progress[job].budget
        if budget <= SMALLEST_RETRY:
            # What a waiting job holds may be the cause, so the one that holds most goes.
            victim = max(self.jobs, key=lambda other: (self._progress[other].held, other is job))
            victim.settle(OutOfMemoryError(f"a request of {victim.tokens:,} tokens does not fit in memory"))
        self._begin(job, max(budget // 4, min(budget, SMALLEST_RETRY)))

    def _sweep(self) -> None:
        self.jobs = [job for job in self.jobs if not job.future.done()]
        self._progress = {job: self._progress[job] for job in self.jobs}

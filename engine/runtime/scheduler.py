"""The scheduler of the tree pass: continuous batching of jobs into one forward pass after another."""

from concurrent.futures import CancelledError

from engine.hardware.devices import is_out_of_memory, release_spare_memory
from engine.runtime.backend import SMALLEST_RETRY, Backend, ModelInfo, retry_budget
from engine.runtime.branch import Branch, count_tokens, pending
from engine.runtime.cache import PrefixCache
from engine.runtime.job import Job
from engine.runtime.plan import choose, lay_out
from engine.runtime.runner import LaunchedPass, Runner
from engine.runtime.tree import BranchTree


class Scheduler(Backend):
    """Packs the waiting jobs into passes over one tree of tokens, computing shared tokens once."""

    def __init__(self, runner: Runner, token_budget: int, cache_bytes: int = 0) -> None:
        decoder = runner.decoder
        info = ModelInfo(
            device=decoder.device,
            dtype=decoder.dtype,
            kernels=decoder.kernels.name,
            vocab=decoder.config.vocab,
            context=decoder.config.context,
            weight_bytes=decoder.weights.bytes,
            quantized=decoder.weights.form,
            fallback=runner.fallback,
            portable=decoder.kernels.portable,
            graphs=runner.graphs is not None,
        )
        super().__init__(info, token_budget)
        self.runner, self.cache = runner, PrefixCache(cache_bytes)
        self._recurrent = any(decoder.config.recurrent)
        self._tree = BranchTree(self.cache, recurrent=self._recurrent)
        self._budget = token_budget  # lowered after running out of memory, until a job leaves
        self._in_flight: LaunchedPass | None = None

    def admit(self, job: Job) -> None:
        self._tree.add(job)
        self.totals.cached_tokens += job.cached_tokens
        self.jobs.append(job)

    def step(self) -> None:
        """Launch a pass, then hand out the logits of a finished one.

        On CUDA that is the previous pass, so that the device keeps working while the host plans.
        """
        finished = self._launch_next()
        if self.runner.runs_ahead:
            finished, self._in_flight = self._in_flight, finished
        if finished:
            self._deliver(finished)
        if self._drop_settled():
            self._budget = self.token_budget
        self._tree.prune(self.jobs)
        self.totals.cache_bytes = self.cache.bytes
        if not self.jobs:
            release_spare_memory(self.info.device)

    def _launch_next(self) -> LaunchedPass | None:
        """Choose a pass and launch it. Returns None if there is no work, or if the pass did not run."""
        queues = {job: pending(job.ends) for job in self._jobs_to_compute()}
        if not queues:
            return None
        order = self._by_priority({job: count_tokens(queue) for job, queue in queues.items()})
        branches, cut = choose([queues[job] for job in order], self._budget, recurrent=self._recurrent)
        chosen = set(branches)
        served = [job for job, queue in queues.items() if queue[0] in chosen]
        self._note_turn(oldest=next(iter(queues)), served=served)
        if cut:
            chosen.remove(branches[-1])  # its remaining tokens wait for a later pass
            branches[-1] = self._tree.split(branches[-1], cut)
        resumable = {b.parent for queue in queues.values() for b in queue if b.parent and b not in chosen}
        try:
            return self._launch(branches, resumable, served)
        except CancelledError:
            return None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._make_room(count_tokens(branches), served)  # out here, the failed pass's tensors are freed
        return None

    def _launch(self, branches: list[Branch], resumable: set[Branch], served: list[Job]) -> LaunchedPass:
        plan = lay_out(branches, resumable.union(self._tree.cacheable(branches)), recurrent=self._recurrent)
        ends = {job: [end for end in job.ends if end in plan.answers] for job in served}
        launched, saved = self.runner.launch(plan, ends)
        self._tree.commit(branches, saved)
        for job in served:
            job.ends = [end for end in job.ends if not end.done]
        self.totals.count_pass(len(served), len(plan.tokens), in_graph=launched.in_graph)
        return launched

    def _deliver(self, launched: LaunchedPass) -> None:
        logits = launched.wait()
        for job, ends in launched.ends.items():
            job.rows |= {prompt: logits[end] for end in ends for prompt in end.prompts}
            self._settle_if_answered(job)

    def _make_room(self, tokens: int, served: list[Job]) -> None:
        """A pass of `tokens` ran out of memory: empty the prefix cache, and retry at half the size."""
        if tokens <= SMALLEST_RETRY and not self.cache.bytes:
            self._fail_largest({job: _tokens_held(job) for job in self._jobs_to_compute() or served}, served)
        self._tree.empty_cache()
        self._budget = retry_budget(self._budget, tokens // 2)

    def _jobs_to_compute(self) -> list[Job]:
        return [job for job in self.jobs if job.ends and not job.future.done()]


def _tokens_held(job: Job) -> int:
    return next((branch.end for branch in job.ends[0].lineage() if branch.done), 0)

"""The engine's public class."""

import asyncio
import logging
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from engine.errors import BusyError, EngineError, RequestError, TooLongError
from engine.options import DEFAULT_MODEL, MAX_QUEUE, MAX_REQUEST_TOKENS
from engine.prompt import PromptWriter
from engine.prompt.calibrated import CalibratedPrompts
from engine.prompt.tokenizing.cancel import off_loop
from engine.readout.answers import Correction
from engine.readout.calibration import Calibration
from engine.readout.reply import read_reply
from engine.runtime.job import Job
from engine.runtime.worker import Worker
from engine.schema import Request, Response, Setup, Usage, parse_request
from engine.tokens import TokenTree

if TYPE_CHECKING:
    from torch import Tensor

    from engine.files import ModelFiles

log = logging.getLogger("engine")

_T = TypeVar("_T")
_INLINE_LOGITS = 4096  # reading out more would hold up an event loop


@dataclass(frozen=True)
class _Call:
    """A request, ready to run."""

    request: Request
    job: Job
    columns: list[list[int]]  # of each suffix's labels in the job's logits
    suffix_counts: list[int]  # suffixes per question
    corrections: list[Correction]
    calibration: Calibration | None  # the one whose prompt was used


class Engine:
    """A loaded model that answers typed questions about a state. Any thread may call it.

    Calls that overlap are computed together, and what they share with earlier ones comes from a cache.
    Where a method takes a `scope`, calls in different scopes share nothing.
    """

    def __init__(
        self, files: "ModelFiles", worker: Worker, revision: str, max_request_tokens: int = MAX_REQUEST_TOKENS
    ) -> None:
        from engine.checkpoint.fingerprint import sampled_fingerprint

        backend, self.name = worker.scheduler, files.source.name
        self.info = info = backend.info
        self.device, self.dtype, self.kernels = info.device, info.dtype, info.kernels
        self.vocab, self.context = info.vocab, info.context
        self._calibrated: CalibratedPrompts | None = None
        self._sampled_revision: Callable[[], str] = cache(partial(sampled_fingerprint, files.source))
        self._files, self._worker, self._revision = files, worker, revision
        self._max_request_tokens = max_request_tokens
        weakref.finalize(self, worker.close)  # also runs at exit
        self._token_budget, self._totals = backend.token_budget, backend.totals

    @classmethod
    def load(
        cls,
        model: str | Path = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        quantize: str | None = None,
        adapter: str | Path | None = None,
        calibration: str | Path | None = None,
        orders: int | None = None,
        template: str | Path | None = None,
        generic: bool = False,
        device_map: str | Mapping[str, int | str] | None = None,
        trust_remote_code: bool = False,
        tune: bool = True,
        graphs: bool = True,
        token_budget: int | None = None,
        cache_bytes: int | None = None,
        max_queue: int = MAX_QUEUE,
        max_request_tokens: int = MAX_REQUEST_TOKENS,
        weights: "Mapping[str, Tensor] | None" = None,
    ) -> Self:
        """Load a model from a hub id or a folder, ready for requests of any length.

        revision: the model's commit, tag or branch on the hub.
        quantize: "nf4" keeps the layers' weights in 4 bits; "int8" and "fp8" multiply in 8, for speed.
        adapter: a PEFT LoRA, as a hub id or a folder, to merge into the weights.
        calibration: a file that `calibrate` wrote for this model, precision and prompt.
        orders: how many orders of each question's options to average. The default depends on its type.
        template: a decision template, or a folder with `decision.json`, to use in place of the prompt.
        generic: run transformers' own model, even where the faster tree pass could.
        device_map: accelerate's placement of a model over several devices. It implies `generic`.
        trust_remote_code: run the Python code that comes with the model.
        tune: build the device's fast path now. Without it, loading is quicker and each
            request slower.
        graphs: capture CUDA graphs as part of that. They pay only over many requests.
        token_budget: the most tokens in one forward pass; longer work takes several.
        cache_bytes: device memory for prefixes kept across requests; 0 keeps none.
        max_queue: the most short requests in hand at once; more raise `BusyError`.
        max_request_tokens: the most distinct tokens in one request.
        weights: a state dict to use in place of the model's safetensors.
        """
        from engine.checkpoint.fingerprint import fingerprint, sampled_fingerprint
        from engine.files import ModelFiles
        from engine.loading.settings import Settings, require_count
        from engine.loading.startup import require_room, start

        began = time.monotonic()
        settings = Settings.resolve(
            device,
            dtype,
            tune=tune,
            graphs=graphs,
            token_budget=token_budget,
            cache_bytes=cache_bytes,
            quantize=quantize,
            generic=generic,
            device_map=device_map,
            trust_remote_code=trust_remote_code,
        )
        require_count("max_queue", max_queue)
        require_count("max_request_tokens", max_request_tokens)
        if orders is not None:
            require_count("orders", orders)
        fitted = None if calibration is None else Calibration.load(Path(calibration))
        files = ModelFiles.find(
            model,
            adapter,
            template,
            orders,
            trust_remote_code,
            revision=revision,
            weights=weights is None,
            require_room=partial(require_room, settings),
        )
        worker = Worker(partial(start, files.source, settings, weights), max_queue)
        try:
            engine = cls(files, worker, fingerprint(files.source, weights), max_request_tokens)
        except BaseException:
            worker.close()
            raise
        if weights is not None:  # now, since the engine does not keep the caller's tensors
            sampled = sampled_fingerprint(files.source, weights)
            engine._sampled_revision = lambda: sampled
        if files.has_tokenizer:  # without one, `next_token_logits` still works
            engine.setup  # noqa: B018
        if fitted:
            engine._calibrate(fitted)
        log.info("Loaded %s (%.1f s).", engine._summary(), time.monotonic() - began)
        return engine

    def load_calibration(self, path: str | Path) -> None:
        """Apply this file to later calls. A damaged one, or one for another setup, raises instead."""
        self._calibrate(Calibration.load(Path(path)))

    def _calibrate(self, calibration: Calibration) -> None:
        prompts = CalibratedPrompts(self._default_prompter, calibration)
        prompts.require(self.setup, self._sampled_revision)
        self._calibrated = prompts  # one assignment, so that no call gets one file's prompt and another's fit

    @property
    def calibration(self) -> Calibration | None:
        return self._calibrated.calibration if self._calibrated else None

    @property
    def prompter(self) -> PromptWriter:
        return self._calibrated.prompter if self._calibrated else self._default_prompter

    @cached_property
    def _default_prompter(self) -> PromptWriter:
        return self._files.prompter(self.context)

    @cached_property
    def setup(self) -> Setup:
        prompt = self._default_prompter.version
        return Setup(revision=self._revision, precision=self._precision, prompt=prompt)

    @property
    def _precision(self) -> str:
        return "+".join(filter(None, [str(self.dtype).removeprefix("torch."), self.info.quantized]))

    def _summary(self) -> str:
        commit = self._files.source.commit
        model = f"{self.name}@{commit}" if commit else self.name  # whole, as `revision` needs it offline
        return f"{model} on {self.device} in {self._precision}: {self.info.path}"

    @property
    def unavailable(self) -> str | None:
        """Why the engine can answer nothing more, or None while it can."""
        return self._worker.unavailable

    def stats(self) -> dict[str, int]:
        """Totals since loading, and the present size of the queue and the cache."""
        return asdict(self._totals) | {"queued": self._worker.queued}

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        """Answer questions given as this package's classes, the official SDK's, or wire dicts."""
        return self.answer({"state": state, "questions": questions})

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        """`system_one` off the event loop. Cancelling the task stops the work."""
        return await self.aanswer({"state": state, "questions": questions})

    def answer(self, request: Request | Mapping[str, Any], *, scope: str = "") -> Response:
        call = self._prepare(request, scope)
        self._worker.submit(call.job)
        return self._respond(call, _wait(call.job))

    async def aanswer(self, request: Request | Mapping[str, Any], *, scope: str = "") -> Response:
        call = await off_loop(self._prepare, request, scope)
        self._worker.submit(call.job)
        logits = await asyncio.wrap_future(call.job.future)
        if logits.size > _INLINE_LOGITS:
            return await off_loop(self._respond, call, logits)
        return self._respond(call, logits)

    def system_one_many(self, requests: Iterable[Request | Mapping[str, Any]]) -> Iterator[Response]:
        """Answer requests lazily and in order, reading far enough ahead to keep the passes full."""
        with closing(self.outcomes(requests)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, EngineError):
                    raise outcome
                yield outcome

    def outcomes(
        self, requests: Iterable[Request | Mapping[str, Any] | EngineError]
    ) -> Generator[Response | EngineError, None, None]:
        """`system_one_many`, but a request's error is yielded in its place. So is one given as a request."""
        ahead, weight = deque[_Call | EngineError](), 0

        def drain(limit: int) -> Iterator[Response | EngineError]:
            nonlocal weight
            while ahead and (weight > limit or isinstance(ahead[0], EngineError)):
                weight -= _weight(call := ahead.popleft())
                yield _attempt(lambda ready: self._respond(ready, _wait(ready.job)), call)

        calls = (_attempt(lambda request: self._prepare(request, ""), item) for item in requests)
        try:
            while True:
                try:
                    call = next(calls)
                except StopIteration:
                    break
                except Exception:  # the caller's iterator fails in its turn
                    yield from drain(0)
                    raise
                if isinstance(call, _Call):
                    try:
                        self._worker.submit(call.job)
                    except BusyError:
                        yield from drain(0)
                        self._worker.submit(call.job)
                ahead.append(call)
                weight += _weight(call)
                yield from drain(3 * self._token_budget)
            yield from drain(0)
        finally:
            for call in ahead:
                if isinstance(call, _Call):
                    call.job.future.cancel()

    def next_token_logits(
        self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int], *, scope: str = ""
    ) -> "Tensor":
        """The fp32 logits [prompts, token_ids] of the token after each prompt, on the CPU."""
        import torch

        if not len(prompts) or not len(token_ids):
            return torch.zeros(len(prompts), len(token_ids))
        job = self._prepare_tokens(prompts, token_ids, scope)
        self._worker.submit(job)
        return torch.from_numpy(_wait(job))

    async def anext_token_logits(
        self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int], *, scope: str = ""
    ) -> "Tensor":
        """`next_token_logits` off the event loop. Cancelling the task stops the work."""
        import torch

        if not len(prompts) or not len(token_ids):
            return torch.zeros(len(prompts), len(token_ids))
        job = await off_loop(self._prepare_tokens, prompts, token_ids, scope)
        self._worker.submit(job)
        return torch.from_numpy(await asyncio.wrap_future(job.future))

    def close(self) -> None:
        """Finish the calls under way, then free the model."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, value: Request | Mapping[str, Any], scope: str) -> _Call:
        self._worker.refuse_after_fork()
        _require_text(scope)
        request = parse_request(value)
        calibrated = self._calibrated
        prompter = calibrated.prompter if calibrated else self._default_prompter
        prompt = prompter.encode(request, self._max_request_tokens, scope=scope)
        token_ids = tuple(dict.fromkeys(token for labels in prompt.labels for token in labels))
        column = {token: at for at, token in enumerate(token_ids)}
        preamble = min(prompter.preamble, len(prompt.prefix))
        job = Job(prompt.prefix, TokenTree(prompt.suffixes), token_ids, prompt.cache_points, preamble, scope)
        self._check(job)
        columns = [[column[token] for token in labels] for labels in prompt.labels]
        calibration = calibrated.calibration if calibrated else None
        return _Call(request, job, columns, prompt.suffix_counts, prompt.corrections, calibration)

    def _prepare_tokens(self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int], scope: str) -> Job:
        self._worker.refuse_after_fork()
        _require_text(scope)
        lists = [prompt if isinstance(prompt, list) else list(map(index, prompt)) for prompt in prompts]
        if not all(lists):
            raise RequestError(f"prompt {lists.index([])} is empty")
        if (longest := max(map(len, lists))) > self.context:
            raise TooLongError(
                f"a prompt has {longest:,} tokens, and the model's context is {self.context:,}"
            )
        ids = token_ids if isinstance(token_ids, range) else tuple(map(index, token_ids))
        job = Job.of_prompts(lists, ids, scope)
        self._check(job)
        return job

    def _check(self, job: Job) -> None:
        """Refuse here what would otherwise fail on the device, and take other requests with it."""
        if job.tokens > self._max_request_tokens:
            limit = self._max_request_tokens
            raise TooLongError(f"the request has {job.tokens:,} distinct tokens, and the limit is {limit:,}")
        ids = job.token_ids
        tokens = list((ids[0], ids[-1]) if isinstance(ids, range) else ids)
        for node in job.suffixes.nodes():
            tokens += node.tokens
        try:
            valid = np.frombuffer(job.packed_prefix + array("I", tokens), np.uintc).max() < self.vocab
        except (TypeError, OverflowError):
            valid = False
        if not valid:
            raise RequestError(f"token ids must be integers from 0 to {self.vocab - 1}")

    def _respond(self, call: _Call, logits: np.ndarray) -> Response:
        return read_reply(
            call.request.questions,
            (row[columns] for row, columns in zip(logits, call.columns, strict=True)),
            call.suffix_counts,
            corrections=call.corrections,
            calibration=call.calibration,
            model=self.name,
            setup=self.setup,
            usage=Usage(input_tokens=call.job.tokens, x_cached_tokens=call.job.cached_tokens),
        )


def _require_text(scope: object) -> None:
    if not isinstance(scope, str):
        raise RequestError(f"scope must be a string, not {type(scope).__name__}")


def _attempt(step: Callable[[Any], _T], value: object) -> _T | EngineError:
    """An error, raised now or by an earlier step, is the result."""
    try:
        return value if isinstance(value, EngineError) else step(value)
    except EngineError as error:
        return error.with_traceback(None)  # its frames would keep the request's tokens alive


def _weight(call: _Call | EngineError) -> int:
    """In tokens. An error counts too, so that no run of them is read without end."""
    return call.job.tokens if isinstance(call, _Call) else 16


def _wait(job: Job) -> np.ndarray:
    try:
        return job.future.result()
    finally:
        job.future.cancel()  # has an effect only when the wait was interrupted

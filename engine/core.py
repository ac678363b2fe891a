"""`Engine`, the public class. Start at `Engine.answer`.

A request is written as prompts (`engine.prompt`), which form one job for the device thread
(`engine.runtime`). The job's label logits are read out as probabilities (`engine.readout`).
"""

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
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import numpy as np

from engine.errors import BusyError, EngineError, RequestError, TooLongError
from engine.options import DEFAULT_MODEL, LoadOptions, checked_options, lists_load_options
from engine.prompt import PromptWriter
from engine.prompt.prompter import CalibratedPrompts
from engine.prompt.tokenizing.cancel import off_loop
from engine.readout.answers import Correction, read_reply
from engine.readout.calibration import Calibration
from engine.runtime.job import Job
from engine.runtime.worker import Worker
from engine.schema import Request, Response, Setup, Usage, parse_request
from engine.tokens import TokenTree

if TYPE_CHECKING:
    from torch import Tensor

    from engine.files import ModelFiles

log = logging.getLogger("engine")

_T = TypeVar("_T")
_INLINE_LOGITS = 4096  # more logits than this are read out on a thread, so as not to block the event loop
_PASSES_AHEAD = 3  # `outcomes` keeps this many passes' worth of tokens submitted
_ERROR_TOKENS = 16  # an error counts as this many tokens, so that read-ahead stops in a run of errors too


@dataclass(frozen=True)
class _Prepared:
    """A tokenised request: its job, and what is needed to read the job's logits."""

    request: Request
    job: Job
    columns: list[list[int]]  # for each suffix, the columns of the logits that are its labels
    suffix_counts: list[int]  # suffixes per question
    corrections: list[Correction]
    calibration: Calibration | None  # the one whose prompt was used


class Engine:
    """A loaded model that answers typed questions about a state. Any thread may call it.

    Calls that overlap are computed together, and what they share with earlier ones comes from a cache.
    Where a method takes a `scope`, calls in different scopes share nothing.

    Attributes:
        name: the model's hub id, or its folder's name, as replies give it.
        device, dtype: where the model runs, and in what precision.
        kernels: the path in use: "triton", "cpu", "portable" or "generic".
        vocab: the number of token ids.
        context: the most tokens in one prompt.
        info: a `ModelInfo`, which adds the weights' size and quantisation, and any fallback.
    """

    def __init__(self, files: "ModelFiles", worker: Worker, options: LoadOptions) -> None:
        """Use `Engine.load` to make one."""
        from engine.checkpoint.fingerprint import fingerprint, sampled_fingerprint

        self._files, self._worker, self._max_request_tokens = files, worker, options["max_request_tokens"]
        weakref.finalize(self, worker.close)  # also runs at exit
        backend, source, weights = worker.scheduler, files.source, options["weights"]
        self._token_budget, self._totals = backend.token_budget, backend.totals
        self.name, self.info = source.name, backend.info
        self.device, self.dtype, self.kernels = self.info.device, self.info.dtype, self.info.kernels
        self.vocab, self.context = self.info.vocab, self.info.context
        self._calibrated: CalibratedPrompts | None = None
        self._fingerprint = fingerprint(source, weights)
        # For calibrations from release 0.1.0. The caller's tensors are not kept, so they are sampled now.
        known = None if weights is None else sampled_fingerprint(source, weights)
        self._sampled_fingerprint = cache(lambda: known or sampled_fingerprint(source))

    @classmethod
    @lists_load_options
    def load(cls, model: str | Path = DEFAULT_MODEL, **options: Unpack[LoadOptions]) -> Self:
        """Load a model from a hub id or a folder, ready for requests of any length."""
        options = checked_options(options)
        # Imported here, because they import torch.
        from engine.files import ModelFiles
        from engine.loading.settings import Settings
        from engine.loading.startup import require_room, start

        began = time.monotonic()
        # The quick steps come first, so that a mistake costs no download.
        settings, path = Settings.resolve(**options), options["calibration"]
        calibration = None if path is None else Calibration.load(Path(path))
        files = ModelFiles.find(model, require_room=partial(require_room, settings), **options)
        worker = Worker(partial(start, files.source, settings), options["max_queue"])
        try:
            engine = cls(files, worker, options)
            if calibration:
                engine._calibrate(calibration)
        except BaseException:
            worker.close()
            raise
        log.info("Loaded %s (%.1f s).", engine._summary(), time.monotonic() - began)
        return engine

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        """Answer questions given as this package's classes, the official SDK's, or wire dicts."""
        return self.answer({"state": state, "questions": questions})

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        """`system_one` off the event loop. Cancelling the task stops the work."""
        return await self.aanswer({"state": state, "questions": questions})

    def answer(self, request: Request | Mapping[str, Any], *, scope: str = "") -> Response:
        """Answer a `Request` or a wire dict. A `RequestError` is raised before any compute."""
        call = self._prepare(request, scope)  # validate and tokenise, on the caller's thread
        self._worker.submit(call.job)  # the device thread batches it with other jobs into passes
        return self._respond(call, _wait(call.job))  # from label logits to probabilities

    async def aanswer(self, request: Request | Mapping[str, Any], *, scope: str = "") -> Response:
        """`answer` off the event loop. Cancelling the task stops the work."""
        call = await off_loop(self._prepare, request, scope)
        self._worker.submit(call.job)
        logits = await asyncio.wrap_future(call.job.future)
        if logits.size > _INLINE_LOGITS:
            return await off_loop(self._respond, call, logits)
        return self._respond(call, logits)

    def _prepare(self, value: Request | Mapping[str, Any], scope: str) -> _Prepared:
        self._check_caller(scope)
        request = parse_request(value)
        calibrated = self._calibrated  # read once, since another thread may replace it
        prompter = calibrated.prompter if calibrated else self._default_prompter
        prompt = prompter.encode(request, self._max_request_tokens, scope=scope)
        # The head computes one column of logits for each distinct label token.
        token_ids = tuple(dict.fromkeys(token for labels in prompt.labels for token in labels))
        column = {token: at for at, token in enumerate(token_ids)}
        columns = [[column[token] for token in labels] for labels in prompt.labels]
        preamble = min(prompter.preamble, len(prompt.prefix))
        job = Job(prompt.prefix, TokenTree(prompt.suffixes), token_ids, prompt.cache_points, preamble, scope)
        self._check_job(job)
        calibration = calibrated.calibration if calibrated else None
        return _Prepared(request, job, columns, prompt.suffix_counts, prompt.corrections, calibration)

    def _respond(self, call: _Prepared, logits: np.ndarray) -> Response:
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
        ahead, tokens_ahead = deque[_Prepared | EngineError](), 0

        def drain(limit: int) -> Iterator[Response | EngineError]:
            """Yield the oldest outcomes, until at most `limit` tokens are still ahead."""
            nonlocal tokens_ahead
            while ahead and (tokens_ahead > limit or isinstance(ahead[0], EngineError)):
                tokens_ahead -= _tokens(call := ahead.popleft())
                yield _attempt(lambda ready: self._respond(ready, _wait(ready.job)), call)

        calls = (_attempt(lambda request: self._prepare(request, ""), item) for item in requests)
        try:
            while True:
                try:
                    call = next(calls)
                except StopIteration:
                    break
                except Exception:  # from the caller's iterator: answer the earlier requests, then raise it
                    yield from drain(0)
                    raise
                if isinstance(call, _Prepared):
                    try:
                        self._worker.submit(call.job)
                    except BusyError:
                        yield from drain(0)
                        self._worker.submit(call.job)
                ahead.append(call)
                tokens_ahead += _tokens(call)
                yield from drain(_PASSES_AHEAD * self._token_budget)
            yield from drain(0)
        finally:
            for call in ahead:
                if isinstance(call, _Prepared):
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

    def _prepare_tokens(self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int], scope: str) -> Job:
        self._check_caller(scope)
        lists = [prompt if isinstance(prompt, list) else list(map(index, prompt)) for prompt in prompts]
        if not all(lists):
            raise RequestError(f"prompt {lists.index([])} is empty")
        if (longest := max(map(len, lists))) > self.context:
            raise TooLongError(
                f"a prompt has {longest:,} tokens, and the model's context is {self.context:,}"
            )
        ids = token_ids if isinstance(token_ids, range) else tuple(map(index, token_ids))
        job = Job.of_prompts(lists, ids, scope)
        self._check_job(job)
        return job

    def _check_caller(self, scope: object) -> None:
        self._worker.refuse_after_fork()
        if not isinstance(scope, str):
            raise RequestError(f"scope must be a string, not {type(scope).__name__}")

    def _check_job(self, job: Job) -> None:
        """Refuse a job that would fail on the device, where it would take other requests with it."""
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

    def load_calibration(self, path: str | Path) -> None:
        """Apply this file to later calls. A damaged one, or one for another setup, raises instead."""
        self._calibrate(Calibration.load(Path(path)))

    def _calibrate(self, calibration: Calibration) -> None:
        prompts = CalibratedPrompts(self._default_prompter, calibration)
        prompts.require(self.setup, self._sampled_fingerprint)
        self._calibrated = prompts  # one assignment, so that no call gets one file's prompt and another's fit

    @property
    def calibration(self) -> Calibration | None:
        """The calibration that new calls get, if any."""
        return self._calibrated.calibration if self._calibrated else None

    @property
    def prompter(self) -> PromptWriter:
        """What writes the prompts. A model with no tokenizer raises, and has only `next_token_logits`."""
        return self._calibrated.prompter if self._calibrated else self._default_prompter

    @property
    def _default_prompter(self) -> PromptWriter:
        return self._files.prompter(self.context)

    @cached_property
    def setup(self) -> Setup:
        """The weights' fingerprint, the precision and the prompt's version, as every reply gives them."""
        prompt = self._default_prompter.version
        return Setup(revision=self._fingerprint, precision=self._precision, prompt=prompt)

    @property
    def _precision(self) -> str:
        return "+".join(filter(None, [str(self.dtype).removeprefix("torch."), self.info.quantized]))

    def _summary(self) -> str:
        commit = self._files.source.commit  # in full, because offline `revision` takes no short form
        model = f"{self.name}@{commit}" if commit else self.name
        return f"{model} on {self.device} in {self._precision}: {self.info.path}"

    @property
    def unavailable(self) -> str | None:
        """Why the engine can answer nothing more, or None while it can."""
        return self._worker.unavailable

    def stats(self) -> dict[str, int]:
        """Totals since loading, and the present size of the queue and the cache."""
        return asdict(self._totals) | {"queued": self._worker.queued}

    def close(self) -> None:
        """Finish the calls under way, then free the model."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _attempt(step: Callable[[Any], _T], value: object) -> _T | EngineError:
    """`step(value)`, or the `EngineError` that it raises. One given as `value` passes through."""
    try:
        return value if isinstance(value, EngineError) else step(value)
    except EngineError as error:
        return error.with_traceback(None)  # its frames would keep the request's tokens alive


def _tokens(call: _Prepared | EngineError) -> int:
    return call.job.tokens if isinstance(call, _Prepared) else _ERROR_TOKENS


def _wait(job: Job) -> np.ndarray:
    try:
        return job.future.result()
    finally:
        job.future.cancel()  # has an effect only when the wait was interrupted

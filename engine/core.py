"""The engine's public class."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from engine.errors import EngineError, RequestError, TooLongError
from engine.runtime.tree import TokenTree
from engine.schema import Request, Response, Usage, parse_request

if TYPE_CHECKING:
    from torch import Tensor

    from engine.prompt import Prompt, Prompter
    from engine.runtime.runner import Runner

DEFAULT_MODEL = "Qwen/Qwen3.5-4B"

_T = TypeVar("_T")


def load_prompter(model: str | Path = DEFAULT_MODEL) -> "Prompter":
    """A model's prompt builder, without its weights."""
    from engine.model.config import read_config
    from engine.model.hub import locate
    from engine.prompt import Prompter

    folder = locate(model, weights=False)
    return Prompter.load(folder, read_config(folder).context)


class Engine:
    """A loaded model that answers typed questions about a state. Any thread may call it."""

    def __init__(self, name: str, folder: Path, runner: "Runner", device_thread: ThreadPoolExecutor) -> None:
        self.name = name
        self.device, self.dtype = runner.decoder.device, runner.decoder.dtype
        self.kernels = runner.decoder.kernels.name
        self._folder, self._config = folder, runner.decoder.config
        self._runner, self._device_thread = runner, device_thread
        self._token_budget = runner.token_budget

    @classmethod
    def load(
        cls,
        model: str | Path = DEFAULT_MODEL,
        *,
        device: str = "auto",
        dtype: str = "auto",
        token_budget: int | None = None,
        tune: bool = True,
        weights: "Mapping[str, Tensor] | None" = None,
    ) -> Self:
        """Load a model from a hub id or a folder, ready for requests of any length.

        token_budget: the most tokens in one forward pass; longer work takes several.
        tune: compile and capture the device's fast path now. Without it, loading is quicker and each
            request slower.
        weights: a state dict to use in place of the model's safetensors.
        """
        from engine.model.hub import locate
        from engine.runtime.startup import Settings, start

        settings = Settings.resolve(device, dtype, token_budget, tune)
        folder = locate(model, weights=weights is None)
        device_thread = ThreadPoolExecutor(1, thread_name_prefix="forkscore")
        runner = device_thread.submit(start, folder, settings, weights).result()
        name = folder.resolve().name if folder == Path(model).expanduser() else str(model)
        engine = cls(name, folder, runner, device_thread)
        if any(folder.glob("tokenizer*")):  # without a tokenizer, `next_token_logits` still works
            engine.prompter  # noqa: B018
        return engine

    @cached_property
    def prompter(self) -> "Prompter":
        from engine.prompt import Prompter

        return Prompter.load(self._folder, self._config.context)

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        """Answer questions given as this package's classes, the official SDK's, or wire dicts."""
        return self.answer(parse_request({"state": state, "questions": questions}))

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> Response:
        return await self.aanswer(parse_request({"state": state, "questions": questions}))

    def answer(self, request: Request) -> Response:
        return self._submit(self._answer_one, request).result()

    async def aanswer(self, request: Request) -> Response:
        return await asyncio.wrap_future(self._submit(self._answer_one, request))

    def system_one_many(self, requests: Iterable[Request | Mapping[str, Any]]) -> Iterator[Response]:
        """Answer requests lazily and in order, as many in each pass as it holds."""
        batch: list[tuple[Request, Prompt]] = []
        tokens = 0
        for value in requests:
            try:
                request = parse_request(value)
                prompt = self.prompter.encode(request)
            except RequestError:
                yield from self._submit(self._answer_all, batch).result()
                raise
            batch.append((request, prompt))
            tokens += len(prompt.prefix) + sum(map(len, prompt.suffixes))
            if tokens >= self._token_budget:
                yield from self._submit(self._answer_all, batch).result()
                batch, tokens = [], 0
        yield from self._submit(self._answer_all, batch).result()

    def next_token_logits(self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int]) -> "Tensor":
        """The fp32 logits [prompts, token_ids] of the token after each prompt, on the CPU."""
        import torch

        tree = TokenTree()
        tree.add([], prompts)
        ids = [index(token) for token in token_ids]
        self._check_prompts(tree, prompts, ids)
        if not tree.prompts or not ids:
            return torch.zeros(tree.prompts, len(ids))
        return torch.from_numpy(self._submit(lambda: self._runner.logits(tree, ids)).result())

    def close(self) -> None:
        """Finish the calls under way, then free the model."""
        self._device_thread.shutdown()
        self.__dict__.pop("_runner", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, work: Callable[..., _T], *arguments: object) -> Future[_T]:
        try:
            return self._device_thread.submit(work, *arguments)
        except RuntimeError as error:
            raise EngineError("the engine is closed") from error

    def _answer_one(self, request: Request) -> Response:
        return self._answer_all([(request, self.prompter.encode(request))])[0]

    def _answer_all(self, batch: "list[tuple[Request, Prompt]]") -> list[Response]:
        from engine.readout import read_answers

        if not batch:
            return []
        tree, usages = TokenTree(), []
        for _, prompt in batch:
            tree.add(prompt.prefix, prompt.suffixes)
            alone = tree
            if usages:
                alone = TokenTree()
                alone.add(prompt.prefix, prompt.suffixes)
            usages.append(Usage(input_tokens=alone.tokens))
        token_ids = sorted({token for _, prompt in batch for labels in prompt.labels for token in labels})
        column = {token: i for i, token in enumerate(token_ids)}
        rows = iter(self._runner.logits(tree, token_ids))
        responses = []
        for (request, prompt), usage in zip(batch, usages, strict=True):
            logits = [next(rows)[[column[token] for token in labels]] for labels in prompt.labels]
            answers = read_answers(request.questions, logits)
            responses.append(Response(model=self.name, usage=usage, answers=answers))
        return responses

    def _check_prompts(self, tree: TokenTree, prompts: Sequence[Sequence[int]], ids: list[int]) -> None:
        vocab, context = self._config.vocab, self._config.context
        if tree.root.prompts:
            raise RequestError(f"prompt {tree.root.prompts[0]} is empty")
        if (longest := max(map(len, prompts), default=0)) > context:
            raise TooLongError(f"a prompt has {longest} tokens; the model's context is {context}")
        for tokens in (ids, *(node.tokens for node in tree.nodes())):
            if tokens and not 0 <= min(tokens) <= max(tokens) < vocab:
                raise RequestError(f"token ids must lie between 0 and {vocab - 1}")

"""One forward pass of transformers' own model, read at the answer rows alone."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by version of transformers, and by family
_HEAD_BLOCK = 8192  # rows of the head widened to fp32 at a time


@dataclass(frozen=True)
class Past:
    """transformers' cache, and the keyword that passes it to the model. A pass changes it in place."""

    keyword: str
    cache: Any
    length: int  # tokens

    def fork(self, rows: int) -> "Past":
        """A copy of this single-row cache, repeated for each row of a batch."""
        cache = copy.deepcopy(self.cache)
        if rows > 1:
            cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
        return replace(self, cache=cache)

    def copy_with_tensors(self) -> tuple["Past", list[Tensor]]:
        """A copy, and the copy's tensors. Caches differ in form, but `deepcopy` finds every tensor."""
        copies: dict[int, Any] = {}
        past = replace(self, cache=copy.deepcopy(self.cache, copies))
        return past, [value for value in copies.values() if isinstance(value, Tensor)]

    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.copy_with_tensors()[1])


class GenericModel:
    """A transformers model whose head computes only the wanted logits of each row's last token."""

    def __init__(self, model: Any) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        # Offloaded weights lie on the meta device, and accelerate moves the input to wherever they run.
        self.device = next((w.device for w in model.parameters() if not w.is_meta), torch.device("cpu"))
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._layers = [layer for m in model.modules() if isinstance(m, nn.ModuleList) for layer in m]

    @torch.inference_mode()
    def forward(
        self,
        rows: Sequence[list[int]],
        token_ids: Sequence[int],
        past: Past | None = None,
        *,
        keep: bool = False,
        before_layer: Callable[[], None] = lambda: None,
    ) -> tuple[Tensor, Past | None]:
        """The fp32 logits [rows, token_ids] after each row, and the cache if `keep` or `past` is given.

        Rows are padded on the right, where a causal model needs no mask.
        """
        width = max(map(len, rows))
        tokens = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=self.device)
        wanted = torch.tensor(token_ids, dtype=torch.long)
        options, start = ({past.keyword: past.cache}, past.length) if past else ({}, 0)
        if past and self._takes_positions:  # some models count from 0 whatever their cache holds
            options["position_ids"] = torch.arange(start, start + width, device=self.device).expand_as(tokens)
        with self._narrowed_head([len(row) - 1 for row in rows], wanted), ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: before_layer()))
            output = dict(self.model(input_ids=tokens, use_cache=keep or bool(past), **options))
        logits = output["logits"][:, -1]
        kept = next(
            (Past(name, output[name], start + width) for name in _CACHE_NAMES if name in output), None
        )
        return logits[:, wanted.to(logits.device)].float().cpu(), kept

    @torch.inference_mode()
    def plain(self, prompt: list[int]) -> Tensor:
        """All the logits after one prompt, from the model as transformers runs it."""
        tokens = torch.tensor([prompt], device=self.device)
        return self.model(input_ids=tokens, use_cache=False).logits[0, -1].float().cpu()

    @contextmanager
    def _narrowed_head(self, ends: list[int], token_ids: Tensor) -> Iterator[None]:
        """Patch only the head, so that the model still scales or caps the logits in its own way."""
        head, placed = self.head, vars(self.head).get("forward")  # accelerate's wrapper, if there is one
        whole = head.forward

        def narrowed(hidden: Tensor) -> Tensor:
            answers = hidden[list(range(len(ends))), ends].unsqueeze(1)
            with _LabelRows(token_ids, head.weight.shape[0] if hasattr(head, "weight") else None):
                return whole(answers)

        head.forward = narrowed
        try:
            yield
        finally:
            del head.forward
            if placed:
                head.forward = placed


class _LabelRows(TorchFunctionMode):
    """Multiplies only the named rows of the head, in fp32: half precision rounds different inputs into ties.

    The other logits are 0. It intercepts `linear` because an offloaded weight exists only during that call.
    """

    def __init__(self, token_ids: Tensor, vocab: int | None) -> None:
        super().__init__()
        self.token_ids, self.vocab = token_ids, vocab

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self._linear if func is nn.functional.linear else func
        return run(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(weight) != self.vocab or type(weight) not in (Tensor, nn.Parameter):
            return nn.functional.linear(input, weight, bias)
        logits = input.new_zeros(*input.shape[:-1], len(weight), dtype=torch.float32)
        for ids in self.token_ids.to(weight.device).split(_HEAD_BLOCK):
            offset = None if bias is None else bias[ids].float()
            logits[..., ids] = nn.functional.linear(input.float(), weight[ids].float(), offset)
        return logits

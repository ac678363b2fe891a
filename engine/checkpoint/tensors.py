"""Reading tensors by name, with every one accounted for."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import ModelError

INDEX = "model.safetensors.index.json"
_UNUSED = ("visual.", "mtp.")  # the vision tower, and the draft head for speculative decoding
# Some versions of transformers save a fine-tuned wrapper with the second part three times.
_PREFIX = re.compile(r"^(model\.)?(language_model\.)*")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def text_name(stored: str) -> str | None:
    """A tensor's name within the text model (`layers.0.…`), or None if the decoder has no use for it."""
    name = _PREFIX.sub("", stored)
    return None if name.startswith(_UNUSED) or name.endswith("rotary_emb.inv_freq") else name


def refuse_tensors(fault: str, stored: Iterable[str]) -> None:
    """With any tensor left over or missing, it is not the model that would run."""
    if names := sorted(set(stored)):
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise ModelError(f"the {fault} tensors: {', '.join(names[:3])}{more}")


def shards(folder: Path) -> list[Path]:
    index = folder / INDEX
    names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    return [folder / name for name in sorted(set(names))]


@dataclass(frozen=True)
class Header:
    """What a safetensors file says of a tensor."""

    name: str
    shape: Sequence[int]
    itemsize: int


@dataclass(frozen=True)
class Stored(Header):
    read: Callable[[Any], Tensor]  # the part at an index, or for `...` the whole


def itemsize_of(dtype: str) -> int:
    """From a name such as BF16, F8_E4M3 or BOOL."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def stored_tensors(folder: Path) -> list[Stored]:
    found = []
    try:
        for path in shards(folder):
            # Not mapped: mapped pages would count as memory in use long after their conversion.
            file = safe_open(path, "pt", backend="pread")
            for name in file.keys():  # noqa: SIM118
                view, read = file.get_slice(name), partial(_read, path, file, name)
                found.append(Stored(name, view.get_shape(), itemsize_of(view.get_dtype()), read))
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise ModelError(f"cannot read the safetensors in {folder}: {error}") from error
    return found


def _read(path: Path, file: Any, name: str, index: Any) -> Tensor:
    if index is ...:
        return file.get_tensor(name)
    return safe_open(path, "pt").get_tensor(name)[index].clone()  # unmapped, a slice would cost the whole


class Checkpoint:
    """Tensors under the text model's own names, each read when it is taken. Stacked experts come singly."""

    def __init__(self, tensors: Iterable[Stored]) -> None:
        self._left: dict[str, tuple[Stored, Any]] = {}
        for stored in tensors:
            for name, index in _pieces(stored).items():
                if name in self._left:
                    raise ModelError(f"the checkpoint has both {self._left[name][0].name} and {stored.name}")
                self._left[name] = stored, index

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(Stored(name, x.shape, x.itemsize, x.detach().__getitem__) for name, x in tensors.items())

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def copy(self, name: str, other: str) -> None:
        self._left[other] = self._find(name)

    def take_raw(self, name: str) -> Tensor:
        stored, index = self._find(name)
        del self._left[name]
        return stored.read(index)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """With no `dtype`, it must be a float of at least 16 bits."""
        stored, tensor = self._find(name)[0].name, self.take_raw(name)
        if tensor.shape != shape:
            raise ModelError(f"{stored} has shape {list(tensor.shape)}; the config implies {list(shape)}")
        if tensor.dtype != dtype if dtype else not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ModelError(f"{stored} is stored as {tensor.dtype}, which is not implemented")
        return tensor

    def finish(self) -> None:
        refuse_tensors("checkpoint has unexpected", (stored.name for stored, _ in self._left.values()))

    def _find(self, name: str) -> tuple[Stored, Any]:
        if name not in self._left:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        return self._left[name]


def _pieces(stored: Stored) -> dict[str, Any]:
    """The names by which a stored tensor is taken, each with its index."""
    if (name := text_name(stored.name)) is None:
        return {}
    if not (stacked := _STACKED.fullmatch(name)) or len(stored.shape) != 3:
        return {name: ...}
    experts, rows, _ = stored.shape
    kinds = stacked[2].split("_")
    share = rows // len(kinds)
    return {
        f"{stacked[1]}.{expert}.{kind}_proj.weight": (expert, slice(at * share, (at + 1) * share))
        for expert in range(experts)
        for at, kind in enumerate(kinds)
    }

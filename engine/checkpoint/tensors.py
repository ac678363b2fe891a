"""Reading a checkpoint's tensors by name, and refusing it if any is missing or left over."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoint.source import shard_names
from engine.errors import ModelError

_UNUSED = ("visual.", "mtp.")  # the vision tower, and the draft head for speculative decoding
# Some versions of transformers save a fine-tuned wrapper with `language_model.` three times.
_PREFIX = re.compile(r"^(model\.)?(language_model\.)*")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def text_name(stored: str) -> str | None:
    """A tensor's name within the text model (`layers.0.…`), or None if the decoder has no use for it."""
    name = _PREFIX.sub("", stored)
    return None if name.startswith(_UNUSED) or name.endswith("rotary_emb.inv_freq") else name


def refuse_tensors(fault: str, stored: Iterable[str]) -> None:
    """Raise if any tensor is named: with one missing or left over, a different model would run."""
    if names := sorted(set(stored)):
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise ModelError(f"the {fault} tensors: {', '.join(names[:3])}{more}")


@dataclass(frozen=True)
class Header:
    """What a safetensors file says of a tensor."""

    name: str
    shape: Sequence[int]
    itemsize: int


@dataclass(frozen=True)
class StoredTensor(Header):
    """A tensor that has not been read yet."""

    read: Callable[[Any], Tensor]  # takes an index, or `...` for the whole tensor


def itemsize_of(dtype: str) -> int:
    """Bytes per element, from a safetensors dtype such as BF16, F8_E4M3 or BOOL."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """Every tensor in the folder's shards. Only the headers are read."""
    found = []
    try:
        for path in (folder / shard for shard in shard_names(folder)):
            # No mmap: its pages would count as memory in use long after the tensors were converted.
            file = safe_open(path, "pt", backend="pread")
            for name in file.keys():  # noqa: SIM118
                view, read = file.get_slice(name), partial(_read, path, file, name)
                found.append(StoredTensor(name, view.get_shape(), itemsize_of(view.get_dtype()), read))
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise ModelError(f"cannot read the safetensors in {folder}: {error}") from error
    return found


def _read(path: Path, file: Any, name: str, index: Any) -> Tensor:
    if index is ...:
        return file.get_tensor(name)
    # With mmap, because pread would read the whole tensor for each slice of it.
    return safe_open(path, "pt").get_tensor(name)[index].clone()


class Checkpoint:
    """Tensors by their `text_name`, each read when it is taken. Stacked experts are taken one by one."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        self._left: dict[str, tuple[StoredTensor, Any]] = {}
        for stored in tensors:
            for name, index in _pieces(stored).items():
                if name in self._left:
                    raise ModelError(f"the checkpoint has both {self._left[name][0].name} and {stored.name}")
                self._left[name] = stored, index

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """From a state dict."""
        return cls(
            StoredTensor(name, x.shape, x.itemsize, x.detach().__getitem__) for name, x in tensors.items()
        )

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def copy(self, name: str, other: str) -> None:
        """Make a tensor available under a second name."""
        self._left[other] = self._find(name)

    def take_raw(self, name: str) -> Tensor:
        """Read a tensor, unchecked, and mark it as used."""
        stored, index = self._find(name)
        del self._left[name]
        return stored.read(index)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """`take_raw`, checking shape and dtype. With no `dtype`, any float of 16 bits or more will do."""
        stored, tensor = self._find(name)[0].name, self.take_raw(name)
        if tensor.shape != shape:
            raise ModelError(f"{stored} has shape {list(tensor.shape)}; the config implies {list(shape)}")
        if not (tensor.dtype == dtype if dtype else tensor.is_floating_point() and tensor.itemsize >= 2):
            raise ModelError(f"{stored} is stored as {tensor.dtype}, which is not implemented")
        return tensor

    def finish(self) -> None:
        """Raise if any tensor was never taken."""
        refuse_tensors("checkpoint has unexpected", (stored.name for stored, _ in self._left.values()))

    def _find(self, name: str) -> tuple[StoredTensor, Any]:
        if name not in self._left:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        return self._left[name]


def _pieces(stored: StoredTensor) -> dict[str, Any]:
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

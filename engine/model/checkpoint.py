"""Reading tensors by name, with every one accounted for."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import ModelError

_UNUSED = ("visual.", "mtp.")  # the vision tower, and the draft head for speculative decoding


class Checkpoint:
    """Tensors under the text model's own names (`layers.0.…`), each read when it is taken."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._left: dict[str, tuple[str, Callable[[], Tensor]]] = {}
        for stored, read in readers.items():
            name = stored.removeprefix("model.").removeprefix("language_model.")
            if name in self._left:
                raise ModelError(f"the checkpoint has both {self._left[name][0]} and {stored}")
            if not name.startswith(_UNUSED) and not name.endswith("rotary_emb.inv_freq"):
                self._left[name] = stored, read

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        index = folder / "model.safetensors.index.json"
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else None
            readers: dict[str, Callable[[], Tensor]] = {}
            for path in (folder / shard for shard in shards or ["model.safetensors"]):
                names = safe_open(path, "pt").keys()
                readers |= {name: partial(_read, path, name) for name in names}
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise ModelError(f"cannot read the safetensors in {folder}: {error}") from error
        return cls(readers)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Checkpoint":
        return cls({name: tensor.detach for name, tensor in tensors.items()})

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._left:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        stored, read = self._left.pop(name)
        tensor = read()
        if tensor.shape != shape:
            raise ModelError(f"{stored} has shape {list(tensor.shape)}; the config implies {list(shape)}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(f"{stored} is stored as {tensor.dtype}, which is not implemented")
        return tensor

    def finish(self) -> None:
        """Refuse a checkpoint with tensors that nothing took: it is not the model that would run."""
        if names := sorted(stored for stored, _ in self._left.values()):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise ModelError(f"the checkpoint has unexpected tensors: {', '.join(names[:3])}{more}")


def _read(path: Path, name: str) -> Tensor:
    # One mapping per tensor, so that its pages leave memory once it has been converted.
    return safe_open(path, "pt").get_tensor(name)

"""Whether a model's weights fit on the device, judged from their shapes before any is read."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import psutil
import torch

from engine.checkpoint.quantized import NF4_BLOCK
from engine.checkpoint.tensors import Header, text_name
from engine.errors import ModelError
from engine.hardware import cgroup
from engine.hardware.devices import before_ampere
from engine_kernels.quant.row import W8A8_DTYPES

_ROOM_TO_RUN = 1.1  # beyond the weights, for a pass's activations and KV
_NF4_BYTES = 0.5 + 4 / NF4_BLOCK
# In cgroup v2 and v1: the files of the limit and of the usage, and the page cache's rows in memory.stat.
_CGROUP_NAMES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


@dataclass(frozen=True)
class ParameterCounts:
    """A checkpoint's weights, counted in the groups that are held in different precisions."""

    matrices: int = 0  # weights in the layers' unquantised matrices
    others: int = 0  # the embedding, the head and small tensors
    eight_bit: int = 0  # weights already in 8 bits
    packed_bytes: int = 0  # of those already in 4 bits
    stored_itemsize: int = 2  # of the unquantised matrices
    experts: "ParameterCounts | None" = None  # counted apart, because 8-bit matmuls leave them as they are

    @classmethod
    def of(cls, tensors: Iterable[Header], merged: Container[str] = (), *, generic: bool = False) -> Self:
        """Count from headers. `merged` names the matrices that an adapter changes, and so makes fp32."""
        used = {tensor.name: tensor for tensor in tensors if text_name(tensor.name)}
        experts = {name: used.pop(name) for name in list(used) if "expert" in name}
        return replace(cls._count(used, merged, generic), experts=cls._count(experts, merged, generic))

    @classmethod
    def _count(cls, used: dict[str, Header], merged: Container[str], generic: bool) -> Self:
        matrices = others = eight_bit = packed_bytes = 0
        itemsize = 2
        for name, tensor in used.items():
            count = prod(tensor.shape)
            packed = f"{name}.absmax" in used
            if text_name(name) in merged and ".layers." in f".{name}" and len(tensor.shape) == 2:
                matrices, itemsize = matrices + count * (2 * tensor.itemsize if packed else 1), 4
            elif packed:
                packed_bytes += count * tensor.itemsize
            elif len(tensor.shape) < 2 or ".layers." not in f".{name}":
                others += count if tensor.itemsize > 1 else 0  # small byte tensors describe a quantisation
            elif tensor.itemsize == 1:
                eight_bit += count
            elif generic and ".experts." in name:  # transformers does not quantise them
                others += count
            else:
                matrices, itemsize = matrices + count, max(itemsize, tensor.itemsize)
        return cls(matrices, others, eight_bit, packed_bytes, itemsize)

    def bytes(self, dtype: torch.dtype, quantize: str | None, *, as_stored: bool = False) -> int:
        """The memory that they take. With `as_stored`, matrices are not widened to `dtype`."""
        itemsize = min(self.stored_itemsize, dtype.itemsize) if as_stored else dtype.itemsize
        sizes = {None: (itemsize, 1 + 4 / 128, _NF4_BYTES), "nf4": (_NF4_BYTES,) * 3}
        plain, eight, four = (1, 1, 1) if quantize in W8A8_DTYPES else sizes[quantize]
        quantized = self.eight_bit * eight + 2 * self.packed_bytes * four
        if self.experts:
            form = None if quantize in W8A8_DTYPES else quantize
            quantized += self.experts.bytes(dtype, form, as_stored=as_stored)
        return int(self.matrices * plain + quantized + self.others * dtype.itemsize)


def require_fit(
    name: str,
    counts: ParameterCounts,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
    *,
    as_stored: bool,
) -> None:
    """Raise if the weights do not fit on the device, naming the options with which they would."""
    free = free_bytes(device)
    needed = _ROOM_TO_RUN * counts.bytes(dtype, quantize, as_stored=as_stored)
    if needed <= free:
        return
    half = f"--dtype {'float16' if before_ampere(device) else 'bfloat16'}"
    options = {half: (torch.half, quantize), "--quantize nf4": (dtype, "nf4")}
    options[f"{half} --quantize nf4"] = torch.half, "nf4"
    sizes = {_ROOM_TO_RUN * counts.bytes(*option): flags for flags, option in reversed(options.items())}
    fitting = [
        f"{flags} ({size / 1e9:.1f} GB)" for size, flags in sorted(sizes.items())[::-1] if size <= free
    ]
    if not fitting:
        share = free / min(sizes)
        fitting = [f"a model of {share:.0%} of its size, with --quantize nf4"]
    if device.type == "cuda":
        fitting.append("--device-map auto, which spreads it over all GPUs and the CPU, and is slower")
    raise ModelError(
        f"{name} needs {needed / 1e9:.1f} GB on {device}, and {free / 1e9:.1f} GB is free. "
        f"What would fit: {'; '.join(fitting)}."
    )


def can_widen(counts: ParameterCounts, dtype: torch.dtype, quantize: str | None) -> bool:
    """Whether the CPU's memory holds the matrices in `dtype`, which is faster than widening at each use."""
    return _ROOM_TO_RUN * counts.bytes(dtype, quantize) <= free_bytes(torch.device("cpu"), swap=False)


def free_bytes(device: torch.device, *, swap: bool = True) -> int:
    """What this process could still take of the device's memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        if torch.cuda.get_device_properties(device).is_integrated:
            # A DGX Spark or a Jetson shares the host's memory, and CUDA counts the page cache as used.
            return max(free, min(psutil.virtual_memory().available, total))
        return free
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    # macOS makes swap space as it needs it, so what other programs hold there is not taken for good.
    memory = psutil.virtual_memory()
    free_swap = psutil.swap_memory().free if swap and not psutil.MACOS else 0
    free = memory.total if psutil.MACOS else memory.available + free_swap
    return min([free, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """The room under each cgroup's limit. Page cache counts as room, since the kernel reclaims it first."""
    for group in cgroup.groups("memory"):
        for limit_file, usage_file, cache_rows in _CGROUP_NAMES:
            if found := cgroup.numbers(group, limit_file, usage_file):
                (limit, usage), rows = found, cgroup.statistics(group, "memory.stat")
                yield max(limit - usage + sum(rows.get(row, 0) for row in cache_rows), 0)

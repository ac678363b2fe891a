"""Quantised matrices: reading those that a checkpoint holds, and making NF4 ones."""

import logging
import sys
from functools import cache
from math import gcd
from types import ModuleType

import torch
from torch import Tensor

from engine.checkpoint.tensors import Checkpoint
from engine.errors import ModelError
from engine_kernels.private import try_private
from engine_kernels.quant.block import BlockQuantized, Part, expand, join

NF4_BLOCK = 64
# Weights quantised in one call. bitsandbytes makes fp32 copies, and large ones fragment the CPU's heap.
_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 23}
_BYTES = torch.arange(256, dtype=torch.uint8)[:, None]
_INT8, _FP8 = _BYTES.view(torch.int8).float(), _BYTES.view(torch.float8_e4m3fn).float()


@cache
def bitsandbytes() -> ModuleType:
    """Import it without the kernels that it would fetch from the hub and run, on AVX-512 or MPS."""
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    was_disabled = log.disabled
    imported = {"kernels": sys.modules["kernels"]} if "kernels" in sys.modules else {}
    # During the import, `import kernels` fails and bitsandbytes does not warn of that.
    sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
    try:
        import bitsandbytes
    finally:
        del sys.modules["kernels"]
        sys.modules.update(imported)
        log.disabled = was_disabled
    if mps := sys.modules.get("bitsandbytes.backends.mps.ops"):  # MPS fetches at first use, not on import
        name, risk = "bitsandbytes' _kernel_load_failed", "it may fetch a kernel from the hub"
        try_private(name, lambda: mps._kernel_load_failed, instead=risk)
        vars(mps)["_kernel_load_failed"] = True
    return bitsandbytes


def read_matrix(
    checkpoint: Checkpoint, name: str, rows: int, columns: int, fp8_block: tuple[int, int] | None
) -> Part:
    """Read a matrix as it is stored: 4-bit, int8, fp8 or plain, as the tensors beside it show."""
    module = name.removesuffix("weight")
    if f"{name}.absmax" in checkpoint:
        return _read_4bit(checkpoint, name, rows, columns)
    if f"{module}SCB" in checkpoint:
        codes = checkpoint.take(name, rows, columns, dtype=torch.int8).view(torch.uint8)
        if f"{module}weight_format" in checkpoint and checkpoint.take_raw(f"{module}weight_format").any():
            raise ModelError(f"{name} is in a tiled int8 format of bitsandbytes, which is not implemented")
        scales = checkpoint.take(f"{module}SCB", rows).float()[:, None] / 127
        return BlockQuantized("int8", _INT8, codes, scales)
    if fp8_block and f"{name}_scale_inv" in checkpoint:
        height, width = fp8_block
        codes = checkpoint.take(name, rows, columns, dtype=torch.float8_e4m3fn).view(torch.uint8)
        grid = checkpoint.take(f"{name}_scale_inv", -(-rows // height), -(-columns // width)).float()
        scales = grid[torch.arange(rows) // height][:, torch.arange(0, columns, gcd(columns, width)) // width]
        return BlockQuantized("fp8", _FP8, codes, scales.contiguous())
    return checkpoint.take(name, rows, columns)


def _read_4bit(checkpoint: Checkpoint, name: str, rows: int, columns: int) -> BlockQuantized:
    functional = bitsandbytes().functional
    keys = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"]
    keys += ["quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"]
    stored = {key: checkpoint.take_raw(f"{name}.{key}") for key in keys if f"{name}.{key}" in checkpoint}
    codes = checkpoint.take_raw(name).flatten().view(torch.uint8)
    try:
        state = functional.QuantState.from_dict(stored, "cpu")
    except (KeyError, ValueError) as error:
        raise ModelError(f"cannot read the quantisation state of {name}: {error}") from error
    blocks = -(-rows * columns // state.blocksize)
    if (state.shape, 2 * len(codes), len(state.absmax)) != ((rows, columns), rows * columns, blocks):
        raise ModelError(
            f"{name} is not a 4-bit matrix of the shape that the config implies, {[rows, columns]}"
        )
    absmax = state.absmax
    if state.nested:
        absmax = functional.dequantize_blockwise(absmax, state.state2) + state.offset
    # bitsandbytes' blocks can span rows. Split them into shorter ones, with the same scales, that do not.
    block = gcd(columns, state.blocksize)
    scales = absmax.float().repeat_interleave(state.blocksize // block)[: rows * columns // block]
    return _nibbles(state.quant_type, state.code, codes.view(rows, -1), scales.view(rows, -1))


def to_nf4(part: Part, device: torch.device) -> Part:
    """Quantise to NF4. A matrix that is 4-bit already, or whose rows are not whole blocks, is unchanged."""
    columns = part.shape[1]
    if columns % NF4_BLOCK or (isinstance(part, BlockQuantized) and part.table.shape[1] == 2):
        return part
    place = device if device.type == "cuda" else torch.device("cpu")
    step, pieces = max(_AT_ONCE[place.type] // columns, 1), list[Part]()
    for at in range(0, len(part), step):
        values = expand(part[at : at + step].to(place), torch.float32)
        codes, state = bitsandbytes().functional.quantize_4bit(values, blocksize=NF4_BLOCK, quant_type="nf4")
        rows = len(values)
        pieces.append(_nibbles("nf4", state.code, codes.view(rows, -1), state.absmax.view(rows, -1)))
    return join(pieces)  # type: ignore[return-value]


def _nibbles(form: str, code: Tensor, codes: Tensor, scales: Tensor) -> BlockQuantized:
    return BlockQuantized(form, _pairs(*code.tolist()), codes, scales)


@cache
def _pairs(*code: float) -> Tensor:
    """The two values that each byte stands for. bitsandbytes keeps the first in the high four bits."""
    return torch.cartesian_prod(*[torch.tensor(code, dtype=torch.float32)] * 2)

"""Int8 matmuls on the CPU, through oneDNN."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from engine_kernels import Kernels, rotated
from engine_kernels.rotated import Rotated

_TYPICAL_ROWS = 512


def with_int8(
    kernels: Kernels, dtype: torch.dtype, turn_in: torch.dtype, fuse: Callable[..., Callable]
) -> Kernels:
    steps = {name: fuse(getattr(rotated, name)) for name in ("quantize", "normalize", "activate")}
    return rotated.with_rotated(
        kernels, dtype, torch.int8, turn_in=turn_in, pack=_pack, multiply=_multiply, **steps
    )


def _pack(weight: Tensor, code: torch.dtype) -> Rotated:
    # Without VNNI, x86 adds each two products in 16 bits, and would saturate.
    features = torch.cpu.get_capabilities()
    packed = rotated.pack(
        weight, code, paired=not any(features.get(name) for name in ("avx512_vnni", "avx_vnni"))
    )
    return Rotated(
        torch.ops.onednn.qlinear_prepack(packed.codes, [_TYPICAL_ROWS, weight.shape[1]]), packed.scales
    )


def _multiply(x: Rotated, weight: Rotated, out: Tensor | torch.dtype) -> Tensor:
    unsigned, zero = x.codes.view(torch.uint8) ^ 128, 128
    layer = weight.codes, weight.scales, _zero_points(len(weight.scales)), None
    product = torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, zero, *layer, 1.0, 0, torch.float32, "none", [], ""
    )
    return rotated.deliver(product, x.scales, out)


@cache
def _zero_points(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.long)

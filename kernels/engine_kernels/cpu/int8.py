"""Int8 matmuls on the CPU, through oneDNN."""

from functools import cache, partial

import torch
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.private import try_private
from engine_kernels.quant import row as rotated
from engine_kernels.quant.row import RowQuantized
from engine_kernels.reference import matmul

_TYPICAL_ROWS = 512


def with_int8(kernels: Kernels, dtype: torch.dtype, wide: torch.dtype) -> Kernels:
    """wide: `dtype` if the CPU multiplies it natively, or else fp32."""
    if int8_fault():
        return rotated.with_row_quantized(kernels, dtype)
    multiply = partial(_multiply, dtype=wide)
    return rotated.with_row_quantized(
        kernels, dtype, turn_in=wide, pack=_pack, multiply=multiply,
        gated=lambda x, weight, _: matmul.activate(multiply(x, weight, wide)),
    )  # fmt: skip


def int8_fault() -> str | None:
    """Why oneDNN's int8 operators, which are private to torch, cannot be used, if they cannot."""

    def check() -> None:
        weight = torch.ones(16, 32).tril()
        x = RowQuantized(
            *rotated.quantize(weight, rotated.rotation(32, weight.device, weight.dtype), torch.int8)
        )
        product = _multiply(x, _pack(weight, torch.int8), torch.float32)
        if not torch.allclose(product, weight @ weight.T, atol=0.5):  # whole numbers, up to 16
            raise ArithmeticError("a wrong product")

    return try_private("torch.ops.onednn", check, instead="int8 matmuls are emulated in fp32, which is slow")


def _pack(weight: Tensor, code: torch.dtype) -> RowQuantized:
    # Without VNNI, x86 adds each two products in 16 bits, and would saturate.
    features = torch.cpu.get_capabilities()
    packed = rotated.pack(
        weight, code, paired=not any(features.get(name) for name in ("avx512_vnni", "avx_vnni"))
    )
    return RowQuantized(
        torch.ops.onednn.qlinear_prepack(packed.codes, [_TYPICAL_ROWS, weight.shape[1]]), packed.scales
    )


def _multiply(
    x: RowQuantized, weight: RowQuantized, out: Tensor | torch.dtype, dtype: torch.dtype = torch.float32
) -> Tensor:
    unsigned, zero = x.codes.view(torch.uint8) ^ 128, 128
    layer = weight.codes, weight.scales, _zero_points(len(weight.scales)), None
    dtype = torch.float32 if isinstance(out, Tensor) else dtype
    product = torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, zero, *layer, 1.0, 0, dtype, "none", [], "")
    return rotated.deliver(product, x.scales.to(dtype), out)


@cache
def _zero_points(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.long)

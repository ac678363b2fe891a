"""W8A8 in int8 on the CPU, through oneDNN."""

from functools import cache

import torch
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.cpu import TYPICAL_ROWS, compute_dtype
from engine_kernels.private import try_private
from engine_kernels.quant import row
from engine_kernels.quant.row import RowQuantized


def with_onednn_int8(kernels: Kernels, dtype: torch.dtype) -> Kernels:
    """The same table with int8 linear layers."""
    compute = compute_dtype(dtype)
    return row.with_w8a8(
        kernels, dtype, rotation_dtype=compute, product_dtype=compute, pack=_pack, multiply=_multiply
    )


def int8_fault() -> str | None:
    """Why oneDNN's int8 operators, which are private to torch, fail on a small product, if they do."""

    def check() -> None:
        weight = torch.ones(16, 32).tril()
        x = row.quantize(weight, None, 0.0, row.hadamard_matrix(32, weight.device, weight.dtype), torch.int8)
        product = _multiply(x, _pack(weight, torch.int8), torch.float32)
        if not torch.allclose(product, weight @ weight.T, atol=0.5):  # whole numbers, up to 16
            raise ArithmeticError("a wrong product")

    return try_private("torch.ops.onednn", check, instead="int8 matmuls are emulated in fp32, which is slow")


def _pack(weight: Tensor, code: torch.dtype) -> RowQuantized:
    # Without VNNI, x86 adds each pair of products in 16 bits, and would saturate.
    has_vnni = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni"))
    packed = row.pack(weight, code, paired=not has_vnni)
    codes = torch.ops.onednn.qlinear_prepack(packed.codes, [TYPICAL_ROWS, weight.shape[1]])
    return RowQuantized(codes, packed.scales)


def _multiply(x: RowQuantized, weight: RowQuantized, out: Tensor | torch.dtype) -> Tensor:
    unsigned, zero = x.codes.view(torch.uint8) ^ 128, 128  # oneDNN takes uint8 activations and a zero point
    layer = weight.codes, weight.scales, _zero_points(len(weight.scales)), None
    dtype = out.dtype if isinstance(out, Tensor) else out
    product = torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, zero, *layer, 1.0, 0, dtype, "none", [], "")
    return row.scale_rows(product, x.scales.to(dtype), out)


@cache
def _zero_points(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.long)

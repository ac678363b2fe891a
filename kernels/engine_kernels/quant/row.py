"""W8A8: matmuls in int8 or fp8, with a scale for each row of the weights and of the activations.

In int8 a few huge activations would leave no bits for the rest, so both operands are first rotated, in blocks
of columns, by the same Hadamard matrix. That spreads the outliers and leaves the product unchanged. In fp8
each value has its own exponent, and spreading an outlier would only spread its error, so nothing is rotated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import Any

import torch
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.reference.layers import rms_norm, silu_and_mul

W8A8_DTYPES: dict[str | None, torch.dtype] = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
MAX_CODE = {torch.int8: 127, torch.float8_e4m3fn: 448}
MIN_SCALE = 1e-30  # the scale of a row of zeros
_PACK_ROWS = 256  # rows quantised at once, to bound the fp32 copies


@dataclass(frozen=True)
class RowQuantized:
    """Weights or activations in 8 bits: each value is a code times its row's scale."""

    codes: Tensor  # [rows, width], in int8 or fp8
    scales: Tensor  # fp32 [rows]

    @property
    def form(self) -> str:
        """The name that reports show. It is not a block-quantised form's, since the results differ."""
        return "rowwise fp8" if self.codes.is_floating_point() else "rotated int8"


@cache
def hadamard_matrix(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The rotation for rows of this width. Its entries are 1 and -1, which every dtype holds exactly."""
    matrix, step = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < gcd(width, 128):
        matrix = torch.kron(step, matrix)
    return matrix.to(device, dtype)


def rotate(x: Tensor, hadamard: Tensor) -> Tensor:
    return (x.to(hadamard.dtype).reshape(-1, len(hadamard)) @ hadamard).view(x.shape).float()


def _round(values: Tensor, code: torch.dtype) -> Tensor:
    """The nearest codes. This overwrites the values."""
    return (values if code.is_floating_point else values.round_()).to(code)


def quantize(x: Tensor, norm: Tensor | None, eps: float, hadamard: Tensor, code: torch.dtype) -> RowQuantized:
    """Quantise activations [T, width], after an RMS norm if its weight `norm` is given."""
    x = x if norm is None else rms_norm(x, norm, eps)
    x = x.to(torch.float32, copy=True) if code.is_floating_point else rotate(x, hadamard)
    scales = (x.amax(1).maximum(-x.amin(1)) * (1 / MAX_CODE[code])).clamp(min=MIN_SCALE)
    return RowQuantized(_round(x.mul_(scales.reciprocal()[:, None]), code), scales)


def pack(weight: Tensor, code: torch.dtype, *, paired: bool = False) -> RowQuantized:
    """Quantise a weight. paired: also keep the sum of each even column and the next within int8."""
    hadamard = hadamard_matrix(weight.shape[1], weight.device, torch.float32)
    packed = RowQuantized(weight.new_empty(weight.shape, dtype=code), hadamard.new_empty(len(weight)))
    for rows in (slice(at, at + _PACK_ROWS) for at in range(0, len(weight), _PACK_ROWS)):
        values = weight[rows].float()
        if not code.is_floating_point:
            values = rotate(values, hadamard) / len(hadamard)  # H H' is len(H) times the identity
        absmax = values.abs().amax(1)
        if paired:
            absmax = absmax.maximum(values.unflatten(1, (-1, 2)).sum(2).abs().amax(1))
        packed.scales[rows] = absmax.div(MAX_CODE[code]).clamp(min=MIN_SCALE)
        packed.codes[rows] = _round(values / packed.scales[rows, None], code)
    return packed


def multiply(x: RowQuantized, weight: RowQuantized, out: Tensor | torch.dtype) -> Tensor:
    """The product, added to `out` if that is a tensor, or else returned in that dtype."""
    return scale_rows((x.codes.float() @ weight.codes.float().T).mul_(weight.scales), x.scales, out)


def scale_rows(product: Tensor, scales: Tensor, out: Tensor | torch.dtype) -> Tensor:
    """The epilogue of `multiply`, which applies the activations' scales."""
    if isinstance(out, Tensor):
        return out.addcmul_(product, scales[:, None])
    return product.mul_(scales[:, None]).to(out)


def with_w8a8(
    kernels: Kernels,
    dtype: torch.dtype,
    *,
    rotation_dtype: torch.dtype = torch.float32,
    product_dtype: torch.dtype | None = None,
    pack: Callable[[Tensor, torch.dtype], RowQuantized] = pack,
    quantize: Callable[[Tensor, Tensor | None, float, Tensor, torch.dtype], RowQuantized] = quantize,
    multiply: Callable[[RowQuantized, RowQuantized, Tensor | torch.dtype], Tensor] = multiply,
    fused_swiglu: Callable[[RowQuantized, RowQuantized, torch.dtype], Tensor] | None = None,
) -> Kernels:
    """The same table with W8A8 linear layers. The keywords replace steps with a device's fast versions.

    Asked for an 8-bit dtype, `pack` and `normalize` now return a `RowQuantized` in place of a tensor. The
    decoder only hands it on to a linear layer, so it is typed as `Any`.
    """
    product = product_dtype or dtype

    def quantize_rows(x: Tensor, norm: Tensor | None, eps: float, code: torch.dtype) -> RowQuantized:
        return quantize(x, norm, eps, hadamard_matrix(x.shape[1], x.device, rotation_dtype), code)

    def pack_weight(weight: Tensor, dtype: torch.dtype) -> Any:
        return pack(weight, dtype) if dtype in MAX_CODE else kernels.pack(weight, dtype)

    def normalize(residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Any:
        return (quantize_rows if dtype in MAX_CODE else kernels.normalize)(residual, weight, eps, dtype)

    def linear(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
        out = multiply(x, weight, product).to(dtype)
        return out if bias is None else out.add_(bias)

    def add_linear(residual: Tensor, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, RowQuantized):
            return kernels.add_linear(residual, x, weight, bias)
        rows = quantize_rows(x, None, 0.0, weight.codes.dtype)
        return multiply(rows, weight, residual if bias is None else residual.add_(bias))

    def swiglu(x: Tensor | RowQuantized, weight: Any) -> Tensor:
        if isinstance(x, Tensor):
            return kernels.swiglu(x, weight)
        if fused_swiglu:
            return fused_swiglu(x, weight, product)
        return silu_and_mul(multiply(x, weight, product))

    return replace(
        kernels, pack=pack_weight, normalize=normalize, linear=linear, add_linear=add_linear, swiglu=swiglu
    )

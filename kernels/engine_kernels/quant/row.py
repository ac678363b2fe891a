"""Matmuls in int8 or fp8, with a scale for each row of both operands.

In int8 a few huge activations would leave no bits for the rest, so both operands are first turned, in blocks
of columns, by the same Hadamard matrix. That spreads the outliers and leaves the product unchanged. In fp8
each value has its own exponent, and spreading an outlier would only spread its error, so nothing is turned.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import Any

import torch
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.reference import matmul, norm

LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}  # of each kind of code
TINY = 1e-30  # the scale of a row of zeros
_PACKED_ROWS = 256  # at once, to bound the fp32 copies


@dataclass(frozen=True)
class RowQuantized:
    codes: Tensor  # [rows, width], in int8 or fp8
    scales: Tensor  # fp32 [rows]

    @property
    def form(self) -> str:
        """Unlike those of checkpoints stored in 8 bits, whose matmuls give other results."""
        return "rowwise fp8" if self.codes.is_floating_point() else "rotated int8"


@cache
def rotation(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The Hadamard matrix for rows of this width, in ones and minus ones, which every dtype holds exactly."""
    matrix, step = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < gcd(width, 128):
        matrix = torch.kron(step, matrix)
    return matrix.to(device, dtype)


def turn(x: Tensor, hadamard: Tensor) -> Tensor:
    return (x.to(hadamard.dtype).reshape(-1, len(hadamard)) @ hadamard).view(x.shape).float()


def encode(values: Tensor, code: torch.dtype) -> Tensor:
    """The nearest codes. It overwrites the values."""
    return (values if code.is_floating_point else values.round_()).to(code)


def quantize(x: Tensor, hadamard: Tensor, code: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and scales of x [T, width]."""
    turned = x.to(torch.float32, copy=True) if code.is_floating_point else turn(x, hadamard)
    scales = (turned.amax(1).maximum(-turned.amin(1)) * (1 / LARGEST[code])).clamp(min=TINY)
    return encode(turned.mul_(scales.reciprocal()[:, None]), code), scales


def normalize(
    residual: Tensor, weight: Tensor, eps: float, hadamard: Tensor, code: torch.dtype
) -> tuple[Tensor, Tensor]:
    return quantize(norm.rms_norm(residual, weight, eps), hadamard, code)


def pack(weight: Tensor, code: torch.dtype, *, paired: bool = False) -> RowQuantized:
    """paired: keep the sum of each even column and the next within int8 too."""
    hadamard = rotation(weight.shape[1], weight.device, torch.float32)
    packed = RowQuantized(weight.new_empty(weight.shape, dtype=code), hadamard.new_empty(len(weight)))
    for rows in (slice(at, at + _PACKED_ROWS) for at in range(0, len(weight), _PACKED_ROWS)):
        turned = weight[rows].float()
        if not code.is_floating_point:
            turned = turn(turned, hadamard) / len(hadamard)  # undoes the growth of both operands
        largest = turned.abs().amax(1)
        if paired:
            largest = largest.maximum(turned.unflatten(1, (-1, 2)).sum(2).abs().amax(1))
        packed.scales[rows] = largest.div(LARGEST[code]).clamp(min=TINY)
        packed.codes[rows] = encode(turned / packed.scales[rows, None], code)
    return packed


def multiply(x: RowQuantized, weight: RowQuantized, out: Tensor | torch.dtype) -> Tensor:
    """The product, added to `out` if that is a tensor, or else in that dtype."""
    return deliver((x.codes.float() @ weight.codes.float().T).mul_(weight.scales), x.scales, out)


def deliver(product: Tensor, scales: Tensor, out: Tensor | torch.dtype) -> Tensor:
    if isinstance(out, Tensor):
        return out.addcmul_(product, scales[:, None])
    return product.mul_(scales[:, None]).to(out)


def gated(x: RowQuantized, weight: RowQuantized, dtype: torch.dtype) -> Tensor:
    """A matmul and SwiGLU."""
    return matmul.activate(multiply(x, weight, dtype))


def with_row_quantized(
    kernels: Kernels,
    dtype: torch.dtype,
    *,
    turn_in: torch.dtype = torch.float32,
    pack: Callable[[Tensor, torch.dtype], RowQuantized] = pack,
    quantize: Callable[..., tuple[Tensor, Tensor]] = quantize,
    normalize: Callable[..., tuple[Tensor, Tensor]] = normalize,
    multiply: Callable[..., Tensor] = multiply,
    gated: Callable[[RowQuantized, RowQuantized, torch.dtype], Tensor] = gated,
) -> Kernels:
    """The kernels, but `pack` and `normalize` give `RowQuantized` when their dtype is a kind of code."""

    def hadamard(x: Tensor) -> Tensor:
        return rotation(x.shape[1], x.device, turn_in)

    def pack_matrix(weight: Tensor, to: torch.dtype) -> Any:
        return (pack if to in LARGEST else kernels.pack)(weight, to)

    def norm_rows(residual: Tensor, weight: Tensor, eps: float, to: torch.dtype) -> RowQuantized | Tensor:
        if to not in LARGEST:
            return kernels.normalize(residual, weight, eps, to)
        return RowQuantized(*normalize(residual, weight, eps, hadamard(residual), to))

    def linear(x: RowQuantized, weight: RowQuantized, bias: Tensor | None = None) -> Tensor:
        out = multiply(x, weight, dtype)
        return out if bias is None else out.add_(bias)

    def add_linear(residual: Tensor, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, RowQuantized):
            return kernels.add_linear(residual, x, weight, bias)
        rows = RowQuantized(*quantize(x, hadamard(x), weight.codes.dtype))
        return multiply(rows, weight, residual if bias is None else residual.add_(bias))

    def swiglu(x: RowQuantized | Tensor, weight: Any) -> Tensor:
        return kernels.swiglu(x, weight) if isinstance(x, Tensor) else gated(x, weight, dtype)

    return replace(
        kernels, pack=pack_matrix, normalize=norm_rows, linear=linear, add_linear=add_linear, swiglu=swiglu
    )

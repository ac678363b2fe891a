"""Matmuls in int8 or fp8, with a scale for each row of both operands.

A few huge activations would leave no bits for the rest, so both operands are first turned, in blocks of
columns, by the same Hadamard matrix. That spreads the outliers and leaves the product unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import gcd

import torch
from torch import Tensor

from engine_kernels import Kernels, matmul, norm

CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
TINY = 1e-30  # the scale of a row of zeros
_PACKED_ROWS = 256  # at once, to bound the fp32 copies


@dataclass(frozen=True)
class Rotated:
    codes: Tensor  # [rows, width], in one of CODES
    scales: Tensor  # fp32 [rows]

    @property
    def form(self) -> str:
        return "rotated fp8" if self.codes.is_floating_point() else "rotated int8"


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
    """The nearest codes."""
    return (values if code.is_floating_point else values.round()).to(code)


def quantize(x: Tensor, hadamard: Tensor, code: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and scales of x [T, width]."""
    turned = turn(x, hadamard)
    scales = turned.abs().amax(1).div(LARGEST[code]).clamp(min=TINY)
    return encode(turned / scales[:, None], code), scales


def normalize(
    residual: Tensor, weight: Tensor, eps: float, hadamard: Tensor, code: torch.dtype
) -> tuple[Tensor, Tensor]:
    return quantize(norm.rms_norm(residual, weight, eps), hadamard, code)


def activate(gate_up: Tensor, hadamard: Tensor, code: torch.dtype) -> tuple[Tensor, Tensor]:
    return quantize(matmul.activate(gate_up.float()), hadamard, code)


def pack(weight: Tensor, code: torch.dtype, *, paired: bool = False) -> Rotated:
    """paired: keep the sum of each even column and the next within int8 too."""
    hadamard = rotation(weight.shape[1], weight.device, torch.float32)
    packed = Rotated(torch.empty_like(weight, dtype=code), hadamard.new_empty(len(weight)))
    for rows in (slice(at, at + _PACKED_ROWS) for at in range(0, len(weight), _PACKED_ROWS)):
        turned = turn(weight[rows], hadamard) / len(hadamard)  # undoes the growth of both operands
        largest = turned.abs().amax(1)
        if paired:
            largest = largest.maximum(turned.unflatten(1, (-1, 2)).sum(2).abs().amax(1))
        packed.scales[rows] = largest.div(LARGEST[code]).clamp(min=TINY)
        packed.codes[rows] = encode(turned / packed.scales[rows, None], code)
    return packed


def multiply(x: Rotated, weight: Rotated, out: Tensor | torch.dtype) -> Tensor:
    """The product, added to `out` if that is a tensor, or else in that dtype."""
    return deliver((x.codes.float() @ weight.codes.float().T).mul_(weight.scales), x.scales, out)


def deliver(product: Tensor, scales: Tensor, out: Tensor | torch.dtype) -> Tensor:
    if isinstance(out, Tensor):
        return out.addcmul_(product, scales[:, None])
    return product.mul_(scales[:, None]).to(out)


def with_rotated(
    kernels: Kernels,
    dtype: torch.dtype,
    code: torch.dtype,
    *,
    turn_in: torch.dtype = torch.float32,
    pack: Callable[[Tensor, torch.dtype], Rotated] = pack,
    quantize: Callable[..., tuple[Tensor, Tensor]] = quantize,
    normalize: Callable[..., tuple[Tensor, Tensor]] = normalize,
    activate: Callable[..., tuple[Tensor, Tensor]] = activate,
    multiply: Callable[..., Tensor] = multiply,
) -> Kernels:
    """The kernels with their linear layers replaced. The norm and the activation hand on `Rotated` rows."""

    def hadamard(x: Tensor, halved: bool = False) -> Tensor:
        return rotation(x.shape[1] // (1 + halved), x.device, turn_in)

    def linear(x: Rotated, weight: Rotated, bias: Tensor | None = None) -> Tensor:
        out = multiply(x, weight, dtype)
        return out if bias is None else out.add_(bias)

    def add_linear(
        residual: Tensor, x: Rotated | Tensor, weight: Rotated, bias: Tensor | None = None
    ) -> Tensor:
        rows = Rotated(*quantize(x, hadamard(x), code)) if isinstance(x, Tensor) else x
        return multiply(rows, weight, residual if bias is None else residual.add_(bias))

    def swiglu(x: Rotated, weight: Rotated) -> Rotated:
        gate_up = linear(x, weight)
        return Rotated(*activate(gate_up, hadamard(gate_up, halved=True), code))

    def norm_rows(residual: Tensor, weight: Tensor, eps: float, _: torch.dtype) -> Rotated:
        return Rotated(*normalize(residual, weight, eps, hadamard(residual), code))

    return replace(
        kernels,
        pack=lambda weight, _: pack(weight, code),
        normalize=norm_rows,
        linear=linear,
        add_linear=add_linear,
        swiglu=swiglu,
    )

"""Fast CPU operators: oneDNN matmuls and compiled glue."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine_kernels import Kernels, attention, convolution, cpu_attention, experts, matmul, norm, rope
from engine_kernels.compact import Compact, Matrix, expand, parts_of
from engine_kernels.cpu_int8 import with_int8
from engine_kernels.layout import Layout

_TYPICAL_ROWS = 512
_WIDENED_ROWS = 512
_FEW_ROWS = 8  # not worth a compiled call, and a single row would compile a special case


def has_native_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def cpu_kernels(dtype: torch.dtype, *, prepack: bool, compiled: bool = False, int8: bool = False) -> Kernels:
    """prepack: reorder the weights for oneDNN at load. compiled: fuse the glue, with a C++ compiler."""
    # Without hardware for it, a half-precision matmul is many times slower than one in fp32.
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bf16())
    fuse = _compile if compiled else lambda function: function
    reordered = native and prepack and _onednn_supports(dtype)
    linear = partial(_linear, dtype=dtype if native else torch.float32)
    activate = fuse(matmul.activate)
    kernels = Kernels(
        name="compiled cpu" if compiled else "cpu",
        pack=_reorder if reordered else _keep_narrow,
        stack=lambda matrices, count: list(matrices),
        linear=linear,
        add_linear=lambda residual, *layer: residual.add_(linear(*layer)),
        swiglu=lambda *layer: activate(linear(*layer)),
        add_experts=partial(experts.add_experts, linear=linear),
        normalize=fuse(norm.normalize),
        gated_norm=fuse(norm.gated_norm),
        rotate=fuse(rope.rotate),
        attend=cpu_attention.attend if native else _widening_attend,
        convolve=partial(convolution.convolve, filter_rows=fuse(convolution.filter_rows)),
    )
    return with_int8(kernels, dtype, dtype if native else torch.float32, fuse) if int8 else kernels


def _onednn_supports(dtype: torch.dtype) -> bool:
    available = torch.backends.mkldnn.is_available()
    return available and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _reorder(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROWS)


def _keep_narrow(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Half-precision weights widen exactly when used, so an fp32 model need not take twice the memory."""
    return weight if dtype == torch.float32 else weight.to(dtype)


def _linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, *, dtype: torch.dtype) -> Tensor:
    """In `dtype`, expanding only as much of a narrower weight at a time as stays in the cache."""
    if isinstance(weight, Tensor) and weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if isinstance(weight, Tensor) and weight.dtype == x.dtype == dtype:
        return matmul.linear(x, weight, bias)
    wide = x.to(dtype)
    blocks = (p[at : at + _WIDENED_ROWS] for p in parts_of(weight) for at in range(0, len(p), _WIDENED_ROWS))
    out = torch.cat([matmul.linear(wide, expand(block, dtype, _decode)) for block in blocks], dim=1)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def _decode(part: Compact, out: Tensor) -> None:
    """As one integer, a byte's values take one quick lookup."""
    entries = part.table.view(torch.int64 if part.table.shape[1] == 2 else torch.int32).flatten()
    values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    torch.index_select(entries, 0, part.codes.flatten().int(), out=values.view(-1).view(entries.dtype))
    values.view(*part.scales.shape, -1).mul_(part.scales[..., None])
    out.copy_(values)  # nothing to do if they are the same


def _widening_attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    """The portable operator keeps runs apart, so that one request's overflow cannot reach another."""
    return attention.attend(q.float(), kv.float(), past.float(), gate, layout).to(q.dtype)


def _compile(function: Callable) -> Callable:
    fused = torch.compile(function)
    return lambda x, *more: (function if len(x) < _FEW_ROWS else fused)(x, *more)

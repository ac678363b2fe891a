"""Fast CPU operators: matmuls and the convolution through oneDNN."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.cpu import attention as cpu_attention
from engine_kernels.cpu.int8 import int8_fault, with_int8
from engine_kernels.layout import TAIL, Layout
from engine_kernels.private import try_private
from engine_kernels.quant.block import BlockQuantized, Matrix, expand, parts_of
from engine_kernels.reference import attention, convolution, delta, experts, matmul

_TYPICAL_ROWS = 512
_WIDENED_ROWS = 512


def has_native_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def cpu_kernels(dtype: torch.dtype, *, prepack: bool, int8: bool = False) -> Kernels:
    """prepack: reorder the weights for oneDNN at load."""
    native = _is_native(dtype)
    reordered = native and prepack and not _onednn_fault(dtype) and _onednn_supports(dtype)
    wide = dtype if native else torch.float32
    linear = partial(_linear, dtype=wide)
    kernels = Kernels(
        name="cpu",
        pack=_reorder if reordered else _keep_narrow,
        stack=lambda matrices, count: list(matrices),
        linear=linear,
        add_linear=lambda residual, *layer: residual.add_(linear(*layer)),
        swiglu=lambda *layer: matmul.activate(linear(*layer)),
        add_experts=partial(experts.add_experts, linear=linear),
        attend=cpu_attention.attend if native else _widening_attend,
        convolve=partial(convolution.convolve, filter_rows=_filter_rows),
        delta_rule=partial(delta.delta_rule, dtype=wide, together=4 * torch.get_num_threads()),
    )
    return with_int8(kernels, dtype, wide) if int8 else kernels


def cpu_fallback(dtype: torch.dtype, *, prepack: bool, int8: bool = False) -> str | None:
    """Why `cpu_kernels` with these arguments is slower than was asked for, if it is."""
    fault = _onednn_fault(dtype) if prepack and _is_native(dtype) else None
    return fault or (int8_fault() if int8 else None)


def _is_native(dtype: torch.dtype) -> bool:
    """Without hardware for it, a half-precision matmul is many times slower than one in fp32."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bf16())


def _onednn_fault(dtype: torch.dtype) -> str | None:
    """oneDNN's operators are private to torch, so they must first get a small product right."""

    def check() -> None:
        if _onednn_supports(dtype):
            x, weight, bias = (
                (torch.arange(3.0 * 32) % 3).view(3, 32),
                torch.ones(16, 32).tril(),
                torch.ones(16),
            )
            product = _linear(x.to(dtype), _reorder(weight, dtype), bias.to(dtype), dtype=dtype)
            if not product.float().equal(F.linear(x, weight, bias)):  # small integers are exact
                raise ArithmeticError("a wrong product")

    return try_private(
        "torch.ops.mkldnn", check, instead="matmuls use torch's public linear, which is slower"
    )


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


def _decode(part: BlockQuantized, out: Tensor) -> None:
    """As one integer, a byte's values take one quick lookup."""
    entries = part.table.view(torch.int64 if part.table.shape[1] == 2 else torch.int32).flatten()
    values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    torch.index_select(entries, 0, part.codes.flatten().int(), out=values.view(-1).view(entries.dtype))
    values.view(*part.scales.shape, -1).mul_(part.scales[..., None])
    out.copy_(values)  # nothing to do if they are the same


def _widening_attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    """The portable operator keeps runs apart, so that one request's overflow cannot reach another."""
    return attention.attend(q.float(), kv.float(), past.float(), gate, layout).to(q.dtype)


def _filter_rows(rows: Tensor, history: Tensor, weight: Tensor, at: slice) -> Tensor:
    """One depthwise convolution as if there were no forks, then the few rows after a fork again."""
    first, channels = max(at.start - TAIL, 0), weight[0].numel()
    image = rows[first : at.stop].float().view(1, 1, -1, channels).permute(0, 3, 1, 2)
    taps = weight.flip(0).view(-1, channels).T.contiguous()[:, None, None]
    y = F.conv2d(image, taps, padding=(0, TAIL), groups=channels).permute(0, 2, 3, 1)[0, 0]
    y = y[at.start - first : -TAIL].contiguous().unflatten(1, weight.shape[1:])
    in_line = torch.arange(at.start, at.stop)[:, None] - torch.arange(1, TAIL + 1)
    forked = ((history[at] != in_line) | (in_line < 0)).any(1).nonzero()[:, 0]
    if len(forked):
        y[forked] = convolution.filter_rows(rows, history, weight, at.start + forked)
    return y

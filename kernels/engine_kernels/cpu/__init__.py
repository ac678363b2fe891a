"""Fast CPU operators: matmuls and the convolution through oneDNN."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.cpu import attention as cpu_attention
from engine_kernels.layout import TAIL, Layout
from engine_kernels.operators import bind
from engine_kernels.private import try_private
from engine_kernels.quant.block import BlockQuantized, Matrix, expand, parts_of
from engine_kernels.reference import attention, convolution, delta, experts, layers

TYPICAL_ROWS = 512  # the batch size for which oneDNN lays out weights
_BLOCK_ROWS = 512  # rows of a weight that are dequantised or upcast at once


def has_native_bf16() -> bool:
    """Whether this CPU has instructions for bf16 matmuls."""
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to multiply in. Without hardware for it, half precision is many times slower than fp32."""
    return dtype if dtype == torch.bfloat16 and has_native_bf16() else torch.float32


def cpu_kernels(dtype: torch.dtype, *, prepack: bool) -> Kernels:
    """The CPU's table of operators. prepack: reorder the weights for oneDNN at load."""
    compute = compute_dtype(dtype)
    reordered = prepack and compute == dtype and not prepack_fault(dtype) and _onednn_supports(dtype)
    linear = bind(_linear, compute)
    return Kernels(
        name="cpu",
        pack=_reorder if reordered else _keep_as_stored,
        stack=lambda matrices, count: list(matrices),
        linear=linear,
        add_linear=partial(layers.add_linear, linear=linear),
        swiglu=partial(layers.swiglu, linear=linear),
        add_experts=partial(experts.add_experts, linear=linear),
        attend=cpu_attention.attend if compute == dtype else _attend_in_fp32,
        convolve=partial(convolution.convolve, filter_rows=_filter_rows),
        delta_rule=partial(delta.delta_rule, dtype=compute, batch=4 * torch.get_num_threads()),
    )


def prepack_fault(dtype: torch.dtype) -> str | None:
    """Why oneDNN's operators, which are private to torch, fail on a small product, if they do."""

    def check() -> None:
        if compute_dtype(dtype) == dtype and _onednn_supports(dtype):
            x, weight, bias = torch.arange(96.0).view(3, 32) % 3, torch.ones(16, 32).tril(), torch.ones(16)
            product = _linear(dtype, x.to(dtype), _reorder(weight, dtype), bias.to(dtype))
            if not product.float().equal(F.linear(x, weight, bias)):  # small integers are exact
                raise ArithmeticError("a wrong product")

    return try_private(
        "torch.ops.mkldnn", check, instead="matmuls use torch's public linear, which is slower"
    )


def _onednn_supports(dtype: torch.dtype) -> bool:
    available = torch.backends.mkldnn.is_available()
    return available and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _reorder(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), TYPICAL_ROWS)


def _keep_as_stored(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Half-precision weights are upcast exactly at each use, so an fp32 model takes no more memory."""
    return weight if dtype == torch.float32 else weight.to(dtype)


def _linear(dtype: torch.dtype, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """Multiply in `dtype`. A weight in another form is converted in blocks that fit in the CPU's cache."""
    if isinstance(weight, Tensor) and weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if isinstance(weight, Tensor) and weight.dtype == x.dtype == dtype:
        return layers.linear(x, weight, bias)
    upcast = x.to(dtype)
    blocks = (p[at : at + _BLOCK_ROWS] for p in parts_of(weight) for at in range(0, len(p), _BLOCK_ROWS))
    out = torch.cat([layers.linear(upcast, expand(block, dtype, _dequantize)) for block in blocks], dim=1)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def _dequantize(part: BlockQuantized, out: Tensor) -> None:
    """Read each table entry as one integer, so that a byte's one or two values take a single lookup."""
    entries = part.table.view(torch.int64 if part.table.shape[1] == 2 else torch.int32).flatten()
    values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    torch.index_select(entries, 0, part.codes.flatten().int(), out=values.view(-1).view(entries.dtype))
    values.view(*part.scales.shape, -1).mul_(part.scales[..., None])
    out.copy_(values)  # a no-op in fp32


def _attend_in_fp32(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    """The reference attends run by run, so an fp16 overflow in one request cannot reach another."""
    return attention.attend(q.float(), kv.float(), past.float(), gate, layout).to(q.dtype)


def _filter_rows(rows: Tensor, history: Tensor, weight: Tensor, at: slice) -> Tensor:
    """Run one depthwise convolution as if there were no forks, then redo the few rows after each fork."""
    first, channels = max(at.start - TAIL, 0), weight[0].numel()
    image = rows[first : at.stop].float().view(1, 1, -1, channels).permute(0, 3, 1, 2)
    taps = weight.flip(0).view(-1, channels).T.contiguous()[:, None, None]
    y = F.conv2d(image, taps, padding=(0, TAIL), groups=channels).permute(0, 2, 3, 1)[0, 0]
    y = y[at.start - first : -TAIL].contiguous().unflatten(1, weight.shape[1:])
    unforked = torch.arange(at.start, at.stop)[:, None] - torch.arange(1, TAIL + 1)
    forked = ((history[at] != unforked) | (unforked < 0)).any(1).nonzero()[:, 0]
    if len(forked):
        y[forked] = convolution.filter_rows(rows, history, weight, at.start + forked)
    return y

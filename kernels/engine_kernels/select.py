"""The choice of kernels: from a device, a dtype and a quantisation to a table of operators."""

from dataclasses import replace
from functools import partial

import torch

from engine_kernels import Kernels, cpu
from engine_kernels.cpu import int8
from engine_kernels.cuda import Gpu
from engine_kernels.operators import bind
from engine_kernels.quant.row import W8A8_DTYPES, with_w8a8
from engine_kernels.reference.experts import add_experts


def select_kernels(
    device_type: str,
    dtype: torch.dtype,
    quantize: str | None = None,
    *,
    fast: bool = True,
    gpu: Gpu | None = None,
) -> tuple[Kernels, str | None]:
    """The table of operators, and the reason if it is slower than was asked for.

    fast: spend time at load on the fast path, by reordering weights for oneDNN or by compiling Triton.
    gpu: the card to compile for. Without it CUDA gets the references, which take the same packed weights.
    """
    w8a8, kernels, fallback = quantize in W8A8_DTYPES, Kernels(), None
    if device_type == "cpu":
        kernels = cpu.cpu_kernels(dtype, prepack=fast)
        fallback = cpu.prepack_fault(dtype) if fast else None
        if quantize == "int8":
            if not (fault := int8.int8_fault()):
                return int8.with_onednn_int8(kernels, dtype), fallback
            fallback = fallback or fault
    elif gpu and (fast or w8a8):  # the references only emulate W8A8, in fp32
        if gpu.major >= 8 or dtype != torch.bfloat16:
            return _triton_kernels(gpu, dtype, w8a8=w8a8), None
        fallback = "this GPU only emulates bfloat16; float16 is faster"
    return with_w8a8(kernels, dtype) if w8a8 else kernels, fallback


def _triton_kernels(gpu: Gpu, dtype: torch.dtype, *, w8a8: bool) -> Kernels:
    # Imported here, because Triton is installed only with CUDA builds of torch.
    from engine_kernels.cuda import attention, convolution, delta, experts, layers, row_quantized

    kernels = Kernels(
        name="triton",
        linear=layers.linear,
        add_linear=layers.add_linear,
        swiglu=bind(layers.swiglu, gpu),
        add_experts=partial(add_experts, linear=layers.linear),
        normalize=layers.normalize,
        gated_norm=layers.gated_norm,
        apply_rope=attention.apply_rope,
        convolve=convolution.convolve,
    )
    # Before Ampere, operators that contain a matmul stay with torch. Triton uses no tensor cores there, takes
    # minutes to compile without them, and asks for more than a T4's 64 KiB of shared memory.
    if gpu.major >= 8:
        kernels = replace(
            kernels,
            add_experts=bind(experts.add_experts, gpu),
            attend=bind(attention.attend, gpu),
            delta_rule=bind(delta.delta_rule, gpu),
        )
    return row_quantized.with_triton_w8a8(kernels, dtype, gpu) if w8a8 else kernels

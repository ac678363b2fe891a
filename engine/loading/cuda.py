"""Building the fast path on CUDA: Triton kernels, and then graphs of them."""

import logging

import torch

from engine.checkpoint.memory import free_bytes
from engine.checkpoint.quantized import EIGHT_BIT
from engine.hardware.devices import before_ampere
from engine.loading.selfcheck import check_graphs, check_kernels
from engine.loading.settings import Settings
from engine.model.decoder import Decoder
from engine.runtime.graphs import GraphCapture, GraphLimits, Graphs
from engine.runtime.runner import Runner
from engine_kernels import Kernels

log = logging.getLogger("engine")


def cuda_runner(plain: Decoder, settings: Settings, token_budget: int) -> Runner:
    """The fastest runner that passes its checks. One that is slower than was asked for says why."""
    eight_bit = settings.quantize in EIGHT_BIT
    if not (settings.tune or eight_bit):  # the portable operators only emulate 8-bit matmuls, in fp32
        return Runner(plain)
    if before_ampere(plain.device) and plain.dtype == torch.bfloat16:
        reason = "this GPU only emulates bfloat16; float16 is faster"
        log.warning("The portable path is used, because %s.", reason)
        return Runner(plain, fallback=reason)
    try:
        decoder = Decoder(plain.config, plain.weights, _triton_kernels(plain, eight_bit=eight_bit))
        check_kernels(decoder, token_budget, plain.kernels)
    except Exception as error:  # a missing compiler, an unusual chip or shape, a wrong result
        return _fall_back(plain, "the Triton kernels", error)
    # A portable operator walks the tree on the host, so no graph can hold it.
    if not (settings.tune and settings.graphs) or decoder.kernels.portable:
        return Runner(decoder)
    try:
        limits = GraphLimits.within(free_bytes(decoder.device), decoder, token_budget)
        runner = Runner(decoder, Graphs(decoder, limits, GraphCapture()))
        check_graphs(runner)
    except Exception as error:  # too little memory, a wrong result
        return _fall_back(decoder, "the CUDA graphs", error)
    return runner


def _triton_kernels(plain: Decoder, *, eight_bit: bool) -> Kernels:
    from engine_kernels import cuda

    properties = torch.cuda.get_device_properties(plain.device)
    chip = cuda.Chip(properties.multi_processor_count, properties.major)
    kernels = cuda.triton_kernels(chip)
    return cuda.with_row_quantized(kernels, plain.dtype, chip) if eight_bit else kernels


def _fall_back(decoder: Decoder, part: str, error: Exception) -> Runner:
    reason = f"{part} failed with {type(error).__name__}: {str(error).strip()[:300]}"
    log.warning("THE TUNED CUDA PATH FAILED, so a slower one is used: %s", reason)
    return Runner(decoder, fallback=reason)

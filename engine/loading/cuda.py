"""Building the fast path on CUDA: Triton kernels, and then graphs of them."""

import logging

from engine.checkpoint.memory import free_bytes
from engine.loading.selfcheck import check_graphs, check_kernels
from engine.loading.settings import Settings
from engine.model.decoder import Decoder
from engine.runtime.graphs import GraphCapture, GraphLimits, Graphs
from engine.runtime.runner import Runner
from engine_kernels.cuda import Gpu
from engine_kernels.select import select_kernels

log = logging.getLogger("engine")


def cuda_runner(plain: Decoder, settings: Settings, token_budget: int) -> Runner:
    """The fastest runner that passes its checks, given a decoder that has the reference operators.

    If it is slower than was asked for, its `fallback` says why.
    """
    try:
        kernels, fallback = select_kernels(
            "cuda", plain.dtype, settings.quantize, fast=settings.tune, gpu=Gpu.of(plain.device)
        )
        if kernels.name != "triton":
            if fallback:
                log.warning("The portable path is used, because %s.", fallback)
            return Runner(plain, fallback=fallback)
        decoder = Decoder(plain.config, plain.weights, kernels)
        check_kernels(decoder, token_budget, plain.kernels)
    except Exception as error:  # a missing compiler, an unusual GPU or shape, a wrong result
        return _fall_back(plain, "the Triton kernels", error)
    # A reference operator walks the tree on the host, so no CUDA graph can capture it.
    if not (settings.tune and settings.graphs) or decoder.kernels.portable:
        return Runner(decoder)
    try:
        limits = GraphLimits.within(free_bytes(decoder.device), decoder, token_budget)
        runner = Runner(decoder, Graphs(decoder, limits, GraphCapture()))
        check_graphs(runner)
    except Exception as error:  # too little memory, a wrong result
        return _fall_back(decoder, "the CUDA graphs", error)
    return runner


def _fall_back(decoder: Decoder, part: str, error: Exception) -> Runner:
    reason = f"{part} failed with {type(error).__name__}: {str(error).strip()[:300]}"
    log.warning("THE TUNED CUDA PATH FAILED, so a slower one is used: %s", reason)
    return Runner(decoder, fallback=reason)

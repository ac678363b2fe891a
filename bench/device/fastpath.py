"""Which path an engine really takes, and whether that is its device's fast one.

An engine that falls back still gives the right answers, so no check of its answers would notice.
"""

import random
from typing import Any

import torch
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

from bench.harness.compare import engine_logits
from bench.harness.workloads import Workload
from engine import Engine
from engine.hardware.devices import before_ampere

_PROBE = Workload(30, (10, 20))
# By device: the name of its kernels, and the operators that stay in plain torch there.
_FAST = {"cuda": ("triton", set()), "cpu": ("cpu", {"normalize", "gated_norm", "apply_rope"})}
_ONEDNN_MATMULS = ("mkldnn::_linear_pointwise", "onednn::qlinear_pointwise")


def path_taken(engine: Engine, device_type: str | None = None) -> dict[str, Any]:
    """The path's name and counts, from a new request. `faults` is empty on the fast path.

    device_type: the kind of device whose fast path is expected; by default, the engine's own.
    """
    kind, info = device_type or engine.device.type, engine.info
    path: dict[str, Any] = {"name": f"{info.kernels} kernels", "kernels": info.kernels}
    faults = [info.fallback] if info.fallback else []
    kernels, portable = _FAST.get(kind, ("portable", set(info.portable)))
    if old_card := before_ampere(engine.device):  # its fast path also has no CUDA graphs
        portable = {"attend", "delta_rule"}
    if info.kernels != kernels:
        faults.append(f"it ran the {info.kernels} kernels, not the {kernels} ones")
    elif slow := [name for name in info.portable if name not in portable]:
        faults.append(f"these operators ran in plain torch: {', '.join(slow)}")
    if kind == "cuda":
        before = engine.stats()
        engine_logits(engine, *_PROBE.draw(random.Random(), engine.vocab))
        stats = engine.stats()
        passes, replayed = stats["passes"], stats["graph_passes"]
        path |= {"passes": passes, "graph_passes": replayed}
        path["name"] += " in CUDA graphs" if replayed else " without graphs"
        # A pass over very many cached tokens or states fits no graph, so a few may be launched one by one.
        missed = replayed - before["graph_passes"] < passes - before["passes"] or 2 * replayed <= passes
        if missed and not old_card:
            faults.append(f"only {replayed} of {passes} passes replayed a CUDA graph")
    elif kind == "cpu":
        matmuls = sum(event.count for event in profiled(engine, _PROBE) if event.key in _ONEDNN_MATMULS)
        path["onednn_matmuls"] = matmuls
        path["name"] += " with weights reordered for oneDNN" if matmuls else " with weights as stored"
        if not matmuls and torch.backends.mkldnn.is_available():  # torch for macOS has no oneDNN
            faults.append("no matmul ran on weights reordered for oneDNN")
    return path | {"faults": faults}


def profiled(engine: Engine, workload: Workload) -> Any:
    """The events of one request, by kernel on CUDA and by operator elsewhere."""
    request = workload.draw(random.Random(), engine.vocab)
    activity = ProfilerActivity.CUDA if engine.device.type == "cuda" else ProfilerActivity.CPU
    every_thread = _ExperimentalConfig(profile_all_threads=True)
    with profile(activities=[activity], experimental_config=every_thread) as profiler:
        engine_logits(engine, *request)
    return profiler.key_averages()

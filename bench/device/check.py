"""Check this machine's device, offline: parity with transformers, the fast path, speed, a profile."""

import argparse
import asyncio
import json
import platform
import random
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench.device.fastpath import path_taken, profiled
from bench.harness.compare import Floor, contenders, engine_logits, load_pair, race
from bench.harness.suite import closed_loop, seconds
from bench.harness.workloads import LABELS, WORKLOADS, Workload
from bench.peers.transformers import forked, whole_prompts
from engine import Engine
from engine.checkpoint.memory import free_bytes
from engine.loading.settings import Settings, lacks

TOLERANCE = 1e-3
MOE = "Qwen3.6-35B-A3B"
# Head sizes 64, 128 and 256. The fourth layer of SmolLM3 has no rope.
PARITY_SHAPES = ("SmolLM2-360M", "SmolLM3-3B", "Qwen3-0.6B", "Qwen3.5-4B", MOE)
FORMS = ("fp8", "int8", "nf4")  # timed on CUDA
HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
SUFFIXES = (1, 2, 63, 64, 65, 130)


def parity(shape: str, device: torch.device, **changes: Any) -> dict[str, Any]:
    """The first four layers of a real shape, against transformers on whole prompts."""
    on_gpu, rng = device.type == "cuda", random.Random(0)
    cut: dict[str, Any] = {"num_hidden_layers": 4, "vocab_size": 4096}
    cut |= {} if on_gpu else {"intermediate_size": 512}
    cut |= {"num_experts": 32} if shape == MOE else {}
    cut |= changes
    engine, model = load_pair(shape, str(device), "float32", **cut)
    with engine:
        states = (1, 70, 5000) if on_gpu else (1, 70)
        requests = [Workload(state, SUFFIXES).draw(rng, engine.vocab) for state in states]
        requests.append((requests[-1][0], requests[0][1]))  # resumes from the cache
        error = max((engine_logits(engine, *r) - whole_prompts(model, *r)).abs().max() for r in requests)
        result: dict[str, Any] = {"path": path_taken(engine), "fp32_logit_error": float(error)}
    faults = list(result["path"]["faults"])
    if not error < TOLERANCE:
        faults.append(f"fp32 logits are {error:.2g} from transformers'")
    if half := HALVES.get(Settings.resolve(str(device), "auto").dtype):
        result |= drift(shape, device, half, Workload(300, (20,) * (256 if on_gpu else 24)), **cut)
        faults += [f"in {half}, {fault}" for fault in result[f"{half}_path"]["faults"]]
        if not result[f"{half}_drift"] <= result[f"transformers_{half}_drift"]:
            faults.append(f"{half} drifts further from fp32 than transformers does")
    return result | {"faults": faults}


def drift(shape: str, device: torch.device, half: str, workload: Workload, **changes: Any) -> dict[str, Any]:
    """The largest change in a question's probabilities from fp32 to `half`, averaged over questions."""
    engine, model = load_pair(shape, str(device), "auto", **changes)
    with engine:
        request = workload.draw(random.Random(0), engine.vocab)
        ours, theirs = engine_logits(engine, *request), forked(model, *request)
        path = path_taken(engine)
    exact = forked(model.float(), *request).softmax(-1)
    return {f"{half}_path": path} | {
        name: float((logits.softmax(-1) - exact).abs().amax(-1).mean())
        for name, logits in ((f"{half}_drift", ours), (f"transformers_{half}_drift", theirs))
    }


def speed(shape: str, device: torch.device, rounds: dict[str, int], **options: Any) -> dict[str, Any]:
    """Time workloads beside transformers, each for its number of `rounds`, and profile them."""
    engine, model = load_pair(shape, str(device), "auto", **options)
    floor, named = Floor.measure(model), contenders(engine, model)
    result: dict[str, Any] = {"dtype": str(engine.dtype), "floor": vars(floor)}
    with engine:
        for name, count in rounds.items():
            workload = WORKLOADS[name]
            result[name] = race(f"{shape} {name}", named, workload, engine.vocab, floor, count)
            if device.type == "cuda":
                result[name]["back_to_back_ms"] = alone = back_to_back_ms(engine, workload, rounds=41)
                print(f"{shape} {name}, back to back: {alone:,.2f} ms", flush=True)
        if device.type == "cuda":
            result["64 clients"] = throughput(engine, WORKLOADS["short"], clients=64, requests=1500)
            print(shape, "64 clients:", result["64 clients"], flush=True)
        result["path"] = path_taken(engine)
        for name in rounds:  # last, because the profiler slows every later launch
            result[name]["profile"] = kernel_times(engine, WORKLOADS[name])
    return result | {"faults": result["path"]["faults"]}


def back_to_back_ms(engine: Engine, workload: Workload, rounds: int) -> float:
    """The median time with no peer in between, which leaves the host's caches warm and the GPU hot."""
    requests = (workload.draw(random.Random(), engine.vocab) for _ in range(rounds))
    return 1000 * median(seconds(engine_logits, engine, *request) for request in requests)


def throughput(engine: Engine, workload: Workload, clients: int, requests: int) -> dict[str, float]:
    """The request rate and latency of concurrent async callers."""
    drawn = (workload.draw(random.Random(), engine.vocab) for _ in range(requests))
    batches = [[state + question for question in questions] for state, questions in drawn]
    return asyncio.run(
        closed_loop(lambda prompts: engine.anext_token_logits(prompts, LABELS), batches, clients)
    )


def unavailable(device: torch.device, form: str) -> str | None:
    """Why that quantised form cannot be timed here."""
    if form == "nf4" and not find_spec("bitsandbytes"):
        return "bitsandbytes is not installed"
    return lacks(device, form)


def races(device: torch.device) -> list[tuple[str, dict[str, int], dict[str, Any]]]:
    """Shapes, the rounds of each workload, and options for `load_pair`."""
    if device.type == "cpu":
        return [(shape, {"ticket": 3, "fanout": 1}, {}) for shape in ("SmolLM2-360M", "Qwen3.5-0.8B")]
    # The peer holds its own weights, and copies its cache for each question.
    free, rounds = free_bytes(device), {"short": 9, "long": 5, "cached": 5}
    if device.type == "mps":
        return [("Qwen3.5-4B" if free > 20 << 30 else "Qwen3.5-0.8B", {"laptop": 5}, {})]
    shape = "Qwen3.5-0.8B" if (is_small := free < 60 << 30) else "Qwen3.5-4B"
    forms = [form for form in FORMS if not unavailable(device, form)]
    quantized = [(shape, {"short": 9, "long": 5}, {"quantize": form}) for form in forms]
    if is_small:
        return [(shape, rounds, {}), *quantized]
    experts = MOE, {"short": 9, "fanout": 5}, {"num_hidden_layers": 12}
    return [(shape, rounds | {"wide": 5}, {}), *quantized, experts]


def kernel_times(engine: Engine, workload: Workload) -> list[dict[str, Any]]:
    """One request's time by kernel on CUDA, and by operator on the host elsewhere."""
    on_gpu = engine.device.type == "cuda"
    if workload.same_state:  # put the state in the cache
        engine_logits(engine, *workload.draw(random.Random(), engine.vocab))
    own_time = attrgetter("self_device_time_total" if on_gpu else "self_cpu_time_total")
    events = sorted(profiled(engine, workload), key=own_time, reverse=True)[:25]
    return [{"name": event.key[:80], "calls": event.count, "ms": own_time(event) / 1000} for event in events]


def attempt(name: str, check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run one check and print its verdict. An exception is recorded as a fault, so later checks still run."""
    try:
        result = check()
    except Exception as error:
        traceback.print_exc()
        result = {"faults": [f"{type(error).__name__}: {error}"]}
    path = f" on {result['path']['name']}" if "path" in result else ""
    print(f"{name}{path}: {'; '.join(result['faults']) or 'passed'}", flush=True)
    return result | {"passed": not result["faults"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-device", description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=Path("device-report.json"))
    args = parser.parse_args()
    started, device = time.perf_counter(), Settings.resolve(args.device, "auto").device
    on_gpu = device.type == "cuda"
    report: dict[str, Any] = {
        "version": 2,
        "device": torch.cuda.get_device_name(device) if on_gpu else device.type,
        "cpu": f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads",
        "software": {"python": platform.python_version()}
        | {x: version(x) for x in ("torch", "transformers", "triton") if find_spec(x)},
        "passed": False,
        "not_run": {form: lack for form in FORMS if on_gpu and (lack := unavailable(device, form))},
        "parity": {},
        "speed": {},
    }
    for form, lack in report["not_run"].items():
        print(f"Not running {form}: {lack}.")
    try:
        for shape in PARITY_SHAPES:
            report["parity"][shape] = attempt(f"{shape} parity", partial(parity, shape, device))
        for shape, rounds, options in races(device):
            name = " ".join([shape, *(f"{option}={value}" for option, value in options.items())])
            report["speed"][name] = attempt(f"{name} speed", partial(speed, shape, device, rounds, **options))
        failed = [
            f"{name} {part}: {fault}"
            for part in ("parity", "speed")
            for name, result in report[part].items()
            for fault in result["faults"]
        ]
        report["passed"] = not failed
    finally:
        report["seconds"] = round(time.perf_counter() - started)
        args.out.write_text(json.dumps(report, indent=1) + "\n")
        print(f"Wrote {args.out}")
    if failed:
        sys.exit("\n  ".join(["Failed:", *failed]))

"""The time and the peak resident memory of loading a model on the CPU."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

from bench.harness.processes import peak_bytes
from bench.harness.shapes import SHAPES, add_model_or_shape, random_model, shape_config
from bench.harness.suite import suite_parser
from engine import Engine


def write_checkpoint(shape: str, changes: dict[str, Any], folder: str) -> None:
    """Save a shape's random weights in bf16, with any experts stacked."""
    model = random_model(shape_config(shape, **changes), "cpu", torch.bfloat16)
    model.config.save_pretrained(folder)
    save_file({name: x.data for name, x in model.named_parameters()}, Path(folder, "model.safetensors"))


def measure(model: str, dtype: str, quantize: str | None) -> str:
    import engine.loading.startup  # noqa: F401  so that the libraries' memory is not counted as the model's
    from engine.checkpoint.quantized import bitsandbytes

    bitsandbytes()
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    with Engine.load(model, device="cpu", dtype=dtype, quantize=quantize, tune=False) as loaded:
        seconds, size = time.perf_counter() - started, loaded.info.weight_bytes
    peak = peak_bytes(resource.getrusage(resource.RUSAGE_SELF)) - before
    return f"{seconds:.1f} s; weights {size / 1e9:.2f} GB; peak {peak / 1e9:.2f} GB, {peak / size:.2f}x"


def main() -> None:
    parser = suite_parser("bench.loading", __doc__)
    add_model_or_shape(parser)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quantize", nargs="+", default=["none", "nf4"])
    args = parser.parse_args()
    # A process for each step, because a process's peak never falls.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        if args.model in SHAPES:
            fresh.submit(write_checkpoint, args.model, dict(args.set), folder).result()
        for form in args.quantize:
            model, quantize = folder if args.model in SHAPES else args.model, None if form == "none" else form
            print(f"{form}: {fresh.submit(measure, model, args.dtype, quantize).result()}", flush=True)


if __name__ == "__main__":
    main()

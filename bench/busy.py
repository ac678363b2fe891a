"""A short request on the CPU beside busy processes: the default threads against a single one."""

import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from bench.harness.options import suite_parser
from bench.harness.processes import busy_processes, run_forkscore
from bench.harness.text import words
from bench.harness.timing import interleaved, medians, seconds

TimedCall = Callable[[str], float]  # from a state to the seconds that its answer took
QUESTION = "Does it destroy data?"


@cache
def _engine(model: str, threads: int | None, always_spin: bool) -> Any:
    import torch

    from engine import Engine
    from engine.hardware import native

    if threads:
        torch.set_num_threads(threads)
    if always_spin:  # the engine then leaves OpenMP's threads alone, whatever the load
        native.has_openmp = lambda: False
    return Engine.load(model, device="cpu")


def _time_answer(setting: tuple[str, int | None, bool], state: str) -> float:
    return seconds(_engine(*setting).system_one, state, {"risky": {"type": "noul", "instructions": QUESTION}})


@contextmanager
def library(model: str, threads: int | None = None, *, always_spin: bool = False) -> Iterator[TimedCall]:
    """A warmed-up engine in a process of its own, which times its own calls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def call(state: str) -> float:
            return process.submit(_time_answer, (model, threads, always_spin), state).result()

        call("Warming up.")
        yield call


def command(model: str, state: str, **variables: str) -> float:
    """The seconds that the whole of `forkscore ask` takes, loading included."""
    arguments = ["ask", "--model", model, "--device", "cpu", "--state", state, "--noul", f"risky={QUESTION}"]
    return seconds(partial(run_forkscore, arguments, **variables))


def under_load(per_core: float, call: TimedCall, state: str) -> float:
    """Time a call beside busy processes. They start anew each time, so no engine has adapted to them."""
    with busy_processes(round(per_core * len(os.sched_getaffinity(0)))):
        time.sleep(0.05)
        took = call(state)
    time.sleep(0.25)
    return took


def main() -> None:
    parser = suite_parser("bench.busy", __doc__, "model")
    parser.add_argument("--per-core", type=float, nargs="+", default=[0, 1, 4], help="busy processes a core")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ask", action="store_true", help="time the whole command, not a library call")
    args = parser.parse_args()
    rng = random.Random(0)
    with ExitStack() as stack:
        calls: dict[str, TimedCall]
        if args.ask:
            calls = {
                "one thread": partial(command, args.model, OMP_NUM_THREADS="1"),
                "default": partial(command, args.model),
            }
        else:
            calls = {
                "one thread": stack.enter_context(library(args.model, 1)),
                "default": stack.enter_context(library(args.model)),
                "always spinning": stack.enter_context(library(args.model, always_spin=True)),
            }
        for per_core in args.per_core:
            states = ([words(rng, 30)] for _ in range(args.rounds))
            times = medians(interleaved(calls, states, partial(under_load, per_core)))
            single = times["one thread"]
            cells = (f"{name} {1000 * took:,.0f} ms ({took / single:.2f}x)" for name, took in times.items())
            print(f"{per_core:g} busy a core: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()

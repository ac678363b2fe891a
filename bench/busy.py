"""A short request on the CPU beside busy processes: the default threads against a single one."""

import multiprocessing
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from bench.harness.processes import busy_processes, run_forkscore
from bench.harness.suite import interleaved, print_times, seconds, suite_parser
from bench.harness.workloads import words

TimedCall = Callable[[str], float]  # from a state to the seconds that its answer took
SETTINGS = ("one thread", "default", "always spinning")
QUESTION = "Does it destroy data?"


@cache
def _engine(model: str, setting: str) -> Any:
    import torch

    from engine import Engine
    from engine.hardware import native

    if setting == "one thread":
        torch.set_num_threads(1)
    if setting == "always spinning":  # the engine then leaves OpenMP's threads alone, whatever the load
        native.has_openmp = lambda: False
    return Engine.load(model, device="cpu")


def _time_answer(model: str, setting: str, state: str) -> float:
    questions = {"risky": {"type": "noul", "instructions": QUESTION}}
    return seconds(_engine(model, setting).system_one, state, questions)


def library(model: str, setting: str, stack: ExitStack) -> TimedCall:
    """A warmed-up engine in a process of its own, which times its own calls. `stack` stops it."""
    process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    process.submit(_time_answer, model, setting, "Warming up.").result()
    return lambda state: process.submit(_time_answer, model, setting, state).result()


def command(model: str, setting: str, state: str) -> float:
    """The seconds that the whole of `forkscore ask` takes, loading included."""
    arguments = ["ask", "--model", model, "--device", "cpu", "--state", state, "--noul", f"risky={QUESTION}"]
    variables = {"OMP_NUM_THREADS": "1"} if setting == "one thread" else {}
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
            calls = {setting: partial(command, args.model, setting) for setting in ("one thread", "default")}
        else:
            calls = {setting: library(args.model, setting, stack) for setting in SETTINGS}
        for per_core in args.per_core:
            states = ([words(rng, 30)] for _ in range(args.rounds))
            times = interleaved(calls, states, partial(under_load, per_core))
            print_times(f"{per_core:g} busy a core", times)


if __name__ == "__main__":
    main()

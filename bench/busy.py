"""A short request on the CPU beside busy processes: the default threads against a single one."""

import argparse
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection

from bench.traffic import WORDS

Call = Callable[[str], float]  # from a state to the seconds that its answer took
_QUESTION = "Does it destroy data?"


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def _answer_states(model: str, threads: int | None, watch: bool, pipe: Connection) -> None:
    import torch

    from engine import Engine, Noul
    from engine.hardware import native

    if threads:
        torch.set_num_threads(threads)
    if not watch:
        native.has_openmp = lambda: False
    with Engine.load(model, device="cpu") as engine:
        while state := pipe.recv():
            began = time.perf_counter()
            engine.system_one(state, {"risky": Noul(instructions=_QUESTION)})
            pipe.send(time.perf_counter() - began)


@contextmanager
def library(model: str, threads: int | None = None, *, watch: bool = True) -> Iterator[Call]:
    """An engine in a process of its own. watch: false leaves OpenMP's threads spinning, whatever the load."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer_states, args=(model, threads, watch, theirs), daemon=True)
    process.start()
    theirs.close()

    def call(state: str) -> float:
        ours.send(state)
        return ours.recv()

    try:
        call("Warming up.")
        yield call
    finally:
        process.kill()


def command(model: str, environment: dict[str, str], state: str) -> float:
    """The whole of `forkscore ask`, loading included."""
    arguments = ["ask", "--model", model, "--device", "cpu", "--state", state, "--noul", f"risky={_QUESTION}"]
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "engine", *arguments],
        env=os.environ | environment,
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.busy", description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--per-core", type=float, nargs="+", default=[0, 1, 4], help="busy processes a core")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--ask", action="store_true", help="time the whole command, in place of a library call"
    )
    args = parser.parse_args()
    rng = random.Random(0)
    with ExitStack() as stack:
        calls: dict[str, Call]
        if args.ask:
            calls = {
                "one thread": partial(command, args.model, {"OMP_NUM_THREADS": "1"}),
                "default": partial(command, args.model, {}),
            }
        else:
            calls = {
                "one thread": stack.enter_context(library(args.model, 1)),
                "default": stack.enter_context(library(args.model)),
                "always spinning": stack.enter_context(library(args.model, watch=False)),
            }
        for per_core in args.per_core:
            times: dict[str, list[float]] = {name: [] for name in calls}
            for _ in range(args.rounds):
                state = " ".join(rng.choices(WORDS, k=30))
                for name, call in calls.items():
                    # The load begins anew for each call, so no engine has had notice of it.
                    with busy_processes(round(per_core * len(os.sched_getaffinity(0)))):
                        time.sleep(0.05)
                        times[name].append(call(state))
                    time.sleep(0.25)
            medians = {name: statistics.median(column) for name, column in times.items()}
            single = medians["one thread"]
            cells = (f"{name} {1000 * took:,.0f} ms ({took / single:.2f}x)" for name, took in medians.items())
            print(f"{per_core:g} busy a core: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()

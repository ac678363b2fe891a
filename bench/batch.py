"""`batch`'s token rate against `system_one_many`, and its memory over many rows."""

import argparse
import json
import random
import subprocess
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.harness.options import suite_parser
from bench.harness.processes import FORKSCORE, sampled_peak
from bench.harness.text import words
from bench.harness.timing import interleaved, medians
from engine.batch.items import Input
from engine.batch.run import one_decider, run_batch
from engine.options import DEFAULT_MODEL

TEAMS = dict.fromkeys(["billing", "repairs", "sales"])
MOODS = ["calm", "cross", "furious"]
QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Does this need an answer today?"},
    "team": {"type": "choice", "instructions": "Who?", "criteria": TEAMS},
    "anger": {"type": "score", "instructions": "How upset is the writer?", "criteria": MOODS},
}
BAD_EVERY = 10


def requests(count: int, length: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for number in range(count):
        yield {"id": number, "state": words(rng, length), "questions": QUESTIONS}


def write(path: Path, rows: Iterator[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def spoiled(rows: Iterator[dict[str, Any]], context: int) -> Iterator[dict[str, Any]]:
    """The rows with bad ones among them, which alternately have no state and one that is too long."""
    for number, row in enumerate(rows):
        yield row
        if number % BAD_EVERY == 0:
            yield row | {"state": "a " * context if number // BAD_EVERY % 2 else None}


def rate(args: argparse.Namespace, folder: Path) -> None:
    from engine import Engine

    rows = partial(requests, args.rows or 2000, args.words)

    def tokens_per_second(source: Path | None) -> float:
        (out := folder / "out.jsonl").unlink(missing_ok=True)
        started = time.perf_counter()
        if source is None:
            answered = sum(1 for _ in engine.system_one_many(listed))
        else:
            tally = run_batch(Input(source), out, one_decider(lambda: nullcontext(engine), 1))
            answered = tally.rows - tally.errors
        assert answered == len(listed)
        return tokens / (time.perf_counter() - started)

    # With no cache, no round gains from the one before.
    with Engine.load(args.model, device=args.device, tune=args.tune, cache_bytes=0) as engine:
        listed = list(rows())
        tokens = sum(reply.usage.input_tokens for reply in engine.system_one_many(listed))  # also warms up
        sources = {
            "system_one_many": None,
            "batch": write(folder / "clean.jsonl", rows()),
            "batch, with bad rows": write(folder / "spoiled.jsonl", spoiled(rows(), engine.context)),
        }
        rates = medians(interleaved(sources, [()] * args.rounds, tokens_per_second))
        print(f"{engine.name}, {engine.device}, {engine.dtype}: {len(listed):,} rows, {tokens:,} tokens")
    for name, median in rates.items():
        print(f"{name:22}{median:10,.0f} tokens/s{median / rates['system_one_many']:8.1%}")


def memory(args: argparse.Namespace, folder: Path) -> None:
    """The whole command's peak resident memory, sampled."""
    most = args.rows or 200_000
    for count in (most // 100, most // 10, most):
        source = write(folder / "in.jsonl", requests(count, args.words))
        command = [*FORKSCORE, "batch", source, "--out", folder / f"{count}.jsonl"]
        options = ["--model", args.model, "--device", args.device, "--tune" if args.tune else "--no-tune"]
        process = subprocess.Popen([*map(str, command), *options])
        peak = sampled_peak(process.pid, lambda: process.poll() is not None, interval=0.05)  # noqa: B023
        assert process.returncode == 0
        print(f"{count:10,} rows{peak / 2**20:8.0f} MiB")


def main() -> None:
    parser = suite_parser("bench.batch", __doc__, "--device", "--rounds", "--tune")
    parser.add_argument("measure", choices=["rate", "memory"])
    parser.add_argument("--model", help=f"default: {DEFAULT_MODEL} for rate, null for memory")
    parser.add_argument("--rows", type=int, help="default: 2,000 for rate, 200,000 for memory")
    parser.add_argument("--words", type=int, default=100, help="in each state")
    args = parser.parse_args()
    measure, model = (rate, DEFAULT_MODEL) if args.measure == "rate" else (memory, "null")
    args.model = args.model or model
    with TemporaryDirectory() as folder:
        measure(args, Path(folder))


if __name__ == "__main__":
    main()

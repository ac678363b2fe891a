"""`batch` against `system_one_many` on the same requests, and its memory over many rows.

python -m bench.batch rate --model MODEL
python -m bench.batch memory
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from engine.batch.items import Input
from engine.batch.run import one_decider, run_batch
from engine.options import DEFAULT_MODEL

QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Does this need an answer today?"},
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": dict.fromkeys(["billing", "repairs", "sales"]),
    },
    "anger": {
        "type": "score",
        "instructions": "How upset is the writer?",
        "criteria": ["calm", "cross", "furious"],
    },
}
WORDS = [
    "the",
    "order",
    "late",
    "refund",
    "water",
    "broken",
    "please",
    "invoice",
    "again",
    "today",
    "not",
    "my",
]
BAD_EVERY = 10


def requests(count: int, words: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for number in range(count):
        yield {"id": number, "state": " ".join(rng.choices(WORDS, k=words)), "questions": QUESTIONS}


def write(path: Path, rows: Iterator[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def spoiled(rows: Iterator[dict[str, Any]], context: int) -> Iterator[dict[str, Any]]:
    """Adds bad rows: by turns with no state, and with one that is too long."""
    for number, row in enumerate(rows):
        yield row
        if number % BAD_EVERY == 0:
            yield row | {"state": "a " * context if number // BAD_EVERY % 2 else None}


def rate(given: argparse.Namespace, folder: Path) -> None:
    from engine import Engine

    rows = partial(requests, given.rows or 2000, given.words)
    # With no cache, no round gains from the one before.
    with Engine.load(given.model, device=given.device, tune=given.tune, cache_bytes=0) as engine:
        listed = list(rows())
        tokens = sum(reply.usage.input_tokens for reply in engine.system_one_many(listed))  # also warms up
        sources = {
            "system_one_many": None,
            "batch": write(folder / "clean.jsonl", rows()),
            "batch, with bad rows": write(folder / "spoiled.jsonl", spoiled(rows(), engine.context)),
        }
        rates: dict[str, list[float]] = {name: [] for name in sources}
        for _ in range(given.rounds):
            for name, source in sources.items():
                (out := folder / "out.jsonl").unlink(missing_ok=True)
                started = time.perf_counter()
                if source is None:
                    answered = sum(1 for _ in engine.system_one_many(listed))
                else:
                    tally = run_batch(Input(source), out, one_decider(lambda: nullcontext(engine), 1))
                    answered = tally.rows - tally.errors
                rates[name].append(tokens / (time.perf_counter() - started))
                assert answered == len(listed)
        print(f"{engine.name}, {engine.device}, {engine.dtype}: {len(listed):,} rows, {tokens:,} tokens")
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, median in medians.items():
        print(f"{name:22}{median:10,.0f} tokens/s{median / medians['system_one_many']:8.1%}")


def memory(given: argparse.Namespace, folder: Path) -> None:
    """The whole command's peak resident memory, sampled."""
    most = given.rows or 200_000
    for count in (most // 100, most // 10, most):
        source = write(folder / "in.jsonl", requests(count, given.words))
        command = [sys.executable, "-m", "engine", "batch", source, "--out", folder / f"{count}.jsonl"]
        options = ["--model", given.model, "--device", given.device, "--tune" if given.tune else "--no-tune"]
        process, peak = subprocess.Popen([*map(str, command), *options]), 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.05)
        assert process.returncode == 0
        print(f"{count:10,} rows{peak / 2**20:8.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["rate", "memory"])
    parser.add_argument("--model", help=f"default: {DEFAULT_MODEL} for rate, null for memory")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", type=int, help="default: 2,000 for rate, 200,000 for memory")
    parser.add_argument("--words", type=int, default=100, help="in each state")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    measure, model = (rate, DEFAULT_MODEL) if given.measure == "rate" else (memory, "null")
    given.model = given.model or model
    with TemporaryDirectory() as folder:
        measure(given, Path(folder))


if __name__ == "__main__":
    main()

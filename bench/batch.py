"""`batch`'s token rate against `system_one_many`, and its memory over many rows."""

import json
import random
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from bench.harness.processes import FORKSCORE, command_cost
from bench.harness.suite import interleaved, suite_parser
from bench.harness.workloads import words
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


def write(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def spoiled(rows: Iterable[dict[str, Any]], context: int) -> Iterator[dict[str, Any]]:
    """The rows with bad ones among them, which alternately have no state and one that is too long."""
    for number, row in enumerate(rows):
        yield row
        if number % BAD_EVERY == 0:
            yield row | {"state": "a " * context if number // BAD_EVERY % 2 else None}


def rate(model: str, device: str, rows: list[dict[str, Any]], rounds: int, folder: Path) -> None:
    """The rate of each way to answer the same rows. With no cache, no round gains from the last."""
    from engine import Engine

    def batch(source: Path, number: int) -> None:
        out = source.with_suffix(f".{number}.jsonl")
        tally = run_batch(Input(source), out, one_decider(lambda: nullcontext(engine), 1))
        assert tally.rows - tally.errors == len(rows)

    with Engine.load(model, device=device, cache_bytes=0) as engine:
        tokens = sum(reply.usage.input_tokens for reply in engine.system_one_many(rows))  # also warms up
        calls = {
            "system_one_many": lambda _: list(engine.system_one_many(rows)),
            "batch": partial(batch, write(folder / "clean.jsonl", rows)),
            "batch, bad rows": partial(batch, write(folder / "bad.jsonl", spoiled(rows, engine.context))),
        }
        times = interleaved(calls, ([number] for number in range(rounds)))
        print(f"{engine.name}, {engine.device}, {engine.dtype}: {len(rows):,} rows, {tokens:,} tokens")
    rates = {name: tokens / median(samples) for name, samples in times.items()}
    for name, each in rates.items():
        print(f"{name}: {each:,.0f} tokens/s, {each / rates['system_one_many']:.1%}")


def memory(model: str, device: str, most: int, length: int, folder: Path) -> None:
    """The whole command's peak resident memory, as the rows grow a hundredfold."""
    for count in (most // 100, most // 10, most):
        source = write(folder / "in.jsonl", requests(count, length))
        options = ["--out", folder / f"{count}.jsonl", "--model", model, "--device", device]
        print(f"{count:,} rows: {command_cost([*FORKSCORE, 'batch', source, *options])}")


def main() -> None:
    parser = suite_parser("bench.batch", __doc__, "--device", "--rounds")
    parser.add_argument("measure", choices=["rate", "memory"])
    parser.add_argument("--model", help=f"default: {DEFAULT_MODEL} for rate, null for memory")
    parser.add_argument("--rows", type=int, help="default: 2,000 for rate, 200,000 for memory")
    parser.add_argument("--words", type=int, default=100, help="in each state")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        if args.measure == "rate":
            rows = list(requests(args.rows or 2000, args.words))
            rate(args.model or DEFAULT_MODEL, args.device, rows, args.rounds, Path(folder))
        else:
            memory(args.model or "null", args.device, args.rows or 200_000, args.words, Path(folder))


if __name__ == "__main__":
    main()

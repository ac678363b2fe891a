"""Accuracy on held-out cases: zero-shot, calibrated, and with transformers' prompt.

A finished part stays in the work folder and a stopped one resumes, so run it again to go on. Processes
that are given different files or parts can share the folder. The table shows whatever is finished.
"""

import argparse
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from bench.harness.options import suite_parser
from engine import Engine
from engine.datafiles.output import write_output
from engine.digest import digest
from engine.evaluation.cases import Case, Scored, read_cases, rows_of
from engine.evaluation.fitting import calibrated, fit
from engine.evaluation.metrics import accuracy, ece, log_loss
from engine.evaluation.run import requests_of, run_cases
from engine.schema import Setup
from engine.schema.prompt_choices import DEFAULT_CHOICES
from engine.tokens import TokenTree

PARTS = ["held-out", "pipeline", "fit"]
METRICS = {"accuracy": accuracy, "log loss": log_loss, "ECE": ece}
RUNS = ["zero-shot", "calibrated", "pipeline"]
COLUMNS = ["answers", *(name for run in RUNS for name in [run, *list(METRICS)[1:]]), "tokens/q"]
DECIMALS = [0, *[3] * len(RUNS) * len(METRICS), 1]


class PartResult(BaseModel):
    """What a finished part stores."""

    rows: list[Scored]
    setup: Setup | None
    tokens: float  # per question, beyond the state


@dataclass(frozen=True)
class CaseSubset:
    """The cases of one set that one part asks, and the file that keeps the result."""

    cases: list[Case]
    path: Path

    def read(self) -> PartResult | None:
        return PartResult.model_validate_json(self.path.read_bytes()) if self.path.exists() else None

    def run(self, engine: Engine) -> None:
        print(f"{self.path.name}: {len(self.cases)} cases", flush=True)
        answers = run_cases(engine, self.cases)
        rows, prompts = rows_of(answers), map(engine.prompter.encode, requests_of(self.cases))
        tokens = sum(TokenTree(prompt.suffixes).tokens for prompt in prompts) / len(rows)
        result = PartResult(rows=rows, setup=answers[0].setup, tokens=tokens)
        write_output(self.path, result.model_dump_json(), replaces=lambda _: True)


def load(args: argparse.Namespace, part: str) -> Engine:
    """The engine for a part. An empty decision.json gives the same tokens as transformers' pipeline."""
    template = None
    if part == "pipeline":
        (template := args.work / "decision.json").write_text("{}", "utf-8")
    return Engine.load(args.model, dtype=args.dtype, template=template)


def split(file: Path, args: argparse.Namespace) -> dict[str, CaseSubset]:
    """A set's parts. Each file name has a digest of the cases and of all that affects the answers."""
    cases = read_cases(file)
    random.Random(0).shuffle(cases)
    held_out = cases[args.fit :][: args.held_out]
    if not held_out:
        raise SystemExit(f"{file} has {len(cases)} cases, and the fit takes them all")
    parts = {}
    for name, own in zip(PARTS, [held_out, held_out, cases[: args.fit]], strict=True):
        asked = [[case.request and case.request.model_dump(mode="json"), case.gold] for case in own]
        key = digest([args.model, args.dtype, name != "pipeline" and DEFAULT_CHOICES.model_dump(), asked])
        parts[name] = CaseSubset(own, args.work / f"{file.stem}.{name}.{key[-12:]}.json")
    return parts


def measure(parts: Mapping[str, CaseSubset]) -> list[float | None]:
    """A row of COLUMNS."""
    ours, theirs, fitting = (parts[name].read() for name in PARTS)
    after = None
    if ours and fitting and fitting.setup:
        calibration = fit(fitting.rows, fitting.setup, across_wordings=True).calibration
        after = calibrated(ours.rows, calibration)
    row: list[float | None] = [len(ours.rows) if ours else None]
    for rows in (ours and ours.rows, after, theirs and theirs.rows):
        row += [float(metric(rows)) if rows else None for metric in METRICS.values()]
    return [*row, ours.tokens if ours else None]


def print_table(rows: Mapping[str, list[float | None]]) -> None:
    columns = list(zip(*rows.values(), strict=True))
    mean = [None if None in column else fmean(column) for column in columns]
    width = max(map(len, [*rows, "mean"]))
    print(" " * width + "".join(f"{name:>12}" for name in COLUMNS))
    for name, row in [*rows.items(), ("mean", mean)]:
        cells = ("-" if x is None else f"{x:.{places}f}" for x, places in zip(row, DECIMALS, strict=True))
        print(name.ljust(width) + "".join(f"{cell:>12}" for cell in cells))


def main() -> None:
    parser = suite_parser("bench.accuracy", __doc__, "model", "--dtype")
    parser.add_argument("files", type=Path, nargs="+", help="labelled cases, one set a file")
    parser.add_argument("--work", type=Path, required=True, help="the folder for finished parts")
    parser.add_argument("--fit", type=int, default=150, help="cases of each shuffled set to calibrate on")
    parser.add_argument("--held-out", type=int, help="the most of the other cases to score")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, only print")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    sets = {file.stem: split(file, args) for file in args.files}

    for name in args.parts:
        if unfinished := [parts[name] for parts in sets.values() if not parts[name].path.exists()]:
            with load(args, name) as engine:
                for part in unfinished:
                    if not part.path.exists():  # another process may have finished it meanwhile
                        part.run(engine)
    print_table({name: measure(parts) for name, parts in sets.items()})


if __name__ == "__main__":
    main()

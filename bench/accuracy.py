"""Accuracy on held-out cases: zero-shot, calibrated, and with transformers' prompt.

A finished part stays in the work folder and a stopped one resumes, so run it again to go on.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from bench.harness.suite import print_table, suite_parser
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

FIT_CASES = 150  # of each shuffled set, to calibrate on; the others are held out
METRICS = {"accuracy": accuracy, "log loss": log_loss, "ECE": ece}
RUNS = ["zero-shot", "calibrated", "pipeline"]


class PartResult(BaseModel):
    """What a finished part stores."""

    rows: list[Scored]
    setup: Setup
    tokens: float  # per question, beyond the state


def run_part(args: argparse.Namespace, file: Path, part: str, cases: list[Case]) -> PartResult:
    """A part's answers, kept in a file named by a digest of the cases and of all else that affects them."""
    asked = [[case.request and case.request.model_dump(mode="json"), case.gold] for case in cases]
    key = digest([args.model, args.dtype, part != "pipeline" and DEFAULT_CHOICES.model_dump(), asked])
    path = args.work / f"{file.stem}.{part}.{key[-12:]}.json"
    if not path.exists():
        print(f"{path.name}: {len(cases)} cases", flush=True)
        template = None
        if part == "pipeline":  # an empty decision.json gives the same tokens as transformers' pipeline
            (template := args.work / "decision.json").write_text("{}", "utf-8")
        with Engine.load(args.model, dtype=args.dtype, template=template) as engine:
            rows, prompts = rows_of(run_cases(engine, cases)), map(engine.prompter.encode, requests_of(cases))
            tokens = sum(TokenTree(prompt.suffixes).tokens for prompt in prompts) / len(rows)
            result = PartResult(rows=rows, setup=engine.setup, tokens=tokens)
        write_output(path, result.model_dump_json(), replaces=lambda _: True)
    return PartResult.model_validate_json(path.read_bytes())


def measure(args: argparse.Namespace, file: Path) -> list[float]:
    """One set's count of answers, its tokens a question, and each metric of each of `RUNS`."""
    cases = read_cases(file)
    random.Random(0).shuffle(cases)
    if not (held_out := cases[FIT_CASES:]):
        raise SystemExit(f"{file} has {len(cases)} cases, and the fit takes them all")
    ours = run_part(args, file, "held-out", held_out)
    theirs = run_part(args, file, "pipeline", held_out)
    fitting = run_part(args, file, "fit", cases[:FIT_CASES])
    calibration = fit(fitting.rows, fitting.setup, across_wordings=True).calibration
    runs = ours.rows, calibrated(ours.rows, calibration), theirs.rows
    return [len(ours.rows), ours.tokens, *(metric(rows) for rows in runs for metric in METRICS.values())]


def main() -> None:
    parser = suite_parser("bench.accuracy", __doc__, "model", "--dtype")
    parser.add_argument("files", type=Path, nargs="+", help="labelled cases, one set a file")
    parser.add_argument("--work", type=Path, required=True, help="the folder for finished parts")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    rows = {file.stem: measure(args, file) for file in args.files}
    rows["mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
    head = ["Set", "Answers", "Tokens a question", *(f"{run} {name}" for run in RUNS for name in METRICS)]
    print_table(head, ([name, *(f"{round(figure, 3):g}" for figure in row)] for name, row in rows.items()))


if __name__ == "__main__":
    main()

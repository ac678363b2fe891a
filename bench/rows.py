"""How the time and memory of eval, calibrate, replay and label grow with their rows.

Each command runs once at each size, as a process of its own, on generated files. No model is loaded: the
decider is `null`, or where probabilities must vary, a stand-in that draws them from the state.
"""

import csv
import json
import random
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench.harness.processes import ROOT, CommandCost, command_cost
from bench.harness.suite import print_table, suite_parser
from bench.harness.workloads import words
from engine.cli import main as forkscore
from engine.deciders.decider import AnyRequest
from engine.deciders.null import NullDecider
from engine.readout import answer_from, softmax
from engine.receipts.records import Receipts
from engine.schema import Response, Setup, Usage, option_keys, parse_request

MANY_OPTIONS = 50
USUAL = json.loads((ROOT / "examples" / "questions.json").read_text())
SETUP = Setup(revision="drawn", precision="float64", prompt="none")
SHAPES = {
    "usual": "a noul, a choice of 4 and a score of 3",
    "varied": "the same, worded differently in every row",
    "wide": f"one choice of {MANY_OPTIONS}",
}
# "drawn" stands for --model null with the stand-in's answers.
COMMANDS = {
    "eval-jsonl": "eval cases.jsonl --model null",
    "eval-csv": "eval cases.csv --questions questions.json --model null --html report.html",
    "eval-receipts": "eval labelled.jsonl --html report.html",
    "calibrate-csv": "calibrate cases.csv --questions questions.json --model drawn",
    "calibrate-receipts": "calibrate labelled.jsonl --across-wordings",
    "replay-null": "replay labelled.jsonl --model null",
    "replay-drawn": "replay labelled.jsonl --model drawn --gold --reference-price 1 --json",
    "label": "label copy.jsonl --from outcomes.csv",
}


def drawn(request: AnyRequest) -> Response:
    """The stand-in decider: random answers, seeded by the state."""
    parsed = parse_request(request)
    rng = random.Random(str(parsed.state))
    answers = {
        name: answer_from(question, softmax([rng.gauss(0, 3) for _ in option_keys(question)]))
        for name, question in parsed.questions.items()
    }
    return Response(model="drawn", usage=Usage(input_tokens=0), answers=answers, x_setup=SETUP)


def questions_of(shape: str, row: int) -> dict[str, Any]:
    if shape == "wide":
        topics = dict.fromkeys(f"topic {at}" for at in range(MANY_OPTIONS))
        return {"topic": {"type": "choice", "instructions": "What is it about?", "criteria": topics}}
    suffix = f" (ticket {row})" if shape == "varied" else ""
    return {name: asked | {"instructions": asked["instructions"] + suffix} for name, asked in USUAL.items()}


def write_files(folder: Path, shape: str, rows: int) -> None:
    """Write every input. Labels are drawn from the stand-in's flattened answers, so it is overconfident."""
    rng, names = random.Random(0), list(questions_of(shape, 0))
    (folder / "questions.json").write_text(json.dumps(questions_of(shape, 0)))
    receipts = Receipts(folder / "receipts.jsonl", keep_state=True)
    with ExitStack() as stack:
        lines, table, outcomes = (
            stack.enter_context((folder / name).open("w", newline=""))
            for name in ("cases.jsonl", "cases.csv", "outcomes.csv")
        )
        csv.writer(table).writerow(["id", "state", *names])
        csv.writer(outcomes).writerow(["id", "question", "label"])
        for row in range(rows):
            state, questions = f"{words(rng, 30)} #{row}", questions_of(shape, row)
            reply, gold = drawn({"state": state, "questions": questions}).model_dump(mode="json"), {}
            for name, answer in reply["answers"].items():
                shares = answer.get("probabilities") or {"yes": answer["noul"], "no": 1 - answer["noul"]}
                [gold[name]] = rng.choices(list(shares), [share**0.7 for share in shares.values()])
            receipt = receipts.write(state, questions, reply, decider="drawn", seconds=rng.random())
            print(json.dumps({"id": row, "state": state, "questions": questions, "gold": gold}), file=lines)
            csv.writer(table).writerow([row, state, *gold.values()])
            csv.writer(outcomes).writerows((receipt, *label) for label in gold.items())
    shutil.copy(folder / "receipts.jsonl", folder / "labelled.jsonl")
    run(folder, "label labelled.jsonl --from outcomes.csv")


def run(folder: Path, command: str) -> CommandCost:
    """Run one of `COMMANDS` on the files in a folder."""
    if "copy.jsonl" in command:
        shutil.copy(folder / "receipts.jsonl", folder / "copy.jsonl")
    program = ["-m", "bench.rows", "forkscore"] if "drawn" in command else ["-m", "engine"]
    arguments = [sys.executable, *program, *command.replace("drawn", "null").split()]
    return command_cost(arguments, folder, XDG_CACHE_HOME=str(folder / "cache"))


def main() -> None:
    parser = suite_parser("bench.rows", __doc__)
    parser.add_argument("--shape", choices=SHAPES, default="usual", help=f"a row's questions: {SHAPES}")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), args.shape, rows)
            costs = ([name, str(run(Path(folder), command))] for name, command in COMMANDS.items())
            print_table([f"{rows:,} rows", "Cost"], costs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["forkscore"]:
        del sys.argv[1]
        with patch.object(NullDecider, "answer", staticmethod(drawn)):
            forkscore()
    else:
        main()

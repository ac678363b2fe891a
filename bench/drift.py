"""Quantisation's drift: each question's largest change in probability from fp32."""

import random
from pathlib import Path
from unittest.mock import patch

import numpy as np

from bench.harness.suite import suite_parser
from engine import Engine
from engine.evaluation.cases import read_cases, rows_of
from engine.evaluation.run import run_cases


def main() -> None:
    parser = suite_parser("bench.drift", __doc__, "model")
    parser.add_argument("file", type=Path, help="cases, of which a seeded sample is asked")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--dtype", default="auto", help="of the quantised model")
    parser.add_argument("--quantize", nargs="+", default=["int8", "fp8", "nf4"])
    args = parser.parse_args()
    cases = read_cases(args.file)
    random.Random(0).shuffle(cases)

    def probabilities(dtype: str, quantize: str | None) -> list[np.ndarray]:
        with (
            patch("engine.loading.settings.lacks", return_value=None),  # the portable operators run any form
            Engine.load(args.model, dtype=dtype, quantize=quantize, tune=False) as engine,
        ):
            return [np.array(row.probabilities) for row in rows_of(run_cases(engine, cases[-args.count :]))]

    exact = probabilities("float32", None)
    for form in args.quantize:
        pairs = zip(probabilities(args.dtype, form), exact, strict=True)
        changes = [abs(quantized - unquantized).max() for quantized, unquantized in pairs]
        print(f"{form}: mean {np.mean(changes):.3f}, worst {max(changes):.3f}, over {len(changes)} questions")


if __name__ == "__main__":
    main()

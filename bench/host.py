"""The host's share of a request: validation, prompt, planning, tables and readout.

The forward pass is replaced by one that takes no time, so this needs no GPU.
"""

import random
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch

from bench.harness.compare import engine_on
from bench.harness.shapes import TOKENIZER, random_model, shape_config, shrunk
from bench.harness.suite import print_times, seconds, suite_parser
from bench.harness.workloads import noul_request, words
from engine.runtime.branch import Branch, Saved
from engine.runtime.job import Job
from engine.runtime.plan import Pass
from engine.runtime.runner import LaunchedPass, Runner
from engine_kernels.layout import Capacity, tabulate

_KEYS = torch.zeros(1, 1, 1, 1)


def launch(
    _: Runner, plan: Pass, ends: Mapping[Job, list[Branch]]
) -> tuple[LaunchedPass, dict[Branch, Saved]]:
    """Stands in for `Runner.launch`: builds the pass's tables, and returns zeros as its logits."""
    tabulate(plan.runs, plan.tokens, list(plan.answers.values()), Capacity(len(plan.tokens), len(plan.runs)))
    logits = [(branches, torch.zeros(len(branches), len(job.token_ids))) for job, branches in ends.items()]
    return LaunchedPass(ends, logits), dict.fromkeys(plan.kept, (_KEYS, (_KEYS, _KEYS)))


def short(rng: random.Random, *, new_questions: bool) -> Iterator[dict[str, Any]]:
    questions = noul_request(rng)["questions"]
    while True:
        yield noul_request(rng) | ({} if new_questions else {"questions": questions})


def conversation(rng: random.Random) -> Iterator[dict[str, Any]]:
    """About 8,000 tokens, and one more message each time."""
    questions = noul_request(rng)["questions"]
    while True:
        messages = [{"role": "user", "content": words(rng, 50)} for _ in range(120)]
        for _ in range(20):
            messages = [*messages, {"role": "user", "content": words(rng, 50)}]
            yield {"state": {"messages": messages}, "questions": questions}


def main() -> None:
    suite_parser("bench.host", __doc__).parse_args()
    torch.set_num_threads(1)  # starting OpenMP's team belongs to the pass, which is left out
    config = shape_config("Qwen3.5-4B", **shrunk("Qwen3.5-4B", max_position_embeddings=32768))
    model = random_model(config, "cpu", torch.float32)
    for orders in (1, None):
        traffic = {
            "short, questions seen before": short(random.Random(0), new_questions=False),
            "short, new questions": short(random.Random(0), new_questions=True),
            "conversation": conversation(random.Random(0)),
        }
        with (
            patch.object(Runner, "launch", launch),
            engine_on(model, TOKENIZER, device="cpu", orders=orders, token_budget=4096) as engine,
        ):
            times = {
                name: [seconds(engine.answer, request) for request in islice(requests, 300)]
                for name, requests in traffic.items()
            }
        print_times(f"orders={orders or 'default'}", times)


if __name__ == "__main__":
    main()

"""Accuracy on the same messages with catch-all options and awkwardly spelt keys."""

import math
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.harness.suite import print_table, suite_parser
from engine import Choice, Engine

CATCH_ALLS = ("none of the above", "other")


def variants(domain: dict[str, Any]) -> Iterator[tuple[str, str, Choice, str]]:
    """Each way to ask about each message: its name, the message, the question and the right answer."""
    topics = {key: topic for key, topic in domain.items() if isinstance(topic, dict)}
    keys, meanings = list(topics), [topic["means"] for topic in topics.values()]
    choices: dict[str, dict[str, str | None]] = {
        "plain keys": dict.fromkeys(keys),
        "capitalised keys": dict.fromkeys(map(str.capitalize, keys)),
        "keys A, B, C": dict(zip("ABC", meanings, strict=True)),
        "a decoy key": dict.fromkeys([*keys, domain["decoy"]]),
        **{f"in scope, with {name!r}": dict.fromkeys([*keys, name]) for name in CATCH_ALLS},
    }
    for at, topic in enumerate(topics.values()):
        for number, message in enumerate(topic["messages"]):
            for kind, criteria in choices.items():
                question = Choice(instructions=domain["instructions"], criteria=criteria)
                yield kind, message, question, list(criteria)[at]
            is_false = number % 2  # every other message is asked about a topic that is not its own
            asked = f"Is this message about {meanings[at - is_false]}?"
            for sides in ("yes", "no"), ("true", "false"):
                question = Choice(instructions=asked, criteria=dict.fromkeys(sides))
                yield f"keys {', '.join(sides)}", message, question, sides[is_false]
    for message in domain["off_topic"]:
        for name in CATCH_ALLS:
            question = Choice(instructions=domain["instructions"], criteria=dict.fromkeys([*keys, name]))
            yield f"off topic, with {name!r}", message, question, name


def main() -> None:
    parser = suite_parser("bench.awkward_keys", __doc__, "model")
    parser.add_argument("--part", choices=["held-out", "choosing"], default="held-out")
    args = parser.parse_args()
    domains = tomllib.loads(Path(__file__).with_name("awkward_keys.toml").read_text("utf-8")).values()
    asked = [variant for domain in domains if domain["part"] == args.part for variant in variants(domain)]
    requests = ({"state": message, "questions": {"q": question}} for _, message, question, _ in asked)
    right, losses = Counter[str](), defaultdict(list)
    with Engine.load(args.model) as engine:
        for (kind, _, _, gold), reply in zip(asked, engine.system_one_many(requests), strict=True):
            right[kind] += reply.choices["q"].choice == gold
            losses[kind].append(-math.log(reply.choices["q"].probabilities[gold]))
    rows = ([kind, f"{right[kind]} of {len(each)}", f"{fmean(each):.2f}"] for kind, each in losses.items())
    print_table(["Options", "Right", "Log loss"], rows)


if __name__ == "__main__":
    main()

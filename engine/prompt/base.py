"""What every way of writing prompts gives the engine."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from engine.digest import digest
from engine.prompt.raw import RawPrompter
from engine.readout.answers import Correction
from engine.schema import Request


@dataclass(frozen=True, slots=True)
class Prompt:
    """The logits of `labels[i]` after `prefix + suffixes[i]` are one reading of a question."""

    prefix: list[int]
    suffixes: list[list[int]]  # none is empty
    labels: list[list[int]]  # in the order of the question's own options, however the suffix lists them
    suffix_counts: list[int]  # per question, how many consecutive suffixes are its own
    corrections: list[Correction]  # per question
    cache_points: list[
        int
    ]  # rising lengths of `prefix` that a later request is likely to share and then leave


class PromptWriter(Protocol):
    """Writes prompts for one model. Safe from many threads."""

    version: str  # changes with anything that changes the prompts or the way they are read
    preamble: int  # the tokens that every prompt starts with
    raw: RawPrompter

    def encode(self, request: Request, max_tokens: int = ..., *, scope: str = "") -> Prompt:
        """Raises TooLongError as soon as a prompt is over the context, or the tree over `max_tokens`.

        Calls in different scopes share no remembered text.
        """

    def decode(self, ids: Sequence[int]) -> str:
        """The text the model reads, control tokens included."""


def full_version(name: str, tokens: object) -> str:
    """A prompt's name, and a hash of all else that decides its tokens."""
    return f"{name}/{digest(tokens)[:12]}"


def version_name(version: str) -> str:
    """The version without that hash."""
    return re.sub(r"/[0-9a-f]{12}$", "", version)

"""What the built-in prompt and a checkpoint's own prompt have in common."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from engine.digest import digest
from engine.errors import TooLongError
from engine.options import MAX_REQUEST_TOKENS
from engine.prompt.raw import RawPrompter
from engine.prompt.state import opening
from engine.prompt.tokenizing.encoder import SUSPECT_BYTES_PER_TOKEN, TextEncoder, memo_scope
from engine.prompt.tokenizing.escaping import Escaper
from engine.readout.answers import Correction
from engine.schema import Request
from engine.tokens import TokenTree, shared_length


@dataclass(frozen=True, slots=True)
class Prompt:
    """A tokenised request. Row `i` of its logits is those of `labels[i]` after `prefix + suffixes[i]`."""

    prefix: list[int]
    suffixes: list[list[int]]  # none is empty
    labels: list[list[int]]  # in the order of the question's own options, however the suffix lists them
    suffix_counts: list[int]  # per question, how many consecutive suffixes are its own
    corrections: list[Correction]  # per question
    cache_points: list[int]  # rising lengths of `prefix` at which a later request is likely to diverge


class PromptBuilder:
    """Collects a request's prompts, and checks the limits as each is added.

    The prefix is the longest that all their stems share.
    """

    def __init__(self, context: int, max_tokens: int) -> None:
        self.prefix: list[int] = []
        self._context, self._max_tokens = context, max_tokens
        self._suffixes: list[list[int]] = []
        self._labels: list[list[int]] = []
        self._counts: dict[str, int] = defaultdict(int)  # by question id
        self._upper_bound = 0  # on the request's distinct tokens
        self._tree, self._in_tree = TokenTree([]), 0  # of the first `_in_tree` suffixes

    def add(self, name: str, stem: list[int], rest: list[int], label_rows: list[list[int]]) -> None:
        """Add the prompt `stem + rest` for question `name`. Each label row gives one row of logits."""
        length = len(stem) + len(rest)
        if length > self._context:
            raise TooLongError(
                f"The state and question {name!r} take {length:,} tokens ({len(stem):,} + {len(rest):,}), "
                f"and the model's context is {self._context:,}."
            )
        suffix = rest if stem is self.prefix and rest else self._fork(stem, rest)
        rows = len(label_rows)
        self._suffixes += [suffix] * rows  # they become one leaf of the tree
        self._labels += map(list, label_rows)
        self._counts[name] += rows
        self._upper_bound += len(suffix)
        if self._upper_bound > self._max_tokens:
            self._count_exactly()

    def build(self, corrections: list[Correction], cache_points: list[int]) -> Prompt:
        counts = list(self._counts.values())
        return Prompt(self.prefix, self._suffixes, self._labels, counts, corrections, cache_points)

    def _fork(self, stem: list[int], rest: list[int]) -> list[int]:
        """Shorten the prefix to what it shares with `stem`, and return the prompt's non-empty remainder."""
        known = self.prefix if self._suffixes else stem
        shared = min(shared_length(known, stem), len(stem) + len(rest) - 1)
        if shared < len(known) or not self._suffixes:
            self.prefix = known if shared == len(known) else known[:shared]
            self._suffixes = [known[shared:] + suffix for suffix in self._suffixes]
            self._upper_bound = shared + sum(map(len, self._suffixes))
            self._tree, self._in_tree = TokenTree([]), 0
        return stem[shared:] + rest

    def _count_exactly(self) -> None:
        """Discount what the suffixes share. This is slower than adding their lengths, and rarely needed."""
        for suffix in self._suffixes[self._in_tree :]:
            self._tree.insert(suffix)
        self._in_tree = len(self._suffixes)
        self._upper_bound = len(self.prefix) + self._tree.tokens
        if self._upper_bound > self._max_tokens:
            raise TooLongError(f"The request has more distinct tokens than the limit, {self._max_tokens:,}.")


class PromptWriter(ABC):
    """Turns requests into token ids for one model. Thread-safe."""

    version: str  # changes with anything that changes the prompts or the way they are read
    preamble: int  # the number of tokens that every prompt starts with

    def __init__(self, escaper: Escaper, context: int) -> None:
        self.context = context
        self._encoder = TextEncoder(escaper, context)
        self.raw = RawPrompter(self._encoder)

    def encode(self, request: Request, max_tokens: int = MAX_REQUEST_TOKENS, *, scope: str = "") -> Prompt:
        """Tokenise a request. Calls in different scopes share no memoised text.

        Raises TooLongError as soon as one prompt is over the context, or the tree is over `max_tokens`.
        """
        with memo_scope(scope):
            # Serialising a huge state takes several copies of it, and its opening is usually proof enough.
            start = opening(request.state, 2 * SUSPECT_BYTES_PER_TOKEN * self.context)
            self._encoder.refuse_if_huge("The state", start)
            return self._write(request, PromptBuilder(self.context, max_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        """The text that the model reads, control tokens included."""
        return self._encoder.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    @abstractmethod
    def _write(self, request: Request, builder: PromptBuilder) -> Prompt:
        """Add every question's prompts to `builder`, and build the result."""


def full_version(name: str, tokens: object) -> str:
    """A prompt's version: its name, and a hash of everything else that decides its tokens."""
    return f"{name}/{digest(tokens)[:12]}"


def version_name(version: str) -> str:
    """The version without that hash."""
    return re.sub(r"/[0-9a-f]{12}$", "", version)

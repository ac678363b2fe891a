"""Users' text to token ids, none of them a control token.

Text is tokenised in pieces, split at safe cuts: places where the pieces give the same tokens as the whole.
A cut is safe before a space that follows anything but white space, and after a letter that a newline or a
CJK comma or full stop follows. Tokenizers split there whatever surrounds the place. They do not always
split after a newline, or between punctuation and a newline.

Pieces are memoised by scope. A hit is quicker than a miss, so a shared memo would let one API key learn by
timing what another has sent.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeVar

from engine.errors import TooLongError
from engine.prompt.tokenizing.cancel import stop_if_abandoned
from engine.prompt.tokenizing.escaping import Escaper

# The anchor goes before each piece and is then dropped. Otherwise SentencePiece would take the piece for
# the start of a text, and add a space.
ANCHOR = "a"
PIECE_CHARS = 512
MAX_PIECE_CHARS = 65_536  # cut here even if unsafe: tokenising takes 100 times a piece's size in memory
LOOK_BACK_CHARS = 128
MEMO_BYTES = 16 << 20
PARALLEL_CHARS = 2048
BATCH_CHARS = 65_536
# Real text takes fewer bytes a token than this. Longer text is counted in windows before it is tokenised.
SUSPECT_BYTES_PER_TOKEN = 8
WINDOW_CHARS = 8192
WINDOW_SLACK_TOKENS = 8  # more than a cut at an arbitrary place adds

_CUT = r"(?:(?<=\S)(?= )|(?<=[^\W\d_])(?=[\n\u3001\u3002\uff0c]))"
_NEXT_CUT = re.compile(_CUT)
_LAST_CUT = re.compile(".*" + _CUT, re.DOTALL)
_T = TypeVar("_T")
_SCOPE: ContextVar[str | None] = ContextVar("memo_scope", default=None)


@contextmanager
def memo_scope(scope: str) -> Iterator[None]:
    """Inside the block, memos read and write this scope's entries. Outside any block they keep nothing."""
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        _SCOPE.reset(token)


def memoized(function: Callable[[str], _T], size: int) -> Callable[[str], _T]:
    """`lru_cache`, with the current scope as part of the key."""
    cached = lru_cache(size)(lambda _scope, text: function(text))
    return lambda text: function(text) if (scope := _SCOPE.get()) is None else cached(scope, text)


class TextEncoder:
    """Tokenises text that starts at a safe cut. Thread-safe.

    Recent pieces are memoised, because questions repeat and conversations grow.
    """

    def __init__(self, escaper: Escaper, context: int) -> None:
        self.tokenizer, self.escaper, self._context = escaper.tokenizer, escaper, context
        self._anchor_length = len(escaper.plain_tokenizer.encode(ANCHOR))
        self._memos: dict[str, dict[str, list[int]]] = {}  # by scope
        self._memo_bytes = 0

    def encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """A new list of ids per text. Lazy, so that a caller who has seen too many can stop."""
        for batch in _batches(texts):
            split_texts = [_pieces(text) for text in batch]
            known = self._look_up([piece for pieces in split_texts for piece in pieces])
            for pieces in split_texts:
                ids: list[int] = []
                for piece in pieces:
                    ids += known[piece]
                yield ids

    def refuse_if_huge(self, what: str, *texts: str) -> None:
        """Raise TooLongError if huge texts are sure to overrun the context. It stops once it knows."""
        if sum(len(text.encode()) for text in texts) <= SUSPECT_BYTES_PER_TOKEN * self._context:
            return
        count = 0
        for text in texts:
            for start in range(0, len(text), WINDOW_CHARS):
                count += len(self._tokenize([text[start : start + WINDOW_CHARS]])[0]) - WINDOW_SLACK_TOKENS
                if count > self._context:
                    raise TooLongError(
                        f"{what} alone takes more than the model's context, {self._context:,} tokens."
                    )

    def _look_up(self, pieces: list[str]) -> dict[str, list[int]]:
        scope = _SCOPE.get()
        # No lock is needed: a memo only grows, and eviction replaces the whole dict of memos.
        memo = {} if scope is None else self._memos.setdefault(scope, {})
        for new in _batches({piece for piece in pieces if piece not in memo}):
            for piece, ids in zip(new, self._tokenize(new), strict=True):
                memo[piece] = ids
                self._memo_bytes += 160 + len(piece) + 40 * len(ids)  # their size as Python objects
            if self._memo_bytes > MEMO_BYTES:
                self._memos, self._memo_bytes = {}, 0
        return memo

    def _tokenize(self, pieces: list[str]) -> list[list[int]]:
        stop_if_abandoned()
        texts = [ANCHOR + piece for piece in pieces]
        # A batch of one runs on this thread; a larger one wakes the tokenizer's thread pool.
        batches = [texts] if sum(map(len, texts)) >= PARALLEL_CHARS else [[text] for text in texts]
        return [
            self._spell_out(encoding.ids)
            for batch in batches
            for encoding in self.escaper.plain_tokenizer.encode_batch_fast(batch)
        ]

    def _spell_out(self, anchored: list[int]) -> list[int]:
        return self.escaper.spell_out(anchored[self._anchor_length :])


def last_cut(text: str, end: int) -> int:
    """The last safe cut in `text[:end]`, or 0 if there is none near its end."""
    cut = _LAST_CUT.match(text, max(end - LOOK_BACK_CHARS, 0), end)
    return cut.end() if cut else 0


def _pieces(text: str) -> list[str]:
    """Pieces of about PIECE_CHARS. Text that grows at its end keeps its earlier pieces."""
    pieces: list[str] = []
    start = 0
    while True:
        limit = start + MAX_PIECE_CHARS
        cut = _NEXT_CUT.search(text, start + PIECE_CHARS, limit)
        if not cut and limit >= len(text):
            return [*pieces, text[start:]]
        end = cut.start() if cut else limit
        pieces.append(text[start:end])
        start = end


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, chars = [], 0
    for text in texts:
        batch.append(text)
        chars += len(text)
        if chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch

"""A rendered prompt to the token ids that transformers gives it, a piece at a time."""

import re
from array import array
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer

from engine.errors import RequestError
from engine.prompt.decision.fences import SPLIT, Fences, offsets
from engine.prompt.tokenizing.cancel import stop_if_abandoned
from engine.prompt.tokenizing.encoder import TextEncoder
from engine.prompt.tokenizing.memo import memoized
from engine.prompt.tokenizing.seams import PIECE_CHARS

if TYPE_CHECKING:
    from transformers import TokenizersBackend

MEMO_PIECES = 4096
MAX_CUTS_TRIED = 8

_WORD_END = r"[^\W_](?=[\W_])"
_NEXT_WORD_END = re.compile(_WORD_END)
_LAST_WORD_END = re.compile(".*" + _WORD_END, re.DOTALL)


class FencedEncoder:
    """Safe from many threads.

    The template's text can hold anything, so no place is assumed to be a seam: a cut is made only where
    the text after it is seen to leave the tokens before it alone.
    """

    def __init__(self, tokenizer: "TokenizersBackend", fences: Fences, speller: TextEncoder) -> None:
        self._fences, self._speller = fences, speller
        backend = tokenizer.backend_tokenizer
        self._plain, self._full = Tokenizer(backend.model), Tokenizer(backend.model)
        for own in (self._plain, self._full):
            own.normalizer, own.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        # Added in the order of their ids, they get the same ids.
        self._full.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
        if self._full.token_to_id(SPLIT) is None:
            self._full.add_tokens([AddedToken(SPLIT, special=True, normalized=False)])
        self._split = self._full.token_to_id(SPLIT)
        self._normalized = {
            at: token.content
            for at, token in backend.get_added_tokens_decoder().items()
            if token.normalized and token.content in fences.controls and at != tokenizer.unk_token_id
        }
        self.reach = 32 + len(fences.controls[0])  # characters looked at on either side of a cut
        self._remembered = memoized(self._tokenize, MEMO_PIECES)

    def encode(self, text: str, start: int = 0) -> list[int]:
        """The tokens of `text` from a cut on. The text ends before any MARK."""
        ids: list[int] = []
        while start < len(text):
            end = self._next_cut(text, start)
            lead = max(start - self.reach, 0)
            ids += self._tokens(text[lead:end])[len(self._tokens(text[lead:start])) :]
            start = end
        return [token for token in ids if token != self._split] if self._split in ids else ids

    def can_cut(self, text: str, at: int) -> bool:
        lead = max(at - self.reach, 0)
        before = self._tokens(text[lead:at])
        return self._tokens(text[lead : at + self.reach])[: len(before)] == before

    def last_cut(self, text: str, end: int) -> int:
        """A cut near the end of `text[:end]`, or 0."""
        for _ in range(MAX_CUTS_TRIED):
            if not (word := _LAST_WORD_END.match(text, 0, end)):
                break
            if self.can_cut(text, end := word.end()):
                return end
        return 0

    def _next_cut(self, text: str, start: int) -> int:
        """Text that grows at its end keeps its earlier cuts."""
        for at in range(start + PIECE_CHARS, len(text), PIECE_CHARS):
            for word in islice(_NEXT_WORD_END.finditer(text, at, at + PIECE_CHARS), MAX_CUTS_TRIED):
                if self.can_cut(text, word.end()):
                    return word.end()
        return len(text)

    def _tokens(self, text: str) -> "array[int]":
        return (self._remembered if len(text) <= 2 * PIECE_CHARS else self._tokenize)(text)

    def _tokenize(self, text: str) -> "array[int]":
        stop_if_abandoned()
        first, *others = self._fences.split(text)
        ids = _ids(self._full, first)
        for fenced, after in zip(others[::2], others[1::2], strict=True):
            ids += self._spell(fenced) + _within(partial(_ids, self._full), after)
        # A normaliser can make such a token from capitals or full-width forms, which have no fence.
        for at in self._normalized.keys() & ids:
            if ids.count(at) > len(offsets(self._normalized[at], text)):
                raise RequestError(
                    f"The tokenizer reads some of the request's text as {self._normalized[at]}."
                )
        return array("I", ids)

    def _spell(self, control: str) -> list[int]:
        ids = _within(partial(_ids, self._plain), control)
        # A Unigram or word-level model can match the token from its own vocabulary.
        return next(self._speller.encode([control])) if self._full.token_to_id(control) in ids else ids


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_batch_fast([text])[0].ids if text else []  # as a batch, to let go of the GIL


def _within(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Read after a newline, where that stays apart, so that SentencePiece puts no space before the text."""
    if not text:
        return []
    newline, both = encode("\n"), encode("\n" + text)
    return both[len(newline) :] if both[: len(newline)] == newline else encode(text)

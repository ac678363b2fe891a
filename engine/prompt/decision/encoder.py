"""A rendered prompt to the token ids that transformers gives it, a piece at a time."""

import re
from array import array
from itertools import islice

from tokenizers import AddedToken, Tokenizer

from engine.errors import RequestError
from engine.prompt.decision.rendering import SPLIT
from engine.prompt.tokenizing.cancel import stop_if_abandoned
from engine.prompt.tokenizing.encoder import PIECE_CHARS, TextEncoder, memoized
from engine.prompt.tokenizing.escaping import find_unescaped, without_added_tokens
from engine.tokens import shared_length

MEMO_PIECES = 4096
MAX_CUTS_TRIED = 8

_WORD_END = r"[^\W_](?=[\W_])"
_NEXT_WORD_END = re.compile(_WORD_END)
_LAST_WORD_END = re.compile(".*" + _WORD_END, re.DOTALL)


class RenderedEncoder:
    """Tokenises a rendered prompt, reading its escaped control tokens as plain text. Thread-safe.

    A template can write anything, so no cut is assumed to be safe. A cut is made only after checking that
    the text after it does not change the tokens before it.
    """

    def __init__(self, text_encoder: TextEncoder) -> None:
        self.text_encoder, self._escaper = text_encoder, text_encoder.escaper
        backend, escaped = text_encoder.tokenizer.backend_tokenizer, self._escaper.escaped
        added, unknown = backend.get_added_tokens_decoder(), text_encoder.tokenizer.unk_token_id
        self._full = without_added_tokens(backend)
        # Tokens that are added in the order of their ids get the same ids again.
        self._full.add_tokens([token for _, token in sorted(added.items())])
        if self._full.token_to_id(SPLIT) is None:
            self._full.add_tokens([AddedToken(SPLIT, special=True, normalized=False)])
        self._split = self._full.token_to_id(SPLIT)
        self._normalized = {
            at: token.content
            for at, token in added.items()
            if token.normalized and token.content in escaped and at != unknown
        }
        self.reach = 32 + len(escaped[0])  # characters looked at on either side of a cut
        self._memoized = memoized(self._tokenize, MEMO_PIECES)

    def encode(self, text: str, start: int = 0) -> list[int]:
        """The tokens of `text[start:]`, where `start` is a safe cut. The text must end before any MARK."""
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

    def shared_start(self, text: str, other: str) -> str:
        """What both texts start with, up to a safe cut near where they differ. It may be empty."""
        end = _shared_chars(text, other)
        for _ in range(MAX_CUTS_TRIED):
            if not (word := _LAST_WORD_END.match(text, 0, end)):
                break
            if self.can_cut(text, end := word.end()):
                return text[:end]
        return ""

    def _next_cut(self, text: str, start: int) -> int:
        """The end of the piece at `start`. Text that grows at its end keeps its earlier cuts."""
        for at in range(start + PIECE_CHARS, len(text), PIECE_CHARS):
            for word in islice(_NEXT_WORD_END.finditer(text, at, at + PIECE_CHARS), MAX_CUTS_TRIED):
                if self.can_cut(text, word.end()):
                    return word.end()
        return len(text)

    def _tokens(self, text: str) -> "array[int]":
        return (self._memoized if len(text) <= 2 * PIECE_CHARS else self._tokenize)(text)

    def _tokenize(self, text: str) -> "array[int]":
        stop_if_abandoned()
        first, *others = self._escaper.split(text)
        ids = _ids(self._full, first)
        for escaped, after in zip(others[::2], others[1::2], strict=True):
            ids += self._as_plain(escaped) + _ids_mid_text(self._full, after)
        # A normaliser can make such a token from capitals or full-width forms, which are not escaped.
        for at in self._normalized.keys() & ids:
            token = self._normalized[at]
            if ids.count(at) > len(find_unescaped(re.compile(re.escape(token)), text)):
                raise RequestError(f"The tokenizer reads some of the request's text as {token}.")
        return array("I", ids)

    def _as_plain(self, control: str) -> list[int]:
        ids = _ids_mid_text(self._escaper.plain_tokenizer, control)
        # A Unigram or word-level model can match the token from its own vocabulary.
        return next(self.text_encoder.encode([control])) if self._full.token_to_id(control) in ids else ids


def _shared_chars(a: str, b: str) -> int:
    """The length of the common prefix. It skips equal blocks first, since the texts can be long."""
    at, block = 0, 1024
    while at + block < len(a) and a[at : at + block] == b[at : at + block]:
        at += block
    return at + shared_length(*(list(map(ord, text[at : at + block])) for text in (a, b)))


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_batch_fast([text])[0].ids if text else []  # as a batch, to let go of the GIL


def _ids_mid_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenise after a newline, unless the two merge, so that SentencePiece puts no space before the text."""
    if not text:
        return []
    newline, both = _ids(tokenizer, "\n"), _ids(tokenizer, "\n" + text)
    return both[len(newline) :] if both[: len(newline)] == newline else _ids(tokenizer, text)

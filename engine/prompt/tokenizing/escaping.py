"""Keeping users' text from becoming a control token, in every kind of prompt.

Users' text is encoded by a copy of the tokenizer that has no added tokens. The built-in prompt needs no more,
since it encodes that text apart from the template's. Text that goes through a template is tagged first, so
that it can be told from the template's own control tokens afterwards. The tags are lone surrogates, which
valid text cannot hold:

- `escape` puts each control token between two of them. transformers does the same for decision templates.
- `mask` replaces each character that could start one. That keeps offsets, and also catches a token that a
  chat template would assemble from two messages.
"""

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_OPEN, _CLOSE = "\ud800", "\ud801"
_TAG = re.compile(f"[{_OPEN}{_CLOSE}]")
# In `repr` or ASCII-only JSON: a backslash, or a tag that is not the first half of a surrogate pair.
_BACKSLASHED = re.compile(r"\\\\|\\u(d80[01])(?!\\ud[c-f])")
_TRANSFORMERS_TAGS = "\U000f0000", "\U000f0001"  # transformers drops these from a request


class Escaper:
    """One tokenizer's control tokens, and the ways to disarm them. Thread-safe.

    extra: further strings that `escape` treats as control tokens.
    """

    def __init__(self, tokenizer: "TokenizersBackend", extra: Iterable[str] = ()) -> None:
        self.tokenizer = tokenizer
        backend, controls = tokenizer.backend_tokenizer, control_tokens(tokenizer)
        # `split_special_tokens` would not do: it still matches added tokens that are not flagged as special.
        self.plain_tokenizer = without_added_tokens(backend)
        self._spellings = {
            control: [token.id for character in text for token in backend.model.tokenize(character)]
            for text in controls
            if (control := backend.model.token_to_id(text)) is not None
        }

        self.escaped = sorted({*controls, *extra}, key=lambda token: (-len(token), token))
        alternatives = "|".join(map(re.escape, self.escaped))
        self.pattern = re.compile(alternatives)
        self._tagged = re.compile(f"{_OPEN}({alternatives}){_CLOSE}?|{_TAG.pattern}")
        self._openers = {token[0] for token in self.escaped if not token[0].isalnum()}

        # The unknown token is masked too, because in many vocabularies it doubles as the end of a text.
        self.masked = {backend.token_to_id(text): text for text in [*controls, tokenizer.unk_token] if text}
        openers = {ord(text[0]) for text in self.masked.values()}
        self._mask = {opener: ord(_OPEN) + index for index, opener in enumerate(openers)}
        self._unmask = {surrogate: opener for opener, surrogate in self._mask.items()}

    def spell_out(self, ids: list[int]) -> list[int]:
        """Replace each control token with the tokens of its characters.

        A Unigram or word-level model can match one from its own vocabulary, even with no added tokens.
        """
        if self._spellings.keys().isdisjoint(ids):
            return ids
        return [part for token in ids for part in self._spellings.get(token, [token])]

    def mask(self, text: str) -> str:
        return text.translate(self._mask)

    def unmask(self, text: str) -> str:
        return text.translate(self._unmask)

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value with its control tokens escaped, in keys too."""

        def tag(text: str) -> str:
            for character in _TRANSFORMERS_TAGS:
                text = text.replace(character, "")
            return self.pattern.sub(rf"{_OPEN}\g<0>{_CLOSE}", text)

        return _map_strings(value, tag)

    def redact(self, value: Any) -> Any:
        """A copy of a JSON value, of the same length, in which no control token can start."""

        def replace(text: str) -> str:
            for opener in self._openers:
                text = text.replace(opener, "~")
            return text

        return _map_strings(value, replace)

    def split(self, text: str) -> list[str]:
        """Ordinary text and escaped tokens in turn. A tag that a template parted from its token gives ""."""
        return [part or "" for part in self._tagged.split(text)]


def control_tokens(tokenizer: "TokenizersBackend") -> list[str]:
    """The added tokens, except the unknown token, plain words and runs of white space."""
    return [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if (token.special or token.content.startswith(("<", "["))) and token.content != tokenizer.unk_token
    ]


def without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    copy = Tokenizer(tokenizer.model)
    copy.normalizer, copy.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    return copy


def find_unescaped(tokens: re.Pattern[str], text: str, start: int = 0) -> list[re.Match[str]]:
    """The matches of `tokens` in `text` that `escape` did not tag."""
    return [found for found in tokens.finditer(text, start) if not text.endswith(_OPEN, 0, found.start())]


def unescape(text: str) -> str:
    return _TAG.sub("", text)


def restore_tags(text: str) -> str:
    """Turn the backslash sequences that `repr` or ASCII-only JSON writes for the tags back into tags."""
    return _BACKSLASHED.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[0], text)


class _EscapedText(str):
    """A string that keeps its tags when a template prints the list or the dict that holds it."""

    def __repr__(self) -> str:
        return restore_tags(super().__repr__())


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        text = change(value)
        return _EscapedText(text) if _OPEN in text else text
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return value

"""How a question's options are listed: their one-token labels, their orders, and the special keys."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from string import ascii_letters
from typing import NamedTuple

from engine.prompt.tokenizing.encoder import TextEncoder, memoized

MAX_LETTERED = 26
NAME_CHARS = 128  # how much of a name is searched for words
MEMO_WORDS = 16_384

_WORD = re.compile(r"[A-Z]?[a-z]{2,}(?![^\W\d_A-Z])|[^\W\d_]{2,}")  # the first form splits camelCase
_YES_NO = (("yes", "no"), ("true", "false"))
_CATCH_ALL = re.compile(
    r"(none|neither) of ((the )?above|these|them|those)"
    r"|others?|(something|anything) else|out of scope|no match"
)
_SEPARATORS = str.maketrans("_-", "  ")


class Label(NamedTuple):
    """What stands before an option in the list, and the one token that spells it in a reply."""

    text: str
    token: int


class Labeller:
    """Finds one-token labels in a model's vocabulary. Thread-safe."""

    def __init__(self, encoder: TextEncoder, letters: Mapping[int, str]) -> None:
        self.letters = [Label(text, token) for token, text in letters.items()]
        self._encoder = encoder
        self._start_of = memoized(self._find_start, MEMO_WORDS)

    def first_words(self, names: Sequence[str]) -> list[int] | None:
        """The token that would start each name as a reply, if those tell all the names apart."""
        starts = [(word := _WORD.match(name[:NAME_CHARS])) and self._start_of(word[0]) for name in names]
        tokens = [start.token for start in starts if start]
        return tokens if len(set(tokens)) == len(names) else None

    def keywords(self, names: Sequence[str]) -> list[list[int]]:
        """The tokens of the names' first words, then of their last; nothing if most are alike."""
        words = [[start.token for start in map(self._start_of, _words(name)) if start] for name in names]
        if 2 * len({(each[0], each[-1]) for each in words if each}) <= len(names):
            return []
        words = [each or [self._first_token(name)] for each, name in zip(words, names, strict=True)]
        return [[each[0] for each in words], [each[-1] for each in words]]

    def word_labels(self, names: Sequence[str]) -> list[Label]:
        """Distinct labels: the rarest free word of each name, in another case if need be, or else letters.

        There must be as many letters as names.
        """
        words = [_words(name) for name in names]
        uses = Counter(word for each in words for word in set(each))
        spare, taken = iter(self.letters), set()
        labels = {}
        # Short names choose first, as they have the least to choose from.
        for at in sorted(range(len(names)), key=lambda at: (len(words[at]), names[at])):
            rarest = sorted(words[at], key=uses.__getitem__)
            forms = (case(word) for case in (str, str.capitalize, str.upper) for word in rarest)
            whole = (start for form in forms if (start := self._start_of(form)) and start.text == form)
            labels[at] = next(label for label in chain(whole, spare) if label.token not in taken)
            taken.add(labels[at].token)
        return [labels[at] for at in range(len(names))]

    def _find_start(self, word: str) -> Label | None:
        """The word's first token, unless that is too short to identify the word."""
        token = self._first_token(word)
        text = self._encoder.tokenizer.backend_tokenizer.decode([token]).strip()
        return Label(text, token) if len(text) > 1 and word.startswith(text) else None

    def _first_token(self, text: str) -> int:
        return next(self._encoder.encode([" " + text[:NAME_CHARS]]))[0]


def option_orders(kind: str, options: int, wanted: int, *, last: int | None = None) -> list[tuple[int, ...]]:
    """At most `wanted` distinct orders, each the options' indices from the top of the list down.

    An order is followed by its reverse, so that over a pair every option has the same mean place.
    last: an option that ends every order, as "none of the above" must.
    """
    given = tuple(at for at in range(options) if at != last)
    if kind == "score":  # any other order would break the scale
        orders = [given[::-1], given]
    else:
        pairs = min((wanted + 1) // 2, len(given))
        starts = (pair * len(given) // pairs for pair in range(pairs))
        orders = [(given[start:] + given[:start])[::step] for start in starts for step in (1, -1)]
    end = () if last is None else (last,)
    return [order + end for order in dict.fromkeys(orders)][:wanted]


def catch_all_index(keys: Sequence[str]) -> int | None:
    """The index of the one key that stands for whatever two or more others do not cover.

    A bare `none` does not count: it is as often a level, as in none, low, high.
    """
    plain = (key.lower().translate(_SEPARATORS).strip(" .") for key in keys)
    found = [at for at, key in enumerate(plain) if _CATCH_ALL.fullmatch(key)]
    return found[0] if len(found) == 1 and len(keys) > 2 else None


def yes_index(keys: Sequence[str]) -> int | None:
    """The index of the yes, if the keys are just yes and no, or true and false."""
    lowered = tuple(key.lower() for key in keys) if len(keys) == 2 else ()
    return 0 if lowered in _YES_NO else 1 if lowered[::-1] in _YES_NO else None


def own_letters(keys: Sequence[str]) -> dict[int, str]:
    """The capital of each key that is a single letter, by index. Empty if two keys have the same capital."""
    letters = {at: key.upper() for at, key in enumerate(keys) if len(key) == 1 and key in ascii_letters}
    return letters if len(set(letters.values())) == len(letters) else {}


def _words(name: str) -> list[str]:
    return _WORD.findall(name[:NAME_CHARS])

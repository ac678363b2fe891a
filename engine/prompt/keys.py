"""Keys of a choice whose spelling a plain lettered list would get wrong."""

import re
from collections.abc import Sequence
from string import ascii_letters

_CATCH_ALL = re.compile(
    r"(none|neither) of ((the )?above|these|them|those)"
    r"|others?|(something|anything) else|out of scope|no match"
)
_SEPARATORS = str.maketrans("_-", "  ")
_YES_NO = (("yes", "no"), ("true", "false"))


def catch_all(keys: Sequence[str]) -> int | None:
    """The index of the one key that stands for whatever two or more others do not cover.

    A bare `none` does not count: it is as often a level, as in none, low, high.
    """
    found = [at for at, key in enumerate(keys) if _CATCH_ALL.fullmatch(_plain(key))]
    return found[0] if len(found) == 1 and len(keys) > 2 else None


def _plain(key: str) -> str:
    return key.lower().translate(_SEPARATORS).strip(" .")


def yes_index(keys: Sequence[str]) -> int | None:
    """Where the yes is, if the keys are just yes and no, or true and false."""
    lowered = tuple(key.lower() for key in keys) if len(keys) == 2 else ()
    return 0 if lowered in _YES_NO else 1 if lowered[::-1] in _YES_NO else None


def own_letters(keys: Sequence[str]) -> dict[int, str]:
    """By index, the capital of each key that is a single letter. Nothing if two keys have the same one."""
    letters = {at: key.upper() for at, key in enumerate(keys) if len(key) == 1 and key in ascii_letters}
    return letters if len(set(letters.values())) == len(letters) else {}

"""Score levels with numbers of their own, such as "1" to "5". The hook imports this, so it stays light."""

import re
from collections.abc import Sequence


def own_numbers(levels: Sequence[object]) -> list[int | None] | None:
    """The number that a person would call each level by. None if those are just the indexes, from 0."""
    leading = [re.match(r"[+-]?\d{1,9}(?!\d)", str(level).strip(), re.ASCII) for level in levels]
    # "2 hours" among unnumbered levels is a text, while "2 stars" among numbered ones is level 2.
    numbers = [
        int(found[0]) if found and (all(leading) or found[0] == found.string) else None for found in leading
    ]
    return None if all(number in (None, at) for at, number in enumerate(numbers)) else numbers

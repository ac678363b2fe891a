"""The orders in which a question's options are listed."""

import re
from collections.abc import Sequence

_CATCH_ALL = re.compile(
    r"(none|neither) of ((the )?above|these|them|those)"
    r"|others?|(something|anything) else|out of scope|no match"
)
_SEPARATORS = str.maketrans("_-", "  ")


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

"""Remembered tokenisations, kept apart by scope.

Remembered text is quicker to tokenise, so a shared memo would let one API key time another's text.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeVar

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


def current_scope() -> str | None:
    return _SCOPE.get()


def memoized(function: Callable[[str], _T], size: int) -> Callable[[str], _T]:
    """`lru_cache`, with the current scope as part of the key."""
    cached = lru_cache(size)(lambda _scope, text: function(text))
    return lambda text: function(text) if (scope := _SCOPE.get()) is None else cached(scope, text)

"""Calls to other libraries' private functions, which any of their releases may remove or change."""

import logging
from collections.abc import Callable
from functools import cache

log = logging.getLogger("engine")


def try_private(name: str, call: Callable[[], object], *, instead: str) -> str | None:
    """Make the call. If it fails, warn once and return why, so that the caller can use a public function.

    name: the private function. instead: what then happens, as the end of a sentence.
    """
    try:
        call()
    except Exception as error:  # the function is gone, or its signature or result has changed
        detail = str(error).strip().partition("\n")[0][:200]
        reason = f"{name} is missing or has changed ({type(error).__name__}: {detail})"
        _warn_once(f"{reason}, so {instead}.")
        return reason
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)

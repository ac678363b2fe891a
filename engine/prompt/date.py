"""The date that templates see. It is fixed, so that a prompt is the same on every day."""

from datetime import datetime

_DATE = datetime(2026, 1, 1, 12)
# The words are written out, because `strftime` would follow the locale.
_DIRECTIVES = {f"%{letter}": _DATE.strftime(f"%{letter}") for letter in "YymdHIMSFT"}
_DIRECTIVES |= {
    "%B": "January",
    "%b": "Jan",
    "%A": "Thursday",
    "%a": "Thu",
    "%p": "PM",
    "%-d": "1",
    "%-m": "1",
}
_FILTERS = "".join(f" | replace({directive!r}, {value!r})" for directive, value in _DIRECTIVES.items())
_MACRO = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro +%}"


def with_fixed_date(template: str) -> str:
    """Overrides `strftime_now` with a macro, since transformers will not pass a template a function."""
    return _MACRO + template if "strftime_now" in template else template

"""Output that needs no rich, which the hook cannot wait for: users' text made safe, and JSON."""

import json
import re
import sys
from itertools import islice
from typing import Any

Json = dict[str, Any]

# Control characters, line separators, and the marks that reorder a line.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "") -> str:
    """Escape what a terminal would obey, except `keep`. The escapes are JSON's, so JSON stays valid."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else json.dumps(found[0])[1:-1], text)


def print_json(report: Json) -> None:
    """Print indented JSON in pieces, because a report can hold a point for every decision."""
    pieces = json.JSONEncoder(indent=2).iterencode(report)
    while text := "".join(islice(pieces, 10_000)):
        sys.stdout.write(text)
    print()

"""Users' text, made safe to show on a terminal."""

import json
import re

# Control characters, line separators, and the marks that reorder a line.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "") -> str:
    """Escape what a terminal would obey, except `keep`. The escapes are JSON's, so JSON stays valid."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else json.dumps(found[0])[1:-1], text)

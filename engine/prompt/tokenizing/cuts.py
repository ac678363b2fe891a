"""Safe cuts: places where text can be split so that its pieces tokenise as the whole does.

A cut is safe before a space that follows anything but white space, and after a letter that a newline or a
CJK comma or full stop follows. Tokenizers split there whatever surrounds the place. They do not always
split after a newline, or between punctuation and a newline.
"""

import re

PIECE_CHARS = 512
MAX_PIECE_CHARS = 65_536  # cut here even if unsafe: tokenising takes 100 times a piece's size in memory
LOOK_BACK_CHARS = 128

_CUT = r"(?:(?<=\S)(?= )|(?<=[^\W\d_])(?=[\n\u3001\u3002\uff0c]))"
_NEXT_CUT = re.compile(_CUT)
_LAST_CUT = re.compile(".*" + _CUT, re.DOTALL)


def split(text: str) -> list[str]:
    """Pieces of about PIECE_CHARS. Text that grows at its end keeps its earlier pieces."""
    pieces, start = [], 0
    while True:
        limit = start + MAX_PIECE_CHARS
        cut = _NEXT_CUT.search(text, start + PIECE_CHARS, limit)
        if not cut and limit >= len(text):
            break
        end = cut.start() if cut else limit
        pieces.append(text[start:end])
        start = end
    pieces.append(text[start:])
    return pieces


def last_cut(text: str, end: int) -> int:
    """The last safe cut in `text[:end]`, or 0 if there is none near its end."""
    cut = _LAST_CUT.match(text, max(end - LOOK_BACK_CHARS, 0), end)
    return cut.end() if cut else 0

"""Where text can be cut so that its pieces tokenise as the whole does.

A seam lies before a space that follows anything but white space, or after a letter that a newline or a
CJK comma or stop follows. Tokenizers split there whatever comes before and after. They do not after a
newline, or between punctuation and a newline.
"""

import re

PIECE_CHARS = 512
MAX_PIECE_CHARS = 65_536  # cut here even with no seam: a tokenizer takes 100 times a piece's size
LOOK_BACK_CHARS = 128

_SEAM = r"(?:(?<=\S)(?= )|(?<=[^\W\d_])(?=[\n\u3001\u3002\uff0c]))"
_NEXT_SEAM = re.compile(_SEAM)
_LAST_SEAM = re.compile(".*" + _SEAM, re.DOTALL)


def split(text: str) -> list[str]:
    """Pieces of about PIECE_CHARS. Text that grows at its end keeps its earlier pieces."""
    pieces, start = [], 0
    while True:
        limit = start + MAX_PIECE_CHARS
        seam = _NEXT_SEAM.search(text, start + PIECE_CHARS, limit)
        if not seam and limit >= len(text):
            break
        end = seam.start() if seam else limit
        pieces.append(text[start:end])
        start = end
    pieces.append(text[start:])
    return pieces


def last_seam(text: str, end: int) -> int:
    """The nearest seam that `text[:end]` alone shows to be one, or 0 if none is close."""
    seam = _LAST_SEAM.match(text, max(end - LOOK_BACK_CHARS, 0), end)
    return seam.end() if seam else 0

"""The lines of a text file. A file that is not text in its encoding is refused, with the likely cause."""

import codecs
import re
from collections.abc import Iterator
from io import TextIOWrapper
from itertools import count
from pathlib import Path

from engine.errors import SettingError

MAX_LINE_CHARS = 32 * 2**20

_SIGNATURES = {
    b"PK\x03\x04": "an Excel workbook (xlsx) or another zip archive; save the table as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (xls); save the table as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zXZ\x00": "compressed with xz; unpack it first",
    b"BZh91AY&": "compressed with bzip2; unpack it first",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive; unpack it first",
    b"PAR1\x15": "Parquet; its name should end in .parquet",
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_ADVICE = "save the file as UTF-8, or give --encoding (Excel's CSV is often cp1252)"


class BadRow(SettingError):
    """Yielded for a row that can be skipped, and raised for one that spoils the file."""

    def __init__(self, path: Path, line: int, reason: object) -> None:
        super().__init__(f"{path}, line {line}: {reason}")
        self.line, self.reason = line, str(reason)


def codec_name(encoding: str | None) -> str:
    """The canonical name of an encoding, UTF-8 by default. Raises SettingError for an unknown one."""
    try:
        "".encode(encoding or "utf-8")  # unlike a lookup, this also refuses codecs such as hex
    except (LookupError, ValueError):
        raise SettingError(f"--encoding {encoding!r} is not known; try cp1252 or utf-16") from None
    return codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")


def refuse_binary(path: object, start: bytes) -> None:
    """Raise SettingError if `start`, a file's first bytes, is the signature of a known binary format."""
    for signature, cause in _SIGNATURES.items():
        if start.startswith(signature):
            raise SettingError(f"{path} is {cause}")


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a file's byte-order mark names."""
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


def read_whole(path: Path) -> bytes:
    """The bytes of a small file that should be text."""
    refuse_binary(path, data := path.read_bytes())
    return data


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str | BadRow]:
    """Yield each line, or a BadRow in place of one that is too long. The file may be a pipe."""
    codec = codec_name(encoding)
    with path.open("rb") as raw:
        refuse_binary(path, start := raw.peek(8))
        marked = marked_encoding(start) or codec
        if not codec.startswith(marked):
            raise SettingError(f"{path} is {marked.upper()} text, not {codec}: give --encoding {marked}")
        # Bad bytes are let through and found line by line, because the decoder works ahead in blocks.
        with TextIOWrapper(raw, codec, errors="surrogateescape") as file:
            try:
                for line in count(1):
                    if not (text := file.readline(MAX_LINE_CHARS + 1)):
                        return
                    if (not text.isascii() and _STRAY_BYTE.search(text)) or (line == 1 and "\0" in text):
                        raise BadRow(path, line, f"this is not {codec.upper()} text; {_ADVICE}")
                    if len(text) <= MAX_LINE_CHARS:
                        yield text.lstrip("\ufeff")  # files joined with cat keep their byte-order marks
                        continue
                    yield BadRow(path, line, f"a line should have at most {MAX_LINE_CHARS:,} characters")
                    while text and not text.endswith("\n"):
                        text = file.readline(MAX_LINE_CHARS)
            except UnicodeError:
                raise SettingError(f"{path} is not {codec.upper()} text; {_ADVICE}") from None

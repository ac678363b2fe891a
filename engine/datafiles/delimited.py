"""Reading CSV and TSV files: finding the header and the separator, and refusing ambiguous quoting."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from engine.datafiles.table import HeaderHints, RawRow, TableFile, column_key, listed
from engine.datafiles.text import MAX_LINE_CHARS, BadRow, read_lines
from engine.errors import SettingError

HEADER_WITHIN = 20  # lines
_SEPARATORS = ",;\t|"


class _Split(NamedTuple):
    """One line, split at one separator."""

    at: int  # the line's index
    separator: str
    cells: list[str]  # up to the last that is not empty


def read_delimited(path: Path, encoding: str | None, hints: HeaderHints) -> TableFile:
    """Open the file at its header, which must lie within the first HEADER_WITHIN lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    lines = _whole_lines(path, encoding)
    opening = list(islice(lines, HEADER_WITHIN))
    skipped, separator, _ = _find_header(path, opening, hints)
    rows = _rows(path, chain(opening[skipped:], lines), separator, skipped + 1)
    line, header = next(rows)
    return TableFile(f"{path}, header on line {line}", header, _raw_rows(rows, header, separator))


def _whole_lines(path: Path, encoding: str | None) -> Iterator[str]:
    for text in read_lines(path, encoding):
        if isinstance(text, BadRow):  # an overlong line cannot be skipped: it may open a quoted cell
            raise text
        yield text


def _find_header(path: Path, lines: list[str], hints: HeaderHints) -> _Split:
    """The line with the most known names. Lines above it are skipped only if they cannot be the header."""
    separators = "\t" + _SEPARATORS if path.suffix.lower() == ".tsv" else _SEPARATORS
    splits = [_split(at, line, separator) for at, line in enumerate(lines) for separator in separators]
    if not (splits := [split for split in splits if split.cells]):
        raise SettingError(f"{path} is empty")

    def weight(split: _Split) -> int:
        return sum(map(hints.weight, set(split.cells)))

    def rivals(header: _Split) -> list[_Split]:
        """The lines above `header` that are too wide to be a title, so could be the real header."""
        widths = {split.separator: len(split.cells) for split in splits if split.at == header.at}
        return [
            split
            for split in splits
            if split.at < header.at
            and (len(split.cells) >= len(header.cells) or 1 < len(split.cells) == widths.get(split.separator))
        ]

    named = set(map(column_key, hints.named))
    if named and (matches := [split for split in splits if named <= set(map(column_key, split.cells))]):
        first = max(matches, key=lambda split: (-split.at, len(split.cells)))
        could_be_title = len(first.cells) == 1 and any(len(split.cells) > 1 for split in matches)
        if not could_be_title and not any(map(weight, rivals(first))):
            return first
    best = max(splits, key=weight)
    above = rivals(best)
    is_first = not "".join(lines[: best.at]).strip(_SEPARATORS + ' "\n')
    if weight(best) and (is_first or (weight(best) > 1 and not above)):
        return best
    widest = max(above or splits, key=lambda split: (len(split.cells) > 1, -split.at, len(split.cells)))
    doubt = f"Line {best.at + 1} could be the header or a row. " if weight(best) else ""
    raise SettingError(
        f"{path} has no header that is certain. Line {widest.at + 1} holds {listed(widest.cells)}. "
        f"{doubt}{hints.advice}"
    )


def _split(at: int, line: str, separator: str) -> _Split:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return _Split(at, separator, _trimmed(cells))


def _trimmed(cells: Iterable[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _rows(path: Path, lines: Iterator[str], separator: str, line: int) -> Iterator[tuple[int, list[str]]]:
    """Parse from the header on, and yield each row with the number of its first line."""
    spanned: list[str] = []  # the lines of the row being read

    def remembered() -> Iterator[str]:
        for text in lines:
            spanned.append(text)
            yield text

    width = 0  # of the header
    try:
        for cells in csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True):
            if len(spanned) > 1 and _could_be_rows(spanned, separator, width):
                raise BadRow(
                    path,
                    line,
                    f"quotation marks join this line and line {line + len(spanned) - 1} into one row, "
                    "but each line could be a row; save the table with commas and every cell quoted",
                )
            yield line, _trimmed(cells)
            width = width or len(cells)
            line += len(spanned)
            spanned.clear()
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise BadRow(
            path, line, f"{reason}; check this row's quotation marks (those inside a cell are doubled)"
        ) from None


def _could_be_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether the lines of one multi-line row could each be a row of their own.

    Some programs write no quoting, so the quotation marks that join the lines may be plain text.
    """
    lines = [line for line in lines if line.strip()]
    counts = [line.count(separator) + 1 for line in lines]
    # Commas and semicolons are common in quoted prose, so every line must have exactly the header's width.
    if separator in ",;" and not (width > 1 and set(counts) == {width}):
        return False
    if separator == ",":  # with commas the lines must also start with similar ids, such as T-7 and T-8
        starts = {re.sub(r"\d+", "0", line.partition(",")[0]) for line in lines}
        return len(starts) == 1 and "0" in starts.pop()
    quotes_a_separator = sum(counts) - len(counts) >= width
    return (quotes_a_separator or width == 1) and all(min(2, width) <= count <= width for count in counts)


def _raw_rows(
    rows: Iterator[tuple[int, list[str]]], header: list[str], separator: str
) -> Iterator[RawRow[list[str]]]:
    width, keys = len(header), list(map(column_key, header))
    for line, cells in rows:
        if len(cells) > width:
            fault = f"more cells than the header has; quote text that holds {separator!r}"
            yield RawRow(line, cells[:width], fault)
        elif cells and not _repeats_header(cells, keys):
            yield RawRow(line, cells + [""] * (width - len(cells)))


def _repeats_header(cells: list[str], keys: list[str]) -> bool:
    """Files joined with cat repeat their header. With only one column, such a row may be data."""
    return 1 < len(cells) == len(keys) and all(map(str.__eq__, map(column_key, cells), keys))

"""Columns of text, as scanners, spreadsheets and NumPy write them."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from spconv.utils._read.fields import Points, find_column, points_from_fields

_SEPARATORS = (";", "\t", ",", "|", None)  # None is any white space
_COMMENT = re.compile(r"\s*(//|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))")  # but not a spreadsheet's error, as #DIV/0! is
_COUNT = re.compile(r"\s*\d+\s*")  # the line in front of a .pts file's points
_PLAIN_DECIMAL_COMMA = re.compile(r"(?<![\d,])(0|\d{4,}),\d|,(\d{1,2}|\d{4,})(?!\d)")  # cannot group thousands

_Line = tuple[int, str]  # its number, and its text


def _cells(text: str, separator: str | None) -> list[str]:
    if separator is None:
        return [cell.strip('"') for cell in text.split()]
    return [cell.strip() for cell in next(csv.reader([text], delimiter=separator))]


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return cell.isascii() and "_" not in cell


def _numbers(text: str, separator: str | None) -> int:
    return sum(_is_number(cell.replace(",", ".")) for cell in _cells(text, separator))


def _is_comment(text: str) -> bool:
    return _COMMENT.match(text) is not None


def _first_point(path: Path, lines: list[_Line]) -> tuple[int, str | None]:
    """Its place among the lines, and the separator that gives it three numbers."""
    for at, (_, text) in enumerate(lines):
        for separator in () if _is_comment(text) else _SEPARATORS:
            if _numbers(text, separator) >= 3:
                return at, separator
    raise ValueError(f"{path} has no line with three numbers, for x, y and z")


def _header(path: Path, above: list[_Line], separator: str | None, width: int) -> list[str] | None:
    """The columns' names. Titles and comments are passed over, but nothing that may be a point or a header is."""
    for number, text in reversed(above):
        for each in (separator, *_SEPARATORS):
            names = _cells(re.sub(r"^\s*(#|//)|\s*(\([^)]*\)|\[[^]]*\])", "", text) or " ", each)
            if all(find_column(names, axis) is not None for axis in "xyz"):
                if len(names) != width:
                    raise ValueError(f"{path}: line {number} names {len(names)} columns, but the points have {width}")
                return names
        cells = _cells(text, separator)
        if not (_is_comment(text) or _COUNT.fullmatch(text)) and (len(cells) == width or _is_number(cells[0])):
            raise ValueError(f"{path}: line {number} is neither a point nor a header with x, y and z: {text[:80]!r}")
    return None


def _refuse_rows(path: Path, rows: list[_Line], separator: str | None, width: int, kept: list[int]) -> NoReturn:
    for number, text in rows:
        cells = _cells(text, separator)
        if len(cells) != width:
            raise ValueError(f"{path}: line {number} has {len(cells)} columns, but line {rows[0][0]} has {width}")
        for cell in (cells[at] for at in kept if not _is_number(cells[at])):
            advice = "; write decimals with a point, and thousands without a mark" if "," in cell else ""
            raise ValueError(f"{path}: line {number} has {cell!r} where a number belongs{advice}")
    raise ValueError(f"{path} is not a table of numbers")


def read_text(path: Path) -> Points:
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start})") from error
    lines = [(number, text.rstrip(" \t;,|")) for number, text in enumerate(content.split("\n"), 1)]
    lines = [line for line in lines if line[1]]
    start, separator = _first_point(path, lines)
    rows = [line for line in lines[start:] if not _is_comment(line[1])]
    if separator != "," and "." not in (body := "\n".join(t for _, t in rows)) and _PLAIN_DECIMAL_COMMA.search(body):
        rows = [(number, text.replace(",", ".")) for number, text in rows]

    first = _cells(rows[0][1], separator)
    names = _header(path, lines[:start], separator, len(first))

    def is_words(at: int) -> bool:
        cells = (cell for _, text in rows for cell in _cells(text, separator)[at : at + 1])
        return not any(re.fullmatch(r"[-+\d\s.,]*\d[\d\s.,eE+-]*", cell) or _is_number(cell) for cell in cells)

    kept = [at for at in range(len(first)) if (names is None and at < 3) or not is_words(at)]
    skipped: dict[Any, Any] = {at: lambda _: 0 for at in range(len(first)) if at not in kept}
    texts = [text for _, text in rows]
    try:
        table = np.loadtxt(texts, comments=None, delimiter=separator, converters=skipped, quotechar='"', ndmin=2)
    except ValueError:
        _refuse_rows(path, rows, separator, len(first), kept)

    if start and _COUNT.fullmatch(count := lines[start - 1][1]) and int(count) != len(table):
        raise ValueError(f"{path} is truncated or damaged: it names {int(count):,} points, and holds {len(table):,}")
    if names is not None:
        return points_from_fields(path, [(names[at], table[:, at]) for at in kept])
    if len(kept) > 3 and len(table) > 8 and table[0, 0] in (0, 1) and (np.diff(table[:, 0]) == 1).all():
        raise ValueError(f"{path} is implausible as x, y, z: its first column counts the rows. Add a line of names")
    return np.ascontiguousarray(table[:, kept])

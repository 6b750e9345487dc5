"""Reads CSV as programs and spreadsheets save it."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Column, Columns, LogError, merged
from .names import EVALUATION, as_evaluation, has_role
from .records import NAME_FIELDS, SPLIT_FIELDS

HEADER_LINES = 100
"""The header is looked for among this many lines."""

_DELIMITERS = "\t;|, "
_CHUNK_ROWS = 1 << 15
_LOOKS_NUMERIC = re.compile(r"(?i)[-+−]?(?:[.,]?\d[\d.,'\s]*(?:e[-+−]?\d+)?|nan|inf|infinity)")
_FLOAT = r"(?i)^-?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_NO_VALUE = pa.array(["", "-", "na", "n/a", "#n/a", "null", "none", "no log", "undefined"])


class Header(NamedTuple):
    """A table's row of names, and its place among the rows."""

    delimiter: str
    row: int
    names: list[str]
    is_sure: bool = False
    """Whether most rows under it are as wide and hold numbers, which a line of text seldom has by chance."""


def find_header(lines: list[str]) -> Header | None:
    """The row of names above the first row of numbers, past any title."""
    for delimiter in _DELIMITERS:
        rows = _first_rows(lines, delimiter)
        first = next((place for place, row in enumerate(rows) if _is_data(row)), 0)
        width = len(_filled(rows[first])) if rows else 0
        above = [
            Header(delimiter, place, row)
            for place, row in enumerate(rows[:first])
            if len(_filled(row)) >= max(width - 1, 2) and not any(map(_is_number, _filled(row)[1:]))
        ]
        if above:
            best = max(above, key=lambda header: (any(map(has_role, header.names)), header.row))
            below = [row for row in rows[first:] if _filled(row)]
            fitting = [row for row in below if _is_data(row) and len(_filled(row)) <= len(best.names)]
            return best._replace(is_sure=len(fitting) > 0.8 * len(below))
    rows = _first_rows(lines, "\t")  # Or the file is one column.
    first = next((place for place, row in enumerate(rows) if len(row) == 1 and _is_number(row[0])), 0)
    return next(
        (Header("\t", place, rows[place], True) for place in reversed(range(first)) if rows[place]), None
    )


def read_table(lines: Iterable[str], header: Header) -> Columns:
    cells = _cells_by_name(islice(_rows(lines, header.delimiter), header.row + 1, None), header)
    plain = {name: _without_spacing(column) for name, column in cells.items()}
    marks = {name: _decimal_mark(column) for name, column in plain.items()}
    columns = {}
    for name, texts in plain.items():
        mark = marks[name] or _usual_mark(name, texts, set(marks.values()), header.delimiter)
        if len((column := _numbers(name, texts, mark)).rows):
            columns[name] = column
    return _apart_from_evaluation(_named_by_cells(columns, cells), cells)


def _first_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return list(_rows(lines, delimiter))
    except LogError:  # It is no table with this delimiter, and may be none at all.
        return []


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        yield from (line.split() for line in lines)
        return
    try:
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            yield [cell.strip() for cell in row]
    except csv.Error as error:
        raise LogError(f"is not valid CSV: {error}") from None


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


def _is_number(cell: str) -> bool:
    return _LOOKS_NUMERIC.fullmatch(cell) is not None


def _is_data(row: list[str]) -> bool:
    numbers = sum(map(_is_number, row))
    return numbers >= 2 and 3 * numbers >= len(_filled(row))


def _cells_by_name(rows: Iterator[list[str]], header: Header) -> dict[str, pa.Array]:
    """Of two columns with one name, the second gets its number added."""
    width, chunks = len(header.names), []
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        if long := next(
            (row for row in chunk if len(row) > width and any(map(_is_number, row[width:]))), None
        ):
            raise LogError(
                f"has a row with more cells than its header's {width}: {header.delimiter.join(long)[:80]!r}. "
                "If its numbers have commas, save it with semicolons or with decimal points"
            )
        columns = zip_longest([""] * width, *(row for row in chunk if row != header.names), fillvalue="")
        chunks.append([pa.array(column[1:], pa.string()) for column in islice(columns, width)])
    named: dict[str, pa.Array] = {}
    for place, (name, parts) in enumerate(zip(header.names, zip(*chunks))):
        if name:
            named[f"{name} ({place + 1})" if name in named else name] = pa.concat_arrays(parts)
    return named


def _without_spacing(cells: pa.Array) -> pa.Array:
    for old, new in (("−", "-"), ("\u00a0", ""), ("\u202f", ""), (" ", ""), ("'", "")):
        cells = pc.replace_substring(cells, old, new)
    return pc.utf8_ltrim(cells, "+")


def _any_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _decimal_mark(cells: pa.Array) -> str | None:
    """The mark that some cell shows to be the decimal one. `1,234` and `1.234` show nothing."""
    for mark, other in ((".", ","), (",", ".")):
        not_a_group = rf"(0?|\d{{4,}})[{mark}]\d+|\d+[{mark}](\d{{1,2}}|\d{{4,}})|\d+[{mark}]\d+[eE][-+]?\d+"
        if _any_match(cells, rf"^-?({not_a_group}|\d+([{other}]\d{{3}})+[{mark}]\d+)$"):
            return mark
    return None


def _usual_mark(name: str, cells: pa.Array, shown: set[str | None], delimiter: str) -> str:
    """For a column that does not show its mark: the others', or the one that goes with the delimiter."""
    if len(known := {mark for mark in shown if mark}) == 1:
        return known.pop()
    if not _any_match(cells, r"^-?\d+,\d{3}$"):
        return "."
    if delimiter == ";" and not known:
        return ","
    raise LogError(
        f"has numbers such as 1,234 in its column {name!r}, where the comma may mark decimals or thousands. "
        "Save it with decimal points and no thousands separators"
    )


def _numbers(name: str, cells: pa.Array, mark: str) -> Column:
    group = "," if mark == "." else "."
    is_grouped = pc.match_substring_regex(cells, rf"^-?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?$")
    texts = pc.if_else(is_grouped, pc.replace_substring(cells, group, ""), cells)
    texts = pc.replace_substring(texts, mark, ".")
    is_number = pc.match_substring_regex(texts, _FLOAT)
    rows = np.flatnonzero(is_number.to_numpy(zero_copy_only=False))
    others = cells.filter(pc.invert(is_number))
    others = others.filter(pc.invert(pc.is_in(pc.utf8_lower(others), _NO_VALUE)))
    if len(rows) and len(others) and has_role(name):
        warnings.warn(
            f"The column {name!r} has {len(others):,} cells that are not numbers, such as "
            f"{others[0].as_py()[:40]!r}. They were left out.",
            stacklevel=2,
        )
    return Column(rows, texts.filter(is_number).cast(pa.float64()).to_numpy())


def _text_column(cells: dict[str, pa.Array], names: tuple[str, ...], columns: Columns) -> pa.Array | None:
    return next((own for name, own in cells.items() if name.lower() in names and name not in columns), None)


def _named_by_cells(columns: Columns, cells: dict[str, pa.Array]) -> Columns:
    """Spreads out a table that has a row for each number, as `gradmeter export` writes."""
    value = next((name for name in columns if name.lower() == "value"), None)
    if value is None or (names := _text_column(cells, NAME_FIELDS, columns)) is None:
        return columns
    values = columns.pop(value)
    encoded = names.take(values.rows).dictionary_encode()
    numbers = encoded.indices.to_numpy()
    groups = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    return {name: values.select(own) for name, own in zip(encoded.dictionary.to_pylist(), groups)} | columns


def _apart_from_evaluation(columns: Columns, cells: dict[str, pa.Array]) -> Columns:
    if (splits := _text_column(cells, SPLIT_FIELDS, columns)) is None:
        return columns
    is_evaluation = pc.is_in(pc.utf8_lower(splits), pa.array(EVALUATION)).to_numpy(zero_copy_only=False)
    parts: dict[str, list[Column]] = {}
    for name, column in columns.items():
        for key, keep in (
            (name, ~is_evaluation[column.rows]),
            (as_evaluation(name), is_evaluation[column.rows]),
        ):
            if keep.any():
                parts.setdefault(key, []).append(column.select(keep))
    return {name: merged(own) for name, own in parts.items()}

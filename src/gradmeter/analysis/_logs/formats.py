"""Tells a log's format from its contents, and reads it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, islice
from pathlib import Path
from typing import IO

from . import events, table
from .columns import Collector, Columns, LogError, NoSeriesError
from .lines import LineReader, Pairs, cleaned
from .names import has_role
from .records import read_record, records_in

LONGEST_LINE = 1_000_000
"""In characters."""
LARGEST_DOCUMENT = 256 << 20
"""In bytes. A JSON document is parsed whole, which takes several times its size."""

_CHUNK = 1 << 17
_FIRST_TURN = 64
_MOST_KINDS_OF_ROW = 20_000
_JSON = json.JSONDecoder(parse_int=float)
_NOT_IN_TEXT = re.compile("[\0-\6]")
_DOCUMENT_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_LINES_START = re.compile(r"\s*\{[^\n]*\}[ \t]*\n\s*\S")


def read_log(paths: Sequence[Path], wanted: Collection[str]) -> Columns:
    """`paths` is one file, or the event files of one run. `wanted` are the fields that the user has named."""
    with paths[0].open("rb") as raw:
        start = raw.read(64)
    if events.is_event_file(paths[0], start):
        return events.read_events(paths)
    # The encoding is UTF-8, or UTF-16 as PowerShell writes it, with or without a byte-order mark.
    with paths[0].open(encoding=json.detect_encoding(start), errors="replace") as file:
        head = file.read(LONGEST_LINE + 2)
        if _NOT_IN_TEXT.search(head, 0, 1 << 13):
            raise NoSeriesError("is a binary file, not a log")
        file.seek(0)
        if _DOCUMENT_START.match(head) and not _JSON_LINES_START.match(head):
            return _read_document(file, paths[0].stat().st_size)
        chunks = _chunks(file)
        first = next(chunks, "")
        header = table.find_header(first.splitlines(keepends=True)[: table.HEADER_LINES])
        if header and (paths[0].suffix.lower() in (".csv", ".tsv") or _is_surely_a_header(header, wanted)):
            lines = chain.from_iterable(chunk.splitlines(keepends=True) for chunk in chain([first], chunks))
            return table.read_table(lines, header)
        return _read_lines(chain([first], chunks), wanted)


def _chunks(file: IO[str]) -> Iterator[str]:
    """Whole lines, many at a time."""
    lines = 0
    while chunk := file.read(_CHUNK):
        start, chunk = chunk.rfind("\n") + 1, chunk + file.readline(LONGEST_LINE + 1)
        if len(chunk.rstrip("\n")) - start > LONGEST_LINE:
            number = lines + chunk.count("\n", 0, start) + 1
            raise NoSeriesError(f"has a line of over {LONGEST_LINE:,} characters (line {number:,})")
        lines += chunk.count("\n")
        yield chunk


def _is_surely_a_header(header: table.Header, wanted: Collection[str]) -> bool:
    """Tells a table's header from a line of text that happens to stand above some numbers."""
    is_bare = not any(re.search(r"[:=]|\s\d", name) for name in header.names)
    return header.is_sure and is_bare and any(name in wanted or has_role(name) for name in header.names)


def _read_document(file: IO[str], size: int) -> Columns:
    if size > LARGEST_DOCUMENT:
        raise NoSeriesError(f"is a JSON document of over {LARGEST_DOCUMENT >> 20} MiB; save it as JSON Lines")
    collector = Collector()
    try:
        for row, record in enumerate(records_in(_JSON.decode(file.read()))):
            collector.add((row,), *read_record(record))
    except (ValueError, RecursionError) as error:
        raise LogError(f"is not valid JSON, and may have been cut short: {error}") from None
    return collector.columns()


def _read_lines(chunks: Iterable[str], wanted: Collection[str]) -> Columns:
    collector, reader, count = Collector(), LineReader(), 0
    for chunk in chunks:
        lines = dict(enumerate(cleaned(chunk).split("\n"), count))
        count += len(lines)
        # Lines that are read one by one teach the reader their form, so it soon gets another turn at the
        # rest.
        turn = _FIRST_TURN
        while lines:
            for rows in reader.read_known(lines):
                collector.add(*rows)
            for row in list(islice(lines, turn)):
                line = lines.pop(row)
                pairs = (_read_json_line(line) if line.startswith('{"') else None) or reader.read(line)
                # Prose, such as a model's samples, has new names without end.
                names, values = pairs if len(collector) < _MOST_KINDS_OF_ROW else _with_roles(pairs, wanted)
                if names:
                    collector.add((row,), names, values)
            turn *= 4
    return collector.columns()


def _with_roles(pairs: Pairs, wanted: Collection[str]) -> Pairs:
    keep = [name in wanted or has_role(name) for name in pairs[0]]
    return tuple(compress(pairs[0], keep)), list(compress(pairs[1], keep))


def _read_json_line(line: str) -> Pairs | None:
    try:
        return read_record(_JSON.decode(line))
    except (ValueError, RecursionError):
        # The last line of a job that was killed may end in the middle of a number.
        return None if "}" in line else ((), [])

"""Writes a run as rows of `step`, `key` and `value`, in bounded memory."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from .._format.run import LONG_SCHEMA, long_batches
from ._output import replacing
from ._recording import Recording

_GROUP_ROWS = 1 << 20


def export(recording: Recording, path: Path) -> int:
    """Writes the format that the file's suffix names, and returns the number of rows."""
    if (write := _WRITERS.get(path.suffix.lower())) is None:
        raise ValueError(f"Can't tell the format of {path}: end its name in .parquet, .csv or .jsonl")
    rows = 0

    def groups() -> Iterator[pa.Table]:
        """A run's batches may be a step each, which would make Parquet's row groups useless."""
        nonlocal rows
        held, size = [], 0
        for batch in long_batches(recording.reader):
            held.append(batch)
            size, rows = size + len(batch), rows + len(batch)
            if size >= _GROUP_ROWS:
                yield pa.Table.from_batches(held).combine_chunks()
                held, size = [], 0
        if size:
            yield pa.Table.from_batches(held).combine_chunks()

    with replacing(path, recording.reader.files) as file:
        write(groups(), file)
    return rows


def _parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    with pyarrow.parquet.ParquetWriter(file, LONG_SCHEMA, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)


def _csv(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    def as_text(key: str) -> str:
        """A spreadsheet would run a cell that starts like a formula, even in quotes."""
        return f"'{key}" if key.lstrip().startswith(("=", "+", "-", "@")) or key[:1] in "\t\r" else key

    file.write(b"step,key,value\n")
    options = pyarrow.csv.WriteOptions(include_header=False)
    for table in tables:
        pyarrow.csv.write_csv(table.set_column(1, "key", _map_keys(table, as_text)), file, options)


def _json_lines(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    for table in tables:
        text = table["value"].cast(pa.string())
        for spelling, word in (("nan", '"NaN"'), ("inf", '"Infinity"'), ("-inf", '"-Infinity"')):
            text = pc.if_else(pc.equal(text, spelling), word, text)
        pieces = '{"step": ', table["step"].cast(pa.string()), ', "key": ', _map_keys(table, json.dumps)
        for lines in pc.binary_join_element_wise(*pieces, ', "value": ', text, "}\n", "").chunks:
            file.write("".join(lines.to_pylist()).encode())


def _map_keys(table: pa.Table, change: Callable[[str], str]) -> pa.Array:
    keys = table["key"].combine_chunks().dictionary_encode()
    return pa.array(map(change, keys.dictionary.to_pylist()), pa.string()).take(keys.indices)


_WRITERS = {".parquet": _parquet, ".csv": _csv, ".jsonl": _json_lines, ".ndjson": _json_lines}

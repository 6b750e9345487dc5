"""The text that the demo trains on."""

import codecs
from pathlib import Path

LEAST_BYTES = 256

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path | None) -> bytes:
    """UTF-8 with plain newlines, however the file was saved. By default, Python's own language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        raw = path.expanduser().read_bytes()
    except OSError as error:
        raise type(error)(f"The text file {path} can't be read: {error.strerror}") from error
    text = _decode(raw)
    if "\0" in text:
        raise ValueError(f"{path} is not a text file: it has NUL bytes")
    data = text.replace("\r\n", "\n").replace("\r", "\n").encode()
    if len(data) < LEAST_BYTES:
        raise ValueError(
            f"{path} is too short to train on: it has {len(data)} bytes, and {LEAST_BYTES} are needed"
        )
    return data


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None)
    # Without a mark, UTF-16 shows by a zero in every other byte of most text.
    for name, high in (("utf-16-le", raw[1::2]), ("utf-16-be", raw[::2])):
        if encoding is None and 2 * high.count(0) > len(high):
            encoding = name
    if encoding:
        return raw.decode(encoding, errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")

"""The text that the demo trains on."""

from pathlib import Path

LEAST_BYTES = 256


def read_text(path: Path | None) -> bytes:
    """The file's bytes, which is what the model reads. By default, Python's own language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise type(error)(f"The text file {path} can't be read: {error.strerror}") from error
    if len(data) < LEAST_BYTES:
        raise ValueError(
            f"{path} is too short to train on: it has {len(data)} bytes, and {LEAST_BYTES} are needed"
        )
    return data

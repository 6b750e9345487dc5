"""Makes users' text safe to print."""


def printable(text: str) -> str:
    """`text` on one line, with control codes written out as Python would."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

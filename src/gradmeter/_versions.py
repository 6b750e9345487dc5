"""Refuses versions of other libraries that gradmeter can't work with, before any step is taken."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

FLOORS = {"torch": (2, 7), "transformers": (4, 55), "accelerate": (1, 9), "deepspeed": (0, 18)}
"""The oldest releases. pip holds users to them only where they install the matching extra."""


def release(library: str) -> tuple[int, ...]:
    """The major and minor version, so that a vendor's build such as 2.7.0a0+7c8ec84 counts as 2.7."""
    return tuple(map(int, re.findall(r"\d+", import_module(library).__version__)[:2]))


def require_floor(library: str) -> None:
    if release(library) < FLOORS[library]:
        floor = ".".join(map(str, FLOORS[library]))
        raise RuntimeError(
            f"gradmeter needs {library} {floor} or later, and this is {import_module(library).__version__}. "
            f"Upgrade it with: pip install '{library}>={floor}'"
        )


@contextmanager
def relying_on(library: str) -> Iterator[None]:
    """A block of set-up that reads a library's private attributes, which any release may move."""
    try:
        yield
    except AttributeError as error:
        raise RuntimeError(
            f"gradmeter needs something that this version of {library} lacks: {error}. "
            "docs/support.md lists the versions that it is tested with."
        ) from error

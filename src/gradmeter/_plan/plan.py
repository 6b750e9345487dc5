"""The job's parameters in one order. A table has a row for each, on every rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import upload
from .._layout.axis import Axis
from .._layout.entries import Entry
from .._layout.orientation import Orientation


class Parameter(NamedTuple):
    """What every rank knows of a parameter, whether or not it holds any of it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str
    trainable: bool
    orientation: Orientation
    is_split: bool

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass
class Plan:
    team: Axis
    pipeline: Axis | None
    device: torch.device
    parameters: list[Parameter]
    entries: list[Entry | None]
    """None where this rank holds nothing of the parameter, as on another stage."""
    piece_counts: list[int]
    """Of how many different pieces this rank's is one."""
    holder_counts: list[int]
    known: list[Entry]
    """All of this rank's entries, with those whose mesh leaves this rank out."""

    def __post_init__(self) -> None:
        self.names = tuple(parameter.name for parameter in self.parameters)
        self.pieces = self.upload(self.piece_counts)
        self.holders = self.upload(self.holder_counts)
        self._is_split = self.upload([parameter.is_split for parameter in self.parameters], torch.bool)

    def upload(self, values: object, dtype: torch.dtype = torch.float64) -> Tensor:
        return upload(values, self.device, dtype)

    def copies(self, present: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """What to divide by after the ranks have added up `pieces` times a sum over their own piece.

        `present` is how many ranks had a tensor to measure. A missing piece counts as zeros, but a missing
        copy says nothing about the others.
        """
        return torch.where(self._is_split[rows], self.holders[rows], present.clamp(min=1))

    def keys(self, prefix: str, rows: Sequence[int] | None = None) -> tuple[str, ...]:
        return tuple(
            f"{prefix}/{self.names[row]}" for row in (range(len(self.names)) if rows is None else rows)
        )

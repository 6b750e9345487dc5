"""How a tensor is read as a matrix."""

import math
from typing import NamedTuple

from torch import Tensor

from .._layout.orientation import Orientation


class Form(NamedTuple):
    """A tensor as a tall matrix, [long, short], on which all work is done. A vector is one column."""

    shape: tuple[int, ...]
    long_axes: tuple[int, ...]
    short_axes: tuple[int, ...]
    outputs_are_long: bool

    @classmethod
    def of(cls, shape: tuple[int, ...], orientation: Orientation, transpose: bool) -> "Form":
        axes = tuple(range(len(shape)))
        if len(shape) < 2:
            return cls(shape, axes, (), True)
        outputs = {
            "linear": axes[:-1],
            "embedding": axes[-1:],
            "convolution": axes[:1],
            "transposed convolution": axes[1:2],
        }[orientation]
        inputs = tuple(axis for axis in axes if axis not in outputs)
        # Of two equal sides the first is the long one, since that is how tensors are usually sharded.
        long, short = sorted((outputs, inputs), key=lambda side: (-math.prod(shape[i] for i in side), side))
        return cls(shape, long, short, (long == outputs) != transpose)

    @property
    def is_diagonal(self) -> bool:
        return len(self.shape) < 2

    @property
    def long(self) -> int:
        return math.prod(self.shape[axis] for axis in self.long_axes)

    @property
    def short(self) -> int:
        return math.prod(self.shape[axis] for axis in self.short_axes)

    @property
    def out_in(self) -> tuple[int, int]:
        if self.is_diagonal:
            return self.long, self.long
        return (self.long, self.short) if self.outputs_are_long else (self.short, self.long)

    def tall(self, strip: Tensor) -> Tensor:
        """The tensor, or a strip cut from it along the first long axis, as rows of the tall matrix."""
        rows = math.prod(strip.shape[axis] for axis in self.long_axes)
        return strip.permute((*self.long_axes, *self.short_axes)).reshape(rows, self.short)

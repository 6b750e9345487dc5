"""Statistics of a list of tensors from torch's foreach operators, which take the whole list in one launch."""

import math

import torch
from torch import Tensor

from .uploads import constant

Tensors = list[Tensor] | tuple[Tensor, ...]
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def widest(tensor: Tensor) -> Tensor:
    return tensor.to(_widest_dtype(tensor))


def stack(tensors: Tensors) -> Tensor:
    """Without a launch for the lone tensor of a backward hook."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def copies(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    made = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(made, tensors)
    return made


def norms(tensors: Tensors, p: float) -> Tensor:
    """In float64. On CUDA this is the one reduction that widens as it reads, with no wide copy first."""
    return stack(torch._foreach_norm(tensors, p, dtype=_widest_dtype(tensors[0])))


def stats(tensors: list[Tensor]) -> Tensor:
    """A row of `Column` for each tensor.

    The only foreach reductions are the norm and the maximum, so sums and counts are written as 1-norms.
    """
    real, sizes = tensors, tensors
    if tensors[0].is_complex():
        real, sizes = [tensor.real for tensor in tensors], [widest(tensor).abs() for tensor in tensors]
    total = norms(torch._foreach_clamp_min(real, 0), 1) - norms(torch._foreach_clamp_max(real, 0), 1)
    largest = norms(sizes, math.inf)
    smallest = torch.where(largest.isnan(), math.nan, _smallest(sizes))
    counts = constant([tensor.numel() for tensor in tensors], total.device) - _zeros_and_finite(sizes)
    return torch.stack([norms(tensors, 2), total, smallest, largest, *counts], 1)


def _smallest(tensors: list[Tensor]) -> Tensor:
    """The least absolute values. CUDA's foreach maximum pads with zeros, so that of -|x| would be wrong.

    But the bits of |x| sort as the values do, and their distance from the largest integer is not negative.
    """
    dtype = tensors[0].dtype
    integer = _INTEGERS[dtype.itemsize]
    top = torch.iinfo(integer).max
    bits = [size.view(integer) for size in torch._foreach_abs(tensors)]
    torch._foreach_neg_(bits)
    torch._foreach_add_(bits, top)
    return (top - torch.stack(torch._foreach_max(bits))).view(dtype).double()


def _zeros_and_finite(tensors: list[Tensor]) -> Tensor:
    """How many entries are zero, and how many are finite."""
    negative = torch._foreach_abs(tensors)
    torch._foreach_neg_(negative)
    finite = _count_positive(torch._foreach_add(negative, math.inf))  # inf - inf is NaN.
    torch._foreach_floor_(negative)  # Now -1 or less, but for the zeros.
    torch._foreach_add_(negative, 1)
    torch._foreach_clamp_min_(negative, 0)
    return torch.stack([_count_positive(negative), finite])


def _count_positive(tensors: Tensors) -> Tensor:
    """Of tensors with no negative entries, which it overwrites. In torch the sign of NaN is 0."""
    torch._foreach_sign_(tensors)
    return norms(tensors, 1)


def _widest_dtype(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64

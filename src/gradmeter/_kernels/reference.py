"""The kernel in plain tensor code. It runs on any device, never reads it, and defines the right answer."""

import math

import torch
from torch import Tensor

from .blocks import batches_of, blocks_of, fold, is_one_span, merge_stats
from .tables import Column, combine

# How many entries a temporary may hold. An accelerator wants few, large launches.
_CPU_BLOCK = 1 << 18
_DEVICE_BLOCK = 1 << 24


class Reference:
    """Works on non-empty tensors of one dtype and device, of which all or none are one span of memory.

    Faster kernels override what they can do.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.device, self.dtype = tensors[0].device, tensors[0].dtype
        self._is_plain = is_one_span(tensors[0]) and not self.dtype.is_complex
        self._block = _CPU_BLOCK if self.device.type == "cpu" else _DEVICE_BLOCK

    def norms(self, p: float) -> Tensor:
        if p not in (1, 2, math.inf):
            blocks, counts = self._blocks(self._block)
            return combine(
                fold(torch.stack([combine(_wide(x).abs().flatten(), p) for x in blocks]), counts), p
            )
        # Asking for float64 copies the input, except in CUDA's fused kernel, which takes dense, real tensors.
        is_fused = self.device.type == "cuda" and self._is_plain
        blocks, counts = self._blocks(math.inf if is_fused else self._block)
        return combine(fold(_foreach_norm(blocks, p), counts), p)

    def clamped_norms(self, limits: Tensor) -> Tensor:
        """The 2-norms that the tensors would have after `clamp_(limits)`."""
        blocks, counts = self._blocks(self._block)
        each = self._per_tensor(limits.to(self.dtype.to_real()))
        bounds = [bound for bound, count in zip(each, counts) for _ in range(count)]
        found = []
        for batch in batches_of(blocks, self._block):
            sizes = torch._foreach_abs([_as_real(block) for block in blocks[batch]])
            torch._foreach_clamp_max_(sizes, bounds[batch])
            found.append(_foreach_norm(list(sizes), 2))
        return combine(fold(torch.cat(found), counts), 2)

    def stats(self) -> Tensor:
        blocks, counts = self._blocks(self._block)
        table = merge_stats(torch.stack([_block_stats(block) for block in blocks]), counts)
        table[:, Column.NORM] = self.norms(2)
        return table

    def row_norms(self) -> Tensor:
        """The 2-norm of each slice along the first axis, tensor after tensor."""
        dense = (tensor.to_dense() for tensor in self.tensors)
        blocks = (rows for x in dense for rows in x.split(max(1, self._block * len(x) // x.numel())))
        return torch.cat(
            [torch.linalg.vector_norm(_wide(rows).reshape(len(rows), -1), dim=1) for rows in blocks]
        )

    def scale_(self, factors: Tensor) -> None:
        """Multiplies all tensors by one factor, or each by its own."""
        targets = self._targets()
        factors = factors.to(torch.promote_types(targets[0].dtype, torch.float32))
        if factors.dtype != targets[0].dtype and self.device.type != "cpu":
            # An accelerator rounds a 0-d factor to the half-precision dtype first; a 1-d one stays wide.
            widened = factors[:, None].unbind() if factors.ndim else (factors[None],) * len(targets)
            torch._foreach_mul_([target if target.ndim else target[None] for target in targets], widened)
        elif factors.ndim:
            torch._foreach_mul_(targets, factors.unbind())
        else:
            torch._foreach_mul_(targets, factors)

    def scale_rows_(self, factors: Tensor) -> None:
        """Multiplies each slice along the first axis by its factor, in the order of `row_norms`."""
        factors = factors.to(torch.promote_types(self.dtype.to_real(), torch.float32))
        for tensor, own in zip(self.tensors, factors.split([len(tensor) for tensor in self.tensors])):
            target, each = (
                (tensor._values(), own[tensor._indices()[0]]) if tensor.is_sparse else (tensor, own)
            )
            target.mul_(each.view(-1, *[1] * (target.ndim - 1)))

    def clamp_(self, limits: Tensor) -> None:
        """Clamps each tensor to plus or minus its limit; a complex one, in both parts."""
        for tensor in self.tensors:
            if tensor.is_sparse:  # Repeated indices have to be added up before they are clamped.
                tensor.copy_(tensor.coalesce())
        targets = self._targets()
        limits = limits.to(self.dtype.to_real())
        torch._foreach_clamp_max_(targets, self._per_tensor(limits))
        torch._foreach_clamp_min_(targets, self._per_tensor(-limits))

    def _targets(self) -> list[Tensor]:
        """Real views of each stored entry once, for writing."""
        return self.tensors if self._is_plain else [_as_real(_storage(tensor)) for tensor in self.tensors]

    def _per_tensor(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.expand(len(self.tensors)).unbind()

    def _blocks(self, size: float) -> tuple[list[Tensor], list[int]]:
        """The entries in blocks, and how many of them each tensor has."""
        if self._is_plain and max(map(Tensor.numel, self.tensors)) <= size:
            return self.tensors, [1] * len(self.tensors)
        split = [list(blocks_of(_entries(tensor), size)) for tensor in self.tensors]
        return [block for own in split for block in own], list(map(len, split))


def _entries(tensor: Tensor) -> Tensor:
    """The stored entries, for reading."""
    if tensor.layout is torch.strided:
        return tensor
    values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return values if values.numel() else values.new_zeros(1)


def _storage(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor._values() if tensor.is_sparse else tensor.values()
    if 0 in tensor.stride():
        return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return tensor


def _as_real(tensor: Tensor) -> Tensor:
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def _wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(_wide_dtype(tensor))


def _foreach_norm(tensors: list[Tensor], p: float) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, p, dtype=_wide_dtype(tensors[0])))


def _block_stats(block: Tensor) -> Tensor:
    sizes = (_wide(block) if block.is_complex() else block).abs()
    found = [
        sizes.new_zeros(()),  # The norm, which comes from `norms`.
        block.real.sum(dtype=torch.float64),
        *torch.aminmax(sizes),
        torch.count_nonzero(sizes),
        sizes.numel() - sizes.isfinite().sum(),
    ]
    return torch.stack([value.double() for value in found])

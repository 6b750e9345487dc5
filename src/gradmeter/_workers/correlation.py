"""The exact mean correlation between workers' gradients, without any pair of them meeting."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._collectives import distinct, failing_together, note_own_gpu, sum_over
from .._kernels import batches_of, blocks_of, move
from .._layout import fsdp2
from .._layout.arguments import Parameters, find_parameters
from .._layout.axis import Group, as_axis, whole_job
from .._layout.gradients import gradient_of
from .._norms import result_dtype
from .sketch import as_real

_CHUNK = 1 << 18


def mean_over_pairs(total: Tensor, count: Tensor) -> Tensor:
    """The mean inner product of `count` unit vectors, from the squared norm of their sum."""
    return torch.where(count > 1, (total - count) / (count * (count - 1)), math.nan).clamp(-1, 1)


@torch.no_grad()
def gradient_correlation(
    parameters: Parameters, *, group: Group | None = None, centered: bool = True
) -> Tensor:
    """The mean, over pairs of workers, of the Pearson correlation of their flattened gradients.

    Call it on every rank of `group` while the gradients are not yet reduced: after a backward pass under
    DDP's `no_sync()` or FSDP2's `set_requires_gradient_sync(False)`. A missing gradient counts as zeros, and
    pairs in which one is constant are left out; with no pair left the result is NaN.

    Args:
        parameters: A module, a tensor, or an iterable of either.
        group: The workers; all ranks by default.
        centered: False gives the cosine.
    """
    world = whole_job() if group is None else as_axis(group, "group")
    with failing_together(world):
        found = find_parameters(parameters)
        note_own_gpu(found.parameters)
        gradients = _own_gradients(found.parameters, found.shardings)
        if world.size == 1:
            raise ValueError(
                "gradient_correlation compares workers, so it needs a group of two or more ranks"
            )
    if len(distinct([tuple(gradient.shape) for gradient in gradients], world)) > 1:
        raise ValueError("gradient_correlation needs the same parameters on every rank of its group")
    device, size = gradients[0].device, sum(gradient.numel() for gradient in gradients)
    zero = torch.zeros((), dtype=torch.float64, device=device)
    mean = sum((chunk.sum() for chunk in _chunks(gradients, device)), zero) / size if centered else zero
    length = sum((chunk.sub_(mean).square_().sum() for chunk in _chunks(gradients, device)), zero).sqrt()
    is_constant = length <= 1e-14 * mean.abs() * math.sqrt(size)
    is_constant &= length.isfinite()
    total, unit = zero, torch.where(is_constant, 0.0, 1 / length)
    for chunk in _chunks(gradients, device):
        total = total + sum_over([chunk.sub_(mean).mul_(unit)], world)[0].square_().sum()
    (count,) = sum_over([(~is_constant).double()], world)
    return mean_over_pairs(total, count).to(result_dtype(found.parameters))


def _own_gradients(parameters: list[Tensor], shardings: list) -> list[Tensor]:
    managed, gradients = fsdp2.managed(), []
    for parameter, sharding in zip(parameters, shardings):
        own = managed.get(id(parameter))
        if own and own.is_retied:
            raise ValueError("A weight was tied after fully_shard, so it has no one gradient. Leave it out.")
        gradient = own.unreduced_gradient() if own else gradient_of(parameter)
        if own and gradient is None and parameter.grad is not None:
            raise ValueError(
                "These gradients are reduced already: call set_requires_gradient_sync(False) first"
            )
        if isinstance(gradient, DTensor) or (sharding.split_axes and not own):
            raise ValueError(
                "gradient_correlation needs each worker's whole gradient on one rank, as under DDP or FSDP2. "
                "With tensor parallelism, use gradmeter.track.Correlation."
            )
        if parameter.requires_grad:
            nothing = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
            gradients.append(as_real(nothing.expand(parameter.shape) if gradient is None else gradient))
    if not gradients:
        raise ValueError("gradient_correlation was given no trainable parameter, or a spent generator")
    return gradients


def _chunks(gradients: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """The flattened gradients, a fresh float64 stretch at a time."""
    blocks = [block for gradient in gradients for block in blocks_of(gradient, _CHUNK)]
    for batch in batches_of(blocks, _CHUNK):
        yield torch.cat([move(block, device).flatten() for block in blocks[batch]]).double()

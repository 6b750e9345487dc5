"""The plain functions: norms and clipping with no set-up and no state."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _checks
from .._layout.arguments import Parameters
from .._layout.axis import Group
from . import traced
from .eager import Given, result_dtype

__all__ = [
    "EPSILON",
    "clip_factor",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "grad_norm",
    "result_dtype",
]

EPSILON = 1e-6


@torch.no_grad()
def grad_norm(
    parameters: Parameters, norm_type: float | str = 2.0, *, pipeline: Group | None = None
) -> Tensor:
    """The norm of all gradients as one vector, however they are spread over ranks.

    Args:
        parameters: A module, a tensor, or an iterable of either. FSDP1 needs the module.
        norm_type: Any p > 0, or `"inf"`.
        pipeline: The process group or 1-D mesh whose ranks hold different stages.

    Returns:
        A plain 0-d tensor, the same on every rank: float32, or float64 if any input is.
    """
    p = _checks.norm_order(norm_type)
    parameters, gradients = _if_traced(parameters, pipeline)
    if gradients is not None:
        return traced.total_norm(gradients, p).to(result_dtype(gradients))
    return _untraced(lambda: Given.gradients(parameters, pipeline).norm(p)[1])


@torch.no_grad()
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pipeline: Group | None = None,
) -> Tensor:
    """Scales the gradients in place so that their `grad_norm` is at most `max_norm`; returns it as it was.

    If the norm is not finite the gradients stay as they are, and `error_if_nonfinite` raises. `foreach` is
    accepted for calls written for torch, and has no effect.
    """
    limit, p = _checks.limit(max_norm, "max_norm"), _checks.norm_order(norm_type)
    parameters, gradients = _if_traced(parameters, pipeline)
    if gradients is not None:
        norm = _checked(traced.total_norm(gradients, p), error_if_nonfinite)
        traced.scale_(gradients, clip_factor(norm, limit))
        return norm.to(result_dtype(gradients))

    def clip() -> Tensor:
        given = Given.gradients(parameters, pipeline, to_clip=True)
        norm, result = given.norm(p)
        given.scale_(clip_factor(_checked(norm, error_if_nonfinite), limit))
        return result

    return _untraced(clip)


@torch.no_grad()
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float, total_norm: Tensor | float, foreach: bool | None = None
) -> None:
    """Scales the gradients in place as `clip_grad_norm_` would if their norm were `total_norm`.

    It takes no collective. If `total_norm` is not finite the gradients stay as they are.
    """
    if isinstance(total_norm, DTensor):  # As torch's `get_total_norm` gives it.
        total_norm = total_norm.full_tensor()
    if not isinstance(total_norm, Tensor):
        total_norm = torch.tensor(_checks.number(total_norm, "total_norm"), dtype=torch.float64, device="cpu")
    if total_norm.numel() != 1:
        raise ValueError(f"total_norm must be one number, not a tensor of shape {tuple(total_norm.shape)}")
    factor = clip_factor(total_norm.reshape(()).double(), _checks.limit(max_norm, "max_norm"))
    parameters, gradients = _if_traced(parameters, None)
    if gradients is not None:
        traced.scale_(gradients, factor)
    else:
        _untraced(lambda: Given.gradients(parameters, to_clip=True).scale_(factor))


@torch.no_grad()
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps each entry of the gradients to plus or minus `clip_value`, in place."""
    limit = _checks.limit(clip_value, "clip_value")
    parameters, gradients = _if_traced(parameters, None)
    if gradients is not None:
        traced.clamp_(gradients, limit)
    else:
        _untraced(lambda: Given.gradients(parameters, to_clip=True).clamp_(limit))


@torch.no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pipeline: Group | None = None,
) -> Tensor:
    """The norm of the tensors themselves. It knows no marks, and needs the same meshes all over a stage."""
    p = _checks.norm_order(norm_type)
    if traced.is_tracing():
        tensors = [tensor for tensor in traced.listed(tensors) if tensor is not None]
        if pipeline is None and all(isinstance(tensor, Tensor) for tensor in tensors):
            return _checked(traced.total_norm(tensors, p), error_if_nonfinite).to(result_dtype(tensors))
    norm, result = _untraced(lambda: Given.tensors(tensors, pipeline).norm(p))
    _checked(norm, error_if_nonfinite)
    return result


def clip_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    """min(1, limit / (norm + 1e-6)), or 1 where the norm is not finite."""
    return torch.where(norm < torch.inf, torch.div(limit, norm + EPSILON).clamp(max=1), 1.0)


def _if_traced(parameters: Any, pipeline: Group | None) -> tuple[Any, list[Tensor] | None]:
    """The parameters again, as a generator is spent here; and their gradients, if they can be traced."""
    if pipeline is not None or not traced.is_tracing():
        return parameters, None
    items = traced.listed(parameters)
    return items, traced.gradients_of(items)


@torch.compiler.disable
def _untraced(work: Callable[[], Any]) -> Any:
    """Under `torch.compile` this is a graph break."""
    return work()


def _checked(norm: Tensor, error_if_nonfinite: bool) -> Tensor:
    if error_if_nonfinite and not norm.isfinite():  # The host read that the caller asked for.
        raise RuntimeError(
            f"The total norm is non-finite ({norm.item()}), and error_if_nonfinite is set. "
            "No gradient was changed."
        )
    return norm

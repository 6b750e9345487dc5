"""The plain functions: norms and clipping with no set-up and no state."""

import warnings
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._backends import refuse_bare
from .._collectives import sum_over
from .._kernels import TensorBatch
from .._layout.arguments import Parameters, find_parameters, find_tensors
from .._layout.axis import Group, as_axis
from .._layout.gradients import GradientShards
from .._layout.sharding import Sharding
from .._reduce.total_norm import Merge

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
    return _Measured.of_gradients(parameters, norm_type, pipeline).result()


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
    limit = _checks.limit(max_norm, "max_norm")
    measured = _Measured.of_gradients(parameters, norm_type, pipeline)
    result = measured.result(error_if_nonfinite)
    measured.stored.scale_(clip_factor(measured.norm, limit))
    return result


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
    found, shardings = find_tensors(tensors)
    _warn_if_empty(found, tensors, pipeline)
    return _Measured(found, found, shardings, norm_type, pipeline, same_lists=False).result(
        error_if_nonfinite
    )


def clip_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    """min(1, limit / (norm + 1e-6)), or 1 where the norm is not finite."""
    return torch.where(norm < torch.inf, torch.div(limit, norm + EPSILON).clamp(max=1), 1.0)


def result_dtype(parameters: Iterable[Any]) -> torch.dtype:
    wide = not {parameter.dtype for parameter in parameters}.isdisjoint((torch.float64, torch.complex128))
    return torch.float64 if wide else torch.float32


class _Measured:
    def __init__(
        self,
        gradients: Sequence[Tensor | None],
        parameters: Sequence[Tensor],
        shardings: Sequence[Sharding],
        norm_type: float | str,
        pipeline: Group | None,
        same_lists: bool = True,
    ) -> None:
        p = _checks.norm_order(norm_type)
        merge = Merge(shardings, None if pipeline is None else as_axis(pipeline, "pipeline"), same_lists)
        device = parameters[0].device if parameters else merge.default_device()
        local = GradientShards(gradients, parameters, shardings, sum_over)
        settled = TensorBatch(local.reduced, device)
        self.stored = settled if local.reduced is local.stored else TensorBatch(local.stored, device)
        self.norm = merge.total(settled, p)
        self._dtype = result_dtype(self.stored.one_of_each_kind() or parameters)

    @classmethod
    def of_gradients(cls, given: Parameters, norm_type: float | str, pipeline: Group | None) -> "_Measured":
        parameters, shardings = find_parameters(given)
        _warn_if_empty(parameters, given, pipeline)
        if parameters and parameters[0].grad is None:
            refuse_bare(parameters)
        return cls([parameter.grad for parameter in parameters], parameters, shardings, norm_type, pipeline)

    def result(self, error_if_nonfinite: bool = False) -> Tensor:
        if error_if_nonfinite and not self.norm.isfinite():  # The host read that the caller asked for.
            raise RuntimeError(
                f"The total norm is non-finite ({self.norm.item()}), and error_if_nonfinite is set. "
                "No gradient was changed."
            )
        return self.norm.to(self._dtype)


def _warn_if_empty(found: list[Tensor], given: object, pipeline: Group | None) -> None:
    is_empty_stage = pipeline is not None and isinstance(given, Sized | torch.nn.Module)
    if not found and not is_empty_stage:
        warnings.warn(
            "gradmeter was given an empty set of tensors, so the norm is 0 and nothing is clipped. "
            "A generator such as model.parameters() is spent after one use: pass the model, or a list.",
            stacklevel=2,
        )

"""What `GradScaler` has done to an optimizer's gradients, through its private attributes."""

from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer


def checked(scaler: Any) -> GradScaler | None:
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler= takes a GradScaler or a ShardedGradScaler, not {type(scaler).__name__}")
    return scaler if scaler is not None and scaler.is_enabled() else None


def current(scaler: GradScaler) -> Tensor:
    """Once it has scaled a loss. Unlike `get_scale`, this does not wait for the device."""
    assert scaler._scale is not None
    return scaler._scale.reshape(())


def carried_by(optimizer: Optimizer, handed: Any, scaler: GradScaler | None) -> Tensor | None:
    """The factor by which the optimizer's gradients are too large right now, if any.

    `handed` is what the scaler knows it as: itself, or a wrapper.
    """
    if (scale := getattr(optimizer, "grad_scale", getattr(handed, "grad_scale", None))) is not None:
        return scale  # A fused optimizer, in the middle of `scaler.step`.
    if scaler is None:
        return None
    state = scaler._per_optimizer_states.get(id(handed))
    return scaler._scale if state is None or state["stage"] is OptState.READY else None

"""Makes optimizers pass over a step."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer


def obeys_device_flag(optimizer: Optimizer) -> bool:
    """Whether the optimizer's next step can be called off by `found_inf`, with no host read."""
    groups = optimizer.param_groups
    if not (getattr(optimizer, "_step_supports_amp_scaling", False) and all(g.get("fused") for g in groups)):
        return False
    # A fused SGD step that is called off before it has momentum buffers leaves them uninitialised.
    return not isinstance(optimizer, torch.optim.SGD) or all(
        optimizer.state.get(parameter, {}).get("momentum_buffer") is not None
        for group in groups
        if group["momentum"]
        for parameter in group["params"]
        if parameter.grad is not None
    )


def flag(optimizer: Optimizer, skip: Tensor) -> Callable[[], None]:
    """Sets the optimizer's `found_inf` for this step. Returns what undoes that."""
    earlier = getattr(optimizer, "found_inf", None)
    if earlier is None:
        vars(optimizer)["found_inf"] = skip.float()
        return lambda: vars(optimizer).pop("found_inf", None)
    vars(optimizer)["found_inf"] = (skip.to(earlier.device) | (earlier != 0)).float()
    return lambda: None  # The scaler deletes its own.


def hide_gradients(optimizer: Optimizer) -> Callable[[], None]:
    """A hook can't cancel a step, but optimizers pass over parameters that have no gradient."""
    undo = ExitStack()
    for group in optimizer.param_groups:
        # Some keep a step count in the group, and advance it whatever the parameters have.
        undo.callback(_restore, group, dict(group))
        for parameter in group["params"]:
            if parameter.grad is not None:
                undo.callback(_give_back, parameter, parameter.grad)
                parameter.grad = None
    return undo.close


def _restore(group: dict[str, object], saved: dict[str, object]) -> None:
    group.clear()
    group.update(saved)


def _give_back(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is not None:
        return
    if gradient.dtype == parameter.dtype:
        parameter.grad = gradient
    else:  # As FSDP1 itself does with low-precision gradients, which plain assignment refuses.
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.data = gradient

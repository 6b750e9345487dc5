"""Makes optimizers pass over a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._patches import replaced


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


def flag(optimizer: Optimizer, skip: Tensor) -> AbstractContextManager[None]:
    """Sets the optimizer's `found_inf` for the block, beside what a scaler has found."""
    if (earlier := getattr(optimizer, "found_inf", None)) is not None:
        skip = skip.to(earlier.device) | (earlier != 0)
    return replaced(optimizer, "found_inf", skip.float())


def hide_gradients(optimizer: Optimizer) -> Callable[[], None]:
    """torch's optimizers pass over parameters that have no gradient. Returns what gives them back."""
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

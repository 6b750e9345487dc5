"""`fully_shard`'s state, through its private attributes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule


def groups() -> Iterator[Any]:
    """Every live group of parameters that is gathered and reduced together."""
    for module, reference in list(_module_state_mapping.items()):
        state: Any = reference()
        if isinstance(module, FSDPModule) and state is not None:
            found = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if found is None else found)


def resting_parameters() -> dict[int, Tensor]:
    """The sharded parameter for the id of each stand-in that a forward pass has left on a module.

    Stand-ins have no gradient, so a norm over them would silently leave out part of the model.
    """
    return {
        id(getattr(param._module_info.module, param._module_info.param_name)): param.sharded_param
        for group in groups()
        if not group.is_sharded
        for param in group.fsdp_params
    }

"""`fully_shard`'s state, through its private attributes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from .._patches import wrapped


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


class Managed(NamedTuple):
    """A parameter that `fully_shard` gathers for each pass."""

    group: Any
    param: Any
    is_retied: bool = False
    """Tied after `fully_shard`, so that each of its modules gathers it and gets part of the gradient."""

    @property
    def workers(self) -> DeviceMesh:
        """The ranks whose gradients are averaged."""
        return getattr(self.param, "mesh_info", self.group.mesh_info).mesh

    @property
    def share_of_mean(self) -> float:
        """The mean of the workers' gradients, over what they are reduced to: 1 unless a factor is set."""
        factor = getattr(self.group, "gradient_divide_factor", None)
        return 1.0 if factor is None else float(factor) / self.workers.size()

    @property
    def gathered_spec(self) -> Any:
        """How the gathered parameter is still spread, under tensor parallelism; else None."""
        return getattr(self.param, "_unsharded_dtensor_spec", None) or getattr(self.param, "_tp_spec", None)

    def unreduced_gradient(self) -> Tensor | None:
        gathered = getattr(self.param, "_unsharded_param", None)
        kept = self.param.unsharded_accumulated_grad
        return kept if kept is not None or gathered is None else gathered.grad

    def has_unreduced_gradient(self) -> bool:
        return self.unreduced_gradient() is not None or self.group._partial_reduce_output is not None

    def has_gradient(self) -> bool:
        return self.param.sharded_param.grad is not None or self.has_unreduced_gradient()

    def when_gathered(self, visit: Callable[[Tensor], None]) -> AbstractContextManager[None]:
        """Calls `visit` with the parameter that backward will see, if there is one before the block ends.

        It is made by the first forward pass and then kept. Waiting for that costs no collective or memory.
        """
        param = self.param
        if hasattr(param, "_unsharded_param"):
            visit(param._unsharded_param)
            return nullcontext()

        def make_and_visit(make: Callable[[], None]) -> None:
            is_new = not hasattr(param, "_unsharded_param")
            make()
            if is_new:
                visit(param._unsharded_param)

        return wrapped(param, "init_unsharded_param", make_and_visit)


def managed() -> dict[int, Managed]:
    """By the id of the sharded parameter."""
    found: dict[int, Managed] = {}
    for group in groups():
        for param in group.fsdp_params:
            # Until its first pass, FSDP has not noticed a parameter that `to_empty` put on the module.
            current = getattr(param._module_info.module, param._module_info.param_name)
            earlier = found.get(id(current)) or found.get(id(param.sharded_param))
            own = Managed(group, param, earlier is not None and earlier.param is not param)
            found[id(current)] = found[id(param.sharded_param)] = own
    return found

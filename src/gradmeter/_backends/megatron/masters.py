"""The tensors that Megatron's optimizers update in place of a model's parameters.

Those are float32 master weights, or the distributed optimizer's shards. Their `.grad` is what the update
uses: float32, and without the loss scale.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from ..._layout import megatron
from ..._layout.params import LocalParam, Model, find_params

# Of each optimizer that is known, its lists of the model's parameters and of the tensors that stand for them.
_PAIRED_LISTS = {
    "FP32Optimizer": [],
    "Float16OptimizerWithFloat16Params": [("float16_groups", "fp32_from_float16_groups")],
    "DistributedOptimizer": [
        ("model_float16_groups", "shard_fp32_from_float16_groups"),
        ("model_fp32_groups", "shard_fp32_groups"),
    ],
}


class Slot(NamedTuple):
    """A parameter, and the tensor that the inner `optimizer` updates for it on this rank."""

    parameter: Tensor
    master: Tensor
    optimizer: Any


@dataclass(eq=False)
class MegatronParam(LocalParam):
    """A parameter under a Megatron optimizer. One that no optimizer holds has no slot."""

    slot: Slot | None = None

    def gradient(self) -> Tensor | None:
        if self.slot is None:
            return None
        return self.slot.master.grad if self.region.numel else self.slot.master

    def weights(self) -> Tensor:
        if self.slot is not None:
            return self.slot.master.detach()
        return self.place.cut(super().weights()) if self.place else super().weights()

    def state(self, optimizer: Any, key: str) -> Tensor | None:
        if self.slot is None:
            return None
        found = optimizer.state.get(self.slot.master, {}).get(key)
        return found if isinstance(found, Tensor) and found.shape == self.slot.master.shape else None


def members_of(optimizer: Any) -> list[Any]:
    """The optimizers in a chain, such as that of the dense parameters and that of the experts."""
    if type(optimizer).__name__ != "ChainedOptimizer":
        return [optimizer]
    return [member for inner in optimizer.chained_optimizers for member in members_of(inner)]


def is_known(member: Any) -> bool:
    """A subclass is not: it may keep its tensors elsewhere."""
    return type(member).__name__ in _PAIRED_LISTS


def chunks_for(optimizer: Any) -> list[Any]:
    """This rank's chunks of the model that a Megatron optimizer trains, as `attach` takes them."""
    return megatron.wrappers_of(slot.parameter for slot in _slots(optimizer))


def params_of(model: Model, optimizer: Any) -> list[MegatronParam]:
    slots = {id(slot.parameter): slot for slot in _slots(optimizer)}
    params = [
        MegatronParam(**vars(param), slot=slots.pop(id(param.parameter), None))
        for param in find_params(model)
    ]
    if slots:
        raise ValueError(
            "The optimizer has parameters that are not in the model. Give attach all of this rank's chunks, "
            "as get_megatron_optimizer got them."
        )
    for param in params:
        if param.slot and param.slot.master.numel() != param.region.numel:
            raise ValueError(
                f"The optimizer updates {param.slot.master.numel()} entries of {param.name} on this rank, "
                f"but {param.region.numel} of its gradient are reduced here. Set use_distributed_optimizer "
                "alike in OptimizerConfig and DistributedDataParallelConfig."
            )
    return params


def _slots(optimizer: Any) -> Iterator[Slot]:
    for member in members_of(optimizer):
        if member.is_stub_optimizer:  # This rank has nothing for it to train.
            continue
        stood_for = {
            id(master): parameter
            for names in _PAIRED_LISTS.get(type(member).__name__, ())
            for parameter, master in zip(*(chain(*getattr(member, name)) for name in names))
        }
        held = set()
        for master in member.get_parameters():
            held.add(id(parameter := stood_for.get(id(master), master)))
            yield Slot(parameter, master, member.optimizer)
        # The distributed optimizer forgets the parameters of which this rank's shard is empty.
        for parameter in (x for buffer in getattr(member, "buffers", ()) for x in buffer.params):
            if id(parameter) not in held:
                yield Slot(parameter, parameter.detach().new_empty(0).float(), member.optimizer)

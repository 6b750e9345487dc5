"""Where a DeepSpeed engine keeps gradients, master weights and optimizer state.

DeepSpeed's public readers gather or copy, and read only some stages, so this goes to the attributes of its
optimizer wrappers. Nothing here imports DeepSpeed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._layout.axis import Axis
from ..._layout.params import LocalParam, find_params
from ..._layout.region import ShardRegion
from ..._layout.sharding import make_sharding


class Slot(NamedTuple):
    """This rank's shard of one parameter, within a tensor that the inner optimizer updates."""

    parameter: Tensor
    group: int
    master: Tensor
    window: slice = slice(None)
    axis: Axis | None = None
    flat: range | None = None
    """The shard's stretch of the flattened parameter, if `axis` cuts it."""


@dataclass(eq=False)
class EngineParam(LocalParam):
    """A parameter of an engine. Its weights are the master weights, where there are such."""

    partitions: Any = None
    slot: Slot | None = None

    def gradient(self) -> Tensor | None:
        return None if self.slot is None else self.partitions.gradient(self.slot)

    def weights(self) -> Tensor:
        if self.slot is not None:
            return self._cut(self.slot.master)
        partition = getattr(self.parameter, "ds_tensor", None)
        return self.parameter.detach() if partition is None else partition.detach()[: self.region.numel]

    def device(self) -> torch.device:
        return self.weights().device

    def state(self, optimizer: Any, key: str) -> Tensor | None:
        if self.slot is None:
            return None
        # With partial offload, a second optimizer updates the part that stays on the device.
        for inner in filter(None, (optimizer, getattr(self.partitions.wrapper, "backup_optimizer", None))):
            found = inner.state.get(self.slot.master, {}).get(key)
            if isinstance(found, Tensor) and found.shape == self.slot.master.shape:
                return self._cut(found)
        return None

    def _cut(self, tensor: Tensor) -> Tensor:
        assert self.slot is not None
        if self.slot.window == slice(None):
            return tensor.detach()
        shard = tensor.detach()[self.slot.window]
        return shard.view(self.region.shape) if self.region.flat is None else shard


class Partitions:
    """Finds this rank's shards under stage 0 in float32. Subclasses do so under DeepSpeed's wrappers."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self._chunks: dict[int, dict[int, Tensor]] = {}

    def params(self, module: Any) -> list[EngineParam]:
        slots = {id(slot.parameter): slot for slot in self._slots()}
        params = []
        for param in find_params(module):
            held: Any = param.parameter
            slot = slots.pop(id(held), None)
            axis, flat = _stage3_share(held) if hasattr(held, "ds_tensor") else (None, None)
            if slot is not None:
                axis, flat = slot.axis, slot.flat
            region = replace(ShardRegion.whole(getattr(held, "ds_shape", held.shape)), flat=flat)
            changes = {
                "sharding": make_sharding(None, (), axis),
                "region": region,
                "partitions": self,
                "slot": slot,
            }
            params.append(EngineParam(**{**vars(param), **changes}))
        if slots:
            raise ValueError("The engine's optimizer has parameters that are not in the engine's module")
        return params

    def gradient(self, slot: Slot) -> Tensor | None:
        return slot.parameter.grad

    def complete(self, device: torch.device) -> None:
        """Does what the wrapper's `step` would do first to make the gradients final."""

    def release(self) -> None:
        """Lets go of the step's gradients, which DeepSpeed frees as it updates."""
        self._chunks.clear()

    def _slots(self) -> Iterator[Slot]:
        for number, group in enumerate(self.wrapper.param_groups):
            yield from (Slot(parameter, number, parameter) for parameter in group["params"])

    def _from_chunks(self, slot: Slot, number: int) -> Tensor | None:
        """ZeRO keeps a partition's gradient as a list, with a chunk for each shard and each padding."""
        chunks = self.wrapper.averaged_gradients.get(number)
        if chunks is None:
            return None
        if slot.window.start == slot.window.stop:
            return chunks[0].new_empty(0)
        if number not in self._chunks:
            self._chunks[number] = dict(zip(accumulate((x.numel() for x in chunks), initial=0), chunks))
        chunk = self._chunks[number][slot.window.start]
        return chunk.detach().view(-1)[: slot.window.stop - slot.window.start]


class _Unfused(Partitions):
    """Stage 0 in half precision, with a master weight for each parameter."""

    def _slots(self) -> Iterator[Slot]:
        for number, pairs in enumerate(map(zip, self.wrapper.fp16_groups, self.wrapper.fp32_groups)):
            yield from (Slot(parameter, number, master) for parameter, master in pairs)


class _Fused(Partitions):
    """Stage 0 in half precision, with one flat master weight for each group."""

    def _slots(self) -> Iterator[Slot]:
        for number, (group, master) in enumerate(
            zip(self.wrapper.fp16_groups, self.wrapper.fp32_groups_flat)
        ):
            for parameter, end in zip(group, accumulate(x.numel() for x in group)):
                yield Slot(parameter, number, master, slice(end - parameter.numel(), end))


class _Stage12(Partitions):
    """Stages 1 and 2, which partition each group's flattened parameters."""

    def gradient(self, slot: Slot) -> Tensor | None:
        if not self.wrapper.cpu_offload:
            return self._from_chunks(slot, slot.group)
        return _window(slot.master.grad, slot)

    def complete(self, device: torch.device) -> None:
        if self.wrapper.cpu_offload:  # Backward has only started the copies to the host.
            torch.get_device_module(device).synchronize(device)

    def _slots(self) -> Iterator[Slot]:
        own = self.wrapper
        return _flat_slots(own, own.bit16_groups, own.bit16_groups_flat, own.single_partition_of_fp32_groups)


class _BFloat16(Partitions):
    """Stage 1 with bfloat16 weights and float32 accumulation."""

    def gradient(self, slot: Slot) -> Tensor | None:
        return _window(self.wrapper.fp32_groups_gradient_flat_partition[slot.group], slot)

    def _slots(self) -> Iterator[Slot]:
        own = self.wrapper
        return _flat_slots(own, own.bf16_groups, own.bf16_groups_flat, own.fp32_groups_flat_partition)


class _Stage3(Partitions):
    """Stage 3, which partitions each parameter."""

    def gradient(self, slot: Slot) -> Tensor | None:
        own = self.wrapper
        if own.offload_optimizer:
            return _window(slot.master.grad, slot)
        return self._from_chunks(slot, own.grad_position[own.get_param_id(slot.parameter)][0])

    def complete(self, device: torch.device) -> None:
        # A parameter that backward did not reach still has the last step's. Earlier versions step with that.
        if hasattr(self.wrapper, "_fill_missing_grad_partitions"):
            self.wrapper._fill_missing_grad_partitions()

    def _slots(self) -> Iterator[Slot]:
        own = self.wrapper
        for parameter in (parameter for group in own.fp16_groups for parameter in group):
            number, start, _ = own.grad_position[own.get_param_id(parameter)]
            axis, flat = _stage3_share(parameter)
            group, master = own.sub_group_to_group_id[number], own.fp32_partitioned_groups_flat[number]
            yield Slot(parameter, group, master, slice(start, start + len(flat)), axis, flat)


_BY_WRAPPER = {
    "FP16_UnfusedOptimizer": _Unfused,
    "FP16_Optimizer": _Fused,
    "BF16_Optimizer": _BFloat16,
    "DeepSpeedZeroOptimizer": _Stage12,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
}


def is_engine(model: Any) -> bool:
    return _inherits(model, "DeepSpeedEngine")


def is_wrapper(optimizer: Any) -> bool:
    return _inherits(optimizer, "DeepSpeedOptimizer")


def partitions_of(optimizer: Any) -> Partitions | None:
    """None for a wrapper of another kind, subclasses included: those move the gradients elsewhere."""
    kind = _BY_WRAPPER.get(type(optimizer).__name__) if is_wrapper(optimizer) else Partitions
    return kind(optimizer) if kind else None


def _inherits(item: Any, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.startswith("deepspeed.") for kind in type(item).__mro__
    )


def _window(gradient: Tensor | None, slot: Slot) -> Tensor | None:
    return None if gradient is None else gradient.detach()[slot.window]


def _stage3_share(parameter: Any) -> tuple[Axis, range]:
    axis, size = Axis(parameter.ds_process_group), parameter.ds_tensor.ds_numel
    return axis, range(parameter.ds_numel)[axis.index * size : (axis.index + 1) * size]


def _flat_slots(wrapper: Any, groups: Any, buffers: Any, masters: Any) -> Iterator[Slot]:
    """Each group's parameters are views of one buffer, of which each rank updates an equal stretch."""
    for number, (group, buffer, master) in enumerate(zip(groups, buffers, masters)):
        axis, size = Axis(wrapper.real_dp_process_group[number]), master.numel()
        for parameter in group:
            offset = parameter.storage_offset() - buffer.storage_offset() - axis.index * size
            flat = range(parameter.numel())[max(-offset, 0) : max(size - offset, 0)]
            window = slice(offset + flat.start, offset + flat.stop) if flat else slice(0, 0)
            yield Slot(parameter, number, master, window, axis, flat or range(0))

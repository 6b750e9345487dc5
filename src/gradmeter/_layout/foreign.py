"""Shards that other libraries mark in their own ways, and that would pass for replicas here."""

import sys
from collections.abc import Sequence
from itertools import compress

import torch.distributed as dist
from torch import Tensor

from . import fsdp1
from .axis import Axis, is_distributed
from .sharding import IS_MARKED, marks_of, sharding_of

_MARK = "Call gradmeter.mark_sharded(parameter, group, dim) on each such parameter."

# An attribute, the value with which it marks a shard, what that is a shard of, and the way out.
_SIGNS = {
    "tensor_model_parallel": (True, "tensor parallelism, as in Megatron, Apex and Transformer Engine", _MARK),
    "model_parallel": (True, "tensor parallelism, as in GPT-NeoX", _MARK),
    "is_sharded": (True, "another library's tensor parallelism", _MARK),
    "allreduce": (False, "expert parallelism, as in Megatron and DeepSpeed", _MARK),
    "expert": (True, "expert parallelism, as in fairscale", _MARK),
    "_is_sharded": (True, "fairscale's FullyShardedDataParallel", "Use torch's fully_shard in its place."),
}
_NAMES = frozenset([*_SIGNS, IS_MARKED])

NOT_PLAIN = (*_SIGNS, IS_MARKED, "_fsdp_flattened", "main_grad", "ds_tensor", "_hp_mapping")
"""Attributes of parameters whose `.grad` may not tell all."""


def refuse_unknown_shards(parameters: Sequence[Tensor], pipeline: Axis | None) -> None:
    if not is_distributed() or dist.get_world_size() == (pipeline.size if pipeline else 1):
        return
    is_suspect = (not is_clean for is_clean in map(_NAMES.isdisjoint, map(vars, parameters)))
    for parameter in compress(parameters, is_suspect):
        if marks_of(parameter) or fsdp1.is_flattened(parameter):
            continue
        shape, attributes = tuple(parameter.shape), vars(parameter)
        if IS_MARKED in attributes:
            raise ValueError(
                f"A parameter of shape {shape} was marked with mark_sharded or mark_replicated before it was "
                "pickled, and a process group can't be saved. Mark it again."
            )
        for name, (value, what, advice) in _SIGNS.items():
            if attributes.get(name) is value and not _is_whole(name) and sharding_of(parameter).mesh is None:
                raise ValueError(
                    f"A parameter of shape {shape} has {name}={value}, so it is a shard under {what}. "
                    "gradmeter can't tell which ranks hold the rest, and would take them for replicas. "
                    + advice
                )


def _is_whole(name: str) -> bool:
    """Megatron sets its attribute even where one rank holds all of a tensor."""
    state = sys.modules.get("megatron.core.parallel_state")
    if name != "tensor_model_parallel" or state is None or not state.model_parallel_is_initialized():
        return False
    return state.get_tensor_model_parallel_world_size() == 1

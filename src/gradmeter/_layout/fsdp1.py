"""FullyShardedDataParallel's flat parameters, through its private attributes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from .axis import Axis
from .region import ShardRegion
from .sharding import Sharding, make_sharding, marks_of


class Member(NamedTuple):
    """An original parameter inside a flat one."""

    module: nn.Module
    attribute: str
    parameter: Tensor  # What an optimizer holds: the original with `use_orig_params`, else the flat one.
    window: slice | None  # Its part of this rank's flat shard, if `parameter` is the flat one.
    sharding: Sharding
    region: ShardRegion


def is_flattened(tensor: Tensor) -> bool:
    return "_fsdp_flattened" in tensor.__dict__


def handles(modules: Iterable[nn.Module]) -> list[Any]:
    units = (module for module in modules if isinstance(module, FullyShardedDataParallel))
    return [unit._handle for unit in units if unit._handle is not None]


def stand_ins(handle: Any) -> set[tuple[int, str]]:
    """The (module id, attribute) pairs at which FSDP puts views, depending on where in a pass it is."""
    flat = handle.flat_param
    return {(id(info.module), info.param_name) for info in (*flat._param_infos, *flat._shared_param_infos)}


def members(handle: Any) -> Iterator[Member]:
    flat = handle.flat_param
    axis = Axis(handle.process_group) if handle.uses_sharded_strategy else None
    originals = flat._params or [None] * len(flat._param_infos)
    described = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, flat._param_extensions)
    for original, (info, shape, shard, spec) in zip(originals, described):
        parameter = flat if original is None else original
        # Under tensor parallelism, `spec` is that of the DTensor whose local shard was flattened.
        sharding = make_sharding(spec, marks_of(parameter), axis)
        start, count = (shard.intra_param_start_idx, shard.numel_in_shard) if shard.in_shard else (0, 0)
        region = replace(sharding.region(spec.shape if spec else shape), flat=range(start, start + count))
        offset = shard.offset_in_shard or 0
        window = slice(offset, offset + count) if original is None else None
        yield Member(info.module, info.param_name, parameter, window, sharding, region)

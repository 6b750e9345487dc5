"""DTensor's private attributes. The public routes to them cost microseconds a tensor."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard

spec_of: Callable[[Tensor], Any] = attrgetter("_spec")
shard_and_spec: Callable[[DTensor], tuple[Tensor, Any]] = attrgetter("_local_tensor", "_spec")


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def root_size(mesh: DeviceMesh) -> int:
    """The number of ranks in the mesh that this one was sliced from."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh().size()
    return device_mesh._mesh_resources.get_root_mesh(mesh).size()  # Before torch 2.10.


def shard_dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard | _StridedShard) else None


def split_factor(placement: Placement) -> int:
    """How many chunks the axis had been cut into before this placement cut each of them."""
    return int(placement.split_factor) if isinstance(placement, _StridedShard) else 1

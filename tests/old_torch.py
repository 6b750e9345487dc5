"""Makes up for what old releases of torch can do over NCCL but not over gloo, with or without gradmeter."""

import inspect
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from gradmeter._versions import release


def _averaging(collective):
    """Gloo's all-reduce refuses `ReduceOp.AVG`, which FSDP2 asks for, and its reduce-scatter just sums."""

    def call(*args, **kwargs):
        given = inspect.signature(collective).bind(*args, **kwargs).arguments
        if given.get("op") != dist.ReduceOp.AVG:
            return collective(*args, **kwargs)
        collective(**given | {"op": dist.ReduceOp.SUM})
        next(iter(given.values())).div_(dist.get_world_size(given.get("group")))
        return None

    return call


def _exchange(operations, desc=None):
    """A pipeline schedule waits for only the last operation of a batch, as NCCL makes them one."""
    works = operations and dist.batch_isend_irecv(operations)
    return SimpleNamespace(wait=lambda: [work.wait() for work in works])


if release("torch") < (2, 10):  # A pipeline stage's greeting sends an int64 to a float32, which aborts gloo.
    pipelining.PipelineStage._get_init_p2p_neighbors_ops = lambda stage: []
if release("torch") < (2, 8):
    pipelining.schedules._batch_p2p = _exchange
    dist.all_reduce = _averaging(dist.all_reduce)
    dist.reduce_scatter_tensor = _averaging(dist.reduce_scatter_tensor)
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()  # HSDP insists on one.
    # The Trainer loads its optimizer to a rank's device, "cpu:0".
    torch.serialization.register_package(
        11, lambda _: None, lambda x, to: x if to.startswith("cpu") else None
    )

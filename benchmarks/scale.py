"""Host time and traffic of a step in very large jobs, on torch's fake process group.

The parameter lists are real. Each local piece is tiny, so that only the bookkeeping is timed.
"""

import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import gradmeter
from benchmarks.common import Idle, print_table, side_by_side

ATTENTION = ["attention_norm", "wq", "wk", "wv", "wo", "ffn_norm"]
DENSE = [*ATTENTION, "w1", "w2", "w3"]
MIXTURE = [*DENSE, "router", "experts_w1", "experts_w2", "experts_w3"]
MODELS = {"Llama 3 8B": (32, DENSE), "Llama 3 405B": (126, DENSE), "Mixture of experts": (61, MIXTURE)}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = self.collectives = self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.operators += 1
        if "c10d" in function.namespace and "reduce" in function.__name__:
            self.collectives += 1
            self.bytes += (args[0][0] if isinstance(args[0], list) else args[0]).nbytes
        return function(*args, **(kwargs or {}))


def build(ranks, layers, kinds):
    """Dense weights are sharded over all ranks; experts over 8 ranks, and within each over the rest."""
    dense = init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp",))
    sparse = (
        init_device_mesh("cpu", (ranks // 8, 8), mesh_dim_names=("edp", "ep")) if kinds is MIXTURE else None
    )
    names = ["embed", *(f"layer{layer}_{kind}" for layer in range(layers) for kind in kinds), "norm", "head"]
    model = nn.ParameterDict()
    for name in names:
        piece = torch.randn((1, 2, 4) if "experts" in name else (1,) if "norm" in name else (2, 4))
        where = (sparse, [Shard(1), Shard(0)]) if "experts" in name else (dense, [Shard(0)])
        model[name] = nn.Parameter(DTensor.from_local(piece, *where))
        model[name].grad = model[name].detach().clone()
    return model


def counted(call):
    with Counting() as counts:
        call()
    return counts.operators, counts.collectives, counts.bytes


def in_job(ranks, function, *arguments):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        return function(ranks, *arguments)
    finally:
        dist.destroy_process_group()


def tenfold_cost(ranks):
    """The two sizes take turns of a few calls, so that the smaller has its tensors in the cache."""
    sizes = [list(build(ranks, layers, DENSE).parameters()) for layers in (126, 1263)]
    ratios = []
    for _ in range(15):
        calls = ({"": partial(gradmeter.clip_grad_norm_, parameters, 1e-3)} for parameters in sizes)
        small, large = (side_by_side(call, rounds=3, pause=0)[""] for call in calls)
        ratios.append(large / small)
    return statistics.median(ratios)


def row_for(ranks, name, layers, kinds):
    model = build(ranks, layers, kinds)
    parameters = list(model.parameters())
    optimizer, start = Idle(parameters), time.perf_counter()
    with gradmeter.attach(model, optimizer, clip=1e-3):
        set_up = time.perf_counter() - start
        calls = {"ours": lambda: gradmeter.clip_grad_norm_(parameters, 1e-3), "step": optimizer.step}
        if kinds is DENSE:  # torch's clip raises on more than one mesh.
            calls["torch"] = lambda: nn.utils.clip_grad_norm_(parameters, 1e-3)
        times = side_by_side(calls, rounds=21, pause=0)
        counts = [" / ".join(f"{x:,}" for x in counted(calls[which])) for which in ("ours", "step")]
    peer = f"{times['torch'] * 1e3:.1f} ms" if "torch" in times else ""
    ours, step = (f"{times[which] * 1e3:.1f} ms" for which in ("ours", "step"))
    return (
        name,
        f"{len(parameters):,}",
        f"{ranks:,}",
        peer,
        ours,
        counts[0],
        step,
        counts[1],
        f"{set_up:.2f} s",
    )


def main():
    torch.set_num_threads(1)
    in_job(8, row_for, "warm-up", 1, DENSE)
    rows = [
        in_job(ranks, row_for, name, *model) for name, model in MODELS.items() for ranks in (8, 4096, 16384)
    ]
    counts = "Operators / collectives / bytes"
    header = [
        "Model",
        "Tensors",
        "Ranks",
        "torch's clip",
        "`clip_grad_norm_`",
        counts,
        "Meter step",
        counts,
        "`attach`",
    ]
    print_table("Host time on one rank of a large job", header, rows)
    ratio = in_job(4096, tenfold_cost)
    print(f"\nTen times the tensors of 405B, on 4,096 ranks, take {ratio:.1f} times as long.")

"""One small model under every layout, and its float64 one-process oracle."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import gradmeter

VOCABULARY, WIDTH, HIDDEN, EXPERTS, BATCH, LENGTH = 53, 6, 10, 3, 72, 4
if torch.__version__ < "2.8":  # Its FSDP2 can't cut a tensor-parallel shard unevenly.
    HIDDEN = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, HIDDEN),
            nn.Linear(HIDDEN, WIDTH),
        )

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Mixture(nn.Module):
    group = None

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)

    def forward(self, x):
        inner = x if self.group is None else _Boundary.apply(x, self.group, True)
        mixed = torch.einsum("...i,eoi->...eo", inner, self.experts).tanh().sum(-2)
        return x + (mixed if self.group is None else _Boundary.apply(mixed, self.group, False))


class _Boundary(torch.autograd.Function):
    """Sums over the experts' ranks: in backward on the way in, and in forward on the way out."""

    @staticmethod
    def forward(context, x, group, entering):
        context.group, context.entering = group, entering
        return x.clone() if entering else _summed(x, group)

    @staticmethod
    def backward(context, gradient):
        return _summed(gradient, context.group) if context.entering else gradient, None, None


def _summed(x, group):
    dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format), group=group)
    return x


def make_model(tied=False):
    torch.manual_seed(1)
    model = nn.Sequential()
    model.embed, model.first, model.mix = nn.Embedding(VOCABULARY, WIDTH), Block(), Mixture()
    model.second, model.head = Block(), nn.Linear(WIDTH, VOCABULARY, bias=False)
    if tied:
        model.head.weight = model.embed.weight
    return model


def batch(step):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(step))
    return tokens, (tokens * 3 + 1) % VOCABULARY


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def oracle_gradients(model, tokens, targets):
    """Float64 gradients by name, of a one-process model."""
    model = copy.deepcopy(model).double()
    names, parameters = zip(*model.named_parameters())
    return dict(zip(names, torch.autograd.grad(loss_of(model(tokens), targets), parameters)))


class Job:
    """A model as one rank holds it. `workers` is the mesh over which the batch is split."""

    def __init__(self, model, workers=None, tied=False, pipeline=None, optimizer_class=None):
        self.model, self.tied, self.pipeline, self._optimizer_class = model, tied, pipeline, optimizer_class
        self.worker, self.workers = (0, 1) if workers is None else workers
        self.schedule = self.after_backward = None

    def parameters(self):
        return list(nn.ModuleList(self.model if isinstance(self.model, list) else [self.model]).parameters())

    def optimizer(self, kind=torch.optim.SGD, **options):
        if self._optimizer_class:
            return self._optimizer_class(self.parameters(), optimizer_class=kind, **options)
        return kind(self.parameters(), **{"foreach": False, **options})

    def attach(self, optimizer, **options):
        return gradmeter.attach(self.model, optimizer, pipeline=self.pipeline, **options)

    def backward(self, step, scale=1.0, pieces=1, sync_last_only=False):
        """Leaves the gradients of `scale` times the batch's mean loss. Returns this rank's loss, if any."""
        tokens, targets = (x.chunk(self.workers)[self.worker] for x in batch(step))
        losses = []
        if self.schedule:
            self.schedule(tokens, targets, losses, scale)
        for piece in range(0 if self.schedule else pieces):
            with self._syncing(piece == pieces - 1 or not sync_last_only):
                losses.append(loss_of(self.model(tokens.chunk(pieces)[piece]), targets.chunk(pieces)[piece]))
                (losses[-1] * scale / pieces).backward()
        if self.after_backward:
            self.after_backward()
        return torch.stack(losses).mean().detach() if losses else None

    def _syncing(self, on):
        if hasattr(self.model, "set_requires_gradient_sync"):
            self.model.set_requires_gradient_sync(on)
        return self.model.no_sync() if not on and hasattr(self.model, "no_sync") else nullcontext()


def _mesh(**sizes):
    """One size may be -1, for the rest of the ranks."""
    rest = dist.get_world_size() // abs(math.prod(sizes.values()))
    shape = tuple(rest if size < 0 else size for size in sizes.values())
    return init_device_mesh("cpu", shape, mesh_dim_names=tuple(sizes))


def _along(mesh):
    return mesh.get_local_rank(), mesh.size()


def _everyone():
    return dist.get_rank(), dist.get_world_size()


def _shard(model, mesh, **options):
    for unit in [*(module for module in model.modules() if isinstance(module, Block)), model]:
        fully_shard(unit, mesh=mesh, **options)
    return model


def _tensor_parallel(model, mesh, sequence=False):
    for block in (module for module in model.modules() if isinstance(module, Block)):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        if sequence:
            plan = {
                "norm": SequenceParallel(),
                "up": ColwiseParallel(input_layouts=Shard(1)),
                "down": RowwiseParallel(),
            }
            block.norm.register_forward_pre_hook(partial(_split_sequence, mesh))
        parallelize_module(block, mesh, plan)
    return model


def _split_sequence(mesh, module, inputs):
    return DTensor.from_local(inputs[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)])


def _split_experts(model, mesh):
    mix = model.mix
    mix.experts = nn.Parameter(mix.experts.detach().chunk(mesh.size())[mesh.get_local_rank()].clone())
    mix.group = mesh.get_group()
    return model


def single(tied=True):
    return Job(make_model(tied), tied=tied)


def ddp():
    return Job(nn.parallel.DistributedDataParallel(make_model(tied=True)), _everyone(), tied=True)


def zero():
    model = nn.parallel.DistributedDataParallel(make_model())
    return Job(model, _everyone(), optimizer_class=ZeroRedundancyOptimizer)


def fsdp1(strategy, originals):
    hybrid = {"device_mesh": _mesh(copy=2, shard=-1)} if "HYBRID" in strategy else {}
    model = FullyShardedDataParallel(
        make_model(tied=True),
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        sharding_strategy=ShardingStrategy[strategy],
        use_orig_params=originals,
        device_id=torch.device("cpu"),
        **hybrid,
    )
    return Job(model, _everyone(), tied=True)


def fsdp1_tp():
    mesh = _mesh(dp=2, tp=2)
    model = _tensor_parallel(make_model(), mesh["tp"])
    options = {"device_mesh": mesh["dp"], "use_orig_params": True, "device_id": torch.device("cpu")}
    return Job(FullyShardedDataParallel(model, **options), _along(mesh["dp"]))


def fsdp2():
    return Job(_shard(make_model(tied=True), _mesh(dp=-1)), _everyone(), tied=True)


def fsdp2_wrapped():
    model = make_model()
    model.first, model.second = (
        checkpoint_wrapper(model.first),
        torch.compile(model.second, backend="aot_eager"),
    )
    for unit in (model.first, model.second, model):
        fully_shard(unit, mesh=_mesh(dp=-1), shard_placement_fn=lambda p: Shard(p.ndim - 1))
    return Job(model, _everyone())


def hsdp():
    return Job(_shard(make_model(), _mesh(copy=2, shard=-1)), _everyone())


def tp(sequence=False):
    return Job(_tensor_parallel(make_model(), _mesh(tp=-1), sequence))


def fsdp2_tp(sequence=False):
    mesh = _mesh(dp=-1, tp=2)
    return Job(_shard(_tensor_parallel(make_model(), mesh["tp"], sequence), mesh["dp"]), _along(mesh["dp"]))


def experts():
    mesh = _mesh(ep=-1)
    model = _split_experts(make_model(), mesh)
    gradmeter.mark_sharded(model.mix.experts, mesh)
    return Job(model)


def fsdp2_experts():
    mesh = _mesh(dp=-1, ep=2)
    model = _shard(_split_experts(make_model(), mesh["ep"]), mesh["dp"])
    gradmeter.mark_sharded(model.mix.experts, mesh["ep"])
    return Job(model, _along(mesh["dp"]))


def pipeline(kind=ScheduleGPipe, tied=False, sharded=False):
    mesh, model = _mesh(pp=2, dp=-1), make_model(tied)
    stage, group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
    cuts = [0, 2, 3, 4, 5] if kind is ScheduleInterleaved1F1B else [0, 3, 5]
    numbers = range(stage, len(cuts) - 1, 2)
    chunks = [model[cuts[number] : cuts[number + 1]] for number in numbers]
    for chunk in chunks if sharded else ():
        _shard(chunk, mesh["dp"])
    stages = [
        PipelineStage(c, n, len(cuts) - 1, torch.device("cpu"), group=group) for c, n in zip(chunks, numbers)
    ]
    job, scales = Job(chunks, _along(mesh["dp"]), tied, mesh["pp"]), []
    schedule = kind(stages if len(stages) > 1 else stages[0], 2, lambda *x: loss_of(*x) * scales[-1])

    def run(tokens, targets, losses, scale):
        scales.append(scale)
        schedule.step(tokens) if stage == 0 else schedule.step(target=targets, losses=losses)

    job.schedule = run
    if tied:
        weight = (model.head if stage else model.embed).weight
        gradmeter.mark_replicated(weight, group)
        job.after_backward = lambda: dist.all_reduce(
            weight.grad.to_local() if sharded else weight.grad, group=group
        )
    return job


_STRATEGIES = {
    "FULL_SHARD": 3,
    "SHARD_GRAD_OP": 2,
    "NO_SHARD": 2,
    "HYBRID_SHARD": 4,
    "_HYBRID_SHARD_ZERO2": 4,
}
LAYOUTS = {
    "single": (1, single),
    "ddp": (2, ddp),
    "ddp-3": (3, ddp),
    "zero": (2, zero),
    **{
        f"fsdp1-{strategy}-{'orig' if originals else 'flat'}": (count, partial(fsdp1, strategy, originals))
        for strategy, count in _STRATEGIES.items()
        for originals in (False, True)
    },
    "fsdp1-tp": (4, fsdp1_tp),
    "fsdp2": (2, fsdp2),
    "fsdp2-3": (3, fsdp2),
    "fsdp2-4": (4, fsdp2),
    "fsdp2-wrapped": (2, fsdp2_wrapped),
    "hsdp": (4, hsdp),
    "tp": (2, tp),
    "sp": (2, partial(tp, sequence=True)),
    "fsdp2-tp": (4, fsdp2_tp),
    "fsdp2-sp": (4, partial(fsdp2_tp, sequence=True)),
    "experts": (2, experts),
    "fsdp2-experts": (4, fsdp2_experts),
    "gpipe": (2, pipeline),
    "interleaved-tied": (2, partial(pipeline, ScheduleInterleaved1F1B, tied=True)),
    "1f1b-fsdp2": (4, partial(pipeline, Schedule1F1B, sharded=True)),
    "1f1b-fsdp2-tied": (4, partial(pipeline, Schedule1F1B, tied=True, sharded=True)),
}


def each_layout(*names):
    """Gives a test `ranks` and `make_job` for each of these layouts, or for all."""
    cases = [pytest.param(*LAYOUTS[name], id=name) for name in names or LAYOUTS]
    return pytest.mark.parametrize(("ranks", "make_job"), cases)

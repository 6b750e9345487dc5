"""The forward trackers under each layout, against one float64 process. One launch of ranks runs many."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import gradmeter
from gradmeter import track
from tests.forward_models import WIDTH, check_first_step, loss_of, make_model, tokens_of, trackers
from tests.ranks import counting_collectives, run_ranks


def _mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _ddp(model):
    return nn.parallel.DistributedDataParallel(model), _mesh(dp=4), None


def _fsdp1(model):
    return (
        FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True),
        _mesh(dp=4),
        None,
    )


def _hsdp(model):
    model.options, mesh = {"use_reentrant": False}, _mesh(copy=2, shard=2)
    for unit in (model.first, model.second, model):
        fully_shard(unit, mesh=mesh)
    return model, _mesh(dp=4), None


def _tensor_parallel(model, sequence=False):
    mesh = _mesh(dp=2, tp=2)
    for block in (model.first, model.second):
        plan = {
            f"attention.{name}": ColwiseParallel(input_layouts=Shard(1) if sequence else None)
            for name in "qkv"
        }
        if sequence:
            plan["norm"] = SequenceParallel(use_local_output=True)
            block.norm.register_forward_pre_hook(partial(_split_sequence, mesh["tp"]))
        parallelize_module(block, mesh["tp"], plan | {"attention.out": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"]), mesh["dp"], None


def _split_sequence(mesh, module, inputs):
    return DTensor.from_local(inputs[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)])


def _pipeline(model):
    mesh = _mesh(pp=2, dp=2)
    chunk = model[2:] if mesh["pp"].get_local_rank() else model[:2]
    return fully_shard(chunk, mesh=mesh["dp"]), mesh["dp"], mesh["pp"]


LAYOUTS = {
    "ddp": _ddp,
    "fsdp1": _fsdp1,
    "hsdp": _hsdp,
    "fsdp2-tp": _tensor_parallel,
    "fsdp2-sp": partial(_tensor_parallel, sequence=True),
    "1f1b-fsdp2": _pipeline,
}


def _first_step(name, chosen, prepare=lambda model: None):
    prepare(model := make_model())
    model, workers, stages = LAYOUTS[name](model)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3, foreach=False)
    tokens = tokens_of(1).chunk(workers.size())[workers.get_local_rank()]
    with gradmeter.attach(model, optimizer, pipeline=stages, track=chosen) as meter:
        if stages:
            stage = PipelineStage(
                model, stages.get_local_rank(), 2, torch.device("cpu"), group=stages.get_group()
            )
            schedule = Schedule1F1B(stage, 2, loss_of)
            schedule.step(target=tokens) if stages.get_local_rank() else schedule.step(tokens)
        for part in () if stages else tokens.chunk(2):
            (loss_of(model(part), part) / 2).backward()
        with counting_collectives() as collectives:
            optimizer.step()
    return meter.latest(), len(collectives)


def _poison(model):
    model.embed.weight.data[tokens_of(1)[0, -1]] = math.nan


def _everything(rank):
    found = {name: _first_step(name, [*trackers(), track.Adam(), track.Stats("grad")]) for name in LAYOUTS}
    found |= {f"auto-{name}": _first_step(name, "auto") for name in ("ddp", "1f1b-fsdp2")}
    found["nan"] = _first_step("fsdp2-sp", track.Activations(match=["embed", "first.norm"]), _poison)
    dist.barrier()
    return found


@pytest.fixture(scope="module")
def results():
    first, *others = run_ranks(4, _everything, seconds=280)
    assert all(repr(other) == repr(first) for other in others)
    return first


@pytest.mark.parametrize("name", LAYOUTS)
def test_values_are_those_of_one_process(results, name):
    found, collectives = results[name]
    check_first_step(found)
    assert collectives <= 3 + (name == "fsdp2-sp")


@pytest.mark.parametrize("name", ["ddp", "1f1b-fsdp2"])
def test_auto(results, name):
    found, _ = results[f"auto-{name}"]
    check_first_step(found)
    assert "workers/cosine" in found and ("drift/count" in found) == (name == "ddp")


def test_nonfinite_entries_count_once_whether_copied_or_split(results):
    found, count = results["nan"][0], (tokens_of(1) == tokens_of(1)[0, -1]).sum().item() * WIDTH
    assert found["act/nonfinite/embed"] == found["act/nonfinite/first.norm"] == count
    assert [key for key in found if "first_nonfinite" in key] == ["act/first_nonfinite/embed"]

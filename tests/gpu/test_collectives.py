"""Two ranks: on NCCL with two GPUs, on gloo with one, and on the stand-in for NCCL with none."""

import math
import os
import tempfile
import unittest
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import gradmeter
from gradmeter import _collectives
from gradmeter._layout.axis import whole_job
from tests.gpu.device import DEVICE, ON_GPU, assert_close, gpu_or_stand_in, no_host_wait, parameter_with
from tests.gpu.stand_in import simulated_nccl

CPU = torch.device("cpu")


def launch(count, body):
    backend = "nccl" if torch.cuda.device_count() >= count else "gloo"
    with tempfile.TemporaryDirectory() as folder:
        job = count, backend, Path(folder, "store"), body
        torch.multiprocessing.start_processes(rank_main, job, count, start_method="forkserver")


def rank_main(rank, count, backend, store, body):
    os.environ["GRADMETER_KERNEL"] = "torch"
    device = DEVICE if backend == "gloo" and ON_GPU else torch.device("cuda", rank)
    if ON_GPU:
        torch.cuda.set_device(device)
    dist.init_process_group(backend, store.as_uri(), timedelta(seconds=90), count, rank)
    with gpu_or_stand_in() as machine, simulated_nccl(machine) if machine else nullcontext():
        torch.cuda.set_device(device)
        body(rank, device)
        assert not machine or {used for _, used in machine.collectives} == {device}
    dist.barrier()
    dist.destroy_process_group()


def checked(device):
    # Gloo takes a GPU's tensors through the host, and a CPU's tensors wait for NCCL's answer.
    return no_host_wait() if device.type == "cuda" and dist.get_backend() == "nccl" else nullcontext()


def halves(rank, device, values):
    """A model with one parameter, of which each rank holds one entry."""
    parameter = parameter_with(torch.tensor([values[rank]]), device)
    gradmeter.mark_sharded(parameter, dist.group.WORLD)
    return torch.nn.ParameterDict({"w": parameter})


def two_ranks(rank, gpu):
    for device in dict.fromkeys([gpu, CPU]):  # The second is CPU offload: gradients that NCCL can't send.
        plain_functions(rank, device)
        meter_step(rank, device)
    mesh = DeviceMesh(gpu.type, [0, 1])
    piece = DTensor.from_local(torch.tensor([3.0 + rank], device=gpu), mesh, [Shard(0)])
    with checked(gpu):
        norm = gradmeter.get_total_norm(piece)
    assert norm.item() == 5


def plain_functions(rank, device):
    model, broken = halves(rank, device, [3.0, 4.0]), halves(rank, device, [1.0, -math.nan])
    stage = parameter_with(torch.tensor([3.0 + rank]), device)
    with checked(device):
        norms = [
            gradmeter.grad_norm(model, "inf"),
            gradmeter.clip_grad_norm_(model, 1),
            gradmeter.grad_norm(broken, "inf"),
            gradmeter.grad_norm(stage, pipeline=dist.group.WORLD),
        ]
    assert all(norm.device == device for norm in norms)
    assert_close(torch.stack(norms), [4, 5, math.nan, 5])
    assert_close(model["w"].grad, [[0.6, 0.8][rank]], 1e-6)


def meter_step(rank, device):
    model = halves(rank, device, [3.0, -4.0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    keys = ["grad/norm", "loss", "grad/min_abs", "grad/max_abs", "clip/norm_after"]
    with gradmeter.attach(model, optimizer, clip=1.0, track=gradmeter.track.Stats("grad", every=1)) as meter:
        meter.record(loss=torch.tensor(1.0 + rank, device=device))
        optimizer.step()
        assert_close([meter.latest()[key] for key in keys], [5, 1.5, 3, 4, 1], 1e-6)
        model["w"].grad.fill_([1.0, -math.nan][rank])
        with checked(device):
            optimizer.step()
        assert math.isnan(meter.latest()["grad/max_abs"])


def one_nccl_rank(rank, gpu):
    """The public functions call no collective on one rank, so this goes below them."""
    for device in (gpu, CPU):
        for dtype, operation in ((torch.float64, dist.ReduceOp.SUM), (torch.int64, dist.ReduceOp.MAX)):
            table = torch.tensor([[1, -2]], dtype=dtype, device=device)
            with checked(device):
                (merged,) = _collectives._all_reduce([table], whole_job(), operation)
            assert merged.device == device and merged.tolist() == [[1, -2]]
        sent = torch.arange(3, dtype=torch.bfloat16, device=device)
        arrived = _collectives.exchange_tensors({0: [sent]}, {0: [((3,), sent.dtype)]}, whole_job(), device)
        assert torch.equal(arrived[0][0], sent)


class TestCollectives(unittest.TestCase):
    def test_two_ranks(self):
        launch(2, two_ranks)

    def test_tables_travel_on_the_groups_device(self):
        launch(1, one_nccl_rank)

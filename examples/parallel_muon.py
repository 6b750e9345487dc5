"""FSDP2 with tensor and pipeline parallelism, and Muon with AdamW, under one norm.

torchrun --standalone --nproc-per-node 8 examples/parallel_muon.py runs/parallel

There are two stages and two tensor-parallel ranks, so any multiple of four ranks will do.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradmeter

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def train(folder="runs/parallel", steps=20, device="cpu"):
    mesh = init_device_mesh(device, (2, dist.get_world_size() // 4, 2), mesh_dim_names=("pp", "dp", "tp"))
    stage, worker = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()
    torch.manual_seed(stage)
    block = Block().to(device)
    parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(block, mesh=mesh["dp"])
    pipeline_stage = PipelineStage(block, stage, 2, torch.device(device), group=mesh["pp"].get_group())
    schedule = Schedule1F1B(pipeline_stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)

    optimizers = [
        torch.optim.Muon([p for p in block.parameters() if p.ndim == 2], lr=0.03),
        torch.optim.AdamW([p for p in block.parameters() if p.ndim < 2], lr=0.01, foreach=False),
    ]
    meter = gradmeter.attach(
        {f"blocks.{stage}": block},  # The prefix keeps the stages' names apart.
        optimizers,
        pipeline=mesh["pp"],
        clip=gradmeter.clip.Adaptive(1.5),
        skip=gradmeter.skip.NonFinite(),
        track=[gradmeter.track.MatrixNorms(of=("grad", "update_no_decay"), every=10)],
        log=[folder, gradmeter.log.Console(every=5)],
    )

    torch.manual_seed(100 + worker)  # The ranks of one worker see the same data.
    for _ in range(int(steps)):
        x, losses = torch.randn(32, WIDTH).to(device), []
        if stage == 0:
            schedule.step(x)
        else:
            schedule.step(target=x.sin(), losses=losses)
        for loss in losses:
            meter.record(loss=loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    meter.close()


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(*sys.argv[1:], device="cuda" if on_gpus else "cpu")
    dist.destroy_process_group()

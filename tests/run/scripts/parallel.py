"""For torchrun, under DDP or FSDP2."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tests.old_torch  # noqa: F401
from tests.run.truth import LIMIT, STEPS, Net, Truth, gradients_of, loss_of

if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
net, truth = Net(), Truth()
if sys.argv[1] == "ddp":
    model = DistributedDataParallel(net)
else:
    for block in net.blocks:
        fully_shard(block)
    model = fully_shard(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(STEPS):
    loss = loss_of(model, seed=2 * step + dist.get_rank())
    loss.backward()
    dist.all_reduce(total := loss.detach().double())
    truth.note(gradients_of(net), total / dist.get_world_size())
    torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
    optimizer.step()
    optimizer.zero_grad()
truth.save(net)
dist.barrier()

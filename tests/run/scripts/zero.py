"""DeepSpeed's ZeRO in fp16, with accumulation and its own clip."""

import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad

from tests.integrations.engines import prepare_rank
from tests.run.truth import LIMIT, STEPS, Net, Truth, loss_of

prepare_rank()
if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
net, truth, losses = Net(), Truth(), []
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": LIMIT,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 500, "allgather_bucket_size": 500},
    "fp16": {"enabled": True, "loss_scale": 256, "auto_cast": True},
}
engine, *_ = deepspeed.initialize(
    model=net, optimizer=torch.optim.AdamW(net.parameters(), 0.01), config=config
)
for number in range(2 * STEPS):
    losses.append(loss_of(engine, seed=2 * number + int(os.environ["RANK"])))
    if sys.argv[1] == "by-engine":
        engine.backward(losses[-1])
    else:
        engine.scale(losses[-1]).backward()
    if engine.is_gradient_accumulation_boundary():
        dist.all_reduce(total := sum(losses[-2:]).detach().double())
        gradients = {name: safe_get_full_grad(own) for name, own in net.named_parameters()}
        truth.note(gradients, total / 2 / dist.get_world_size(), scale=256)
    engine.step()
truth.save(net)
dist.barrier()

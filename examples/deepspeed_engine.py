"""Fits a small network under ZeRO stage 2, with gradient accumulation.

    pip install '.[deepspeed]'
    torchrun --nproc-per-node 2 examples/deepspeed_engine.py
    gradmeter report runs/deepspeed

With no GPU, set DS_ACCELERATOR=cpu. DeepSpeed then compiles one op on its first run, which takes minutes.
"""

import deepspeed
import torch
from torch import nn

import gradmeter

config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0,  # The meter clips instead.
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

log = ["runs/deepspeed", gradmeter.log.Console(every=10, keys=["loss", "grad/norm", "clip/factor"])]
torch.manual_seed(engine.global_rank)
with gradmeter.attach(engine, clip=1.0, track=gradmeter.track.Stats(every=10), log=log) as meter:
    while meter.step < 50:
        inputs = torch.randn(16, 8, device=engine.device)
        loss = nn.functional.mse_loss(engine(inputs), inputs.sin().sum(1, keepdim=True))
        engine.backward(loss)
        meter.record(loss=loss)
        engine.step()

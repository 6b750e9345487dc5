"""Fits a small network with Accelerate, with gradient accumulation.

pip install accelerate
accelerate launch examples/accelerate_loop.py
gradmeter report runs/accelerate
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradmeter

torch.manual_seed(0)
inputs = torch.randn(3200, 8)
data = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=32)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, data = accelerator.prepare(model, optimizer, data)

log = ["runs/accelerate", gradmeter.log.Console(every=10, keys=["loss", "grad/norm", "clip/factor"])]
with gradmeter.attach(model, optimizer, clip=1.0, log=log) as meter:  # In place of clip_grad_norm_.
    for inputs, targets in data:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            meter.record(loss=loss)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

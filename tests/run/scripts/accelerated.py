"""Accelerate, whose optimizer is called for every micro-batch and steps for some."""

import torch
from accelerate import Accelerator

from tests.run.truth import LIMIT, STEPS, Net, Truth, gradients_of, loss_of

torch.manual_seed(0)
accelerator, net, truth, losses = Accelerator(cpu=True, gradient_accumulation_steps=2), Net(), Truth(), []
model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), lr=0.01))
for _ in range(2 * STEPS):
    with accelerator.accumulate(model):
        losses.append(loss_of(model))
        accelerator.backward(losses[-1])
        if accelerator.sync_gradients:
            truth.note(gradients_of(net), sum(losses[-2:]) / 2)
            accelerator.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
truth.save(net)

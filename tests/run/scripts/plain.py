"""Accumulation, a loss scaler that overflows at first, a schedule and torch's clip."""

import torch
from torch.nn.utils import clip_grad_norm_

from tests.run.truth import LIMIT, STEPS, Net, Truth, gradients_of, loss_of

torch.manual_seed(0)
model, truth = Net(), Truth()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-12)
for _ in range(STEPS):
    total = 0
    for _ in range(3):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model) / 3
        scaler.scale(loss).backward()
        total += loss.detach().double()
    scaler.unscale_(optimizer)
    truth.note(gradients_of(model), total)
    clip_grad_norm_(model.parameters(), LIMIT)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if optimizer.state:
        schedule.step()
truth.save(model)
print("done")

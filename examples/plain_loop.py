"""A plain training loop with adaptive clipping, skipping, a run folder and an exact resume.

python examples/plain_loop.py runs/plain 100    # trains to step 100
python examples/plain_loop.py runs/plain 200    # carries on from there
"""

import sys
from pathlib import Path

import torch
from torch import nn

import gradmeter


def main(folder="runs/plain", steps=100):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    meter = gradmeter.attach(
        model,
        optimizer,
        clip=gradmeter.clip.ZClip(),
        skip=gradmeter.skip.NonFinite(),
        track=[gradmeter.track.Stats()],
        log=[folder, gradmeter.log.Console(every=20, keys=["loss", "grad/norm", "clip/factor"])],
    )
    parts, checkpoint = (
        {"model": model, "optimizer": optimizer, "meter": meter},
        Path(folder, "checkpoint.pt"),
    )
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    while meter.step < int(steps):
        x = torch.randn(64, 8, generator=torch.Generator().manual_seed(meter.step))
        loss = (model(x) - x.sin().sum(1, keepdim=True)).square().mean()
        loss.backward()
        meter.record(loss=loss)
        optimizer.step()
        optimizer.zero_grad()

    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    meter.close()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Trains the demo's model with planted bad batches under each clip policy and skip rule."""

import math
import warnings

import numpy as np
import torch

import gradmeter
from benchmarks.common import print_table
from gradmeter import clip, skip
from gradmeter._demo.model import Transformer, bad_batch, draw_batch
from gradmeter._demo.text import read_text

STEPS, BATCH, SEEDS = 200, 4, (0, 1, 2)
CORRUPT, EXPLODING, BROKEN = (45, 46, 105, 165), (75, 135), 120

OPTIONS = {
    "No clip": {},
    "`Fixed(1.0)`": {"clip": 1.0},
    "`Value(0.01)`": {"clip": clip.Value(0.01)},
    "`Adaptive(1.5)`": {"clip": clip.Adaptive(1.5)},
    "`ZClip()`": {"clip": clip.ZClip()},
    "`Percentile()`": {"clip": clip.Percentile()},
    "`Unitwise()`": {"clip": clip.Unitwise()},
    "`NonFinite()`": {"skip": skip.NonFinite()},
    "`Outlier(window=64)`": {"skip": skip.Outlier(window=64)},
    "`Fixed(1.0)` with `Outlier(window=64)`": {"clip": 1.0, "skip": skip.Outlier(window=64)},
}


def train(text, seed, options, faults):
    """The held-out loss every tenth step, or at the end alone if there are faults; and the steps skipped."""
    torch.manual_seed(seed)
    model, generator = Transformer(), torch.Generator().manual_seed(seed)
    split, losses = len(text) * 9 // 10, []
    held_out = draw_batch(text[split:], 64, torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), fused=True)
    with gradmeter.attach(model, optimizer, **options) as meter:
        for step in range(1, STEPS + 1):
            tokens = draw_batch(text[:split], BATCH, generator)
            loss = model(bad_batch(BATCH) if faults and step in CORRUPT + EXPLODING else tokens)
            loss = loss * (
                math.nan if faults == "nan" and step == BROKEN else 100 if faults and step in EXPLODING else 1
            )
            loss.backward()
            meter.record(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            if step == STEPS or (not faults and step % 10 == 0):
                with torch.no_grad():
                    losses.append(model(held_out).item())
    return losses, meter.latest().get("skip/total", 0)


def main():
    warnings.simplefilter("ignore")
    text = torch.tensor(list(read_text(None)))
    clean = np.minimum.accumulate(np.mean([train(text, seed, {}, None)[0] for seed in SEEDS], axis=0))
    rows = [("No bad batch, no clip", f"{clean[-1]:.3f}", 0, 0, "")]
    for name, options in OPTIONS.items():
        losses, skipped = zip(*(train(text, seed, options, "finite") for seed in SEEDS))
        mean, spread = np.mean(losses), np.ptp(losses) / 2
        lost = STEPS - np.interp(-mean, -clean, np.arange(10, STEPS + 1, 10))
        survives = math.isfinite(train(text, 0, options, "nan")[0][0])
        rows.append(
            (
                name,
                f"{mean:.3f} ± {spread:.3f}",
                f"{lost:.0f}",
                f"{np.mean(skipped):.1f}",
                "yes" if survives else "no",
            )
        )
    print_table(
        "Bad batches", ["Option", "Final loss", "Steps lost", "Steps skipped", "Survives a NaN"], rows
    )

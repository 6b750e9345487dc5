"""The memory of `gradient_correlation`, and the error of `Correlation`'s sketch."""

import time

import numpy as np
import torch
import torch.distributed as dist

import gradmeter
from benchmarks.common import extra_megabytes, gpt2_shapes, print_table, with_gradients
from gradmeter._demo.model import Transformer, draw_batch
from gradmeter._demo.text import read_text
from tests.ranks import run_ranks


def gather_and_corrcoef(model):
    flat = torch.cat([parameter.grad.flatten() for parameter in model])
    everyone = (
        [torch.empty_like(flat) for _ in range(dist.get_world_size())] if dist.get_rank() == 0 else None
    )
    dist.gather(flat, everyone)
    if everyone:
        torch.stack(everyone).corrcoef()


def correlation_costs(rank):
    torch.manual_seed(rank)
    model, found = with_gradients(gpt2_shapes()), []
    for call in (gradmeter.gradient_correlation, gather_and_corrcoef):
        dist.barrier()
        start = time.perf_counter()
        found.append((extra_megabytes(lambda: call(model)), time.perf_counter() - start))  # noqa: B023
    return found


def sketch_errors(rank):
    """On real gradients of a model with 40 times as many entries as the sketch."""
    model = Transformer(width=256)
    optimizer, errors = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    meter = gradmeter.attach(model, optimizer, track=gradmeter.track.Correlation(every=1))
    text, generator = torch.tensor(list(read_text(None))), torch.Generator().manual_seed(rank)
    for _ in range(40):
        model(draw_batch(text, 2, generator)).backward()
        exact = gradmeter.gradient_correlation(model).item()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        errors.append(meter.latest()["workers/correlation"] - exact)
    return errors


def main():
    costs = np.max(run_ranks(2, correlation_costs, seconds=900), axis=0)
    names = ("`gradient_correlation`", "gather and `corrcoef`")
    rows = [
        (name, f"{megabytes:.0f} MB", f"{seconds:.1f} s") for name, (megabytes, seconds) in zip(names, costs)
    ]
    print_table(
        "Correlation of 124M entries on two ranks", ["Method", "Most extra memory on a rank", "Time"], rows
    )
    errors = np.abs(run_ranks(2, sketch_errors, seconds=900)[0])
    print(f"\nThe sketch's error: {np.sqrt(np.mean(errors**2)):.4f} rms, {errors.max():.4f} at most.")

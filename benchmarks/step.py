"""What the meter and each tracker add to a training step of GPT-2.

The real forward and backward passes take seconds and vary by more than any of these costs. So they are timed
once, and the rest of the step is timed many times with a backward pass that only delivers gradients.
"""

import tempfile
import time
import warnings

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import gradmeter
from benchmarks.common import print_table, side_by_side
from gradmeter import track
from gradmeter._workers.sketch import Sketch

PIECES, TOKENS = 2, 1024


def main():
    torch.set_num_threads(2)
    warnings.simplefilter("ignore")
    model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50257, (1, TOKENS))
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    start = time.perf_counter()
    for _ in range(PIECES):
        model(tokens, labels=tokens).loss.backward()
    passes = time.perf_counter() - start
    gradients = [parameter.grad.clone() for parameter in parameters]

    def step(clip=None):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(PIECES):
            torch.autograd.backward(parameters, gradients)
        if clip:
            clip(parameters, 1.0)
        optimizer.step()

    def beside_torch(rounds, **options):
        """Median seconds that the meter's step takes more than the one with torch's clip."""
        differences = []
        for _ in range(rounds):
            theirs = side_by_side({"": lambda: step(torch.nn.utils.clip_grad_norm_)}, 1, warm_up=False)[""]
            with (
                tempfile.TemporaryDirectory() as folder,
                gradmeter.attach(model, optimizer, clip=1.0, log=folder, **options) as meter,
            ):
                ours = side_by_side({"": lambda: (step(), meter.state_dict())}, 1, warm_up=False)[""]
            differences.append(ours - theirs)
        return sorted(differences)[rounds // 2]

    whole = passes + side_by_side({"": lambda: step(torch.nn.utils.clip_grad_norm_)}, 3)[""]
    base = beside_torch(15)
    rows = [("`attach(clip=1.0, log=folder)` in place of torch's clip", 1, base)]
    for tracker, rounds in [(track.Stats(), 5), (track.Noise(1), 9), (track.MatrixNorms(), 1)]:
        rows.append(
            (f"`{type(tracker).__name__}`", tracker._every, beside_torch(rounds, track=tracker) - base)
        )
    # These two have nothing to do in one process, so their passes over the tensors are timed by themselves.
    cpu = torch.device("cpu")
    sketch, checksum = side_by_side(
        {
            "sketch": lambda: [Sketch(cpu).add(gradient, 0, 1.0) for gradient in gradients],
            "checksum": lambda: [track._drift.checksum(gradient, cpu) for gradient in gradients],
        },
        3,
    ).values()
    rows += [("`Correlation`", 100, (PIECES + 3) * sketch), ("`Drift`", 1000, 2 * checksum)]
    shown = [
        (name, every, f"{cost * 1e3:+,.0f} ms", f"{cost / every / whole:+.3%}") for name, every, cost in rows
    ]
    title = f"A GPT-2 step of {PIECES} pieces of {TOKENS} tokens, which takes {whole:.1f} s with torch's clip"
    print_table(title, ["Addition", "Every", "On a measured step", "Share of training"], shown)

"""What the meter and each tracker add to a training step of GPT-2.

The real forward and backward passes take seconds and vary by more than any of these costs. So they are timed
once, and the rest of the step is timed many times with a backward pass that only delivers gradients.
"""

import statistics
import tempfile
import warnings

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import gradmeter
from benchmarks.common import print_table, seconds, side_by_side
from gradmeter import track
from gradmeter._workers.sketch import Sketch

PIECES, TOKENS = 2, 1024


class Training:
    def __init__(self):
        self.model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50257, (1, TOKENS))
        self.parameters = list(self.model.parameters())
        self.passes = sum(
            seconds(lambda: self.model(tokens, labels=tokens).loss.backward()) for _ in range(PIECES)
        )
        self.gradients = [parameter.grad.clone() for parameter in self.parameters]
        self.optimizer, self.other = (torch.optim.AdamW(self.parameters, 1e-4, fused=True) for _ in range(2))
        self.other.state = self.optimizer.state

    def backward(self):
        self.optimizer.zero_grad(set_to_none=False)
        for _ in range(PIECES):
            torch.autograd.backward(self.parameters, self.gradients)

    def beside_torch(self, limit, rounds=41):
        """Median seconds from the end of backward to the end of the step: ours, and with torch's clip."""

        def ours():
            meter.record(loss=torch.ones(()))
            self.optimizer.step()
            meter.state_dict()  # Waits until the step is in the folder, which a real loop would not.

        def theirs():
            torch.nn.utils.clip_grad_norm_(self.parameters, limit)
            self.other.step()

        times = {ours: [], theirs: []}
        with (
            tempfile.TemporaryDirectory() as folder,
            gradmeter.attach(self.model, self.optimizer, clip=limit, log=folder) as meter,
        ):
            for call in [ours, theirs] * rounds:
                self.backward()
                times[call].append(seconds(call))
        return [statistics.median(own) for own in times.values()]

    def added_by(self, tracker, rounds):
        """Median seconds that a measured step takes more, backward hooks included."""

        def first_step(**options):
            with gradmeter.attach(self.model, self.optimizer, clip=1.0, **options):
                return seconds(lambda: (self.backward(), self.optimizer.step()))

        return statistics.median(first_step(track=tracker) - first_step() for _ in range(rounds))


def main():
    torch.set_num_threads(2)
    warnings.simplefilter("ignore")
    training = Training()
    ends = {"Scales": training.beside_torch(1.0), "Has nothing to scale": training.beside_torch(1e9)}
    rows = [
        (name, f"{a * 1e3:.0f} ms", f"{b * 1e3:.0f} ms", f"{b / a:.2f}x") for name, (a, b) in ends.items()
    ]
    header = ["The clip", "`attach(clip=..., log=folder)`", "torch's clip, no log", "Speed"]
    print_table("From the end of backward to the end of fused AdamW's step", header, rows)

    rows = [
        (type(tracker).__name__, tracker._every, training.added_by(tracker, rounds))
        for tracker, rounds in [(track.Stats(), 5), (track.Noise(1), 9), (track.MatrixNorms(), 1)]
    ]
    # These two have nothing to do in one process, so their passes over the tensors are timed by themselves.
    cpu = torch.device("cpu")
    passes = {
        "sketch": lambda: [Sketch(cpu).add(gradient, 0, 1.0) for gradient in training.gradients],
        "checksum": lambda: [track._drift.checksum(gradient, cpu) for gradient in training.gradients],
    }
    sketch, checksum = side_by_side(passes, 3).values()
    rows += [("Correlation", 100, (PIECES + 3) * sketch), ("Drift", 1000, 2 * checksum)]
    whole = training.passes + ends["Scales"][1]
    shown = [
        (f"`{name}`", every, f"{cost * 1e3:+,.0f} ms", f"{cost / every / whole:+.3%}")
        for name, every, cost in rows
    ]
    title = f"A GPT-2 step of {PIECES} pieces of {TOKENS} tokens, which takes {whole:.1f} s with torch's clip"
    print_table(title, ["Tracker", "Every", "On a measured step", "Share of training"], shown)

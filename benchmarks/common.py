"""GPT-2's shapes, side-by-side timing, and peak memory."""

import ctypes
import re
import statistics
import time
from pathlib import Path

import torch
from torch import nn

_LAYER = [
    (768,),
    (768,),
    (768, 2304),
    (2304,),
    (768, 768),
    (768,),
    (768,),
    (768,),
    (768, 3072),
    (3072,),
    (3072, 768),
    (768,),
]


def gpt2_shapes(layers=12):
    """148 tensors with 124M entries, at the full depth."""
    return [(50257, 768), (1024, 768), *_LAYER * layers, (768,), (768,)]


def with_gradients(shapes, dtype=torch.float32):
    model = nn.ParameterList(nn.Parameter((torch.randn(shape) / 50).to(dtype)) for shape in shapes)
    for parameter in model:
        parameter.grad = torch.randn(parameter.shape).to(dtype)
    return model


class Idle(torch.optim.Optimizer):
    """Does nothing, so that a step's time is the meter's."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        pass


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def side_by_side(calls, rounds=15, warm_up=True, pause=0.03):
    """Each call's median seconds. They take turns, so that a slow spell of the machine hits all alike."""
    times = {name: [] for name in calls}
    for _ in range(rounds + warm_up):
        for name, call in calls.items():
            time.sleep(pause)  # Lets the last call's threads stop spinning.
            times[name].append(seconds(call))
    return {name: statistics.median(own[warm_up:]) for name, own in times.items()}


def extra_megabytes(call):
    """How far the process's resident memory rises during the call. Linux only."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def print_table(title, header, rows):
    """As Markdown, the form in which the manual has it."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)

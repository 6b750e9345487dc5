"""Memory over 100,000 logged steps, beside a loop with torch's clip: `python -m benchmarks.long_run`."""

import multiprocessing
import sys
import tempfile
import threading
import warnings
from contextlib import nullcontext
from pathlib import Path

import psutil
import torch

import gradmeter

MARKS = 5
CASES = PEER, LOGGED = "torch's clip, no log", "a run folder, and a sink that is stuck"


def resident_megabytes(case, steps, folder):
    """The process's memory after each fifth of the steps."""
    torch.set_num_threads(1)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    meter = None
    if case != PEER:
        release = threading.Event()
        warnings.filterwarnings("ignore", ".*can't keep up")
        log = [folder, lambda step, row: release.wait()]
        meter = gradmeter.attach(model, optimizer, clip=1.0, track=gradmeter.track.Stats(every=100), log=log)
    found = []
    with meter or nullcontext():
        for step in range(1, steps + 1):
            for parameter in model.parameters():
                parameter.grad.normal_()
            if meter:
                meter.record(loss=torch.rand(()))
            else:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step % (steps // MARKS) == 0:
                found.append(psutil.Process().memory_info().rss / 1e6)
        if meter:
            release.set()
    if meter and len(gradmeter.load(folder).series("loss")[0]) != steps:
        raise RuntimeError("The run folder lacks steps")
    return found


def main(steps=100_000):
    marks = " | ".join(f"{steps // MARKS * number:,}" for number in range(1, MARKS + 1))
    print(f"| Resident MB at step | {marks} | Last ÷ first | Folder |\n{'|---' * (MARKS + 3)}|")
    processes = multiprocessing.get_context("spawn").Pool(len(CASES), maxtasksperchild=1)
    with processes, tempfile.TemporaryDirectory() as scratch:
        jobs = [(case, steps, Path(scratch, case)) for case in CASES]
        for (case, _, folder), sizes in zip(jobs, processes.starmap(resident_megabytes, jobs, 1)):
            written = sum(path.stat().st_size for path in folder.glob("*")) / 1e6
            cells = [*(f"{size:.1f}" for size in sizes), f"{sizes[-1] / sizes[0]:.3f}", f"{written:.1f} MB"]
            print(f"| {case} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""What live findings cost the training thread, at 1,000 tensors: `python -m benchmarks.live`."""

import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import torch

import gradmeter
from gradmeter._meter.alerts import Alerts
from tests.ranks import counting_collectives, run_ranks
from tests.support import host_reads

from .common import Idle, print_table, with_gradients

TENSORS, STEPS, ROUNDS = 1000, 40, 9
PASS_SECONDS = 0.02
"""Stands for the forward and backward passes, in which the training thread waits for its device."""


class Job:
    def __init__(self, stack, folder, on_finding=None, keeps=False, detects=True):
        model = with_gradients([(8,)] * TENSORS)
        self.optimizer, self.keeps, self.detects = Idle(model.parameters()), keeps, detects
        self.meter = stack.enter_context(
            gradmeter.attach(model, self.optimizer, log=folder, on_finding=on_finding)
        )

    def seconds_a_step(self, steps=STEPS):
        """By the clock, so that waiting for the detectors' thread or for the interpreter counts."""
        total, tokens = 0, torch.zeros(8, 1024, dtype=torch.int64)
        with nullcontext() if self.detects else mock.patch.object(Alerts, "end_step"):
            for _ in range(steps):
                time.sleep(PASS_SECONDS)
                started = time.perf_counter()
                if self.keeps:
                    self.meter.keep({"input_ids": tokens})
                self.meter.record(loss=1 / (10 + self.meter.step))
                self.optimizer.step()
                total += time.perf_counter() - started
        return total / steps


WAYS = {
    "a log, with the detectors taken out": {"detects": False},
    "a log": {},
    "and `on_finding`": {"on_finding": print},
    "and `keep` of 8,192 tokens": {"on_finding": print, "keeps": True},
}


def _counts(_rank, folder):
    counts = {}
    for number, (name, options) in enumerate(WAYS.items()):
        with ExitStack() as stack:
            job = Job(stack, Path(folder, str(number)), **options)
            job.seconds_a_step(2)
            with counting_collectives() as collectives, host_reads() as reads:
                job.seconds_a_step(12)
            counts[name] = len(collectives) / 12, len(reads)
    return counts


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        counts = run_ranks(2, _counts, Path(folder, "ranks"))[0]
        jobs = {
            name: Job(stack, Path(folder, str(number)), **own)
            for number, (name, own) in enumerate(WAYS.items())
        }
        rounds = [{name: job.seconds_a_step() for name, job in jobs.items()} for _ in range(ROUNDS)]
    peer = next(iter(WAYS))
    rows = [
        [
            name,
            f"{1e3 * statistics.median(own[name] for own in rounds):.2f}",
            f"{1e3 * statistics.median(own[name] - own[peer] for own in rounds):+.2f}",
            *(f"{count:g}" for count in counts[name]),
        ]
        for name in WAYS
    ]
    print_table(
        "Live findings", ["A meter with", "ms a step", "More", "Collectives a step", "Host reads"], rows
    )


if __name__ == "__main__":
    main()

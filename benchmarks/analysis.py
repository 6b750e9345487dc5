"""Time, memory and report size for long runs: `python -m benchmarks.analysis [--large]`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gradmeter._format.keys import MATRIX_METRICS, STATS
from gradmeter._format.writer import Row, RunWriter

NAMES = [f"blocks.{block}.layer{layer}.weight" for block in range(30) for layer in range(10)]
COST = "{:.1f} s (CPU {:.1f}), {:.2f} GB"
SOURCES = ("grad", "update", "param")


def layer_keys(metrics):
    keys = (f"{source}/{metric}/{name}" for source in SOURCES for metric in metrics for name in NAMES)
    return tuple(key for key in keys if not key.startswith("grad/norm/"))


def write_run(folder, steps, tracked, batch):
    """Random values, which compress worse than real ones, with a spike every 5,000 steps."""
    random = np.random.default_rng(0)
    always = ("grad/norm", "loss", "clip/norm_after", "lr/0", *(f"grad/norm/{name}" for name in NAMES))
    stats = (*always, *layer_keys(STATS), *(f"update/ratio/{name}" for name in NAMES))
    matrices = (*stats, *layer_keys(MATRIX_METRICS[:5]))
    writer = RunWriter(folder, {"parameters": [{"name": name, "shape": [512, 512]} for name in NAMES]})
    for start in range(1, steps + 1, batch):
        rows = []
        for step in range(start, min(start + batch, steps + 1)):
            keys = always if not tracked or step % 10 else stats if step % 100 else matrices
            values = 0.01 * np.exp(0.1 * random.standard_normal(len(keys)))
            values[100] *= 300 if step % 5000 == 1234 else 1
            values[0] = np.linalg.norm(values[4 : len(always)])
            rows.append(Row(step, keys, values))
        writer.write(rows)
    writer.close()


LINES = {
    "a short line": "step {step}/1000000 | loss {loss:.4f} | norm {norm:.4f} | lr 3.00e-04 | 133,950 tok/s",
    "JSON Lines": '{{"loss": {loss:.4f}, "grad_norm": {norm:.4f}, "lr": 0.0003, "step": {step}}}',
    "a line like Megatron's": " [2025-12-16 14:04:31] iteration {step:8}/ 1000000 | "
    "consumed samples: {step:12} | "
    "elapsed time per iteration (ms): 2495.3 | throughput per GPU (TFLOP/s/GPU): 126.9 | "
    "learning rate: 1.500000E-04 | global batch size:    32 | lm loss: {loss:E} | loss scale: 1.0 | "
    "grad norm: {norm:.3f} | number of skipped iterations:   0 | number of nan iterations:   0 |",
}


def write_log(path, form, lines):
    """As noisy as a run with small batches, which gives the detectors the most to look at."""
    random = np.random.default_rng(0)
    losses, norms = np.exp(0.2 * random.standard_normal((2, lines)))
    losses *= 2 + 8 / np.sqrt(1 + np.arange(lines))
    with path.open("w") as file:
        for step, (loss, norm) in enumerate(zip(losses.tolist(), norms.tolist()), 1):
            print(form.format(step=step, loss=loss, norm=norm), file=file)


def time_logs():
    print("| Log | 100,000 lines | 1,000,000 lines |\n|---|---|---|")
    for name, form in LINES.items():
        costs = []
        for lines in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                write_log(path := Path(folder, "train.log"), form, lines)
                costs.append(COST.format(*measure("diagnose", path)))
        print(f"| {name} | {' | '.join(costs)} |", flush=True)


def measure(*arguments):
    """Seconds, seconds of CPU and peak gigabytes of one command, as a process of its own."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "gradmeter", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"gradmeter {arguments[0]} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def main(large=False):
    print(f"gradmeter --help: {min(measure('--help')[0] for _ in range(5)):.2f} s (best of 5)\n")
    time_logs()
    print()
    cases = [(100_000, False, 100), (100_000, True, 100), (100_000, False, 1)]
    if large:  # It needs 3 GB of disk and a few minutes.
        cases.insert(1, (1_000_000, False, 100))
    print("| Steps of 300 tensors | Trackers | Steps in a flush | diagnose | report | File |")
    print("|---|---|---|---|---|---|")
    for steps, tracked, batch in cases:
        with tempfile.TemporaryDirectory() as folder:
            write_run(Path(folder), steps, tracked, batch)
            costs = [COST.format(*measure(command, folder)) for command in ("diagnose", "report")]
            size = (Path(folder) / "report.html").stat().st_size / 1e6
        trackers = "Stats, MatrixNorms" if tracked else "none"
        print(f"| {steps:,} | {trackers} | {batch} | {' | '.join(costs)} | {size:.1f} MB |", flush=True)


if __name__ == "__main__":
    main(large="--large" in sys.argv)

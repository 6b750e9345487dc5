"""Small logs in the manner of other tools, all of one made-up run."""

import csv
import json

import numpy as np

STEPS = np.arange(10, 1210, 10)
_RANDOM = np.random.default_rng(0)
LOSSES = np.round(2 + 8 / np.sqrt(STEPS / 10) + 0.01 * _RANDOM.standard_normal(len(STEPS)), 4)
NORMS = np.round(0.5 * np.exp(0.05 * _RANDOM.standard_normal(len(STEPS))), 4)
ROWS = list(zip(STEPS.tolist(), LOSSES.tolist(), NORMS.tolist()))


def write_lines(path, form, rows=ROWS):
    """`form` is a format string of `step`, `loss` and `norm`."""
    lines = (form.format(step=step, loss=loss, norm=norm) for step, loss, norm in rows)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def write_series(path, **series):
    """As CSV, a row for each step from 1. NaN is written out, and None is an empty cell."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["step", *series])
        writer.writerows([step, *row] for step, row in enumerate(zip(*series.values()), 1))
    return path


def write_trainer_state(folder, rows=ROWS):
    history = [
        {"epoch": step / 1200, "grad_norm": norm, "loss": loss, "step": step} for step, loss, norm in rows
    ]
    history.insert(5, {"eval_loss": 9.0, "step": 50})
    history.append({"step": rows[-1][0], "train_loss": 3.0, "train_runtime": 12.5})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(
        json.dumps({"global_step": 1, "log_history": history}, indent=2)
    )
    return folder / "trainer_state.json"


def write_events(folder, rows=ROWS, **options):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, filename_suffix=f".{rows[0][0]:06d}") as writer:
        for step, loss, norm in rows:
            writer.add_scalar("lm loss", loss, step, **options)
            writer.add_scalar("lm loss vs samples", loss, 512 * step, **options)
            writer.add_scalar("lm loss validation", 9.0, step, **options)
            writer.add_scalar("grad-norm", norm, step, **options)
        writer.add_text("note", "no number", 0)
    return max(folder.iterdir())

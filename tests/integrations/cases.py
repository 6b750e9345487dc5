"""What the tests of all trainers share."""

import copy
import runpy
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gradmeter
from tests.support import close, oracle_norm, whole

EXAMPLES = Path(__file__).parents[2] / "examples"

only_our_warnings = pytest.mark.filterwarnings("ignore", "error:::gradmeter.*")
"""Trainers warn of much, such as a lack of GPUs and of data-loading workers."""


def on_layouts(checks, *layouts):
    """A case for each check on each layout, by name."""
    return {f"{x.__name__.lstrip('_')}-{layout}": partial(x, layout) for x in checks for layout in layouts}


def run_cases(rank, cases, folder):
    """Calls each `case(folder)` in one set of ranks, which then import a heavy library only once.

    Gives None for a case that passed, and else its traceback.
    """
    failures = {}
    for name, case in cases.items():
        try:
            failures[name] = case(folder / name)
        except AssertionError:  # The ranks check the same numbers, so they leave a case at the same point.
            failures[name] = traceback.format_exc()
        dist.barrier()
    return failures


def assert_passed(results, name):
    for failures in results:
        assert failures[name] is None, failures[name]


def oracle_training(model, loss_at, steps, limit=None, lr=0.5):
    """Plain SGD with a clip, in float64. Gives each key's values, and how far each weight has moved."""
    model = copy.deepcopy(model).double()
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    series, start = {}, {name: x.detach().clone() for name, x in trained.items()}
    for step in range(1, steps + 1):
        loss = loss_at(model, step)
        gradients = dict(zip(trained, torch.autograd.grad(loss, list(trained.values()))))
        norm = oracle_norm(gradients.values())
        found = {f"grad/norm/{name}": x.norm().item() for name, x in gradients.items()}
        for key, value in {**found, "grad/norm": norm, "loss": loss.item()}.items():
            series.setdefault(key, []).append(value)
        assert limit is None or norm > 1.5 * limit
        for name, parameter in trained.items():
            parameter.data -= lr * gradients[name] * (1 if limit is None else limit / norm)
    return series, start, {name: x.detach() - start[name] for name, x in trained.items()}


def load(folder):
    """The run, once the rank that writes it has closed it."""
    if dist.is_initialized():
        dist.barrier()
    return gradmeter.load(folder)


def assert_like_oracle(folder, model, oracle, rounding=2e-5):
    """The run's norms and losses, and the weights of the trained `model` unless that is None."""
    series, start, moves = oracle
    weights = {} if model is None else {name: whole(x) for name, x in model.named_parameters()}
    run = load(folder)
    assert {key for key in run.keys() if key.startswith("grad/norm") or key == "loss"} == set(series)  # noqa: SIM118
    for key, expected in series.items():
        steps, values = run.series(key)
        assert steps.tolist() == list(range(1, len(expected) + 1)), key
        assert values.tolist() == close(expected, rounding, 1e-7), key
    errors = [weights[name] - start[name] - moves[name] for name in moves if weights]
    assert oracle_norm(errors) < 50 * rounding * oracle_norm(moves.values())


def assert_example_learns(name, folder, run_folder, steps):
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    run = load(folder / run_folder)
    found, losses = run.series("loss")
    assert found.tolist() == list(range(1, steps + 1)) and losses[-1] < losses[0] / 2
    assert run.series("clip/norm_after")[1].max() == close(1.0, 1e-5)


def all_trackers(batch_size):
    """With no `batch_size`, those that don't need each worker's own gradient."""
    track = gradmeter.track
    trackers = [track.Drift(), track.Stats(), track.MatrixNorms("frobenius_norm")]
    if batch_size:
        trackers += [track.Noise(batch_size), *([track.Correlation()] if dist.is_initialized() else [])]
    return trackers


def assert_tracked(latest, pieces, batch_size, lr=0.5):
    """`pieces[worker][micro_batch]` are flat float64 gradients of step 1, whose mean is the step's."""
    flat = pieces.flatten(0, 1)
    count, each, mean = len(flat), flat.square().sum(1).mean().item(), flat.mean(0).square().sum().item()
    assert latest["grad/max_abs"] == close(flat.mean(0).abs().max().item(), 1e-4)
    assert latest["update/norm"] == close(lr * mean**0.5, 1e-3) and latest["drift/count"] == 0
    matrices = [value**2 for key, value in latest.items() if key.startswith("param/frobenius_norm/")]
    assert sum(matrices) ** 0.5 == close(latest["param/norm"], 1e-4)
    if batch_size:
        assert latest["noise/variance"] == close(batch_size * (each - mean) * count / (count - 1), 1e-3)
    if batch_size and len(pieces) == 2:
        assert latest["workers/correlation"] == close(torch.corrcoef(pieces.mean(1))[0, 1].item(), 0, 0.03)


def flat_gradient(model, loss_of):
    model = copy.deepcopy(model).double()
    trained = [x for x in model.parameters() if x.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss_of(model), trained)])

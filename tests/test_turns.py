"""Optimizers that take turns, as in a GAN, whose losses need not fall."""

import math

import pytest
import torch
from torch import nn

import gradmeter
from tests.analysis.runs import Sketch


def judged(folder, last_loss, other_every, shares_parameters=False):
    """The loss falls to 0.7 by step 30, then moves to `last_loss` by step 60."""
    model = nn.Linear(2, 2)
    models = model, model if shares_parameters else nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(own.parameters(), 1e-3) for own in models]

    def step(index):
        models[index](torch.ones(2)).sum().backward()
        optimizers[index].step()
        optimizers[index].zero_grad()

    with (
        gradmeter.attach(model, optimizers[0], log=folder) as meter,
        gradmeter.attach(models[1], optimizers[1]),
    ):
        for number in range(1, 121):
            share = min((number - 30) / 30, 1)
            meter.record(loss=1 - number / 100 if number <= 30 else 0.7 + share * (last_loss - 0.7))
            step(0)
            if number % other_every == 0:
                step(1)
    (found,) = [found for found in gradmeter.diagnose(folder) if found["kind"] == "diverged"]
    return found


@pytest.mark.parametrize("other_every", [1, 5])
def test_a_loss_that_rises_in_turns_with_another_network_is_no_failure(tmp_path, other_every):
    found = judged(tmp_path, 3, other_every)
    assert found["severity"] == "warning" and "as in a GAN" in found["message"]


@pytest.mark.parametrize("last_loss", [50, math.nan])
def test_a_blow_up_in_turns_is_a_failure(tmp_path, last_loss):
    assert judged(tmp_path, last_loss, 1)["severity"] == "failure"


def test_a_probe_now_and_then_and_a_second_optimizer_of_the_same_parameters_are_no_adversaries(tmp_path):
    assert judged(tmp_path / "probe", 3, 20)["severity"] == "failure"
    assert judged(tmp_path / "same", 3, 1, shares_parameters=True)["severity"] == "failure"


def test_a_loss_that_never_falls_in_turns_is_a_note(tmp_path):
    sketch = Sketch()
    sketch.add("loss", 0.7, 0.01)
    sketch.description["takes_turns"] = True
    (found,) = gradmeter.diagnose(sketch.write(tmp_path))
    assert (found["kind"], found["severity"]) == ("stalled", "note")
    assert found["message"].startswith("Steps 1 to 300: the loss has not fallen from 0.")

"""Real training through `attach`. `python -m benchmarks.findings` does this over all models and sizes."""

import pytest
import torch

import gradmeter
from benchmarks.findings import findings_of
from benchmarks.planted_faults import FAULTS, Case
from benchmarks.planted_models import gpt


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(tmp_path, fault):
    case = Case("mlp", 1, fault, FAULTS[fault].sizes[1])
    assert case.is_named_by(findings := findings_of(case, tmp_path)), findings


@pytest.mark.parametrize("model", ["gpt", "lora"])
def test_warm_up_and_loras_first_steps_are_healthy(tmp_path, model):
    assert findings_of(Case(model, 1), tmp_path) == []


def accumulate(folder, pieces, divisor):
    torch.manual_seed(0)
    task, generator = gpt(), torch.Generator()
    optimizer = task.optimizer(task.model.parameters())
    with gradmeter.attach(task.model, optimizer, log=folder):
        for _ in range(10):
            for inputs, targets in zip(*(tensor.chunk(pieces) for tensor in task.batch(generator))):
                (task.loss(task.model(inputs), targets) / divisor).backward()
            optimizer.step()
            optimizer.zero_grad()
    return folder


def test_compare_tells_right_accumulation_from_wrong(cli, tmp_path):
    whole = accumulate(tmp_path / "whole", 1, 1)
    assert cli("compare", whole, accumulate(tmp_path / "mean", 3, 3)).code == 0
    assert "constant factor of 3. " in cli("compare", whole, accumulate(tmp_path / "sum", 3, 1)).out

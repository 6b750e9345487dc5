"""The floors: stated alike everywhere, and enforced. The trainers' refusals are tested with the trainers."""

import importlib
import re
from pathlib import Path

import pytest
import tomllib
import torch

from gradmeter import _layout
from gradmeter._patches import wrapped
from gradmeter._versions import FLOORS

ROOT = Path(__file__).parents[1]


def _releases(requirements, operator):
    found = (re.match(rf"([\w-]+){operator}(\d+)(?:\.(\d+))?", line) for line in requirements)
    return {x[1]: (int(x[2]), int(x[3] or 0)) for x in found if x}


def test_the_floors_that_are_declared_are_those_that_are_enforced_and_run():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    declared = _releases(project["dependencies"] + extras, ">=")
    run = _releases((ROOT / "requirements-floors.txt").read_text().splitlines(), "==")
    assert {name: declared[name] for name in FLOORS} == FLOORS == {name: run[name] for name in FLOORS}
    assert all(run[name] == declared[name] for name in run.keys() & declared.keys())


@pytest.mark.parametrize("version", ["2.7.0a0+7c8ec84.nv25.03", "2.10.0.dev20251001+cu128"])
def test_a_build_counts_as_its_release(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert importlib.reload(_layout) is _layout


def test_an_older_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")
    with pytest.raises(RuntimeError, match=r"needs torch 2\.7 or later, and this is 2\.6\.0\+cu124"):
        importlib.reload(_layout)


def test_a_method_that_has_moved_is_named():
    message = r"this version of torch lacks: 'Identity' object has no attribute '_moved'"
    with pytest.raises(RuntimeError, match=message), wrapped(torch.nn.Identity(), "_moved", print):
        pass

"""Marks for tests that `make test-floors` can't run, with or without gradmeter. CI runs them all."""

import importlib.metadata

import pytest
from packaging.version import Version


def is_older(library, version):
    """It does not import the library."""
    return Version(importlib.metadata.version(library)).release < Version(version).release


def needs(library, version, what):
    return pytest.mark.skipif(is_older(library, version), reason=f"{what} needs {library} {version}")


needs_muon = needs("torch", "2.9", "torch.optim.Muon")
needs_later_trainers = needs("torch", "2.9", "The pinned TRL, Megatron-Core or torchtitan")


def marking_muon(names):
    return [pytest.param(name, marks=[needs_muon] * (name == "muon")) for name in names]

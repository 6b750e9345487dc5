"""The meta device stands in for a GPU: it takes the branches for accelerators, and has no values to read."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradmeter
from gradmeter import skip, track
from gradmeter.log import _pending
from tests.gpu.test_meter import POLICIES


class Crossings(TorchDispatchMode):
    """Collects operators that on a GPU would wait for a copy, or refuse tensors from two devices."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_copy = function.overloadpacket.__name__ in ("_to_copy", "copy_")
        tensors = [x for x in tree_leaves([args, kwargs, result]) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if x.ndim or x.is_meta or is_copy}
        if len(devices) > 1 and not (is_copy and (kwargs.get("non_blocking") or args[2:] == (True,))):
            self.found.append(function)
        return result


class TakesAFlag(torch.optim.Optimizer):
    """As a fused optimizer does, of which torch has none for this device."""

    _step_supports_amp_scaling = True

    def step(self):
        pass


def mixed_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].bfloat16()
    return model.to("meta")


def backward(model):
    sum(parameter.sum() for parameter in model[:2].parameters()).backward()


def test_the_check_sees_a_blocking_copy_and_an_index_on_the_host():
    with Crossings() as crossings:
        torch.ones(2).to("meta")[torch.arange(1)]
    assert len(crossings.found) == 2


@pytest.mark.parametrize("p", [2, 3, "inf"])
def test_the_clip_stays_on_the_device(p):
    backward(model := mixed_model())
    with Crossings() as crossings:
        norm = gradmeter.clip_grad_norm_(model, 1.0, p)
    assert norm.is_meta and not crossings.found


@pytest.mark.parametrize("policy", POLICIES[:-1], ids=repr)  # Unitwise reads the weights at set-up.
def test_a_step_stays_on_the_device(policy, monkeypatch):
    monkeypatch.setattr(_pending, "start_copy", lambda values: (np.ones(len(values)), None))
    model = mixed_model()
    optimizer = TakesAFlag(model.parameters(), {"lr": 0.1, "weight_decay": 0.1, "fused": True})
    stats = track.Stats(("grad", "update", "update_no_decay"))
    with gradmeter.attach(model, optimizer, clip=policy, skip=skip.Outlier(), track=stats) as meter:
        with Crossings() as crossings:
            for _ in range(2):
                backward(model)
                meter.record(loss=torch.ones((), device="meta"), tokens=3)
            optimizer.step()
        assert meter.grad_norm.is_meta and not crossings.found

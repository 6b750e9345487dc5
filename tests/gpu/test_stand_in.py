"""The stand-in refuses and notes what CUDA would, so the tests that pass on it could have failed."""

import pytest
import torch

from tests.gpu.device import ON_GPU, no_host_wait
from tests.gpu.stand_in import simulated_cuda

pytestmark = pytest.mark.skipif(ON_GPU, reason="for the stand-in")


@pytest.fixture
def machine():
    with simulated_cuda() as machine:
        yield machine


def test_tensors_say_where_they_are_and_keep_their_values(machine):
    layer = torch.nn.Linear(2, 1, bias=False).to("cuda:2")
    seen = []
    layer.weight.register_hook(lambda gradient: seen.append(gradient.device))
    layer(torch.tensor([3.0, 4.0], device="cuda:2")).sum().backward()
    gradient = layer.weight.grad
    assert seen == [gradient.device] == [gradient[0].double().device] == [torch.device("cuda", 2)]
    assert gradient.is_cuda and gradient.cpu().is_cpu and gradient.tolist() == [[3, 4]]
    assert torch.ones(1, device="cuda").device == torch.device("cuda", 0)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + torch.ones((), device="cuda:0"),
        lambda x: torch.ones(()).add_(x[0]),
        lambda x: torch.stack([x[0], torch.ones(())]),
        lambda x: torch._foreach_mul_([x], [torch.ones(2)]),
    ],
)
def test_devices_cannot_be_mixed(machine, mix):
    x = torch.ones(2, device="cuda:1") * torch.ones(())
    with pytest.raises(RuntimeError, match="same device"):
        mix(x)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.copy_(torch.ones(2)),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.ones(2).to(x),
    ],
)
def test_waits_are_seen(machine, wait):
    x = torch.ones(2).to("cuda:1", non_blocking=True)
    with pytest.raises(RuntimeError, match="synchronizing"), no_host_wait():
        wait(x)


def test_a_copy_to_the_host_arrives_only_after_a_wait(machine):
    copy = torch.ones(2, device="cuda:1").to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1]


def test_a_0d_factor_is_rounded_to_half_precision(machine):
    x = torch.full((1,), 3.0, dtype=torch.bfloat16, device="cuda:1")
    factor = torch.full((), 1.0038, device="cuda:1")
    assert [x.clone().mul_(own).item() for own in (factor, factor[None])] == [3, 3.015625]


def test_nothing_is_left_behind():
    with simulated_cuda():
        assert torch.cuda.is_available()
    assert not torch.cuda.is_available() and isinstance(torch.Event, type)

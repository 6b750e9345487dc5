import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradmeter
from gradmeter import AdaScale
from tests import layouts
from tests.ranks import run_ranks
from tests.support import close, host_reads

ORTHOGONAL = torch.eye(4).view(2, 2, 4).tolist()


def _gain(rank, inputs, bias):
    model = nn.parallel.DistributedDataParallel(nn.Linear(len(inputs[0][0]), 2, bias=bias))
    optimizer = AdaScale(
        torch.optim.SGD(model.parameters(), lr=0.1), num_gradients_to_accumulate=len(inputs[0])
    )
    for piece in inputs[rank]:
        model(torch.tensor(piece, dtype=torch.float32)).sum().backward()
    return optimizer.gain()


@pytest.mark.parametrize(
    ("inputs", "bias", "gain"),
    [
        ([[[1, 0]], [[0, 1]]], True, 4 / 3),
        ([[[-1, 1]], [[1, -1]]], True, 2),
        ([[[1, 4]], [[5, 0.5]]], True, 1.46887967),
        (ORTHOGONAL, False, 4),
    ],
)
def test_known_gains(inputs, bias, gain):
    assert run_ranks(2, _gain, inputs, bias) == close([gain] * 2, 1e-6)


def _train(kind, make_job, steps, saved=None, **options):
    job = make_job()
    matrices, rest = ([p for p in job.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    inner = torch.optim.SGD([{"params": matrices}, {"params": rest, "lr": 0.01}], lr=0.02, momentum=0.5)
    optimizer, gains = kind(inner, num_gradients_to_accumulate=2, **options), []
    if saved:
        getattr(job.model, "module", job.model).load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    for step in steps:
        if step == 30:
            optimizer.set_scale(7)
        job.backward(step, scale=1 if options["is_scaled_loss"] else 2, pieces=2, sync_last_only=True)
        gains += [optimizer.gain(), optimizer.gain(0), optimizer.gain(pg_idx=1)]
        if not options["is_scaled_loss"]:
            optimizer.scale_grad_by_num_grads_to_accum()
        nn.utils.clip_grad_norm_(job.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return gains, copy.deepcopy(
        (getattr(job.model, "module", job.model).state_dict(), optimizer.state_dict())
    )


def _beside_fairscale(rank, options):
    from fairscale.optim import AdaScale as Theirs

    wrapped = layouts.ddp if dist.get_world_size() > 1 else layouts.single
    expected, _ = _train(Theirs, wrapped, range(1, 51), **options)
    assert max(expected) > 1.2
    for make_job in (wrapped, layouts.fsdp2):
        assert _train(AdaScale, make_job, range(1, 51), **options)[0] == close(expected, 1e-4)
    _, saved = _train(Theirs, wrapped, range(1, 21), **options)
    gains, (_, state) = _train(AdaScale, wrapped, range(21, 51), saved, **options)
    assert gains == close(expected[60:], 1e-4)
    torch.save(state, file := io.BytesIO())
    assert (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)["state"]["adascale"]
        == state["state"]["adascale"]
    )


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"is_scaled_loss": True}),
        (2, {"is_scaled_loss": False, "smoothing": 0.9}),
        (1, {"is_scaled_loss": True, "debias_ewma": False, "smoothing": 0.9, "scale": 5}),
    ],
)
def test_it_follows_fairscale_and_resumes_from_its_checkpoint(ranks, options):
    run_ranks(ranks, _beside_fairscale, options)


def accumulating(**options):
    model = nn.Linear(2, 2, bias=False)
    inner = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    return model, AdaScale(inner, num_gradients_to_accumulate=2)


def backward(model, scale=1.0):
    for x in torch.eye(2):
        (model(x).sum() * scale / 2).backward()


def test_the_gain_multiplies_the_rate_for_one_host_read(torch_kernel):
    model, optimizer = accumulating()
    schedule, before = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), model.weight.detach().clone()
    with host_reads() as reads:
        backward(model)
        optimizer.step()
    schedule.step()
    assert (reads, optimizer.gain(), optimizer.param_groups[0]["lr"]) == (["tolist"], close(2), 0.05)
    torch.testing.assert_close(model.weight.detach(), before - 2 * 0.1 * 0.5)


def test_a_new_group_gets_its_own_gain():
    (model, optimizer), other = accumulating(), nn.Linear(2, 2)
    backward(model)
    optimizer.add_param_group({"params": other.bias})
    optimizer.zero_grad()
    backward(lambda x: model(x) + other(x))
    assert (optimizer.gain(0), optimizer.gain(1)) == close((2, 1), 1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_meter_and_a_scaler(fused):
    (model, optimizer), scaler = accumulating(fused=fused), torch.amp.GradScaler("cpu", init_scale=64.0)
    with gradmeter.attach(model, optimizer, scaler=scaler) as meter:
        backward(model, scaler.scale(torch.ones(())))
        scaler.step(optimizer)
    assert (meter.grad_norm.item(), meter.latest()["lr/0"]) == close((1, 0.2))


def test_misuse_is_named():
    model, optimizer = accumulating()
    model(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="after 1 of a step's 2"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="several workers"):
        AdaScale(torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1))
    del optimizer
    gc.collect()
    assert not model.weight._backward_hooks

"""Other libraries' optimizers, as they are published."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import gradmeter
from gradmeter import attach, skip, track
from tests import oracles
from tests.integrations import cases, huggingface
from tests.ranks import run_ranks
from tests.support import close, oracle_norm

pytestmark = pytest.mark.filterwarnings("ignore", "error:::gradmeter.*", "error:.*gradmeter")


def sam(parameters):
    from pytorch_optimizer import SAM

    return SAM(parameters, torch.optim.SGD, rho=0.5, lr=0.1, momentum=0.9)


def lookahead(parameters):
    from pytorch_optimizer import Lookahead

    return Lookahead(torch.optim.SGD(parameters, lr=0.1, momentum=0.9), k=2)


def muon(parameters):
    from muon import Muon, SingleDeviceMuon

    return (Muon if torch.distributed.is_initialized() else SingleDeviceMuon)(parameters, weight_decay=0.1)


def schedule_free(parameters, is_wrapper=False):
    from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper

    inner = torch.optim.SGD(parameters, lr=0.1)
    optimizer = ScheduleFreeWrapper(inner) if is_wrapper else AdamWScheduleFree(parameters, lr=0.1)
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    "sam": sam,
    "lookahead": lookahead,
    "muon": muon,
    "schedule-free": schedule_free,
    "schedule-free-wrapper": lambda parameters: schedule_free(parameters, is_wrapper=True),
}


def train(name, steps, limit=None, **options):
    """Returns the weights, and for each step the meter's numbers, the last gradients' norm, and the move."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    optimizer, inputs, seen = OPTIMIZERS[name](list(model.parameters())), torch.randn(9, 5, 4), []
    meter = attach(model, optimizer, **options) if options else None

    def backward(step):
        optimizer.zero_grad()
        (loss := model(inputs[abs(step)]).square().sum() * (math.nan if step < 0 else 1)).backward()
        norms.append(oracle_norm(x.grad for x in model.parameters()))
        if limit and (name != "sam" or len(norms) == 2):
            gradmeter.clip_grad_norm_(model, limit)
        return loss

    for step in steps:
        before, norms = [x.detach().clone() for x in model.parameters()], []
        backward(step)
        optimizer.step(partial(backward, step)) if name == "sam" else optimizer.step()
        move = oracle_norm(new - old for new, old in zip(model.parameters(), before))
        seen.append((meter and meter.latest(), norms[-1], move))
    return list(model.parameters()), seen


def check(rank, name):
    weights, seen = train(name, [1, 2, 3, 4], track=track.Stats(every=1))
    assert all(map(torch.equal, weights, train(name, [1, 2, 3, 4])[0]))
    for latest, norm, move in seen:
        assert (latest["grad/norm"], latest["update/norm"]) == close((norm, move), 1e-5)

    weights, seen = train(name, [1, -5, 2, 3, -6, 4], clip=0.1, skip=skip.NonFinite())
    assert all(map(torch.equal, weights, train(name, [1, 2, 3, 4], limit=0.1)[0]))
    assert [latest["skip/skipped"] for latest, *_ in seen] == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_measuring_changes_nothing_and_clip_and_skip_hold(name):
    check(0, name)


def test_the_distributed_muon():
    run_ranks(2, check, "muon")


def test_opacus_is_measured_after_its_clip_and_noise():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    def train(**options):
        torch.manual_seed(0)
        model = GradSampleModule(nn.Linear(3, 2))
        settings = {"noise_multiplier": 1.0, "max_grad_norm": 0.5, "expected_batch_size": 8}
        optimizer = DPOptimizer(torch.optim.SGD(model.parameters(), lr=1.0), **settings)
        meter, start = options and attach(model, optimizer, **options), copy.deepcopy(model.state_dict())
        for is_virtual in (True, False):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).square().mean().backward()
            optimizer.signal_skip_step(is_virtual)
            optimizer.step()
        return oracle_norm(x - start[name] for name, x in model.state_dict().items()), meter

    (bare, _), (move, meter) = train(), train(track=track.Stats())
    assert (move, meter.step, meter.grad_norm.item()) == (bare, 1, close(bare, 1e-6))
    assert train(clip=0.01)[0] == close(0.01, 1e-4)
    with pytest.raises(ValueError, match="which Opacus does not show"):
        train(track=track.Noise(4))


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8", "int8 weights"])
def test_torchao_gives_the_dequantised_values(kind):
    from torchao import optim, quantize_
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    model = nn.Linear(64, 64, bias=False)
    if kind == "int8 weights":
        quantize_(model, int8_weight_only_quantized_training())
    optimizer = getattr(optim, kind, optim._AdamW)(model.parameters(), lr=0.1)
    sources = ("grad", "update", "param", "exp_avg")
    meter = attach(model, optimizer, track=[track.Stats(sources), track.MatrixNorms("supremum", sources)])
    model(torch.randn(8, 64)).square().sum().backward()
    old = model.weight.detach().dequantize().clone()
    with torch.compiler.set_stance("force_eager"):  # Its own compiling would take a minute.
        optimizer.step()
    new, average = model.weight.detach().dequantize(), optimizer.state[model.weight]["exp_avg"].dequantize()
    for source, tensor in zip(sources, [model.weight.grad, new - old, new, average]):
        expected = oracles.stats(tensor)
        found = [meter.latest()[f"{source}/{metric}/weight"] for metric in ("rms", "supremum")]
        assert found == close([expected["rms"], expected["max_abs"]], 1e-6), source


def test_state_that_only_its_optimizer_can_dequantise_is_left_out():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    meter = attach(model, optimizer, track=track.Stats("momentum_buffer"))
    optimizer.state[model.weight]["momentum_buffer"] = torch.ones(2, 2, dtype=torch.uint8)
    model.bias.grad = torch.tensor([3.0, 4.0])
    with pytest.warns(UserWarning, match="leaves out the optimizer's momentum_buffer of 1 .* weight"):
        optimizer.step()
    assert meter.latest()["momentum_buffer/norm"] == 5


@cases.only_our_warnings
def test_lomo_is_refused_by_name(tmp_path):
    huggingface.forget_accelerator()
    trainer = huggingface.make_trainer(
        tmp_path, huggingface.tiny_gpt2(), [huggingface.make_callback()], optim="lomo"
    )
    with pytest.raises(ValueError, match="Lomo, each parameter is updated inside backward"):
        trainer.train()
    assert not (tmp_path / "gradmeter").exists()


def test_the_trainers_layerwise_optimizers_are_refused_by_name():
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    with pytest.raises(ValueError, match=r"inside backward.*_layerwise"):
        attach(nn.Linear(1, 1), LayerWiseDummyOptimizer(optimizer_dict={}))

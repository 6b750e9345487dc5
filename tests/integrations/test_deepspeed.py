"""Real DeepSpeed engines on two ranks. Importing it is slow, so one pair of ranks runs every scenario."""

import math

import pytest
import torch

import gradmeter
from gradmeter import clip, skip, track
from tests import forward_models, oracles
from tests.integrations import cases, engine_cases
from tests.integrations.engines import (
    CONFIGS,
    gradients_of,
    make_engine,
    prepare_rank,
    train_step,
    weights_of,
)
from tests.layouts import batch, loss_of, make_model, oracle_gradients
from tests.ranks import run_ranks
from tests.support import close, oracle_norm

SOURCES = ("grad", "update", "param", "momentum_buffer")
ROUNDING = {"fp32": 5e-6, "fp16": 5e-3, "bf16": 4e-2}  # Of a backward pass, against a float64 one.
OWN_LIMIT = 0.1
"""The engine's own clip, which comes between the meter and Adam."""
FORWARD_CONFIGS = ("zero0-fp32", "zero2-fp32", "zero3-fp32")
each_config = pytest.mark.parametrize("name", CONFIGS)


def _measure(name):
    engine = make_engine(name, momentum=0.9)
    with gradmeter.attach(engine, track=[track.Stats(SOURCES), track.MatrixNorms("all", SOURCES)]) as meter:
        found = {"before": weights_of(engine)}
        read = (lambda: None) if "round_robin" in name else lambda: gradients_of(engine)
        found["stored"] = train_step(engine, 1, meter, before_step=read)
        found |= {"latest": meter.latest(), "after": weights_of(engine), "own": engine.get_global_grad_norm()}
        train_step(engine, 2, meter)
    bare = make_engine(name, momentum=0.9)
    for number in (1, 2):
        train_step(bare, number)
    return found | {"steps": meter.step, "end": weights_of(engine), "bare": weights_of(bare)}


def _clip(name):
    engine, found = make_engine(name), []
    for number, policy in enumerate([0.05, clip.Value(1e-3), clip.Unitwise(0.01)], 1):
        with gradmeter.attach(engine, clip=policy) as meter:
            before = weights_of(engine)
            train_step(engine, number)
            found.append((before, weights_of(engine), meter.latest(), engine.get_global_grad_norm()))
    return found


def _skip(name, rank):
    engine, bare = (make_engine(name, torch.optim.AdamW, lr=0.01) for _ in range(2))
    scales = {1: math.nan if rank else 1, 4: 30}
    seen = []
    with gradmeter.attach(engine, skip=skip.Outlier(sigma=50, window=4)) as meter:
        for number in range(1, 6):
            train_step(engine, number, scale=scales.get(number, 1))
            seen.append((meter.latest()["skip/skipped"], engine.was_step_applied()))
    if "fp16" in name:
        train_step(bare, 1, scale=math.nan)  # So that its loss scale is halved too.
    for number in (2, 3, 5):
        train_step(bare, number)
    scale = getattr(engine.optimizer, "loss_scale", None)
    return seen, scale, weights_of(engine), weights_of(bare)


def _forward(name, rank):
    model, settings = forward_models.make_model(), {"gradient_clipping": OWN_LIMIT}
    engine = make_engine(name, torch.optim.Adam, model, settings=settings, eps=1e-3, lr=1e-3)
    with gradmeter.attach(
        engine, track=[*forward_models.trackers(), track.Adam(), track.Stats("grad")]
    ) as meter:
        for part in forward_models.tokens_of(1).chunk(2)[rank].chunk(2):
            engine.backward(forward_models.loss_of(engine(part), part))
            engine.step()
    return meter.latest()


def _everything(rank, folder):
    prepare_rank()
    found = {name: (_measure(name), _clip(name), _skip(name, rank)) for name in CONFIGS}
    found["forward"] = {name: _forward(name, rank) for name in FORWARD_CONFIGS}
    return found, cases.run_cases(rank, engine_cases.CASES, folder)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(2, _everything, tmp_path_factory.mktemp("deepspeed"), seconds=900)


def _same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def _oracle(weights, number):
    model = make_model(tied=True).double()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    tokens, targets = batch(number)
    return oracle_gradients(model, tokens, targets), loss_of(model(tokens), targets).item()


def _norms(gradients):
    each = {f"grad/norm/{name}": x.norm().item() for name, x in gradients.items()}
    for name in (name for name in gradients if name.endswith("experts")):
        each |= {f"grad/norm/{name}[{number}]": x.norm().item() for number, x in enumerate(gradients[name])}
    return {"grad/norm": oracle_norm(gradients.values()), **each}


pytestmark = pytest.mark.timeout(1000)


@each_config
def test_norms_match_the_oracle_and_the_engine(ranks, name):
    found, other = (rank[0][name][0] for rank in ranks)
    latest, rounding = found["latest"], ROUNDING[CONFIGS[name][1]]
    assert latest == close(other["latest"], 0) and found["steps"] == 2
    norms = {key: value for key, value in latest.items() if key.startswith("grad/norm")}
    gradients, loss = _oracle(found["before"], 1)
    assert norms == close(_norms(gradients), rounding)
    assert (latest["loss"], latest["lr/0"], latest["lr/1"]) == close((loss, 0.5, 0.5), rounding)
    if found["stored"]:
        assert norms == close(_norms(found["stored"]))
    assert (found["own"] is None) == (name == "zero0-fp32")
    if found["own"] is not None:
        assert float(found["own"]) == close(latest["grad/norm"], 2e-6)


@each_config
def test_measuring_changes_nothing(ranks, name):
    found = ranks[0][0][name][0]
    assert _same(found["end"], found["bare"]) and not _same(found["end"], found["before"])


@each_config
def test_statistics_and_matrix_norms(ranks, name):
    found = ranks[0][0][name][0]
    latest, before, after = found["latest"], found["before"], found["after"]
    gradients = found["stored"] or _oracle(before, 1)[0]
    updates = {key: after[key] - before[key] for key in after}
    for source, tensors in zip(SOURCES, [gradients, updates, after, gradients]):
        for suffix, group in {"": tensors.values(), **{f"/{k}": [x] for k, x in tensors.items()}}.items():
            expected = oracles.stats(*group)
            own = {metric: latest[f"{source}/{metric}{suffix}"] for metric in expected}
            assert own == close(expected, 1e-5, 1e-5 * expected["rms"]), (source, suffix)
        for subject, matrix in (pair for x in tensors.items() for pair in oracles.matrices_of(*x).items()):
            expected = oracles.matrix_metrics(matrix)
            for metric in set(expected) - {"condition_number", "rank"}:  # Those two turn on rounding noise.
                assert latest[f"{source}/{metric}/{subject}"] == close(expected[metric], 1e-4), subject


@each_config
def test_a_clip_changes_the_update(ranks, name):
    rounding = ROUNDING[CONFIGS[name][1]] * 2 + 1e-4
    rules = [
        lambda gradients, weights, key: gradients[key] * 0.05 / oracle_norm(gradients.values()),
        lambda gradients, weights, key: gradients[key].clamp(-1e-3, 1e-3),
        lambda gradients, weights, key: oracles.unitwise(
            gradients[key], weights[key], 0.01, "experts" in key
        ),
    ]
    for number, (rule, (before, after, latest, own)) in enumerate(zip(rules, ranks[0][0][name][1]), 1):
        gradients, _ = _oracle(before, number)
        expected = {key: rule(gradients, before, key) for key in gradients}
        size = oracle_norm(expected.values())
        assert size < 0.9 * latest["grad/norm"]
        assert (
            oracle_norm([(before[key] - after[key]) / 0.5 - expected[key] for key in after])
            < 3 * rounding * size
        )
        assert latest["clip/norm_after"] == close(size, rounding)
        assert latest["grad/norm"] == close(oracle_norm(gradients.values()), rounding)
        assert own is None or float(own) == close(latest["grad/norm"])


@each_config
def test_skipped_steps_leave_no_trace(ranks, name):
    for rank in ranks:
        seen, scale, weights, bare = rank[0][name][2]
        assert seen == [(1, False), (0, True), (0, True), (1, False), (0, True)]
        assert _same(weights, bare)
        assert (
            "fp16" not in name or "zero0" in name or scale == 512
        )  # Halved for the NaN, and not for the outlier.


@pytest.mark.parametrize("case", engine_cases.CASES)
def test_other_cases(ranks, case):
    cases.assert_passed([failures for _, failures in ranks], case)


@pytest.mark.parametrize("name", FORWARD_CONFIGS)
def test_the_forward_pass_and_adams_state(ranks, name):
    found, other = (rank[0]["forward"][name] for rank in ranks)
    assert found == other
    forward_models.check_first_step(found, limit=OWN_LIMIT)

"""The policies, against their formulas written out again in float64."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import gradmeter
from gradmeter import attach, clip
from gradmeter._demo.model import Transformer
from tests import oracles
from tests.layouts import each_layout, single
from tests.ranks import counting_collectives, run_ranks
from tests.support import Idle, close, holding, oracle_norm, whole, with_grad

SHAPES = {"matrix": (4, 3), "vector": (5,), "experts": (2, 3, 2), "rare": (2, 2)}


def scaled(gradients, factor):
    return {name: gradient * factor for name, gradient in gradients.items()}


def fixed(limit, p=2):
    def rule(step, gradients, weights):
        return scaled(gradients, min(1, limit(step) / (oracle_norm(gradients.values(), p) + 1e-6)))

    return rule


def adaptive(ratio, beta):
    averages, counts = {}, {}

    def one(name, gradient):
        if (n := gradient.norm().item()) == 0:
            return gradient
        e = averages[name] if counts.get(name, 0) >= 2 else n
        c = min(1, ratio * e / (n + 1e-6))
        averages[name], counts[name] = beta * e + (1 - beta) * c * n, counts.get(name, 0) + 1
        return gradient * c

    return lambda step, gradients, weights: {name: one(name, x) for name, x in gradients.items()}


def zclip(alpha, z, warmup, cap):
    early, moments = [], []

    def rule(step, gradients, weights):
        n = target = oracle_norm(gradients.values())
        if len(early) < warmup:
            early.append(n)
            moments[:] = np.mean(early), np.var(early)
        else:
            mean, variance = moments
            if (score := (n - mean) / (math.sqrt(variance) + 1e-6)) > z:
                target = mean + z * z * math.sqrt(variance) / score
            mean = alpha * mean + (1 - alpha) * target
            moments[:] = mean, alpha * variance + (1 - alpha) * (target - mean) ** 2
        limit = min(target, cap)
        return scaled(gradients, limit / (n + 1e-6) if n > limit else 1)

    return rule


def percentile(share, window):
    norms = []

    def rule(step, gradients, weights):
        norms.append(oracle_norm(gradients.values()))
        return fixed(lambda _: np.percentile(norms[-window:], share))(step, gradients, weights)

    return rule


def each(function):
    return lambda step, gradients, weights: {
        name: function(name, x, weights[name]) for name, x in gradients.items()
    }


def mixed():
    rules = fixed(lambda _: 1.0), each(lambda name, x, w: x.clamp(-0.5, 0.5))

    def rule(step, gradients, weights):
        parts = [
            {name: x for name, x in gradients.items() if name in own}
            for own in (["matrix", "rare"], ["vector"])
        ]
        return gradients | rules[0](step, parts[0], weights) | rules[1](step, parts[1], weights)

    return rule


def warm_up(step):
    return min(8.0, step / 10)


CASES = {
    "fixed": lambda: (clip.Fixed(warm_up), fixed(warm_up)),
    "fixed-inf": lambda: (clip.Fixed(2.5, "inf"), fixed(lambda _: 2.5, math.inf)),
    "fixed-3": lambda: (clip.Fixed(4, 3), fixed(lambda _: 4, 3)),
    "value": lambda: (clip.Value(1.5), each(lambda name, x, w: x.clamp(-1.5, 1.5))),
    "adaptive": lambda: (clip.Adaptive(1.2), adaptive(1.2, 0.95)),
    "adaptive-beta": lambda: (clip.Adaptive(1.2, 0.5), adaptive(1.2, 0.5)),
    "zclip": lambda: (clip.ZClip(max_norm=7), zclip(0.97, 2.5, 25, 7)),
    "zclip-uncapped": lambda: (clip.ZClip(0.9, 2, 10, None), zclip(0.9, 2, 10, math.inf)),
    "percentile": lambda: (clip.Percentile(70, 32), percentile(70, 32)),
    "unitwise": lambda: (
        clip.Unitwise(1.0),
        each(lambda name, x, w: oracles.unitwise(x, w, 1, name == "experts")),
    ),
    "list": lambda: ([clip.Fixed(1, exclude=["v*", "experts"]), clip.Value(0.5, match="vector")], mixed()),
}


@pytest.mark.parametrize("case", CASES)
def test_each_policy_follows_its_formula(kernel, case):
    policy, rule = CASES[case]()
    model = holding(**{name: nn.Parameter(torch.randn(shape)) for name, shape in SHAPES.items()})
    weights = {name: x.detach().double() for name, x in model.named_parameters()}
    meter, clipped = attach(model, optimizer := Idle(model.parameters()), clip=policy), 0
    for step in range(1, 201):
        size = 30 if step % 23 == 0 else 1
        raw = {
            name: torch.randn(shape) * size
            for name, shape in SHAPES.items()
            if name != "rare" or step % 3 == 0
        }
        raw["vector"] *= step % 7 != 0
        if step in (5, 90):
            raw["matrix"][0, 0] = raw["vector"][0] = math.nan if step == 5 else math.inf
        for name, parameter in model.named_parameters():
            parameter.grad = raw[name].clone() if name in raw else None
        optimizer.step()
        raw = {name: x.double() for name, x in raw.items()}
        expected = raw if step in (5, 90) else rule(step, raw, weights)
        found = {name: x.grad.double() for name, x in model.named_parameters() if x.grad is not None}
        torch.testing.assert_close(found, expected, rtol=3e-7, atol=0, equal_nan=True)
        assert meter.latest()["clip/norm_after"] == close(oracle_norm(expected.values()))
        clipped += meter.latest()["clip/fraction"] > 0
    assert clipped >= 8


def one_step(policy, gradient, weight=None, state=None):
    model = holding(w=with_grad(gradient))
    if weight:
        model.w.data = torch.tensor(weight)
    meter = attach(model, optimizer := Idle([model.w]), clip=policy)
    if state:
        saved = meter.state_dict()
        saved["clip"]["0"] = {key: torch.tensor(value) for key, value in state.items()}
        meter.load_state_dict(saved)
    optimizer.step()
    return model.w.grad.to_dense().flatten().tolist(), meter


def test_zclip_by_hand():
    found, meter = one_step(
        clip.ZClip(max_norm=None), [3.0], state={"mean": 1.0, "variance": 0.25, "count": 25.0}
    )
    state = meter.state_dict()["clip"]["0"]
    assert [*found, state["mean"].item(), state["variance"].item()] == close(
        [1.78125, 1.023438, 0.25973], 0, 1e-5
    )


def test_percentile_by_hand():
    state = {"window": [3.0, 2, 1, 0, 0], "count": 3.0}
    assert one_step(clip.Percentile(10, 5), [4.0], state=state)[0] == close([1.3], 1e-6)


@pytest.mark.parametrize("sparse", [False, True])
def test_unitwise_and_value_by_hand(sparse):
    def gradient():
        twice = torch.sparse_coo_tensor([[0, 0]], [[0.3, 0.4]] * 2, (1, 2), check_invariants=True)
        return twice if sparse else twice.to_dense()

    assert one_step(clip.Unitwise(), gradient(), [[3.0, 4.0]])[0] == close([0.03, 0.04], 1e-6)
    found, meter = one_step(clip.Value(0.7), gradient())
    assert [*found, meter.latest()["clip/norm_after"]] == close([0.6, 0.7, math.hypot(0.6, 0.7)], 1e-6)


def test_unitwise_warns_of_zero_matrices():
    with pytest.warns(UserWarning, match="all zero, such as w"):
        assert one_step(clip.Unitwise(), [[3.0, 4.0]])[0] == close([6e-6, 8e-6], 1e-6)


def test_a_bad_limit_at_some_step_changes_nothing():
    model = holding(a=with_grad([3.0]), b=with_grad([4.0]))
    policies = [clip.Fixed(1, match="a"), clip.Value(lambda step: -step, match="b")]
    meter = attach(model, optimizer := Idle(model.parameters()), clip=policies)
    with pytest.raises(ValueError, match="limit at step 1"):
        optimizer.step()
    assert (model.a.grad.item(), meter.step) == (3, 0)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: clip.Fixed(1, "two"), "norm_type"),
        (lambda: clip.Value(-1), "limit"),
        (lambda: clip.Adaptive(0), "ratio"),
        (lambda: clip.Adaptive(1, beta=1), "beta"),
        (lambda: clip.ZClip(alpha=1.5), "alpha"),
        (lambda: clip.ZClip(z=math.nan), "z"),
        (lambda: clip.ZClip(warmup=0), "warmup"),
        (lambda: clip.Percentile(101), "percentile"),
        (lambda: clip.Percentile(window=0), "window"),
        (lambda: clip.Unitwise(eps=-1), "eps"),
        (lambda: gradmeter.skip.Outlier(sigma=-1), "sigma"),
        (lambda: gradmeter.skip.Outlier(window=1), "window"),
    ],
)
def test_senseless_constants_are_named(make, name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        make()


ON_RANKS = [
    clip.Fixed(0.02, "inf"),
    clip.Value(0.02),
    clip.Adaptive(1.01),
    clip.ZClip(warmup=3, z=1),
    clip.Percentile(30),
    [clip.Unitwise(0.02, exclude="embed*"), clip.Fixed(0.01, 1, match="embed*")],
]


def _each_policy(rank, make_job):
    found = []
    for policy in ON_RANKS:
        job = make_job()
        meter, factors = job.attach(optimizer := job.optimizer(lr=0.5), clip=policy), []
        for step in range(1, 7):
            job.backward(step, scale=5.0 if step == 5 else 1.0)
            optimizer.step()
            optimizer.zero_grad()
            factors += [meter.latest()[key] for key in ("grad/norm", "clip/factor", "clip/fraction")]
        job.backward(7)
        with counting_collectives() as ran:
            optimizer.step()
        found.append((factors, len(ran)))
    return found


@each_layout("fsdp2-tp", "sp", "gpipe")
def test_each_policy_gives_what_it_gives_on_one_process(ranks, make_job, request):
    results = run_ranks(ranks, _each_policy, make_job)
    expected = _each_policy(0, lambda: single(tied=False))
    for own in results:
        assert [factors for factors, _ in own] == [factors for factors, _ in results[0]]
    for (found, _), (factors, _) in zip(results[0], expected):
        assert found == close(factors, 2e-4) and min(factors[1::3]) < 0.9
    if request.node.callspec.id == "fsdp2-tp":
        assert [count for _, count in results[0]] == [1, 1, 1, 1, 1, 2]


def _transformer(rank, wrap, ours):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

    torch.manual_seed(0)
    model = inner = Transformer(width=16, depth=1, heads=2)
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrap == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    elif wrap:
        model = FullyShardedDataParallel(
            model, sharding_strategy=ShardingStrategy[wrap], device_id=torch.device("cpu")
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    if ours:
        attach(model, optimizer, clip=0.2)
    for _ in range(8):
        tokens = torch.randint(40, (4, 9))
        model(tokens.chunk(2)[rank] if wrap else tokens).backward()
        if not ours:
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        optimizer.step()
        optimizer.zero_grad()
    return {name: whole(x).clone() for name, x in (inner if wrap == "ddp" else model).state_dict().items()}


@pytest.mark.parametrize("wrap", [None, "ddp", "FULL_SHARD", "NO_SHARD", "fsdp2"])
def test_fixed_trains_a_transformer_as_torch_does(wrap):
    found = run_ranks(2, _transformer, wrap, True)[0] if wrap else _transformer(0, None, True)
    torch.testing.assert_close(found, _transformer(0, None, False), rtol=1e-4, atol=2e-5)

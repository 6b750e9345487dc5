"""`load_state_dict` on damaged states: it raises ValueError and changes nothing, or loads something sound."""

import copy
import math
import random

import pytest
import torch

from tests.fixtures.scenario import Training

TENSORS = [
    *(torch.full(shape, value) for shape in ((), (2,), (0,), (2, 4)) for value in (-1.0, 0.5, 3.0)),
    torch.ones((), dtype=torch.int64),
    torch.ones((), dtype=torch.complex64),
    torch.ones((), dtype=torch.float8_e5m2),
    torch.ones((), requires_grad=True),
    torch.ones((), device="meta"),
    torch.ones(2).to_sparse(),
]
OTHERS = [
    None,
    True,
    -1,
    0,
    2,
    2**70,
    1.5,
    math.nan,
    "1",
    b"",
    [],
    [None],
    [[]],
    ["x"],
    {},
    {0: 1, "": 2},
    set(),
]
CHANGES = [torch.neg, torch.Tensor.half, *(lambda x, y=y: x + y for y in (math.nan, math.inf, 0.5, 1e300))]


def places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


def damage(state, choose):
    holder, key = choose.choice(list(places(state)))
    value, kind = holder[key], choose.randrange(4)
    if kind == 0:
        del holder[key]
    elif kind == 1 and isinstance(holder, dict):
        holder[choose.choice(["other", 0, None])] = value
    elif kind == 2 and isinstance(value, torch.Tensor) and value.dtype == torch.float64:
        holder[key] = choose.choice(CHANGES)(value)
    else:
        holder[key] = copy.deepcopy(choose.choice(TENSORS + OTHERS))


def flat(state):
    found = [(key, holder[key]) for holder, key in places(state)]
    return [(key, torch.as_tensor(x).tolist()) for key, x in found if isinstance(x, torch.Tensor | int)]


@pytest.fixture
def trained():
    with Training() as training:
        training.run(3)
        yield training


def test_fuzzed_states(trained):
    saved, choose, refused = trained.meter.state_dict(), random.Random(0), 0
    trained.run(1)
    for _ in range(600):
        state, before = copy.deepcopy(saved), flat(trained.meter.state_dict())
        for _ in range(choose.choice([1, 1, 3])):
            damage(state, choose)
        try:
            trained.meter.load_state_dict(state)
        except ValueError:
            refused += 1
            assert flat(trained.meter.state_dict()) == before
            continue
        raw = trained.backward()
        trained.optimizer.step()
        for parameter, gradient in zip(trained.model.parameters(), raw):
            assert (parameter.grad * gradient >= 0).all() and (parameter.grad.abs() <= gradient.abs()).all()
        trained.meter.load_state_dict(saved)
        trained.run(1)
    assert 300 < refused < 600


@pytest.mark.parametrize(
    "state", [None, [], "state.pt", {}, torch.ones(1), {"state": {}, "param_groups": []}]
)
def test_other_things_are_refused(trained, state):
    with pytest.raises(ValueError, match="not the state_dict"):
        trained.meter.load_state_dict(state)


def test_a_later_format_is_refused(trained):
    with pytest.raises(ValueError, match="format 2"):
        trained.meter.load_state_dict({**trained.meter.state_dict(), "version": 2})

"""The manual's own tracker and policy, and what they should give in float64."""

import torch

from tests.layouts import batch, make_model, oracle_gradients
from tests.test_docs import ROOT, blocks_of

STEPS, RATE, MOMENTUM, RATIO = (1, 2, 3), 0.5, 0.9, 0.02


def from_the_manual():
    """The options of `attach`, made by the very lines of docs/extending.md."""
    names = {}
    for block in blocks_of(ROOT / "docs" / "extending.md")[:2]:
        assert len(block.splitlines()) < 30
        exec(block, names)
    return {"clip": names["Relative"](RATIO), "track": names["Uphill"]()}


def expected(tied):
    """Each step's keys under SGD with momentum."""
    model, sizes, momenta, steps = make_model(tied).double(), {}, {}, []
    for step in STEPS:
        gradients, keys, clipped = oracle_gradients(model, *batch(step)), {}, []
        for name, parameter in model.named_parameters():
            now, gradient = parameter.norm().item(), gradients[name]
            sizes[name] = 0.9 * sizes[name] + 0.1 * now if sizes.get(name) else now
            clipped.append(gradient * min(1, RATIO * max(sizes[name], 1e-3) / gradient.norm().item()))
            momenta[name] = MOMENTUM * momenta.get(name, 0) + clipped[-1]
            parameter.data -= RATE * momenta[name]
            keys[f"update/uphill/{name}"] = (momenta[name] * gradient < 0).double().mean().item()
        norm_after = torch.cat([x.flatten() for x in clipped]).norm().item()
        steps.append({**keys, "update/uphill": max(keys.values()), "clip/norm_after": norm_after})
    assert 0 < steps[-1]["update/uphill"] < 1
    return steps


def own_keys(latest):
    return {key: value for key, value in latest.items() if "uphill" in key or key == "clip/norm_after"}

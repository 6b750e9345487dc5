"""`attention_growth`, `activation_growth`, `idle_experts` and `under_eps`, on made-up runs and a real one."""

import numpy as np
import pytest

import gradmeter
from benchmarks import natural
from tests.analysis.runs import LAYER, NAMES, Sketch, places

STEPS = np.arange(401.0)


def declaring(sketch, **kinds):
    keys = {"grad/norm": "parameter"} | {key.replace("__", "/"): kind for key, kind in kinds.items()}
    sketch.description["metrics"] = [{"key": key, "subject": kind} for key, kind in keys.items()]
    return sketch


def found_in(sketch, folder):
    return gradmeter.diagnose(sketch.write(folder))


@pytest.mark.parametrize(
    ("logits", "entropy", "step"),
    [
        (4 + (STEPS / 20) ** 2, 1.0, 200),
        (4 + (STEPS / 20) ** 2, 2 * 0.9**STEPS, 140),
        (4 + 10 * np.sqrt(STEPS), 1.0, None),
        (3000 + STEPS, 0.01, None),
        (np.where(STEPS == 200, 500, 10), 1.0, None),
    ],
    ids=["growing", "collapsing", "slowing", "pretrained", "one-batch"],
)
def test_attention(logits, entropy, step, tmp_path):
    sketch = declaring(Sketch(400), attention__max_logit="module", attention__entropy="module")
    sketch.add("attention/max_logit/blocks.0.attention", 8.0, every=20)
    sketch.add("attention/max_logit/blocks.1.attention", logits, every=20)
    sketch.add("attention/entropy/blocks.1.attention", entropy, every=20)
    found = found_in(sketch, tmp_path)
    assert places(found) == [("attention_growth", step, "blocks.1.attention", None)] * bool(step)
    assert all("QK-norm" in own["message"] for own in found)


@pytest.mark.parametrize(
    ("sizes", "step"),
    [(1.02 ** (STEPS - 200).clip(0), 320), (0.03 + (STEPS / 50) ** 2, None), (2000 + STEPS, None)],
    ids=["exploding", "warming-up", "pretrained"],
)
def test_activations(sizes, step, tmp_path):
    sketch = declaring(Sketch(400), act__rms="module")
    for name, level in (("blocks.0", 1.0), ("blocks.1", sizes), ("blocks.2", 1.1 * sizes)):
        sketch.add(f"act/rms/{name}", level, every=20)
    assert places(found_in(sketch, tmp_path)) == [("activation_growth", step, "blocks.1", None)] * bool(step)


@pytest.mark.parametrize("source", ["router", "stacked", "separate"])
@pytest.mark.parametrize(
    ("idle", "steps", "severity"), [(6, 150, "warning"), (1, 150, "note"), (6, 60, None)]
)
def test_idle_experts(source, idle, steps, severity, tmp_path):
    separate = [f"moe.experts.{number}.weight" for number in range(8)] * (source == "separate")
    sketch = declaring(
        Sketch(400, [*NAMES, "moe.gate.weight", "moe.experts.up", *separate]), router__idle="module"
    )
    sketch.description["parameters"][len(NAMES)]["shape"] = [8, 64]
    if source == "router":
        sketch.add("router/idle/moe.gate", 0.0, every=10)[200 : 200 + steps] = idle
    for number in range(8) if source != "router" else ():
        key = f"grad/norm/{separate[number] if separate else f'moe.experts.up[{number}]'}"
        sketch.add(key, 0.01, every=1 if separate else 10)[200 : 200 + steps] *= number >= idle
    found = [own for own in found_in(sketch, tmp_path) if not (separate and own["kind"] == "dead")]
    name = {"router": "moe.gate", "stacked": "moe.experts.up", "separate": "moe.experts"}[source]
    assert places(found) == [("idle_experts", 200, name, None)] * bool(severity)
    assert all(
        (x["severity"], x["evidence"]["idle"], x["evidence"]["experts"]) == (severity, idle, 8) for x in found
    )


@pytest.mark.parametrize(
    ("name", "dead", "is_found"), [(LAYER, 0, True), (LAYER, 0.75, False), (NAMES[0], 0, False)]
)
def test_under_eps(name, dead, is_found, tmp_path):
    sketch = declaring(Sketch(400), adam__under_eps="parameter", grad__zero_fraction="parameter")
    sketch.add_layers("adam/under_eps", 0.0, every=50)
    sketch.add_layers("grad/zero_fraction", dead, noise=0.0)
    sketch[f"adam/under_eps/{name}"][200:] = 0.8
    assert places(found_in(sketch, tmp_path)) == [("under_eps", 200, LAYER, None)] * is_found


def test_attention_growth_in_real_training_is_known_before_the_loss_rises(tmp_path, monkeypatch):
    scenario = natural.SCENARIOS["attention_growth"]
    monkeypatch.setitem(
        natural.SCENARIOS, "attention_growth", lambda cured: scenario(cured)._replace(steps=250)
    )
    natural.train("attention_growth", False, 0, tmp_path)
    known, rise = natural.examine(tmp_path)
    assert "attention_growth" in known and rise is None

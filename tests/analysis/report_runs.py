"""Made-up runs of the shapes that the report has to show."""

import numpy as np

from .runs import Sketch

KINDS = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm")


def transformer_names(depth, kinds=KINDS):
    blocks = [f"model.layers.{n}.{kind}.weight" for n in range(depth) for kind in kinds]
    return ["model.embed_tokens.weight", *blocks, "lm_head.weight"]


def declare(sketch, key, subject):
    known = sketch.description.setdefault("metrics", [{"key": "grad/norm", "subject": "parameter"}])
    known.append({"key": key, "subject": subject})


def add_modules(sketch, key, modules, level, every=10):
    """Deeper modules have larger values, and the whole model's is the largest."""
    declare(sketch, key, "module")
    rows = [sketch.add(f"{key}/{name}", level * (1 + n / 10), 0.03, every) for n, name in enumerate(modules)]
    sketch.add(key, np.max(rows, axis=0), every=every)


def mixture(steps=600, depth=4, experts=8):
    """A mixture of experts with the forward trackers on. Expert 3 of layer 1 is idle from step 300."""
    names = transformer_names(depth, ("self_attn.q_proj", "mlp.gate", "mlp.experts"))
    sketch = Sketch(steps, names)
    blocks = [f"model.layers.{n}" for n in range(depth)]
    add_modules(sketch, "act/rms", [*blocks, "lm_head"], 2)
    add_modules(sketch, "attention/max_logit", [f"{block}.self_attn" for block in blocks], 8)
    add_modules(sketch, "attention/entropy", [f"{block}.self_attn" for block in blocks], 2)
    add_modules(sketch, "router/max_load", [f"{block}.mlp.gate" for block in blocks], 1.3)
    add_modules(sketch, "router/idle", [f"{block}.mlp.gate" for block in blocks], 0)
    for block in blocks:
        for expert in range(experts):
            sketch.add(f"grad/norm/{block}.mlp.experts.weight[{expert}]", 0.1, 0.1, every=10)
    sketch["grad/norm/model.layers.1.mlp.experts.weight[3]"][300:] = 0
    sketch["router/idle/model.layers.1.mlp.gate"][300:] = 1
    sketch.add("aux_loss", 0.01, 0.05)
    sketch.add("eval/loss", sketch["loss"] * 1.1, every=50)
    sketch.add("lr/0", 1e-3)
    return sketch


def long_run(steps=8000):
    """Thinned to bins of 8 steps: a spike at 700, a layer dead from 5,003, and a value measured once."""
    names = transformer_names(13, KINDS[:2])
    sketch = Sketch(steps, names, noise=0.15)
    sketch.scale(700, 30)
    sketch[f"grad/norm/{names[5]}"][700] *= 10
    sketch[f"grad/norm/{names[9]}"][5003:] = 0
    sketch.add_layers("param/stable_rank", 20, every=10 * steps)
    sketch.add_layers("update/ratio", 1e-3, every=100)
    sketch[f"update/ratio/{names[0]}"][1] = 0
    sketch.add("lr/0", 1e-3)
    return sketch

"""Real training with one planted fault, and what `diagnose` should then say."""

import math
import random
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

import gradmeter

from .planted_models import MODELS

STEPS = 160
EVERY = 5
"""How often the costlier trackers measure."""


class Fault(NamedTuple):
    kind: str
    sizes: tuple[float, ...]
    ranks: int = 1
    names_layer: bool = True
    sampled: bool = False
    """Whether it shows only on the steps that a tracker measures."""


FAULTS = {
    "one gradient × size": Fault("spike", (20, 100, 1e4)),
    "one rank's gradient × size": Fault("spike", (50, 300, 1e4), ranks=3),
    "one rank's loss × size": Fault("spike", (15, 50, 1e3), ranks=2, names_layer=False),
    "one entry on one rank = size": Fault("nonfinite", (math.inf, math.nan), ranks=2),
    "a layer's backward × size": Fault("nonfinite", (math.inf, math.nan)),
    "one gradient rises to × size": Fault("growth", (20, 60, 300)),
    "a layer's gradient is zero for size steps": Fault("dead", (35, 60, STEPS)),
    "the limit falls to size × the norm": Fault("always_clipped", (0.2, 0.05, 1e-3), names_layer=False),
    "a NaN loss every size steps": Fault("skipping", (1, 3, 8), names_layer=False),
    "a layer's learning rate × size": Fault("update_ratio", (1e-3, 50, 200), sampled=True),
    "a layer in bf16, its learning rate × size": Fault("lost_updates", (1e-2, 3e-3, 1e-4), sampled=True),
    "a layer is cut to rank size": Fault("rank_collapse", (1, 3, 6), sampled=True),
    "one rank's loss stays × size": Fault("odd_worker", (0.3, 3, 10), ranks=3, names_layer=False),
    "one entry on one rank × (1 + size)": Fault("drift", (2e-7, 1e-4, 0.1), ranks=3, sampled=True),
}


class Case(NamedTuple):
    model: str
    seed: int
    fault: str | None = None
    size: float = 0
    healthy_ranks: int = 1

    @property
    def ranks(self):
        return FAULTS[self.fault].ranks if self.fault else self.healthy_ranks

    @property
    def steps(self):
        """Runs on several ranks are slow, and their faults need few steps."""
        return 60 if self.fault and self.ranks > 1 else STEPS

    def plan(self, sites):
        """The step, layer and rank that get the fault."""
        dice = random.Random(str(self))
        return dice.randint(15, self.steps * 5 // 8), dice.choice(sites or [None]), dice.randrange(self.ranks)

    def is_named_by(self, findings):
        """Whether the first finding of the fault's kind has its step, parameter and rank."""
        fault = FAULTS[self.fault]
        step, site, rank = self.plan(MODELS[self.model]().sites)
        found = next((found for found in findings if found["kind"] == fault.kind), None)
        step = 1 if fault.kind == "lost_updates" else step + -step % EVERY if fault.sampled else step
        # A slow or slight change has no single first step that noise would not hide.
        slack = {"growth": STEPS // 10, "odd_worker": 3}.get(fault.kind, 0)
        return bool(
            found
            and abs(found["step"] - step) <= slack
            and (not fault.names_layer or found["parameter"] == f"{site}.weight")
            and found["rank"] == (rank if fault.ranks > 1 else None)
        )


def train(case, folder):
    """Runs on each of `case.ranks` ranks."""
    warnings.filterwarnings("ignore", module="gradmeter")
    torch.manual_seed(case.seed)
    task = MODELS[case.model]()
    rank = dist.get_rank() if case.ranks > 1 else 0
    plant = _Planter(case, task, rank)
    trainable = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    rest = [parameter for parameter in trainable if parameter is not plant.weight]
    optimizer = task.optimizer([{"params": rest}, *([{"params": [plant.weight]}] if task.sites else [])])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, [plant.rate, plant.own_rate][: len(optimizer.param_groups)]
    )
    model = torch.nn.parallel.DistributedDataParallel(task.model) if case.ranks > 1 else task.model
    track = _trackers(case, plant.kind)
    clip = gradmeter.clip.Fixed(plant.limit) if case.seed % 2 or plant.kind == "always_clipped" else None
    skip = gradmeter.skip.NonFinite() if case.seed % 3 or plant.kind == "skipping" else None
    generator = torch.Generator().manual_seed(1000 * case.seed + rank)
    with gradmeter.attach(model, optimizer, clip=clip, skip=skip, track=track, log=folder) as meter:
        for plant.step in range(1, case.steps + 1):
            inputs, targets = task.batch(generator)
            loss = task.loss(model(inputs), targets) * plant.loss_factor()
            loss.backward()
            meter.record(loss=loss)
            plant.change_weights()
            optimizer.step()
            plant.norms.append(float(meter.grad_norm))
            optimizer.zero_grad()
            schedule.step()


def _trackers(case, kind):
    track = gradmeter.track
    if kind and case.ranks > 1:
        return [track.Drift(every=EVERY) if kind == "drift" else track.Noise(1)]
    layers = [
        track.Stats(every=EVERY),
        track.MatrixNorms("all", of="param", every=EVERY if kind == "rank_collapse" else 40),
    ]
    workers = [track.Noise(1), track.Correlation(every=EVERY), track.Drift(every=EVERY)]
    return layers + workers if case.ranks > 1 else layers


class _Planter:
    def __init__(self, case, task, rank):
        self.fault, self.size, self.warm_up = case.fault or "", case.size, task.warm_up
        self.kind = FAULTS[case.fault].kind if case.fault else None
        self.start, site, bad_rank = case.plan(task.sites)
        self.mine, self.step, self.norms, self.weight = rank == bad_rank, 0, [], None
        if site is None:
            return
        layer = task.model.get_submodule(site)
        if self.kind == "lost_updates":
            layer.bfloat16()
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
            layer.register_forward_hook(lambda _, __, output: output.float())
        if "backward" in self.fault:
            layer.register_forward_hook(self._poison_backward)
        self.weight = layer.weight
        self.weight.register_hook(self._change_gradient)

    @property
    def now(self):
        return self.mine and self.step == self.start

    def rate(self, done):
        return min(1, done / self.warm_up) if self.warm_up and self.kind != "lost_updates" else 1

    def own_rate(self, done):
        changed = self.kind == "lost_updates" or (self.kind == "update_ratio" and done + 1 >= self.start)
        return self.rate(done) * (self.size if changed else 1)

    def limit(self, step):
        if self.kind == "always_clipped" and step >= self.start:
            return self.size * sorted(self.norms[self.start - 10 : self.start - 1])[4]
        return 8.0

    def loss_factor(self):
        since = self.step - self.start
        if self.kind == "skipping" and 0 <= since < 30 and since % self.size == 0:
            return math.nan
        lasting = self.kind == "odd_worker" and self.mine and since >= 0
        return self.size if lasting or (self.fault == "one rank's loss × size" and self.now) else 1

    @torch.no_grad()
    def change_weights(self):
        if self.kind == "drift" and self.now:
            self.weight.view(-1)[self.weight.abs().argmax()] *= 1 + self.size
        if self.kind == "rank_collapse" and self.step >= self.start:
            left, values, right = torch.linalg.svd(self.weight, full_matrices=False)
            self.weight.copy_(left[:, : self.size] * values[: self.size] @ right[: self.size])

    def _poison_backward(self, _layer, _inputs, output):
        if self.now:
            output.register_hook(lambda gradient: gradient * self.size)

    def _change_gradient(self, gradient):
        since = self.step - self.start
        if "gradient × size" in self.fault and self.now:
            return gradient * self.size
        if "entry on one rank = size" in self.fault and self.now:
            return gradient.put(torch.tensor([7]), torch.tensor([self.size]))
        if self.kind == "growth" and since > 0:
            return gradient * self.size ** (since / (STEPS - self.start))
        return gradient * 0 if self.kind == "dead" and 0 <= since < self.size else gradient

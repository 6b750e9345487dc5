"""Trackers and policies of a user's own, the reducer under them, and the options that go with them."""

import json
import math
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradmeter
from gradmeter import attach, clip, log, skip, track
from gradmeter._format.keys import Metrics
from tests import extensions
from tests.layouts import batch, each_layout, make_model, oracle_gradients
from tests.ranks import counting_collectives, run_ranks
from tests.support import Idle, close, holding, oracle_norm, with_grad


class Everything(track.Tracker):
    """Asks the reducer for each thing that it has, and looks at modules as pipeline stages hold them."""

    KINDS = ("sum", "mean", "max", "min")

    def setup(self, setup):
        for kind in self.KINDS:
            setup.declare(f"signed/{kind}", reduction=kind)
        setup.declare("signed/cubic", "model")
        self.own = [name for name, x in setup.modules().items() if isinstance(x, nn.LayerNorm)]
        self.modules = setup.all_names(self.own)
        setup.declare("held/anywhere", "module", "sum", self.modules)

    def on_gradients(self, step):
        self.asked = {kind: getattr(step.reduce, kind)(step.grads) for kind in self.KINDS}
        self.asked["cubic"] = step.reduce.norm(step.grads, 3)
        self.held = step.reduce.max(torch.tensor([name in self.own for name in self.modules]), over="ranks")

    def report(self, step):
        for kind, pending in self.asked.items():
            step.log(f"signed/{kind}", pending.value)
        step.log("held/anywhere", self.held.value)


def _train(rank, make_job):
    job, options, steps = make_job(), extensions.from_the_manual(), []
    optimizer = job.optimizer(lr=extensions.RATE, momentum=extensions.MOMENTUM)
    meter = job.attach(optimizer, clip=options["clip"], track=[options["track"], Everything(every=9)])
    for step in extensions.STEPS:
        job.backward(step)
        with counting_collectives() as ran:
            optimizer.step()
        optimizer.zero_grad()
        steps.append(meter.latest())
    return steps, job.tied, len(ran)


@each_layout("single", "fsdp2-tp", "fsdp1-FULL_SHARD-flat", "interleaved-tied")
def test_the_manuals_lines_and_the_reducer_are_exact(ranks, make_job):
    (steps, tied, collectives), *others = run_ranks(ranks, _train, make_job)
    assert all(other[0] == steps for other in others) and collectives == (0 if ranks == 1 else 2)
    for found, expected in zip(steps, extensions.expected(tied)):
        assert extensions.own_keys(found) == close(expected, 1e-5)

    gradients, first = oracle_gradients(make_model(tied), *batch(1)), steps[0]
    for kind in Everything.KINDS:
        each = {f"signed/{kind}/{name}": getattr(x, kind)().item() for name, x in gradients.items()}
        each[f"signed/{kind}"] = getattr(torch.tensor(list(each.values())), kind)().item()
        assert {key: first[key] for key in each} == close(each, 1e-4, 1e-5)
    assert first["signed/cubic"] == close(oracle_norm(gradients.values(), 3), 1e-5)
    assert [first[f"held/anywhere{name}"] for name in ("", "/first.norm", "/second.norm")] == [2, 1, 1]


def _worked_example(rank):
    """The one in docs/architecture.md. Then keys of `reduce=`, in the same all-reduce."""
    model = holding(w=with_grad([3.0 + rank]), b=with_grad([12.0]))
    gradmeter.mark_sharded(model.w, dist.group.WORLD)
    reduce = {"loss": "sum", "aux": "mean", "top": "max", "low": "min", "odd": "max", "never": "max"}
    meter = attach(model, optimizer := Idle(model.parameters()), clip=1.0, reduce=reduce)
    for call in (1, 2):
        value = -10.0 * rank - call
        meter.record(loss=value, top=torch.tensor(value) if call == 1 else value, low=value, own=value)
        meter.record(**({"aux": value, "odd": math.nan} if rank else {"odd": 1}))
    with counting_collectives() as ran:
        optimizer.step()
    return meter.latest(), model.w.grad.item(), len(ran)


def test_the_worked_example_and_recorded_keys():
    for rank, (found, shard, collectives) in enumerate(run_ranks(2, _worked_example)):
        expected = {"grad/norm": 13, "grad/norm/w": 5, "grad/norm/b": 12, "own": -10 * rank - 1.5}
        expected |= {"loss": -26, "aux": -11.5, "top": -1, "low": -12, "odd": math.nan}
        assert {key: x for key, x in found.items() if not key.startswith("clip")} == close(expected)
        assert (shard, collectives) == (close((3 + rank) / 13, 1e-6), 1)


def pair():
    model = holding(a=with_grad([3.0]), b=with_grad([4.0]))
    return model, Idle(model.parameters())


def test_the_count_can_start_anywhere_and_options_take_any_iterable(tmp_path):
    model, optimizer = pair()
    policies, trackers = (clip.Fixed(1, match=name) for name in "ab"), iter({track.Stats(every=31)})
    with attach(model, optimizer, clip=policies, track=trackers, step=30, log=tmp_path) as meter:
        assert meter.step == 30
        optimizer.step()
    assert (model.a.grad.item(), model.b.grad.item()) == close((1, 1), 1e-6)
    assert gradmeter.load(tmp_path).series("grad/max_abs")[0].tolist() == [31]


def test_built_ins_may_be_subclassed_with_other_constructors():
    class Gentle(clip.Fixed):
        def __init__(self, gentleness, handle=object()):  # noqa: B008
            super().__init__(1 / gentleness)
            self.handle = handle

    class Often(track.Stats):
        def __init__(self):
            super().__init__("grad", every=1)

    class Strict(skip.Outlier):
        def __init__(self, *_):
            super().__init__(sigma=2)

    model, optimizer = pair()
    meter = attach(model, optimizer, clip=Gentle(2), skip=Strict(), track=Often())
    optimizer.step()
    meter.load_state_dict(meter.state_dict())
    assert (meter.latest()["clip/norm_after"], meter.latest()["grad/max_abs"]) == close((0.5, 4), 1e-6)
    assert repr(Gentle(2)) == "Gentle(handle=<object>, max_norm=0.5, norm_type=2.0)"


def test_state_is_saved_and_kept_through_bad_steps_however_it_is_written():
    @dataclass
    class Halving(clip.Policy):
        start: float

        def setup(self, setup):
            return {"log_limit": self.start}

        def apply(self, step):
            step.state["log_limit"] = step.state["log_limit"] - 1
            step.scale_(2 ** step.state["log_limit"] / step.norm)

    (model, optimizer), norms = pair(), []
    meter = attach(model, optimizer, clip=Halving(0), skip=skip.NonFinite())
    for size, loss in [(1, 0), (0, 0), (math.nan, 0), (1, math.inf), (1, 0)]:
        model.a.grad, model.b.grad = torch.tensor([[3.0], [4.0]]) * size
        meter.record(loss=loss)
        optimizer.step()
        meter.load_state_dict(meter.state_dict())
        norms.append(math.hypot(model.a.grad, model.b.grad))
    assert norms == close([0.5, 0, math.nan, 5, 0.25], 1e-6)


def test_sinks_and_the_folder_go_by_declarations(tmp_path, capsys):
    model = nn.Sequential(nn.LayerNorm(2))
    model(torch.tensor([1.0, 2.0])).sum().backward()
    sinks = [tmp_path, log.Console()]
    with attach(model, optimizer := Idle(model.parameters()), track=Everything(), log=sinks) as meter:
        meter.record(**{"val/norm/top": 1})
        optimizer.step()
    printed = capsys.readouterr().out
    assert "held/anywhere 1" in printed and "val/norm/top" in printed and "anywhere/0" not in printed
    declared, old = Metrics(json.loads((tmp_path / "run.json").read_text())), Metrics({})
    keys = ["held/anywhere/0", "signed/max/0.bias", "signed/max", "val/norm/top", "grad/norm/experts[2]"]
    assert list(map(declared.subject_kind, keys)) == ["module", "parameter", "model", "model", "expert"]
    assert declared.find("signed/max/0.bias") == (("signed/max", "parameter", "max"), "0.bias")
    keys = ["exp_avg/rms/w", "workers/norm/rank:1", "val/loss/x", "lr/0"]
    assert list(map(old.subject_kind, keys)) == ["parameter", "rank", "model", "model"]


def tracker_with(**phases):
    def method(function):
        return lambda self, argument: (function(argument), None)[1]

    return type("Own", (track.Tracker,), {name: method(function) for name, function in phases.items()})()


def policy_with(apply, setup=lambda _: None):
    return type("Own", (clip.Policy,), {"apply": staticmethod(apply), "setup": staticmethod(setup)})()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": tracker_with(setup=lambda x: x.declare("flat"))}, "source/metric"),
        ({"track": tracker_with(setup=lambda x: x.declare("a/b", "layer"))}, "subject must be"),
        ({"track": tracker_with(setup=lambda x: x.declare("a/b", "module"))}, "subjects="),
        ({"track": tracker_with(setup=lambda x: x.declare("a/b", reduction="median"))}, "reduction must"),
        ({"track": tracker_with(report=lambda x: x.log("a/b", x.norms))}, "not declared"),
        ({"track": tracker_with(setup=lambda x: x.declare("a/b"), report=lambda x: x.log("a/b", 1))}, "of 2"),
        ({"track": tracker_with(on_gradients=lambda x: x.grads[0].zero_())}, "Own.*in place"),
        ({"track": tracker_with(on_gradients=lambda x: x.reduce.sum(x.grads[:1]))}, "each of 2"),
        ({"track": tracker_with(on_gradients=lambda x: x.reduce.sum(torch.ones(3)))}, "over='ranks'"),
        ({"track": tracker_with(on_update=lambda x: x.old_weights)}, "keep_old_weights"),
        ({"clip": clip.Policy()}, "must define apply"),
        ({"clip": policy_with(lambda x: x.scale_(torch.ones(3)))}, "each of 2"),
        ({"clip": policy_with(lambda x: x.state.update(new=1))}, "in setup"),
        ({"clip": policy_with(print, lambda _: {"each_x": 0.0})}, "a row for each"),
        ({"reduce": {"aux": "median"}}, "reduce= merges aux"),
        ({"reduce": {"grad/norm": "max"}}, "gradmeter's"),
        ({"reduce": ["aux"]}, "reduce= takes a dict"),
        ({"step": -1}, "step must be"),
    ],
)
def test_mistakes_are_named(options, message):
    model, optimizer = pair()
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        attach(model, optimizer, **options)
        optimizer.step()

"""Optimizers that step in ways of their own. tests/integrations/test_optimizers.py has the real libraries."""

import copy
import io
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import gradmeter
from gradmeter import attach, skip, track
from tests.gpu.stand_in import simulated_cuda
from tests.support import close, holding, with_grad


class Sam(torch.optim.Optimizer):
    """Sharpness-aware minimisation in one class, which runs its closure once or twice."""

    def __init__(self, parameters, runs_first=False):
        super().__init__(parameters, {"lr": 0.1})
        self.runs_first = runs_first

    @torch.no_grad()
    def step(self, closure):
        (weight,), closure = self.param_groups[0]["params"], torch.enable_grad()(closure)
        if self.runs_first:
            closure()
        weight += (uphill := weight.grad / weight.grad.norm())
        loss = closure()
        weight -= uphill
        self.update(weight)
        return loss

    def update(self, weight):
        weight -= 0.1 * weight.grad


class WrappingSam(Sam):
    def __init__(self, parameters, runs_first=False):
        super().__init__(parameters, runs_first)
        self.under_any_name = torch.optim.SGD(self.param_groups, lr=0.1)

    def update(self, weight):
        self.under_any_name.step()


def bowl(kind, runs_first, **options):
    """The loss is w²/2 from w = [3, 4], so the gradient uphill is [3.6, 4.8]."""
    model = holding(w=nn.Parameter(torch.tensor([3.0, 4.0])))
    optimizer = kind([model.w], runs_first)
    meter = attach(model, optimizer, **options)

    def closure(scale=1.0):
        optimizer.zero_grad()
        (loss := scale * model.w.square().sum() / 2).backward()
        meter.record(loss=loss)
        return loss

    if not runs_first:
        closure()
    return model.w, optimizer, meter, closure


each_sam = pytest.mark.parametrize(
    ("kind", "runs_first"), [(kind, flag) for kind in (Sam, WrappingSam) for flag in (False, True)]
)


@each_sam
@pytest.mark.parametrize(("limit", "expected"), [(None, [2.64, 3.52]), (1.0, [2.94, 3.92])])
def test_sam_is_measured_where_it_updates(kind, runs_first, limit, expected):
    weight, optimizer, meter, closure = bowl(kind, runs_first, clip=limit, track=track.Stats("update"))
    assert optimizer.step(closure).item() == close(18)
    assert weight.tolist() == close(expected, 1e-6)
    found = [meter.step, *(meter.latest()[key] for key in ("grad/norm", "loss", "update/norm"))]
    assert found == close([1, 6, 18, 0.1 * (limit or 6)], 1e-5)


@each_sam
def test_a_skip_undoes_sams_way_uphill(kind, runs_first):
    weight, optimizer, meter, closure = bowl(kind, runs_first, skip=skip.NonFinite())
    scales = iter([1.0, math.nan][not runs_first :])
    assert optimizer.step(lambda: closure(next(scales))).isnan()
    assert (weight.tolist(), meter.latest()["skip/total"]) == ([3, 4], 1)


class Lookahead(torch.optim.Optimizer):
    """As timm's, it never calls `Optimizer.__init__`, and so its `step` runs no hooks."""

    def __init__(self, base):
        self._base_optimizer, self.param_groups, self.state, self.count = base, base.param_groups, {}, 0

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        self.state.setdefault(weight, weight.clone())
        self._base_optimizer.step()
        self.count += 1
        if self.count % 2 == 0:
            weight.copy_(self.state[weight].lerp_(weight, 0.5))


class Plain:
    """No relation of torch's, and it takes a missing gradient for zeros."""

    def __init__(self, weight):
        self.param_groups, self.velocity = [{"params": [weight], "lr": 1.0}], 0

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        self.velocity = 0.5 * self.velocity + (0 if weight.grad is None else weight.grad)
        weight -= self.velocity


class Momentum(torch.optim.Optimizer):
    def __init__(self, weight):
        super().__init__([weight], {})

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        velocity = self.state[weight].setdefault("velocity", torch.zeros(2))
        weight -= velocity.mul_(0.5).add_(0 if weight.grad is None else weight.grad)


@pytest.mark.parametrize(
    ("make", "moves", "is_bound_early"),
    [
        (lambda weight: Lookahead(torch.optim.SGD([weight], lr=1.0)), [1, 0, 0, 1], False),
        (Plain, [1, 0, 1.5, 1.75], False),
        (Momentum, [1, 0, 1.5, 1.75], False),
        (Momentum, [1, 0, 1.5, 1.75], True),
    ],
)
def test_clip_and_skip_hold_for_any_optimizer(make, moves, is_bound_early):
    model = holding(w=nn.Parameter(torch.zeros(2)))
    early = (optimizer := make(model.w)).step
    meter = attach(model, optimizer, clip=1.0, skip=skip.NonFinite(), track=track.Stats("update", 1))
    for size, move in zip([1, math.nan, 1, 1], moves):
        before, model.w.grad = model.w.detach().clone(), size * torch.tensor([3.0, 4.0])
        early() if is_bound_early else optimizer.step()
        assert [(model.w - before).norm().item(), meter.latest()["update/norm"]] == close([move] * 2, 0, 1e-5)
    meter.close()
    assert meter.step == 4 and not {"step", "zero_grad", "__getstate__"} & {*vars(optimizer), *vars(model)}


def test_a_second_meter_may_skip():
    model = holding(w=with_grad([math.nan, 0.0]))
    optimizer = Momentum(model.w)
    meters = [attach(model, optimizer), attach(model, optimizer, skip=skip.NonFinite())]
    optimizer.step()
    optimizer.step()
    assert ([meter.step for meter in meters], model.w.tolist()) == ([2, 2], [0, 0])


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("limit", [None, 1.0])
def test_an_optimizer_for_each_parameter_inside_backward_is_loud(limit, set_to_none):
    model = holding(a=with_grad([0.0]), b=with_grad([0.0]))
    optimizers = {parameter: torch.optim.SGD([parameter]) for parameter in model.parameters()}
    model.zero_grad(set_to_none)
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda own: optimizers[own].step())
    attach(model, list(optimizers.values()), clip=limit)
    with pytest.raises(RuntimeError if limit and set_to_none else UserWarning, match="inside backward"):
        (3 * model.a + 4 * model.b).backward()


def test_training_that_the_meter_does_not_see_is_reported():
    model = nn.Linear(2, 1)
    other, idle = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    attach(model, idle)
    with pytest.warns(UserWarning, match="seen no step") as caught:
        for _ in range(4):
            model(torch.ones(2)).backward()
            other.step()
            model.zero_grad()
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="seen no step"), attach(model, idle):
        model.weight.data += 1


def test_a_step_without_gradients_is_reported():
    model = nn.Linear(2, 1)
    attach(model, optimizer := torch.optim.SGD(model.parameters()), clip=1.0)
    with pytest.warns(UserWarning, match="No parameter had a gradient at step 1"):
        optimizer.step()


def test_a_closure_that_is_never_run_is_reported():
    class Deaf(torch.optim.Optimizer):
        def step(self, closure=None):
            pass

    attach(model := holding(w=with_grad([1.0])), optimizer := Deaf([model.w], {}))
    with pytest.warns(UserWarning, match="never called its closure"):
        optimizer.step(lambda: None)


def through_a_file(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_a_file])
def test_copies_of_attached_objects_are_their_own(duplicate):
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    bare = [pickle.dumps(own) for own in (optimizer.state_dict(), scaler)]
    meter = attach(model, optimizer, clip=1.0, scaler=scaler)
    assert [pickle.dumps(own) for own in (optimizer.state_dict(), scaler)] == bare
    other_model, other_scaler = duplicate(model), duplicate(scaler)
    assert not {"zero_grad", "step", "__getstate__"} & {*vars(other_model), *vars(other_scaler)}
    other = torch.optim.SGD([weight := nn.Parameter(torch.zeros(1))], lr=1.0)
    other_scaler.scale(3 * weight.sum()).backward()
    other_scaler.step(other)
    assert (weight.item(), meter.step, scaler._scale) == (-3, 0, None)


@pytest.mark.parametrize("is_made_first", [True, False])
def test_a_scheduler_works_whenever_it_is_made(is_made_first):
    def schedule():
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    optimizer = torch.optim.SGD([weight := with_grad([4.0])], lr=1.0)
    scheduler = is_made_first and schedule()
    with attach(holding(w=weight), optimizer, clip=2.0) as meter:
        scheduler = scheduler or schedule()
        optimizer.step()
        scheduler.step()
    optimizer.step()
    assert (weight.item(), meter.step) == close((-3, 1), 1e-6)


@pytest.mark.parametrize("count", [1, 2])
def test_the_step_by_which_a_checkpoint_makes_state_is_none_of_the_runs(count, tmp_path):
    model = nn.Linear(1, 1)
    groups = [list(model.parameters())] if count == 1 else [[model.weight], [model.bias]]
    optimizers = [torch.optim.AdamW(group, lr=0.0) for group in groups]
    with attach(model, optimizers, clip=1.0, log=tmp_path, step=30) as meter:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch")
            get_state_dict(model, optimizers)
        assert meter.step == 30 and all(optimizer.state for optimizer in optimizers)
        model(torch.zeros(1)).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert [x.tolist() for x in gradmeter.load(tmp_path).series("grad/norm")] == [[31], [1]]


def test_a_model_may_be_moved_after_attach(torch_kernel):
    with simulated_cuda():
        model = holding(w=with_grad([3.0, 4.0]))
        optimizer = torch.optim.SGD([model.w], foreach=False)
        meter = attach(model, optimizer, clip=gradmeter.clip.Percentile(50))
        optimizer.step()
        model.to("cuda:1")
        model.w.grad = torch.tensor([9.0, 12.0]).to("cuda:1")
        optimizer.step()
        assert str(meter.grad_norm.device) == "cuda:1" and meter.latest()["clip/norm_after"] == close(
            10, 1e-6
        )

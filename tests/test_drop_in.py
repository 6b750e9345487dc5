"""The four functions in place of torch's, also inside `torch.compile` and `torch.func`."""

import math

import pytest
import torch
from torch import nn

import gradmeter
from tests.support import close, oracle_norm, with_grad

CALLS = {
    "norm": lambda own, x: own.clip_grad_norm_(x, 0.5),
    "1-norm": lambda own, x: own.clip_grad_norm_(iter(x), 0.5, 1, foreach=False),
    "inf-norm": lambda own, x: own.clip_grad_norm_(x[0], max_norm=0.5, norm_type="inf"),
    "value": lambda own, x: own.clip_grad_value_(x, clip_value=0.5),
    "total": lambda own, x: own.get_total_norm([y.grad for y in x if y.grad is not None], 3),
    "with norm": lambda own, x: own.clip_grads_with_norm_(x, 0.5, own.get_total_norm(x[0].grad)),
}


def parameters():
    torch.manual_seed(0)
    return [*(with_grad(torch.randn(shape)) for shape in [(7, 5), (5,), ()]), nn.Parameter(torch.ones(1))]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("name", CALLS)
def test_each_gives_what_torchs_gives(name, backend):
    ours, theirs = parameters(), parameters()
    call = torch.compile(CALLS[name], backend=backend, fullgraph=True) if backend else CALLS[name]
    found = call(gradmeter, ours), [x.grad for x in ours]
    torch.testing.assert_close(
        found, (CALLS[name](nn.utils, theirs), [x.grad for x in theirs]), rtol=1e-6, atol=0
    )


def test_a_compiled_clip_keeps_its_promises_and_compiles_once():
    model, graphs = nn.Linear(2, 1, bias=False), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def clip():
        return gradmeter.clip_grad_norm_(model, 1.0)

    for gradient, norm, after in [
        ([3, 4], 5, [0.6, 0.8]),
        ([3e20, 4e20], 5e20, [0.6, 0.8]),
        ([math.inf, 1], math.inf, [math.inf, 1]),
    ]:
        model.weight.grad = torch.tensor([gradient], dtype=torch.float32)
        assert clip().item() == close(norm)
        assert model.weight.grad[0].tolist() == close(after, 1e-6)
    assert len(graphs) == 1


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x.to_sparse()])
def test_what_needs_the_host_breaks_the_graph_and_works(make):
    parameter = with_grad(make(torch.tensor([3.0, 4.0])))

    @torch.compile(backend="eager")
    def clip():
        return gradmeter.clip_grad_norm_([parameter], 1.0, error_if_nonfinite=True)

    assert clip().item() == 5 and parameter.grad.to_dense().tolist() == close([0.6, 0.8], 1e-6)
    parameter.grad *= math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        clip()


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_per_example_norms_under_vmap_and_grad(p):
    def norm(x):
        gradients = torch.func.grad(lambda own: (own["w"] @ x + own["b"]).square().sum())(weights)
        return gradmeter.get_total_norm(gradients.values(), p)

    weights, inputs = {"w": torch.randn(2, 3), "b": torch.randn(2)}, torch.randn(4, 3)
    errors = 2 * (inputs @ weights["w"].T + weights["b"])
    expected = [oracle_norm([error.outer(x), error], p) for error, x in zip(errors, inputs)]
    assert torch.func.vmap(norm)(inputs).tolist() == close(expected, 1e-5)


def test_the_norm_is_a_constant_under_grad_as_torchs_is():
    def scaled(x, total):
        return (x / total([x], foreach=False)).sum()

    ours, theirs = (
        torch.func.grad(scaled)(torch.tensor([3.0, 4.0]), own.get_total_norm) for own in (gradmeter, nn.utils)
    )
    assert ours.tolist() == theirs.tolist() == close([0.2, 0.2], 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        gradmeter.grad_norm,
        gradmeter.get_total_norm,
        lambda x: gradmeter.clip_grad_norm_(x, 1),
        lambda x: gradmeter.clip_grad_value_(x, 1),
        lambda x: gradmeter.clip_grads_with_norm_(x, 1, 2),
    ],
)
def test_the_warning_for_nothing_points_at_the_callers_line(call):
    with pytest.warns(UserWarning, match="empty set") as caught:
        call(iter([]))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_norm_that_is_not_finite_leaves_the_gradients():
    gradmeter.clip_grads_with_norm_(parameter := with_grad([3.0]), 1.0, torch.tensor(math.nan))
    assert parameter.grad.item() == 3
    with pytest.raises(ValueError, match="clip_value"):
        gradmeter.clip_grad_value_(parameter, -1)

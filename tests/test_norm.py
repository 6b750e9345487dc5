"""The plain functions in one process."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gradmeter import clip_grad_norm_, get_total_norm, grad_norm
from tests.support import close, host_reads, oracle_norm, wide, with_grad

pytestmark = pytest.mark.usefixtures("kernel")
ORDERS = [0.5, 1, 2, 3, 40, math.inf]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]


def test_bfloat16_is_summed_in_float64():
    norm = grad_norm([with_grad([1.0], torch.bfloat16), with_grad([0.0625], torch.bfloat16)])
    assert (norm.item(), norm.dtype, norm.shape) == (close(1.0019512), torch.float32, ())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize(("value", "count"), [(3e20, 2), (3e20, 5000), (1e-25, 1000), (1e-25, 5000)])
def test_huge_and_tiny_entries(dtype, p, value, count):
    parameter = with_grad([value] * count, dtype)
    assert grad_norm(parameter, p).item() == close(parameter.grad[0].item() * count ** (1 / p))


def test_a_huge_gradient_is_clipped_not_zeroed():
    parameter = with_grad([3e20, 4e20])
    assert clip_grad_norm_(parameter, 1).item() == close(5e20)
    assert parameter.grad.tolist() == close([0.6, 0.8])


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize(("bad", "limit"), [(math.nan, 0.1), (math.inf, math.inf), (-math.inf, 0.1)])
def test_gradients_stay_when_the_norm_is_not_finite(bad, limit, p):
    parameters = [with_grad([2.0, bad]), with_grad([1.0])]
    assert clip_grad_norm_(parameters, limit, p).item() == close(abs(bad))
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parameters, limit, p, error_if_nonfinite=True)
    assert (parameters[0].grad[0].item(), parameters[1].grad.item()) == (2, 1)


def test_sparse_rows_given_twice_are_added_first():
    embedding = nn.Embedding(3, 2, sparse=True)
    (embedding(torch.tensor([0, 0])) * torch.tensor([[1.0, 2], [2, 2]])).sum().backward()
    assert clip_grad_norm_(embedding, 1).item() == 5
    assert embedding.weight.grad.to_dense()[0].tolist() == close([0.6, 0.8], 1e-6)


def test_a_parameter_listed_twice_counts_once():
    model = nn.Linear(2, 1, bias=False)
    model.weight.grad = torch.tensor([[3.0, 4.0]])
    assert clip_grad_norm_([model.weight, model, model.weight], 1).item() == 5
    assert model.weight.grad[0].tolist() == close([0.6, 0.8], 1e-6)


def test_a_spent_generator_warns():
    parameters = nn.Linear(2, 2).parameters()
    list(parameters)
    with pytest.warns(UserWarning, match="spent"):
        assert clip_grad_norm_(parameters, 1).item() == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: clip_grad_norm_([p.grad], 1), TypeError, "get_total_norm"),
        (lambda p: clip_grad_norm_([p, None], 1), TypeError, "not their gradients"),
        (lambda p: clip_grad_norm_([("name", p)], 1), TypeError, "named_parameters"),
        (lambda p: clip_grad_norm_(p, -1), ValueError, "max_norm"),
        (lambda p: clip_grad_norm_(p, math.nan), ValueError, "max_norm"),
        (lambda p: clip_grad_norm_(p, None), TypeError, "max_norm"),
        (lambda p: clip_grad_norm_(p, 1, "fro"), ValueError, "norm_type"),
        (lambda p: clip_grad_norm_(p, 1, 0), ValueError, "norm_type"),
        (lambda p: clip_grad_norm_(p, 1, -math.inf), ValueError, "norm_type"),
        (lambda p: clip_grad_norm_(p, 1, pipeline=2), TypeError, "pipeline"),
        (lambda p: get_total_norm(torch.ones(2, dtype=torch.int64)), TypeError, "int64"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    parameter = with_grad([3.0, 4.0])
    with pytest.raises(error, match=message):
        call(parameter)
    assert parameter.grad.tolist() == [3, 4]


@pytest.mark.parametrize("p", [1, 2, 3, "inf"])
def test_it_matches_torch_on_small_input(p):
    ours = [with_grad(torch.randn(shape)) for shape in [(7, 5), (5,), ()]]
    theirs = [with_grad(parameter.grad.clone()) for parameter in ours]
    assert clip_grad_norm_(ours, 0.5, p).item() == close(
        nn.utils.clip_grad_norm_(theirs, 0.5, p).item(), 1e-6
    )
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs], rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    parameter = with_grad(torch.randn(5000).to(dtype))
    expected = wide(parameter.grad) * (7 / (oracle_norm([parameter.grad]) + 1e-6))
    clip_grad_norm_(parameter, 7)
    assert torch.equal(parameter.grad, expected.to(dtype))


def test_an_expanded_gradient_is_scaled_once():
    parameter = with_grad(torch.tensor([2.0]).expand(4))
    assert clip_grad_norm_(parameter, 1).item() == 4
    assert parameter.grad.tolist() == close([0.5] * 4, 1e-6)


FORMS = {
    "dense": lambda x: x,
    "missing": lambda x: None,
    "transposed": lambda x: x.permute(tuple(reversed(range(x.ndim)))),
    "gaps": lambda x: torch.stack([x, x + 9], -1)[..., 0],
    "sparse": lambda x: x.to_sparse() if x.ndim else x,
    "conjugate": lambda x: x.conj(),
}
gradients = st.tuples(
    st.lists(st.sampled_from([0, 1, 2, 7, 33]), max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from(list(FORMS)),
)


@settings(max_examples=150)
@given(
    st.lists(gradients, min_size=1, max_size=5), st.sampled_from(ORDERS), st.sampled_from([0.0, 0.3, 1e30])
)
def test_any_mixture_matches_the_oracle(drawn, p, limit):
    made = [FORMS[form](torch.randn(shape, dtype=dtype)) for shape, dtype, form in drawn]
    parameters = [nn.Parameter(torch.ones(2)) if x is None else with_grad(x) for x in made]
    before = [wide(x).clone() for x in made if x is not None]
    norm = oracle_norm(before, p)
    assert get_total_norm([*made, torch.zeros(1)], p).item() == close(norm)
    assert clip_grad_norm_([*parameters, with_grad([0.0])], limit, p).item() == close(norm)
    for x, old in zip((x for x in made if x is not None), before):
        expected = old * min(1, limit / (norm + 1e-6))
        precision = torch.finfo(x.dtype)
        torch.testing.assert_close(wide(x), expected, rtol=max(precision.eps, 2e-7), atol=precision.tiny)


def test_the_torch_kernel_never_reads_the_host(torch_kernel):
    parameters = [with_grad(torch.randn(3, 3).to(dtype)) for dtype in DTYPES] + [nn.Parameter(torch.ones(1))]
    with host_reads() as reads:
        for p in ORDERS:
            clip_grad_norm_(parameters, 0.1, p)
    assert reads == []
    with host_reads() as reads:
        clip_grad_norm_(parameters, 0.1, error_if_nonfinite=True)
    assert reads

"""The trackers' definitions, written out again in float64 on whole tensors."""

import math

import torch

from tests.support import close, wide


def stats(*tensors):
    x = torch.cat([wide(tensor).flatten() for tensor in tensors])
    found = {
        "norm": x.norm(),
        "rms": x.square().mean().sqrt(),
        "mean": x.mean(),
        "min_abs": x.abs().min(),
        "max_abs": x.abs().max(),
        "zero_fraction": (x == 0).double().mean(),
        "nonfinite": (~x.isfinite()).sum(),
    }
    return {metric: float(value) for metric, value in found.items()}


def matrix_metrics(matrix):
    w = wide(matrix if matrix.ndim == 2 else torch.diag(matrix.flatten()))
    (outputs, inputs), sigma, frobenius = w.shape, torch.linalg.svdvals(w), w.norm()
    found = {
        "rms_to_rms": sigma[0] * math.sqrt(inputs / outputs),
        "l1_to_rms": w.norm(dim=0).max() / math.sqrt(outputs),
        "rms_to_inf": w.norm(dim=1).max() * math.sqrt(inputs),
        "supremum": w.abs().max(),
        "condition_number": sigma[0] / sigma[-1] if sigma[-1] > 1e-7 * sigma[0] else math.inf,
        "frobenius_norm": frobenius,
        "average_entry_size": frobenius / math.sqrt(outputs * inputs),
        "stable_rank": (frobenius / sigma[0]) ** 2,
        "rank": (sigma > max(outputs, inputs) * 2**-23 * sigma[0]).sum(),
        "effective_rank": torch.special.entr(sigma / sigma.sum()).sum().exp(),
        "spectral_norm": sigma[0],
    }
    return {metric: float(value) for metric, value in found.items()}


def assert_matrix_metrics(found, matrix, what=""):
    """`found` maps metrics to values, which must be within the stated tolerances."""
    expected = matrix_metrics(matrix)
    assert found
    for metric, value in found.items():
        if metric != "condition_number":
            assert float(value) == close(expected[metric], 1e-4), (what, metric)
        elif expected[metric] <= 1e6:
            assert float(value) == close(expected[metric], 1e-2), what
        else:
            assert value > 0.99e6, what


def matrices_of(name, tensor):
    """The subjects and [out, in] matrices of a parameter of the layouts' model."""
    if "experts" in name:
        return {f"{name}[{expert}]": matrix for expert, matrix in enumerate(tensor)}
    return {name: tensor.T if name.startswith("embed") else tensor}


def unitwise(gradient, weight, ratio, stacked=False, eps=1e-3):
    units = 1 if gradient.ndim < 2 else math.prod(gradient.shape[: 1 + stacked])
    g, w = gradient.reshape(units, -1), weight.reshape(units, -1)
    limit = ratio * w.norm(dim=1, keepdim=True).clamp(min=eps)
    return (g * (limit / g.norm(dim=1, keepdim=True)).clamp(max=1)).reshape(gradient.shape)

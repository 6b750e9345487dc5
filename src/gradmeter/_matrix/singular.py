"""Singular values from a batch of Gram matrices, of which only the lower triangles are filled."""

import math

import numpy as np
import torch
from torch import Tensor

_CHECK_EVERY = 8
_MOST_ITERATIONS = 320
_RESIDUAL = 1e-6  # Far below the 1e-4 promised, since a close second value can pass for the first early on.


def all_values(grams: Tensor) -> np.ndarray:
    """[matrix, value], largest first."""
    squares = torch.linalg.eigvalsh(grams, UPLO="L").flip(-1).cpu().numpy()
    # A negative eigenvalue shows how large rounding errors are. Positive ones no larger are zeros too.
    noise = np.maximum(-squares[:, -1:], 0)
    return np.sqrt(np.where(squares > noise, squares, 0))


def top_value(grams: Tensor) -> np.ndarray:
    """[matrix, 1], by the Lanczos method with full reorthogonalisation."""
    count, size, _ = grams.shape
    unit = grams.diagonal(dim1=1, dim2=2).real.amax(1)
    whole = grams.tril().div_(unit[:, None, None])
    whole += whole.tril(-1).mH
    # A generator of its own, so that measuring draws nothing from the training's random stream.
    start = torch.randn(size, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    limit = min(size, _MOST_ITERATIONS)
    basis = grams.new_empty(count, limit, size)
    vector = (start / start.norm()).to(grams).expand(count, 1, size)
    diagonal, off_diagonal = [], []
    for done in range(1, limit + 1):
        basis[:, done - 1 : done] = vector
        known, vector = basis[:, :done], vector @ whole
        overlaps = vector @ known.mH
        vector = vector - overlaps @ known
        vector = vector - (vector @ known.mH) @ known
        length = torch.linalg.vector_norm(vector, dim=(1, 2))
        length = length.where(length > 1e-12, 0)  # The space is exhausted: the rest of the basis is zero.
        vector = vector / length.where(length > 0, torch.inf)[:, None, None]
        diagonal.append(overlaps[:, 0, -1].real)
        off_diagonal.append(length)
        if done % _CHECK_EVERY == 0 or done == limit:
            rows = zip(*(torch.stack(x, 1).tolist() for x in (diagonal, off_diagonal)))
            estimates, residuals = np.array([_ritz(*row) for row in rows]).T
            if (residuals <= _RESIDUAL * estimates).all():
                break
    # Should it stop short, hundreds of iterations have still brought the value itself within 1e-4.
    return np.sqrt(estimates * unit.cpu().numpy())[:, None]


def _ritz(diagonal: list[float], off_diagonal: list[float]) -> tuple[float, float]:
    """A tridiagonal matrix's largest eigenvalue, and a bound on its distance from a true one.

    This is plain Python because NumPy's solver wakes threads that then spin against torch's.
    """
    if 0 in off_diagonal:
        size = off_diagonal.index(0) + 1
        diagonal, off_diagonal = diagonal[:size], off_diagonal[:size]
    before = [0.0, *off_diagonal[:-1]]
    low, high = max(diagonal), max(diagonal) + 2 * max(before)
    for _ in range(44):  # A number is above every eigenvalue if all pivots of its difference are positive.
        middle, pivot = (low + high) / 2, 1.0
        for entry, link in zip(diagonal, before):
            if (pivot := middle - entry - link * link / pivot) <= 0:
                break
        low, high = (low, middle) if pivot > 0 else (middle, high)
    # The eigenvector, from its last entry upwards, which is the direction in which it grows.
    current, pushed, length = 1.0, 0.0, 1.0
    for entry, link in zip(diagonal[:0:-1], before[:0:-1]):
        current, pushed = ((high - entry) * current - pushed) / link, link * current
        if (length := math.hypot(length, current)) > 1e30:
            break
    return high, off_diagonal[-1] / length

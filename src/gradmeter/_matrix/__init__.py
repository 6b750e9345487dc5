"""Operator norms and ranks of matrices, whole or spread over ranks."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._norms import result_dtype
from .form import Form
from .metrics import Request
from .summary import Summary, finish


@torch.no_grad()
def matrix_norms(
    tensor: Tensor,
    metrics: str | Iterable[str] = "all",
    *,
    transpose: bool = False,
    rank_rtol: float | None = None,
) -> dict[str, Tensor]:
    """Norms and ranks of one tensor, as 0-d tensors. docs/keys.md defines them.

    Args:
        tensor: A matrix [out, in]. A vector is a diagonal matrix, and more axes are [all but the last, last].
            A DTensor is gathered, so every rank of its mesh must call this.
        metrics: `"all"`, `"default"`, or names.
        transpose: Whether the matrix is [in, out], as an embedding is.
        rank_rtol: The fraction of the largest singular value above which `rank` counts one.
    """
    request = Request.of(metrics, rank_rtol)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"matrix_norms takes a tensor, not a {type(tensor).__name__}")
    whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to_dense()
    form = Form.of(tuple(whole.shape), "linear", transpose)
    summary = Summary(form, request, whole.device, whole.is_complex())
    summary.add(form.tall(whole))
    ((values, _),) = finish([summary])
    found = torch.tensor(values, dtype=result_dtype([tensor]), device=whole.device)
    return dict(zip(request.metrics, found.unbind()))

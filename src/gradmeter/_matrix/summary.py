"""All that the metrics need of a matrix, in a form that adds up over strips of its rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels import TensorBatch
from . import singular
from .form import Form
from .metrics import Facts, Request, evaluate

# Entries in a block of rows, and in a batch of Gram matrices. A CPU wants them in its cache.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 20, 1 << 24
_PANELS = 4


# Where a summary's parts lie in its vector. They merge by maximum before `_SQUARES`, and by sum from there.
_LARGEST_ENTRY, _LARGEST_ROW, _SQUARES, _COLUMNS = 0, 1, 2, 4


class Summary:
    """What has been read of a tall matrix, in one float64 vector, `data`, that can be sent as it is."""

    def __init__(self, form: Form, request: Request, device: torch.device, is_complex: bool) -> None:
        self.form, self.request = form, request
        self.data = torch.zeros(self.size(form, request, is_complex), dtype=torch.float64, device=device)
        count = column_count(form)
        self._columns = self.data[_COLUMNS : _COLUMNS + count]
        """Each column's sum of squares; for a vector, its entries' magnitudes."""
        self.gram: Tensor | None = None
        if count and _needs_gram(form, request):
            gram = self.data[_gram_start(form) :]
            self.gram = (gram.view(torch.complex128) if is_complex else gram).view(count, count)

    @staticmethod
    def size(form: Form, request: Request, is_complex: bool) -> int:
        gram_entries = column_count(form) ** 2 if _needs_gram(form, request) else 0
        return _gram_start(form) + (2 * gram_entries if is_complex else gram_entries)

    def add(self, rows: Tensor) -> None:
        """Takes in rows of the tall matrix."""
        if not rows.numel():
            return
        if not (rows.is_floating_point() or rows.is_complex()):
            rows = rows.double()
        wide = torch.complex128 if rows.is_complex() else torch.float64
        batch = TensorBatch([rows], rows.device)
        norm = batch.norms().item()
        self.data[_SQUARES] += norm * norm
        if not 0 < norm < math.inf:
            return
        if self.form.is_diagonal:
            self._columns.copy_(rows[:, 0].to(wide).abs())
            return
        if self.request.needs("entry"):
            self.data[_LARGEST_ENTRY].clamp_(min=batch.norms(math.inf)[0])
        along, across = ("row", "column") if self.form.outputs_are_long else ("column", "row")
        wants_along, wants_across = self.request.needs(along), self.request.needs(across)
        # The largest singular value alone survives float32 products, where they are true and stay in range.
        is_rough = not (self.request.needs("all_values") or rows.is_complex()) and 1e-10 < norm < 1e15
        products = torch.float32 if is_rough and _float32_is_true() else wide
        for block in rows.split(max(1, _block_size(rows.device) // self.form.short)):
            if wants_along or wants_across:
                squares = block.to(wide).abs().square_()
                self.data[_LARGEST_ROW].clamp_(min=squares.sum(1).amax().sqrt())
                self._columns += squares.sum(0)
            if self.gram is not None:
                _add_lower_gram(self.gram, block.to(products))

    def merge(self, other: Tensor) -> None:
        """Takes in the `data` of a summary of other rows."""
        self.data[:_SQUARES].clamp_(min=other[:_SQUARES])
        self.data[_SQUARES:] += other[_SQUARES:]

    def facts(self, singular_values: np.ndarray | None) -> Facts:
        entry, row, squares = self.data[: _SQUARES + 1].tolist()
        column = self._columns.max().item() if len(self._columns) else 0.0
        if self.form.is_diagonal:
            entry = row = column
            singular_values = self._columns.sort(descending=True).values.cpu().numpy()
        elif self.form.outputs_are_long:
            column = math.sqrt(column)
        else:  # The tall matrix is the transpose.
            row, column = math.sqrt(column), row
        if singular_values is None or not math.isfinite(squares):
            singular_values = np.full(len(self._columns), 0.0 if squares == 0 else math.nan)
        return Facts(*self.form.out_in, math.sqrt(squares), entry, row, column, singular_values)


def finish(summaries: Sequence[Summary]) -> list[tuple[list[float], np.ndarray]]:
    """Each matrix's metrics and singular values. Gram matrices of one size are decomposed together."""
    alike: dict[tuple[int, torch.dtype], list[tuple[Summary, Tensor]]] = {}
    for summary in summaries:
        if (gram := summary.gram) is not None and 0 < summary.data[_SQUARES].item() < math.inf:
            alike.setdefault((len(gram), gram.dtype), []).append((summary, gram))
    values: dict[Summary, np.ndarray] = {}
    for (size, _), pairs in alike.items():
        first, _ = pairs[0]
        decompose = singular.all_values if first.request.needs("all_values") else singular.top_value
        at_once = max(1, _block_size(first.data.device) // size**2)
        for start in range(0, len(pairs), at_once):
            batch, grams = zip(*pairs[start : start + at_once])
            stacked = torch.stack(grams) if len(grams) > 1 else grams[0][None]  # A large one is not copied.
            values.update(zip(batch, decompose(stacked)))
    facts = [summary.facts(values.get(summary)) for summary in summaries]
    return [(evaluate(own, summary.request), own.singular_values) for own, summary in zip(facts, summaries)]


def column_count(form: Form) -> int:
    return form.long if form.is_diagonal else form.short


def _needs_gram(form: Form, request: Request) -> bool:
    return not form.is_diagonal and (request.needs("all_values") or request.needs("top_value"))


def _gram_start(form: Form) -> int:
    """An even position, since a complex view needs one."""
    count = column_count(form)
    return _COLUMNS + count + count % 2


def _block_size(device: torch.device) -> int:
    return _CPU_BLOCK if device.type == "cpu" else _DEVICE_BLOCK


def _float32_is_true() -> bool:
    """False if float32 products may be rounded to TF32 or bfloat16."""
    if not hasattr(torch.backends, "fp32_precision"):  # Before torch 2.9. Later, this call may raise.
        return torch.get_float32_matmul_precision() == "highest"
    backends: tuple[Any, ...] = torch.backends.cuda, torch.backends.mkldnn
    return all(backend.matmul.fp32_precision in ("none", "ieee") for backend in backends)


def _add_lower_gram(gram: Tensor, block: Tensor) -> None:
    width = max(64, -(-len(gram) // _PANELS))
    with torch.autocast(block.device.type, enabled=False):
        for start in range(0, len(gram), width):
            gram[start:, start : start + width] += block[:, start:].mH @ block[:, start : start + width]

"""The size of modules' outputs, and of those outputs' gradients."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._format.keys import Globs
from .._kernels import Column, TensorBatch, move, upload
from .._layout import passes
from .._plugins.views import GradientsView
from ._forward.blocks import blocks_and_head, outline
from ._forward.ranks import TensorParallel
from ._forward.tracker import ForwardTracker, local_values, tensors_in
from ._views import ReportView, TrackerSetup

_SAMPLES = 1024
_CALLS_OF_A_CHUNK = 1 << 30


class _Sizes:
    """The statistics of one kind of tensor, for each module, over a step's calls."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        self._rows: list[int] = []
        self._stats: list[Tensor] = []
        self.entries = [0] * count

    def add(self, row: int, values: Tensor) -> None:
        self._stats.append(TensorBatch([values], values.device).stats())
        self._rows.append(row)
        self.entries[row] += values.numel()

    def totals(self) -> tuple[Tensor, Tensor]:
        """A table of the sums of squares, the non-finite entries and all entries; and the largest sizes."""
        sums = torch.zeros(2, self._count, dtype=torch.float64, device=self._device)
        largest = sums.new_zeros(self._count)
        if self._rows:
            stats = torch.cat([move(own, self._device) for own in self._stats]).T
            rows = upload(self._rows, self._device, torch.int64)
            sums.index_add_(1, rows, torch.stack([stats[Column.NORM].square(), stats[Column.NONFINITE]]))
            largest.scatter_reduce_(0, rows, stats[Column.MAX_ABS].nan_to_num(0.0, math.inf), "amax")
        entries = upload([self.entries], self._device)
        return torch.cat([sums, entries]), largest.where(~sums[0].isnan(), math.nan)


class Activations(ForwardTracker):
    """`act/rms`, `act/max_abs` and `act/nonfinite` of modules' outputs, and the first two of their gradients.

    Args:
        match: Globs on the names of the modules to measure; by default, the repeated blocks and the head.
        exclude: Globs on the names of those to leave out.
    """

    def __init__(self, every: int = 100, match: Globs | None = None, exclude: Globs | None = None) -> None:
        super().__init__(every, match=match, exclude=exclude)

    def setup(self, setup: TrackerSetup) -> None:
        super().setup(setup)
        modules = outline(setup)
        self._names = self._chosen([module.name for module in modules], blocks_and_head(modules))
        if not self._names:
            if self._is_automatic:
                return
            raise ValueError(f"{self!r} is left with no module. Name those to measure with match=.")
        table = setup._selection.table
        self._parallel, self._backend = TensorParallel(setup), setup._backend
        self._stage, self._stages = (table.pipeline.index, table.pipeline.size) if table.pipeline else (0, 1)
        self._is_replicated = self._zeros(len(self._names)) == 0
        for key in ("act/rms", "act/max_abs", "act_grad/rms", "act_grad/max_abs"):
            setup.declare(key, "module", "max", self._names)
        setup.declare("act/nonfinite", "module", "max", self._names)
        setup.declare("act/first_nonfinite", "module", None, self._names)

    def report(self, step: ReportView) -> None:
        if not self._names:
            return
        (outputs, gradients), (sizes, gradient_sizes) = self._sums.value, self._largest.value
        workers, partners, divisors, unknown, unknown_gradients = self._ranks.value
        squares, nonfinite, entries = outputs
        keep = (entries > 0) & (unknown == 0)
        step.log("act/rms", (squares / entries).sqrt(), keep=keep)
        step.log("act/max_abs", sizes, keep=keep)
        step.log("act/nonfinite", (nonfinite / self._copies(partners / workers)).round(), keep=keep)
        is_bad = keep & (nonfinite > 0)
        order = self._order.value.where(is_bad, math.inf)
        step.log("act/first_nonfinite", is_bad, keep=is_bad & (order == order.amin()))

        # Each worker's loss is its own mean, and the step's is the mean of those.
        divisor = torch.where(divisors > 0, divisors / partners, workers)
        keep = (gradients[2] > 0) & (unknown_gradients == 0)
        step.log("act_grad/rms", (gradients[0] / gradients[2]).sqrt() / divisor, keep=keep)
        step.log("act_grad/max_abs", gradient_sizes / divisor, keep=keep)

    def _start(self, hooks: ExitStack) -> None:
        count = len(self._names)
        self._outputs, self._gradients = _Sizes(count, self._device), _Sizes(count, self._device)
        self._is_partial = [[False] * count, [False] * count]
        self._first_calls: dict[int, int] = {}
        self._samples = self._zeros(count, self._parallel.largest)
        for row, module in self._held():
            self._after(module, partial(self._see_output, hooks, row))

    def _see_output(self, hooks: ExitStack, row: int, _: nn.Module, inputs: Any, output: Any) -> None:
        tensor = next((x for x in tensors_in(output) if x.is_floating_point()), None)
        if tensor is None or tensor.is_nested:
            name = self._names[row]
            self._say_once("tensor", f"Activations leaves out {name}, which returns no dense float tensor.")
            return
        # Of a checkpoint's two passes only one is differentiated, so a hook on both sees each gradient once.
        if tensor.requires_grad and torch.is_grad_enabled() and not self._callers.is_dry_run:
            hooks.enter_context(_on_gradient(tensor, partial(self._see_gradient, row)))
        if not self._is_counted():
            return
        chunk = self._chunk_number * self._stages + self._stage
        self._first_calls.setdefault(row, chunk * _CALLS_OF_A_CHUNK + len(self._first_calls))
        with passes.unobserved(tensor.device):
            if (values := self._local(tensor, row, 0)) is not None:
                self._outputs.add(row, values)
                if self._parallel.own.size > 1:
                    sample = values.flatten()[:: values.numel() // _SAMPLES | 1].double().nan_to_num(0, 0, 0)
                    self._samples[row, self._parallel.own.place] += move(sample.abs().sum(), self._device)

    def _see_gradient(self, row: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            with passes.unobserved(gradient.device):
                if (values := self._local(gradient, row, 1)) is not None:
                    self._gradients.add(row, values)

    def _local(self, tensor: Tensor, row: int, kind: int) -> Tensor | None:
        if (values := local_values(tensor)) is None:
            self._is_partial[kind][row] = True
        return values

    def _ask(self, step: GradientsView) -> None:
        for what, flags in zip(("output", "output's gradient"), self._is_partial):
            if any(flags):
                self._say_once(
                    what,
                    f"Activations leaves out {sum(flags)} modules, such as {self._names[flags.index(True)]}, "
                    f"whose {what} is a Partial DTensor.",
                )
        if not (self._first_calls or self._is_automatic) and self._held():
            self._say_once("none", "Activations saw none of its modules run with gradients in this step.")
        (outputs, sizes), (gradients, gradient_sizes) = self._outputs.totals(), self._gradients.totals()
        scales = step._step.scales
        scale = self._callers.divisor * (1.0 if scales is None else scales.amax())
        scale = scale * self._backend.backward_scale
        gradients[0] /= scale**2
        self._sums = step.reduce.sum(torch.stack([outputs, gradients]), over="ranks")
        self._largest = step.reduce.max(torch.stack([sizes, gradient_sizes / scale]), over="ranks")

        held = [name in self._modules for name in self._names]
        shares = (1 / self._parallel.own.size, 1, self._parallel.divisor or 0)
        ranks = [*([flag * share for flag in held] for share in shares), *self._is_partial]
        self._ranks = step.reduce.sum(upload(ranks, self._device), over="ranks")
        order = [self._first_calls.get(row, math.inf) for row in range(len(self._names))]
        self._order = step.reduce.min(upload(order, self._device), over="ranks")
        self._merged_samples = step.reduce.sum(self._samples, over="ranks")

    def _copies(self, partners: Tensor) -> Tensor:
        """How often each entry was counted.

        Tensor-parallel ranks hold copies of a block's output, and sequence-parallel ones parts. A plain
        tensor does not say which, but its values do, on any step when some of them are finite.
        """
        samples = self._merged_samples.value
        largest = samples.amax(1)
        is_same = (samples.sum(1) - partners * largest).abs() <= 1e-9 * largest
        self._is_replicated = is_same.where(largest > 0, self._is_replicated)
        return partners.where(self._is_replicated, 1.0)


def _on_gradient(tensor: Tensor, see: Callable[[Tensor | None], None]) -> RemovableHandle:
    """After the tensor's own hooks. In one of those, DeepSpeed 0.18 divides by the micro-batches."""
    if tensor.grad_fn is None:
        return tensor.register_hook(see)
    place = tensor.output_nr
    return tensor.grad_fn.register_prehook(lambda gradients: see(gradients[place]))

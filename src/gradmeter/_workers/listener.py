"""Hooks that see each piece of gradient on its way in, and change nothing."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from .._layout import dtensor
from .roster import Roster

_PYTHON_BACKWARD = BackwardCFunction.apply.__code__


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: calls `callback` at its end, after DDP and FSDP have finished reducing."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


class Listener:
    """Subclasses say what to keep of a piece. A position counts the roster's taps."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.is_listening = True
        self.on_pass: Callable[[], None] | None = None
        self.pending: set[int] = set()
        """Positions whose pieces turned out to be pending sums, and so no worker's own."""
        self._handles: list[RemovableHandle] | None = []
        self._task = -1
        self._has_warned = False
        self.reset()
        for position, tap in enumerate(roster.taps):
            if tap and tap.managed:
                tap.managed.when_gathered(partial(self._hook, position))
            elif tap:
                self._hook(position, tap.entry.parameter)

    def reset(self) -> None:
        self._counts: Counter[int] = Counter()
        self._passes, self._saw_nested = 0, False

    def take(self, position: int, piece: Tensor) -> None:
        raise NotImplementedError

    def piece_count(self) -> int:
        """How many micro-batches this worker has had since `reset`."""
        most = max(self._counts.values(), default=0)
        if self._saw_nested and most > self._passes > 0 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.roster.user} takes a parameter that is shared between reentrant checkpoints for "
                "several micro-batches. Checkpoint with use_reentrant=False.",
                stacklevel=2,
            )
        # Each parameter may have been unused in some pass. But a pipeline makes several passes of one batch.
        return most if self.roster.plan.pipeline else max(most, self._passes)

    def close(self) -> None:
        for handle in self._handles or ():
            handle.remove()
        self._handles = None

    def _hook(self, position: int, parameter: Tensor) -> None:
        if self._handles is None or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        is_trainable = parameter.requires_grad  # A frozen one takes no hook, but may thaw later.
        self._handles.append(parameter.requires_grad_().register_hook(partial(self._see, position)))
        parameter.requires_grad_(is_trainable)

    @torch.compiler.disable
    def _see(self, position: int, gradient: Tensor | None) -> None:
        tap = self.roster.taps[position]
        if not self.is_listening or gradient is None or tap is None:
            return
        has_gradient = tap.managed.has_gradient() if tap.managed else tap.entry.parameter.grad is not None
        if self._counts[position] and not has_gradient:
            # What came before was thrown away, by `zero_grad` or because it was only `autograd.grad`.
            self.reset()
            self._task = -1
        self._count_pass()
        self._counts[position] += 1
        if isinstance(gradient, DTensor) and gradient.placements != tap.spread.placements:
            if not self.pending:
                self.roster.warn_of([tap.entry.name], "their gradients are pending sums (Partial)")
            self.pending.add(position)
        elif (piece := dtensor.local(gradient).detach()).numel():
            self.take(position, piece.to_dense())

    def _count_pass(self) -> None:
        if (task := torch._C._current_graph_task_id()) == self._task:
            return
        if _is_nested():
            self._saw_nested = True
            return
        self._task, self._passes = task, self._passes + 1
        if self.on_pass:
            after_backward(self.on_pass)


def _is_nested() -> bool:
    """Whether this backward pass was started by another, as reentrant checkpointing does."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _PYTHON_BACKWARD:
        frame = frame.f_back
    return frame is not None

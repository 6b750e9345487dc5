"""Gradients that are carried from one step into the next."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ..._kernels import move
from ..._layout import dtensor, fsdp2
from ..._layout.gradients import gradient_of
from ..._table import OptimizerGroup, ParamTable

_LARGEST_SAMPLE = 4096


class CarriedGradients:
    """Looks at one parameter's gradient as backward is about to add to it.

    Loops clear gradients in many ways, some of which leave no trace. But whichever it is, the first backward
    pass after a step finds no gradient, or one of zeros.
    """

    def __init__(self, table: ParamTable) -> None:
        self._table = table
        self._hooks: ExitStack | None = None
        self._may_be_carried = False
        self._is_carried: Tensor | None = None

    def arm(self, groups: Sequence[OptimizerGroup | None]) -> None:
        """Called after each step."""
        self._may_be_carried, self._is_carried = True, None
        if self._hooks is None:
            held = (param.parameter for param, group in zip(self._table.params, groups) if param and group)
            usable = [
                own for own in held if own.requires_grad and gradient_of(own) is not None and own.is_leaf
            ]
            self._hooks = ExitStack()
            if usable:
                self._watch(usable[-1], self._hooks)

    def note_zeroed(self) -> None:
        self._may_be_carried, self._is_carried = False, None

    def take(self, device: torch.device) -> Tensor | None:
        """Whether the step's gradient has some of the last one's in it. None if it plainly has not."""
        return None if self._is_carried is None else move(self._is_carried, device)

    def close(self) -> None:
        if self._hooks:
            self._hooks.close()

    def _watch(self, parameter: Tensor, hooks: ExitStack) -> None:
        # Weakly, since the parameter holds the hook and must keep neither itself nor the meter alive.
        hook = unserializable_hook(partial(_see, weakref.ref(self), weakref.ref(parameter)))

        def add_hook(seen_by_backward: Tensor) -> None:
            if seen_by_backward.requires_grad:
                hooks.enter_context(seen_by_backward.register_hook(hook))

        if managed := fsdp2.managed().get(id(parameter)):
            hooks.enter_context(managed.when_gathered(add_hook))
        else:
            add_hook(parameter)


@torch.compiler.disable
def _see(watcher: "weakref.ref[CarriedGradients]", watched: "weakref.ref[Tensor]", _: Tensor) -> None:
    own, parameter = watcher(), watched()
    if own is None or parameter is None or not own._may_be_carried:
        return
    shard = None if (gradient := gradient_of(parameter)) is None else dtensor.local(gradient)
    if shard is None or shard.layout is not torch.strided or not shard.is_contiguous():
        own.note_zeroed()
        return
    has_values = shard.view(-1)[:_LARGEST_SAMPLE].any()
    own._is_carried = has_values if own._is_carried is None else own._is_carried & has_values

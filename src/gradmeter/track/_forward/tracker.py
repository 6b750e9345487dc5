"""The base of trackers that hook into modules, on measured steps only."""

import difflib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from ..._format.keys import matches
from ..._layout import dtensor, passes
from ..._layout.params import chunks_of, named_modules
from ..._plugins.views import GradientsView
from ..._table import ParamTable, Selection
from ..._warnings import warn
from .._tracker import Tracker
from .._views import TrackerSetup
from .eager import EagerSteps


class _Hook:
    """Calls a tracker. In a copy or a pickle of the model, or in a compiled graph, it does nothing."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = call

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._call:
            self._call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class ForwardTracker(Tracker):
    """Its subjects are modules, and `match` and `exclude` are globs on their names."""

    _hooks: ExitStack | None = None

    def setup(self, setup: TrackerSetup) -> None:
        self._device, self._modules = setup.device, setup.modules()
        self._chunks = [
            [module for own, module in named_modules(chunk, prefix) if own == prefix][-1]
            for prefix, chunk in chunks_of(setup.model)
        ]
        self._eager = EagerSteps([chunk for _, chunk in chunks_of(setup.model)])
        self._said: set[str] = set()
        self._names: list[str] = []

    def before_forward(self, number: int) -> None:
        self.close()
        if not (self._names and self.is_due(number)):
            return
        self._hooks, self._callers, self._chunk_number = ExitStack(), passes.Callers(), 0
        self._has_gradients, self._has_seen_callers = True, False
        self._eager.start()
        self._hooks.callback(self._eager.stop)
        for place, chunk in enumerate(self._chunks):
            self._before(chunk, partial(self._enter_chunk, place))
        self._start(self._hooks)

    def on_gradients(self, step: GradientsView) -> None:
        self.close()
        if self._names:
            self._ask(step)

    def close(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks:
            hooks.close()

    def _start(self, hooks: ExitStack) -> None:
        """Forgets the last step, and sets the hooks."""
        raise NotImplementedError

    def _ask(self, step: GradientsView) -> None:
        """Hands what the hooks have gathered to the reducer."""
        raise NotImplementedError

    def _select(self, table: ParamTable) -> Selection:
        return table.everything

    def _chosen(self, names: Sequence[str], default: Sequence[str]) -> list[str]:
        """Those of all stages' modules that `match`, or else `default`, less `exclude`."""
        for argument, globs in (("match", self._match or ()), ("exclude", self._exclude)):
            for glob in globs:
                if not any(matches(name, [glob]) for name in names):
                    close = ", ".join(map(repr, difflib.get_close_matches(glob, names, cutoff=0)))
                    raise ValueError(
                        f"{argument}={glob!r} of {type(self).__name__} matches no module. "
                        f"A glob covers a module's whole name, such as {close}."
                    )
        wanted = default if self._match is None else [name for name in names if matches(name, self._match)]
        return [name for name in wanted if not matches(name, self._exclude)]

    def _held(self) -> list[tuple[int, nn.Module]]:
        """The subjects that this rank has, with their rows."""
        return [(row, self._modules[name]) for row, name in enumerate(self._names) if name in self._modules]

    def _before(self, module: nn.Module, call: Callable[..., None]) -> None:
        assert self._hooks
        self._hooks.enter_context(module.register_forward_pre_hook(_Hook(call)))

    def _after(self, module: nn.Module, call: Callable[..., None], always: bool = False) -> None:
        assert self._hooks
        self._hooks.enter_context(module.register_forward_hook(_Hook(call), always_call=always))

    def _enter_chunk(self, number: int, chunk: nn.Module, _: Any) -> None:
        if not passes.is_in_backward():
            self._callers, self._chunk_number = passes.callers(), number
            self._has_gradients = torch.is_grad_enabled() or (passes.is_in_function() and chunk.training)
            if self._has_gradients:
                self._has_seen_callers = True
                self._eager.note_pass(self._callers.is_compiled)

    def _is_counted(self) -> bool:
        """Whether the pass under way is the first over tokens that the step trains on."""
        if not self._has_seen_callers and torch.is_grad_enabled():  # The model's parts are called one by one.
            self._enter_chunk(0, self._chunks[0], None)
        if passes.is_in_backward() or self._callers.is_dry_run:
            return False
        return torch.is_grad_enabled() or (self._has_gradients and passes.is_in_function())

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(message)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self._device)


def subject_of(name: str) -> str:
    """The model itself has an empty name, which no key can end in."""
    return name or "(model)"


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def local_values(tensor: Tensor) -> Tensor | None:
    """This rank's entries as a plain tensor, or None if it holds only a term of a sum."""
    if isinstance(tensor, DTensor) and any(way.is_partial() for way in tensor.placements):
        return None
    local = dtensor.local(tensor)
    return (local.trigger_wait() if isinstance(local, AsyncCollectiveTensor) else local).detach()

"""Turns the `step()` calls of several optimizers into one step that opens and closes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._patches import wrapped
from . import gate
from .source import Events, sole_control, unwrapping

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__  # torch's wrapper, which runs the hooks.


class StepHooks:
    def __init__(self, optimizers: list[Optimizer], scaler: GradScaler | None, events: Events) -> None:
        self._optimizers, self._scaler, self._events = optimizers, scaler, events
        self._stepped: list[Optimizer] = []
        self._skip: Tensor | bool | None = None
        self._depth = 0  # How many `step()` calls are under way, one inside the other.
        self._undo: Callable[[], None] | None = None
        self._calls = 0
        self.handed_to_scaler: dict[Optimizer, Optimizer] = {}
        """For each optimizer, itself or the wrapper under which the scaler knows it."""
        with ExitStack() as stack:
            if events.changes_gradients:
                stack.enter_context(sole_control(optimizers, "optimizer"))
            for optimizer in optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._before))
                stack.enter_context(optimizer.register_step_post_hook(self._after))
            if scaler is not None:
                stack.enter_context(wrapped(scaler, "step", self._through_scaler))
            self._installed = stack.pop_all()

    def remove(self) -> None:
        self._installed.close()
        self._end_call()

    @torch.compiler.disable
    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._depth:
            if sum(caller is optimizer for caller in _callers(_HOOKED_STEP)) > 1:
                self._depth += 1  # A subclass is calling its parent's `step()`, which has the hooks too.
                return None
            self._end_call()  # The last call raised. Its step is given up.
            self._stepped.clear()
        if not self._calls and self._scaler is None and len(self._optimizers) > 1:
            _require_no_scaler()
        changed = self._run_closure(args, kwargs)
        self._begin(optimizer)
        self._depth = 1
        if isinstance(self._skip, Tensor):
            self._undo = gate.flag(optimizer, self._skip)
        elif self._skip:
            self._undo = gate.hide_gradients(optimizer)
        return changed

    @torch.compiler.disable
    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._depth > 1:
            self._depth -= 1
        elif self._depth:
            self._end_call()
            self._finish()

    def _through_scaler(
        self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        calls, (*_, inner) = self._calls, unwrapping(optimizer)
        self.handed_to_scaler[inner] = optimizer
        result = step(optimizer, *args, **kwargs)
        # On an overflow the scaler does not call an unfused optimizer at all. That is a step all the same.
        if self._calls == calls and inner in self._optimizers:
            self._begin(inner)
            self._finish()
        return result

    def _begin(self, optimizer: Optimizer) -> None:
        if len(self._stepped) == len(self._optimizers):  # Ctrl-C came before the last step could close.
            self._stepped.clear()
        if optimizer in self._stepped:
            waiting = [type(other).__name__ for other in self._optimizers if other not in self._stepped]
            raise RuntimeError(
                f"{type(optimizer).__name__} stepped twice before {' and '.join(waiting)} stepped once. The "
                "optimizers of one meter step together; give those that don't a meter each."
            )
        if not self._stepped:
            self._skip = self._events.open()
            if self._skip is not None and not all(map(gate.obeys_device_flag, self._optimizers)):
                self._skip = bool(self._skip)  # The one host read, for optimizers that take no flag.
        self._stepped.append(optimizer)
        self._calls += 1

    def _finish(self) -> None:
        if len(self._stepped) == len(self._optimizers):
            self._stepped.clear()
            self._events.close()

    def _end_call(self) -> None:
        if self._undo:
            self._undo()
        self._depth, self._undo = 0, None

    def _run_closure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Runs the closure now, since it makes the gradients, and hands the optimizer its result."""
        closure = args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")
        if closure is None:
            return None
        # Lightning gives every optimizer a closure, of which the later ones leave the gradients alone.
        watched = self._optimizers if self._stepped and self._events.changes_gradients else []
        held = [x for own in watched for group in own.param_groups for x in group["params"]]
        before = [(x.grad, None if x.grad is None else x.grad._version) for x in held]
        with torch.enable_grad():
            results = [closure()]
        for x, (gradient, version) in zip(held, before):
            if x.grad is not gradient or (gradient is not None and gradient._version != version):
                raise RuntimeError("Give the closure to the first optimizer only: it would undo the clipping")

        def replay() -> Any:
            return results.pop() if results else closure()

        if "closure" in kwargs:
            return args, {**kwargs, "closure": replay}
        return (args[0], replay, *args[2:]), kwargs


def _callers(method: CodeType) -> Iterator[Any]:
    """The `self` of each call of that method which is on the stack."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is method:
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _require_no_scaler() -> None:
    if any(scaler.is_enabled() for scaler in _callers(GradScaler.step.__code__)):
        raise RuntimeError(
            "Several optimizers step under a GradScaler, so some gradients would be measured while still "
            "scaled. Pass it to attach as scaler=."
        )

"""Turns the `step()` calls of several optimizers into one step that opens and closes."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from . import gate
from .source import Events

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__  # torch's wrapper, which runs the hooks.
_clipped: WeakSet[Optimizer] = WeakSet()


class StepHooks:
    def __init__(self, optimizers: list[Optimizer], scaler: GradScaler | None, events: Events) -> None:
        self._optimizers, self._scaler, self._events = optimizers, scaler, events
        if events.changes_gradients:
            if any(optimizer in _clipped for optimizer in optimizers):
                raise RuntimeError(
                    "Another meter already clips or skips for this optimizer: close() it first"
                )
            _clipped.update(optimizers)
        self._stepped: list[Optimizer] = []
        self._skip: Tensor | bool | None = None
        self._depth = 0  # How many `step()` calls are under way, one inside the other.
        self._undo: Callable[[], None] | None = None
        self._calls = 0
        self.handed_to_scaler: dict[Optimizer, Optimizer] = {}
        """For each optimizer, itself or the wrapper under which the scaler knows it."""
        self._handles = [optimizer.register_step_pre_hook(self._before) for optimizer in optimizers]
        self._handles += [optimizer.register_step_post_hook(self._after) for optimizer in optimizers]
        if scaler is not None:
            self._scaler_step = vars(scaler).get("step")
            vars(scaler)["step"] = self._through_scaler

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._events.changes_gradients:
            _clipped.difference_update(self._optimizers)
        self._optimizers = []  # If something has since wrapped `scaler.step`, ours stays and passes calls on.
        if self._scaler is not None and vars(self._scaler).get("step") == self._through_scaler:
            del vars(self._scaler)["step"]
            if self._scaler_step:
                vars(self._scaler)["step"] = self._scaler_step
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

    def _through_scaler(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        assert self._scaler is not None
        calls, inner = self._calls, optimizer
        while (further := wrapped_by(inner)) is not None:
            inner = further
        self.handed_to_scaler[inner] = optimizer
        step = self._scaler_step or type(self._scaler).step.__get__(self._scaler)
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


def wrapped_by(item: Any) -> Any:
    """The optimizer inside a wrapper such as Accelerate's or AdaScale, or None."""
    found = (getattr(item, name, None) for name in ("optimizer", "_optimizer"))
    return next((inner for inner in found if hasattr(inner, "param_groups")), None)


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

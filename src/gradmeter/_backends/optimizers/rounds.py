"""Makes one step of the meter out of a `step()` of each of its optimizers."""

from typing import Any

from torch import Tensor

from ..._layout.gradients import Stamp, gradient_of, stamp_of
from ..._warnings import warn
from ..base import Events, Request
from . import gate
from .wrappers import parameters_of


class Rounds:
    """The first optimizer whose gradients are complete begins the step, and the last to finish ends it."""

    def __init__(self, optimizers: list[Any], request: Request, is_scaled: bool) -> None:
        self._optimizers, self._request, self._is_scaled = optimizers, request, is_scaled
        self._stepped: list[Any] = []
        self._measured: dict[Any, list[tuple[Tensor, Stamp | None]]] = {}
        """For each optimizer that is still to step, some of its gradients as they were measured."""
        self._is_suspended = self._is_retry = self._has_warned = False
        self.skip: Tensor | bool | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._stepped) and not self._is_suspended

    @property
    def is_complete(self) -> bool:
        return len(self._stepped) == len(self._optimizers) and not self._is_suspended

    def join(self, optimizer: Any, events: Events, had_closure: bool, needs_bool: bool) -> None:
        """The optimizer's gradients are complete. Afterwards `skip` says what it is to do."""
        if self.is_complete:  # Ctrl-C came before the last step could end.
            self._stepped.clear()
        if self._is_suspended or not self._stepped:
            self._begin(optimizer, events)
        elif optimizer not in self._stepped:
            self._require_as_measured(optimizer, had_closure)
        elif not self._is_retry:
            waiting = [type(other).__name__ for other in self._optimizers if other not in self._stepped]
            raise RuntimeError(
                f"{type(optimizer).__name__} stepped twice before {' and '.join(waiting)} stepped once. The "
                "optimizers of one meter step together; give those that don't a meter each."
            )
        takes_flag = not needs_bool and all(map(gate.obeys_device_flag, self._optimizers))
        if isinstance(self.skip, Tensor) and not takes_flag:
            self.skip = bool(self.skip)  # The one host read, for optimizers that take no flag.
        if optimizer not in self._stepped:
            self._stepped.append(optimizer)

    def suspend(self, unfinished: list[Any], events: Events) -> None:
        """A `step()` has failed, or makes its gradients again. These optimizers have to step once more."""
        self._stepped = [optimizer for optimizer in self._stepped if optimizer not in unfinished]
        self._is_suspended = True
        events.suspend_update()

    def end_if_complete(self, events: Events) -> None:
        if self.is_complete:
            self._stepped.clear()
            events.after_update()

    def _begin(self, optimizer: Any, events: Events) -> None:
        self.skip = events.before_update()
        self._is_retry = self._is_suspended and events.is_retry
        self._is_suspended = False
        if not self._is_retry:
            self._stepped.clear()
        waiting = (other for other in self._optimizers if other is not optimizer)
        self._measured = {other: _sample(parameters_of(other)) for other in waiting}

    def _require_as_measured(self, optimizer: Any, had_closure: bool) -> None:
        pairs = [(before, stamp_of(parameter)) for parameter, before in self._measured.get(optimizer, ())]
        is_new = any(
            now is not None and (before is None or now.serial != before.serial) for before, now in pairs
        )
        # A scaler unscales each optimizer's gradients in place, at its turn.
        is_written = not self._is_scaled and any(now is not None and now != before for before, now in pairs)
        if not (is_new or is_written):
            return
        problem = (
            f"The gradients of a {type(optimizer).__name__} changed after the meter's first optimizer had "
            "stepped, which is when all were measured. "
        )
        if had_closure:
            problem += "Give the closure to the first optimizer only."
        else:
            problem += (
                "Optimizers that step inside backward have no one moment at which all gradients exist: step "
                "them after it. Optimizers that take turns need a meter each."
            )
        if self._request.changes_gradients and (is_new or had_closure):
            raise RuntimeError(problem)
        if not self._has_warned:
            self._has_warned = True
            warn(f"gradmeter sees only part of the gradients. {problem}")


def _sample(parameters: list[Tensor]) -> list[tuple[Tensor, Stamp | None]]:
    """Those with no gradient, and the first and last with one: a backward pass would show in one of them."""
    present = [parameter for parameter in parameters if gradient_of(parameter) is not None]
    absent = [] if len(present) == len(parameters) else [x for x in parameters if gradient_of(x) is None]
    return [(parameter, stamp_of(parameter)) for parameter in (*absent, *present[:1], *present[-1:])]

"""What a meter needs from whatever trains the model, and what all such sources share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from torch import Tensor

from .._layout.entries import Entry, Model
from .._plan import Plan
from .._plan.step import Owner

_controlled: WeakSet[Any] = WeakSet()


class Events(NamedTuple):
    open: Callable[[], Tensor | None]
    """To be called once the gradients are complete. It clips them, and returns whether to skip the step."""
    close: Callable[[], None]
    """To be called once the weights are updated."""
    changes_gradients: bool
    norm: Callable[[], Tensor | None]
    """The raw norm of the step that was last opened."""


class Source(Protocol):
    model: Model
    scaler: Any

    def entries(self) -> list[Entry]:
        """This rank's parameters."""

    def owners(self, plan: Plan) -> list[Owner | None] | None:
        """For each row, who updates it on this rank; or None if there are parameters that the plan lacks."""

    def scales(self, plan: Plan, owners: list[Owner | None]) -> Tensor | None:
        """For each row, the loss scale that its gradient still carries; or None if there is no scaling."""

    def learning_rates(self) -> list[Tensor | float | None]:
        """One for each parameter group."""

    def connect(self, events: Events) -> None: ...

    def disconnect(self) -> None: ...


@contextmanager
def sole_control(steppers: Sequence[Any], what: str) -> Iterator[None]:
    """Keeps other meters from clipping or skipping for these optimizers, or this engine."""
    if any(stepper in _controlled for stepper in steppers):
        raise RuntimeError(f"Another meter already clips or skips for this {what}: close() it first")
    _controlled.update(steppers)
    try:
        yield
    finally:
        _controlled.difference_update(steppers)


def wrapped_by(item: Any) -> Any:
    """The optimizer inside a wrapper such as Accelerate's or AdaScale, or None."""
    found = (getattr(item, name, None) for name in ("optimizer", "_optimizer"))
    return next((inner for inner in found if hasattr(inner, "param_groups")), None)


def unwrapping(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and then each one inside it."""
    yield optimizer
    if (inner := wrapped_by(optimizer)) is not None:
        yield from unwrapping(inner)

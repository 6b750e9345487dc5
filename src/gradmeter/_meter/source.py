"""What a meter needs from whatever trains the model."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .._layout.entries import Entry, Model
from .._plan import Plan
from .._plan.step import Owner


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

"""Which loss scale the losses and the gradients carry."""

import weakref
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from .._backends.optimizers import loss_scale
from .._backends.optimizers.wrappers import unwrap


class Scalers:
    """Learns of a script's scalers from their calls."""

    def __init__(self) -> None:
        self.of_gradients: GradScaler | None = None
        """The one that scaled the last backward pass."""
        self._of_losses: GradScaler | None = None
        self._handed: weakref.WeakKeyDictionary[Any, tuple[GradScaler, weakref.ref[Any]]] = (
            weakref.WeakKeyDictionary()
        )
        """For each optimizer, its scaler, and itself or the wrapper under which that knows it."""

    def note_scaled(self, scaler: GradScaler) -> None:
        self._of_losses = loss_scale.checked(scaler)

    def note_handed(self, scaler: GradScaler, handed: Any) -> None:
        if scaler.is_enabled():
            self._handed.update(dict.fromkeys(unwrap(handed).optimizers, (scaler, weakref.ref(handed))))

    def note_step(self) -> None:
        """The next loss may be another model's, and not scaled."""
        self._of_losses = None

    def note_backward(self) -> Tensor | None:
        """Returns the scale of its loss."""
        self.of_gradients = self._of_losses
        return None if self._of_losses is None else loss_scale.current(self._of_losses)

    def carried_by(self, optimizer: Any) -> Tensor | None:
        scaler, handed = self._handed.get(optimizer, (self.of_gradients, lambda: None))
        return loss_scale.carried_by(optimizer, handed() or optimizer, loss_scale.checked(scaler))

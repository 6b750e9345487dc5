"""Notices gradients that change between backward and the step in a way that no watcher sees."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._layout import dtensor
from .._layout.gradients import gradient_of

_SAMPLE = 256


class Changes:
    """Compares a few entries on their device, since a write through `.data` leaves no other trace.

    That is a clip written by hand, or one inside a compiled function, or a division by the number of tokens.
    """

    def __init__(self, parameters: Sequence[Tensor], are_expected: bool) -> None:
        self._parameters = [] if are_expected else [own for own in parameters if own.requires_grad][-2:]
        self._before: Tensor | None = None
        self._has_changed: Tensor | None = None

    def start(self) -> None:
        """The gradients are as they should be."""
        self._before = self._sample()

    def pause(self) -> None:
        """They are about to change in a known way."""
        before, self._before = self._before, None
        if before is not None and (now := self._sample()) is not None and now.shape == before.shape:
            has_changed = ((now != before) & before.isfinite()).any()
            self._has_changed = has_changed if self._has_changed is None else self._has_changed | has_changed

    def take(self) -> Tensor | None:
        self.pause()
        has_changed, self._has_changed = self._has_changed, None
        return has_changed

    @torch.no_grad()
    def _sample(self) -> Tensor | None:
        gradients = (dtensor.local(own) for own in map(gradient_of, self._parameters) if own is not None)
        usable = [own for own in gradients if own.layout is torch.strided and own.is_contiguous()]
        parts = [own.view(-1)[:_SAMPLE] for own in usable if own.device == usable[0].device]
        return torch.cat(parts) if parts else None

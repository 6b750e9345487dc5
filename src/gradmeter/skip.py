"""Rules for `attach(skip=...)`. A skipped step leaves weights and optimizer state exactly as they were."""

import torch as _torch

from . import _checks, _state
from ._plan.selection import Described as _Described

__all__ = ["NonFinite", "Outlier"]


class NonFinite(_Described):
    """Skips a step whose gradient norm or recorded loss is not finite."""

    def __init__(self) -> None:
        pass

    def _start(self, device: _torch.device) -> _state.State:
        return {}

    def _decide(
        self, values: _torch.Tensor, given: _torch.Tensor, state: _state.State
    ) -> tuple[_torch.Tensor, _state.State]:
        """Whether to skip, and the new state. `values` are the norm and the loss, if `given` says so."""
        return (given & ~values.isfinite()).any(), state


class Outlier(NonFinite):
    """Also skips a step whose norm or loss is `sigma` deviations above the mean of the last `window`.

    The window takes skipped values too, so that a lasting rise ends up accepted. The rule starts once the
    window is half full.
    """

    def __init__(self, sigma: float = 6, window: int = 128) -> None:
        self._sigma = _checks.positive(sigma, "sigma")
        self._window = _checks.count(window, "window", least=2)

    def _start(self, device: _torch.device) -> _state.State:
        return _state.zeros(device, window=(2, self._window), count=(2,))

    def _decide(
        self, values: _torch.Tensor, given: _torch.Tensor, state: _state.State
    ) -> tuple[_torch.Tensor, _state.State]:
        nonfinite, _ = super()._decide(values, given, state)
        window, count = state["window"], state["count"]
        filled = _torch.arange(self._window, device=values.device) < count[:, None]
        # Measured from the new value, a constant history gives exactly 0, and rounding can't cause a skip.
        rises = (values[:, None] - window).where(filled, 0.0)
        rise = rises.sum(1) / count
        deviation = ((rises - rise[:, None]).where(filled, 0.0).square().sum(1) / (count - 1)).sqrt()
        usable = given & values.isfinite()
        outlier = usable & (2 * count >= self._window) & (rise > self._sigma * deviation)
        new = {
            "window": _state.push(window, values).where(usable[:, None], window),
            "count": (count + usable).clamp(max=self._window),
        }
        return nonfinite | outlier.any(), new

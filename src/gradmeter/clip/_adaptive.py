"""Policies whose limit follows the history of the norm."""

import math

import torch

from .. import _checks
from .._format.keys import Globs
from .._kernels import combine
from .._norms import EPSILON, clip_factor
from .._plan import Step
from .._plan.step import Owner
from .._state import State, choose, push, zeros
from ._policy import Limit, Rescaling, Run, Share, checked_limit, limit_at


class Adaptive(Rescaling):
    """Clips each tensor to `ratio` times the moving average of its own clipped norm, as OLMo does.

    `beta` is the average's decay. By default it is the larger of the parameter group's `betas`, else 0.99.
    """

    def __init__(
        self,
        ratio: Limit,
        beta: float | None = None,
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(match, exclude)
        self._ratio = ratio if callable(ratio) else _checks.positive(ratio, "ratio")
        self._beta = None if beta is None else _checks.decay(beta, "beta")

    def _start(self, share: Share) -> State:
        return zeros(share.plan.device, each_average=(len(share.rows),), each_count=(len(share.rows),))

    def _run(self, step: Step, share: Share, state: State) -> Run:
        ratio = limit_at(self._ratio, step, "ratio")
        # Only a parameter's own stage knows its group's betas, and every rank keeps the whole state.
        own = [(self._beta_of(owner), 1) if (owner := step.owners[row]) else (0, 0) for row in share.rows]
        (betas,), accepted = yield [step.plan.upload(own)]
        beta = betas[:, 0] / betas[:, 1].clamp(min=1)
        n = step.norms[share.index]
        e = torch.where(state["each_count"] < 2, n, state["each_average"])
        c = torch.where(n > 0, clip_factor(n, ratio * e), 1.0)
        new = {"each_average": beta * e + (1 - beta) * c * n, "each_count": state["each_count"] + 1}
        return self._rescale(step, share, accepted, c, choose(n > 0, new, state), state)

    def _beta_of(self, owner: Owner) -> float:
        if self._beta is not None:
            return self._beta
        return max((float(beta) for beta in owner.group.get("betas", ()) if beta is not None), default=0.99)


class ZClip(Rescaling):
    """Pulls back a norm that is over `z` deviations above its moving mean (Kumar et al., arXiv:2504.02507).

    The first `warmup` steps only gather the mean and variance. `max_norm`, unless None, always applies.
    """

    def __init__(
        self,
        alpha: float = 0.97,
        z: float = 2.5,
        warmup: int = 25,
        max_norm: Limit | None = 1.0,
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(match, exclude)
        self._alpha, self._z = _checks.decay(alpha, "alpha"), _checks.positive(z, "z")
        self._warmup = _checks.count(warmup, "warmup")
        self._max_norm = None if max_norm is None else checked_limit(max_norm, "max_norm")

    def _start(self, share: Share) -> State:
        return zeros(share.plan.device, mean=(), variance=(), count=())

    def _run(self, step: Step, share: Share, state: State) -> Run:
        cap = math.inf if self._max_norm is None else limit_at(self._max_norm, step, "max_norm")
        _, accepted = yield []
        n, alpha, z = combine(step.norms[share.index], 2), self._alpha, self._z
        mean, variance, count = state["mean"], state["variance"], state["count"] + 1
        warming = count <= self._warmup

        score = (n - mean) / (variance.sqrt() + EPSILON)
        target = torch.where(~warming & (score > z), mean + z**2 * variance.sqrt() / score, n)
        limit = target.clamp(max=cap)
        factor = torch.where(n > limit, limit / (n + EPSILON), 1.0)

        plain_mean = mean + (n - mean) / count  # Welford's running mean and population variance.
        plain_variance = variance + ((n - mean) * (n - plain_mean) - variance) / count
        moving_mean = alpha * mean + (1 - alpha) * target
        moving_variance = alpha * variance + (1 - alpha) * (target - moving_mean) ** 2
        new = choose(
            warming,
            {"mean": plain_mean, "variance": plain_variance},
            {"mean": moving_mean, "variance": moving_variance},
        )
        return self._rescale(step, share, accepted, factor, {**new, "count": count}, state)


class Percentile(Rescaling):
    """Clips to a percentile of the last `window` raw norms (AutoClip, arXiv:2007.14469)."""

    def __init__(
        self,
        percentile: float = 10,
        window: int = 10_000,
        *,
        match: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        super().__init__(match, exclude)
        self._percentile = _checks.number(percentile, "percentile")
        if not 0 <= self._percentile <= 100:
            raise ValueError(f"percentile must be from 0 to 100, not {percentile}")
        self._window = _checks.count(window, "window")

    def _start(self, share: Share) -> State:
        return zeros(share.plan.device, window=(self._window,), count=())

    def _run(self, step: Step, share: Share, state: State) -> Run:
        _, accepted = yield []
        n = combine(step.norms[share.index], 2)
        window, count = push(state["window"], n), (state["count"] + 1).clamp(max=self._window)
        ordered = window.where(torch.arange(self._window, device=n.device) < count, math.inf).sort().values
        position = (count - 1) * self._percentile / 100
        below, above = ordered.gather(0, torch.stack([position.floor(), position.ceil()]).long())
        limit = torch.lerp(below, above, position.frac())
        new = {"window": window, "count": count}
        return self._rescale(step, share, accepted, clip_factor(n, limit), new, state)

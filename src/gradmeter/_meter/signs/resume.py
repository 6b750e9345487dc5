"""An optimizer or a schedule that starts afresh where the meter has resumed."""

import gc
from collections.abc import Sequence

from torch.optim.lr_scheduler import LRScheduler

from ..._table import OptimizerGroup

_LEAST_STEPS = 3
"""A schedule that resumes this early is near its start anyway."""


class Resume:
    """Looks before the first step after a resume, and again before the second.

    An empty state has been lost only if a step fills it, and a schedule at its start has restarted only if it
    counts steps, not epochs.
    """

    def __init__(self, count: int) -> None:
        self.note_resume(count)

    def note_resume(self, count: int) -> None:
        self._count, self._looks = count, 0
        self._was_empty = False
        self._fresh_schedulers: list[LRScheduler] = []

    def signs(self, groups: Sequence[OptimizerGroup | None]) -> tuple[bool, bool]:
        """Whether the optimizer's state was lost, and whether the schedule has started again."""
        self._looks += 1
        if not self._count or self._looks > 2:
            return False, False
        optimizers = {id(own.optimizer): own.optimizer for own in groups if own}.values()
        is_empty = not any(any(getattr(own, "state", {}).values()) for own in optimizers)
        if self._looks == 1:
            schedulers = _schedulers_of(groups) if self._count >= _LEAST_STEPS else []
            is_fresh = all(scheduler.last_epoch <= 0 for scheduler in schedulers)
            self._was_empty, self._fresh_schedulers = is_empty, schedulers if is_fresh else []
            return False, False
        schedulers, self._fresh_schedulers = self._fresh_schedulers, []
        return self._was_empty and not is_empty, any(scheduler.last_epoch > 0 for scheduler in schedulers)


def _schedulers_of(groups: Sequence[OptimizerGroup | None]) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, so once for a resume all objects are searched."""
    scheduled = {id(own.group) for own in groups if own and "initial_lr" in own.group}
    if not scheduled:
        return []
    schedulers = (found for found in gc.get_objects() if issubclass(type(found), LRScheduler))
    return [
        own
        for own in schedulers
        if hasattr(own, "last_epoch") and not scheduled.isdisjoint(map(id, own.optimizer.param_groups))
    ]

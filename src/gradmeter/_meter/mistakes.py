"""Notices everyday mistakes in a training loop. What each rank sees travels in the step's all-reduce."""

from collections.abc import Sequence

import numpy as np

from .._backends import Backend
from .._format import keys
from .._reduce import Pending, Reducer
from .._table import OptimizerGroup, ParamTable, Step
from .signs.carried import CarriedGradients
from .signs.left_out import LeftOut
from .signs.modes import Modes
from .signs.resume import Resume

_HELD = -(2.0**20)
"""Outweighs the ranks that see a parameter left out, if an optimizer holds it on any."""
_MOST_NAMED = 8


class Mistakes:
    """The keys that it adds exist only on the steps on which it has seen something."""

    def __init__(self, table: ParamTable, backend: Backend, resume: Resume) -> None:
        self._table, self._resume = table, resume
        self._left_out, self._carried = LeftOut(table), CarriedGradients(table)
        self._modes = Modes(table, backend.model)
        self._nothing = table.upload(0.0)

    def ask(self, step: Step, reduce: Reducer) -> tuple[Pending, Pending]:
        count = len(self._table.names)
        signs = np.zeros(2 * count + 2)
        signs[:count][step.is_optimized] = _HELD
        signs[self._left_out.rows(step)] = 1
        signs[count:][self._modes.rows_in_eval_mode()] = 1
        signs[-2:] = self._resume.signs(step.groups)
        carried = self._carried.take(self._table.device)
        return (
            reduce.sum(self._table.flags(signs), over="ranks"),
            reduce.sum(self._nothing if carried is None else carried, over="ranks"),
        )

    def log(self, step: Step, asked: tuple[Pending, Pending]) -> None:
        names = self._table.names
        step.readings.derive(asked[0].value, lambda signs: _keys_of(signs, names))
        step.readings.derive(asked[1].value, lambda ranks: {keys.NOT_ZEROED: 1.0} if ranks[0] else {})

    def after_update(self, groups: Sequence[OptimizerGroup | None]) -> None:
        self._carried.arm(groups)

    def note_zeroed(self) -> None:
        self._carried.note_zeroed()

    def close(self) -> None:
        self._left_out.close()
        self._carried.close()


def _keys_of(signs: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    if signs.max() <= 0:
        return {}
    found = {key: 1.0 for key, sign in zip((keys.STATE_EMPTY, keys.SCHEDULE_RESTARTED), signs[-2:]) if sign}
    for key, own in zip((keys.NOT_OPTIMIZED, keys.EVAL_MODE), np.split(signs[:-2], 2)):
        if len(rows := np.flatnonzero(own > 0)):
            found[key] = float(len(rows))
            found |= {f"{key}/{names[row]}": 1.0 for row in rows[:_MOST_NAMED]}
    return found

"""Keeps the last rows of a run, for a detector that explains each jump from the rows around it."""

from collections.abc import Callable

from .._tables import Table, join
from . import jumps
from .finding import Finding

Judge = Callable[[Table, int, int], tuple[list[Finding], int]]
"""Takes rows, a step up to which they have been dealt with, and the column at which to stop. Returns the
events that begin between the two, and the last step that is now dealt with."""

_BEFORE = jumps.PAST + jumps.LEVEL_ROWS + jumps.SETTLED
_AFTER = jumps.LONGEST_EVENT + 1


class Lookback:
    """An event is known at its first row, and its description is final once enough rows have followed."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._rows: list[Table] = []
        self._count = 0
        self._done = -1
        self._final: list[Finding] = []

    def add(self, rows: Table) -> None:
        self._rows.append(rows)
        self._count += len(rows.steps)
        if self._count > 2 * (_BEFORE + _AFTER):
            window = join(self._rows)
            found, self._done = self._judge(window, self._done, self._count - _AFTER)
            self._final += found
            self._rows, self._count = [window.last(_BEFORE + _AFTER)], _BEFORE + _AFTER

    def findings(self) -> list[Finding]:
        if not self._count:
            return self._final
        window = join(self._rows)
        latest, done = self._judge(window, self._done, self._count)
        if not latest and self._count > 2 * jumps.SETTLED:  # Nothing in these rows needs another look.
            self._rows, self._count, self._done = [window.last(_BEFORE)], min(self._count, _BEFORE), done
        return self._final + latest

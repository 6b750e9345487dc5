"""What the sinks of outside trackers share."""

from .._format.keys import Globs, is_due
from .._format.writer import Row
from ._sink import Sink, keep_keys

_PER_PARAMETER_EVERY = 100


class Outside(Sink):
    """With neither `every` nor `keys`: whole-model keys each step, and the thousands of others every 100."""

    def __init__(self, every: int | None, keys: Globs | None) -> None:
        super().__init__(every=1 if every is None else every, keys=keys)
        self._is_thinned = every is None and keys is None

    def _select(self, row: Row) -> Row:
        if self._is_thinned and not is_due(row.step, _PER_PARAMETER_EVERY):
            return keep_keys(row, self._metrics.is_whole_model)
        return super()._select(row)._replace(spectra={})

"""One sink's thread and bounded queue, so that a slow or failing sink holds up nothing else."""

import threading
from collections import deque
from collections.abc import Callable

from ._parcel import Parcel
from ._sink import Sink

_CAPACITY = 1 << 21  # Values that may wait for one sink.
_OVERHEAD = 256  # A parcel's Python objects, counted as values.
STALL_SECONDS = 10.0
"""How long the training thread waits for a sink that finishes nothing."""


class Courier:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.error: BaseException | None = None
        self.failed = self.dropped = 0
        self._queue: deque[Parcel] = deque()
        self._load = self._in_hand = self._finished = 0
        self._hurry = self._closing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name=f"gradmeter-{sink!r}", daemon=True)
        self._thread.start()

    def send(self, parcel: Parcel) -> None:
        with self._changed:
            self._queue.append(parcel)
            self._load += parcel.size + _OVERHEAD
            while self._load > _CAPACITY and len(self._queue) > 1:
                self._take()
                self.dropped += 1
            if len(self._queue) == 1 or self._is_urgent():
                self._changed.notify_all()

    def flush(self) -> None:
        """Waits until all that was sent is written, for as long as the sink makes progress."""
        with self._changed:
            self._hurry = True
            self._changed.notify_all()
            while self._queue or self._in_hand:
                if not self._changed.wait_for(self._has_finished_more(self._finished), STALL_SECONDS):
                    break
            self._hurry = False

    def close(self) -> None:
        self.flush()
        with self._changed:
            is_stuck = bool(self._in_hand)
            self.dropped += len(self._queue) + self._in_hand
            self._queue.clear()
            self._closing = True
            self._changed.notify_all()
        if not is_stuck:
            self._thread.join(STALL_SECONDS)

    def _has_finished_more(self, before: int) -> Callable[[], bool]:
        return lambda: self._finished > before

    def _is_urgent(self) -> bool:
        return self._hurry or self._closing or self._load > _CAPACITY // 4

    def _take(self) -> Parcel:
        parcel = self._queue.popleft()
        self._load -= parcel.size + _OVERHEAD
        return parcel

    def _work(self) -> None:
        while parcels := self._next():
            self._attempt(len(parcels), lambda: self._write(parcels))
            with self._changed:
                self._in_hand, self._finished = 0, self._finished + 1
                self._changed.notify_all()
        self._attempt(0, self.sink._close)

    def _next(self) -> list[Parcel]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            if self.sink._patience:
                self._changed.wait_for(self._is_urgent, self.sink._patience)
            self._in_hand = len(self._queue) if self.sink._patience else min(1, len(self._queue))
            return [self._take() for _ in range(self._in_hand)]

    def _write(self, parcels: list[Parcel]) -> None:
        rows = (self.sink._select(parcel.row) for parcel in parcels)
        self.sink._write([row for row in rows if row.keys or row.spectra])

    def _attempt(self, steps: int, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:  # Even a sink that calls exit() must not take the thread with it.
            self.error = self.error or error.with_traceback(None)
            self.failed += steps

"""One sink's thread and bounded queue, so that a slow or failing sink holds up nothing else."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from ._pending import PendingRow
from ._sink import Sink

_CAPACITY = 1 << 21  # Values that may wait for one sink.
_OVERHEAD = 256  # A row's Python objects, counted as values.
STALL_SECONDS = 10.0
"""How long the training thread waits for a sink that finishes nothing."""


class SinkWorker:
    """The thread that writes to one sink, and the rows that wait for it."""

    def __init__(self, sink: Sink) -> None:
        self.sink, sink._catch_up = sink, self.flush
        self.error: str | None = None
        self.failed = self.dropped = 0
        self._queue: deque[PendingRow] = deque()
        self._load = self._in_hand = 0
        self._hurry = self._closing = self._closed = False
        self._progress = time.monotonic()
        # The lock is entered directly: Ctrl-C inside a Condition's own `__enter__` would leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread = threading.Thread(target=self._work, name=f"gradmeter-{sink!r}", daemon=True)
        self._thread.start()

    def send(self, pending: PendingRow) -> None:
        with self._lock:
            if not self._queue or self._is_urgent():  # First, so that Ctrl-C can't leave the thread asleep.
                self._changed.notify_all()
            self._load += pending.size + _OVERHEAD
            self._queue.append(pending)
            while self._load > _CAPACITY and len(self._queue) > 1:
                self._take()
                self.dropped += 1

    def flush(self) -> None:
        """Waits until all that was sent is written, for as long as the sink makes progress."""
        with self._lock:
            self._hurry, self._progress = True, time.monotonic()
            try:
                self._changed.notify_all()
                self._wait_until(lambda: not (self._queue or self._in_hand))
            finally:
                self._hurry = False

    def start_closing(self) -> None:
        """Has the thread write what is left and close the sink."""
        with self._lock:
            self._closing, self._progress = True, time.monotonic()
            self._changed.notify_all()

    def wait_until_closed(self) -> None:
        with self._lock:
            self._wait_until(lambda: self._closed)
        if self._closed:
            self._thread.join()

    def give_up(self) -> None:
        """Counts what is still unwritten as dropped."""
        with self._lock:
            self.dropped += len(self._queue) + self._in_hand
            self._queue.clear()

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done() and (left := self._progress + STALL_SECONDS - time.monotonic()) > 0:
            self._changed.wait(min(left, 0.25))  # A signal that another thread receives ends no wait.

    def _is_urgent(self) -> bool:
        return self._hurry or self._closing or self._load > _CAPACITY // 4

    def _take(self) -> PendingRow:
        pending = self._queue.popleft()
        self._load -= pending.size + _OVERHEAD
        return pending

    def _work(self) -> None:
        while pending_rows := self._next():
            self._attempt(len(pending_rows), lambda: self._write(pending_rows))
            pending_rows.clear()
            with self._lock:
                self._in_hand, self._progress = 0, time.monotonic()
                self._changed.notify_all()
        self._attempt(0, self.sink._close)
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _next(self) -> list[PendingRow]:
        with self._lock:
            self._changed.wait_for(lambda: self._queue or self._closing)
            if self.sink._patience:
                self._changed.wait_for(self._is_urgent, self.sink._patience)
            self._in_hand = len(self._queue) if self.sink._patience else min(1, len(self._queue))
            return [self._take() for _ in range(self._in_hand)]

    def _write(self, pending_rows: list[PendingRow]) -> None:
        rows = (self.sink._select(pending.row) for pending in pending_rows)
        self.sink._write([row for row in rows if row.keys or row.spectra])

    def _attempt(self, steps: int, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:  # Even a sink that calls exit() must not take the thread with it.
            self.failed += steps
            if self.error is None:  # As text, since the exception holds frames, and may fail to print.
                self.error = "".join(traceback.format_exception_only(error)).strip()

"""Hands each step to the sinks, and tells the user, on the training thread, of any that fail."""

import copy
import logging
import os
import warnings
from collections.abc import Callable, Iterable

from .._format.files import Description
from ._courier import Courier
from ._folder import Folder
from ._parcel import Parcel
from ._sink import Callback, Sink

OneLog = str | os.PathLike[str] | Sink | Callable[[int, dict[str, float]], object]
Log = OneLog | Iterable[OneLog] | None

_logger = logging.getLogger("gradmeter")


def as_sinks(log: Log) -> list[Sink]:
    if log is None:
        return []
    if isinstance(log, Sink):
        return [copy.copy(log)]  # A sink keeps what it opens, and the user's object may serve other meters.
    if isinstance(log, str | os.PathLike):
        return [Folder(log)]
    if isinstance(log, type) and issubclass(log, Sink):
        raise TypeError(f"log= takes a sink, not its class: write {log.__name__}(...)")
    if callable(log):
        return [Callback(log)]
    if isinstance(log, list | tuple):
        return [sink for item in log for sink in as_sinks(item)]
    raise TypeError(
        f"log= takes a folder, a sink of gradmeter.log, a callable or a list of them, not {log!r}"
    )


class Delivery:
    def __init__(self) -> None:
        self._couriers: list[Courier] = []
        self._warned: set[Courier] = set()

    def open(self, sinks: list[Sink], description: Description) -> None:
        for sink in sinks:
            sink._open(description)
            self._couriers.append(Courier(sink))

    def describe(self, description: Description) -> None:
        for courier in self._couriers:
            courier.sink._describe(description)

    def send(self, parcel: Parcel) -> None:
        for courier in self._couriers:
            if courier.sink._wants(parcel.step):
                courier.send(parcel)
            self._warn_once(courier, "so far")

    def flush_files(self) -> None:
        """Makes the sinks that gather steps write them, so that a checkpoint is never ahead of its log."""
        for courier in self._couriers:
            if courier.sink._patience and courier not in self._warned:
                courier.flush()

    def close(self) -> None:
        couriers, self._couriers = self._couriers, []
        for courier in couriers:  # All at once, so that none waits behind one that is stuck.
            courier.start_closing()
        try:
            for courier in couriers:
                courier.wait_until_closed()
        finally:  # Ctrl-C ends the wait, and what that loses is reported too.
            for courier in couriers:
                courier.give_up()
                if courier in self._warned:
                    lost = courier.failed + courier.dropped
                    _logger.warning("gradmeter: the sink %r dropped %d steps in all", courier.sink, lost)
                self._warn_once(courier, "in all")

    def _warn_once(self, courier: Courier, when: str) -> None:
        error = courier.error
        if courier in self._warned or not (error or courier.dropped):
            return
        self._warned.add(courier)
        problem = f"failed ({error})" if error else "can't keep up"
        message = (
            f"gradmeter: the sink {courier.sink!r} {problem}, and has dropped "
            f"{courier.failed + courier.dropped} steps {when}. Training and the other sinks go on."
        )
        try:
            warnings.warn(message, stacklevel=2)
        except UserWarning:  # Not even a filter that turns warnings into errors may end the run.
            _logger.warning(message)

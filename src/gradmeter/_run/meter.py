"""A meter that the script does not know of: it joins in mid-step, and no error of its own gets out."""

import atexit
import math
import multiprocessing.util
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._backends import Backend
from .._collectives import gather
from .._meter.alerts import Alerts
from .._meter.options import Options
from .._meter.runner import Runner
from ..log import Folder
from ..track._auto import AUTO
from .ranks import Ranks
from .settings import say


class HiddenMeter(Runner):
    """It only measures. It has no log until `open`, so that one which was a wrong guess leaves no trace."""

    def __init__(
        self, backend: Backend, ranks: Ranks, tracks: bool, steps: int, loss: Callable[[], Tensor | None]
    ) -> None:
        """`steps` have been taken before the one under way. `loss` gives this rank's loss at each step."""
        self.world, self.first_step = ranks.world, max(gather(steps, ranks.world)) + 1
        self.folder: Path | None = None
        self.is_closed = False
        self._loss, self._connection = loss, ExitStack()
        backend.must_stay_compiled = any(gather(_has_compiled(), ranks.world))
        if tracks and backend.must_stay_compiled and ranks.world.index == 0:
            say("leaves out activations, attention and routers, since their steps could not run compiled.")
        options = Options.of(track=AUTO if tracks else (), step=self.first_step - 1)
        alerts = Alerts(None, None, ranks.world, has_log=True)
        super().__init__(backend, options, ranks.world, ranks.pipeline, alerts)
        self.tracking.miss_passes()
        self.finalizer = multiprocessing.util.Finalize(None, self.outputs.close, exitpriority=0)
        """Writes what is waiting. It does not hold the model."""
        atexit.register(self.finalizer)
        self._connection.enter_context(backend.connected(self))

    def open(self, folder: Path) -> None:
        """On the first rank, by the end of the first step."""
        self.folder = folder
        try:
            self.dispatcher.open([Folder(folder)], self.describe())
            if self.last_row:
                self.dispatcher.send(self.last_row)
        except (OSError, ValueError) as error:  # The other ranks still count on this one's collectives.
            say(f"can't write {folder}: {error}. The command runs on.")

    def before_update(self) -> None:
        with self._contained():
            if not self.is_closed:
                self.recorder.take()  # If the step starts over, so does its loss.
                if (loss := self._loss()) is not None:
                    self.recorder.add({"loss": loss})
                super().before_update()

    def check(self, has_changed: Tensor | None) -> None:
        """After `before_update`: whether the gradients are no longer as backward left them."""
        if has_changed is not None and self._update and not self.is_retry:
            self._update.step.readings.derive(has_changed, _say_if_changed)

    def after_update(self) -> None:
        with self._contained():
            if not self.is_closed:
                super().after_update()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.finalizer.cancel()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The weights have changed")  # Another meter saw the step.
                self._connection.close()
                super().close()

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"stops measuring at step {self.count + 1}: {str(error).rstrip('.')}. The command runs on.")
            self.grad_norm = torch.tensor(math.nan)
            self.close()


def _say_if_changed(has_changed: np.ndarray) -> dict[str, float]:
    if has_changed[0]:
        say(
            "the script changes its gradients between backward() and step(), and the norms are of the "
            "changed ones. If that is a clip, written by hand or in a compiled function, they are not raw."
        )
    return {}


def _has_compiled() -> bool:
    """Whether `torch.compile` has made a graph. After the passes, nothing shows if the model ran in one."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"] > 0

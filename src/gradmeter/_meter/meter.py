"""The meter that `attach` returns."""

import atexit
import multiprocessing.util
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import __version__, _state
from .._collectives import failing_together
from .._format.files import Description
from .._layout.axis import Axis
from .._norms import result_dtype
from .._plan import Step, agree
from ..clip._policy import Policy
from ..log._delivery import Delivery
from ..log._parcel import Parcel
from ..log._sink import Sink
from ..skip import NonFinite
from ..track._tracker import Setup, Tracker
from . import checkpoint
from .control import Control
from .recorder import Recorder
from .source import Events, Source
from .tracking import Tracking
from .watch import Watch


class Options(NamedTuple):
    clip: list[Policy]
    skip: NonFinite | None
    track: list[Tracker]

    def describe(self) -> dict[str, Any]:
        skip = self.skip and repr(self.skip)
        return {"clip": list(map(repr, self.clip)), "skip": skip, "track": list(map(repr, self.track))}


class Meter:
    """Made by `attach`. It works inside the optimizers' `step()` until it is closed."""

    def __init__(
        self, source: Source, options: Options, sinks: list[Sink], team: Axis, pipeline: Axis | None
    ) -> None:
        self._source, self._options, self._team, self._pipeline = source, options, team, pipeline
        self._recorder, self._delivery = Recorder(), Delivery()
        self._count = 0
        self._grad_norm: Tensor | None = None
        self._open_step: Step | None = None
        self._parcel: Parcel | None = None
        self._process: int | None = os.getpid()
        self._make_plan()
        self._watch = Watch(self._plan)
        # A process forked by multiprocessing runs these finalizers, and no atexit function. Neither holds
        # the meter, so that one which is never closed does not keep its model in memory.
        self._finalizer = multiprocessing.util.Finalize(None, self._delivery.close, exitpriority=0)
        atexit.register(self._finalizer)
        try:
            with failing_together(team):
                changes = bool(options.clip or options.skip)
                source.connect(Events(self._open, self._close_step, changes, lambda: self._grad_norm))
                self._delivery.open(sinks, self._describe())
        except BaseException:
            self.close()
            raise

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's unclipped norm over all parameter groups, a 0-d tensor; None before the first."""
        return self._grad_norm

    @property
    def step(self) -> int:
        """The number of steps seen, skipped ones included."""
        return self._count

    def record(self, /, **scalars: Tensor | float) -> None:
        """Adds numbers or 0-d tensors to the coming step, averaged over calls.

        `loss` is also averaged over the ranks that give it, and skip rules see it.
        """
        if self._process is None:
            raise RuntimeError("This meter is closed, so what it records would go nowhere")
        self._recorder.add(scalars)

    def latest(self) -> dict[str, float]:
        """The last step's numbers. This waits for the device, but for no other rank."""
        return self._parcel.row.as_dict() if self._parcel else {}

    def state_dict(self) -> dict[str, Any]:
        """The step count and the state of policies, skip rule and trackers. It is the same on every rank."""
        self._delivery.flush_files()
        return checkpoint.save(self._count, self._plan, self._control, self._tracking)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a `state_dict` of any layout. One that does not fit raises, and changes nothing."""
        self._count = checkpoint.load(state_dict, self._plan, self._control, self._tracking)
        self._tracking.expect(self._count + 1)

    def close(self) -> None:
        """Writes what is still waiting, and removes every hook. This also happens at exit."""
        if self._process != os.getpid():  # Closed already, or a forked copy that does not own the files.
            return
        self._process = None
        atexit.unregister(self._finalizer)
        self._finalizer.cancel()
        self._source.disconnect()
        self._tracking.close()
        self._delivery.close()

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _make_plan(self) -> None:
        with failing_together(self._team):
            entries = self._source.entries()
        plan = agree(entries, self._team, self._pipeline)
        control = Control(plan, self._options.clip, self._options.skip)
        setup = Setup(plan, self._source.model, self._source.owners(plan) or [])
        self._tracking = Tracking(setup, self._options.track)
        self._plan, self._control = plan, control
        self._dtype = result_dtype(plan.parameters)
        self._tracking.expect(self._count + 1)

    def _take_in_new_parameters(self) -> None:
        control, tracking = self._control, self._tracking
        self._make_plan()
        tracking.close()
        self._control.skip_state = control.skip_state
        self._control.clip_states = [
            _state.carry_over(old, was.names, new, now.names)
            for old, was, new, now in zip(
                control.clip_states, control.shares, self._control.clip_states, self._control.shares
            )
        ]
        for old, new in zip(tracking.stateful().values(), self._tracking.stateful().values()):
            new.state = _state.carry_over(old.state, old.names, new.state, new.names)
        self._delivery.describe(self._describe())

    @torch.compiler.disable
    @torch.no_grad()
    def _open(self) -> Tensor | None:
        while (owners := self._source.owners(self._plan)) is None:
            self._take_in_new_parameters()
        step = Step(self._count + 1, self._plan, owners, self._source.scales(self._plan, owners))
        recorded = self._recorder.means()
        self._tracking.before(step)
        skip = self._control.run(step, recorded.pop("loss", None))
        rates = enumerate(self._source.learning_rates())
        step.readings.add_scalars({f"lr/{group}": _now(rate) for group, rate in rates if rate is not None})
        step.readings.add_scalars(recorded)
        self._recorder.clear()
        self._count, self._open_step = step.number, step
        self._grad_norm = step.norm.to(self._dtype, copy=True)
        step.release_gradients()
        return skip

    @torch.compiler.disable
    @torch.no_grad()
    def _close_step(self) -> None:
        step, self._open_step = self._open_step, None
        assert step is not None
        self._tracking.after(step)
        self._tracking.expect(step.number + 1)
        self._parcel = Parcel(step.number, step.readings)
        self._delivery.send(self._parcel)
        self._watch.add(self._parcel)

    def _describe(self) -> Description:
        parameters = [
            {
                "name": parameter.name,
                "shape": list(parameter.shape),
                "dtype": str(parameter.dtype).removeprefix("torch."),
                "layout": parameter.layout,
                "trainable": parameter.trainable,
            }
            for parameter in self._plan.parameters
        ]
        versions = {"gradmeter": __version__, "torch": str(torch.__version__)}
        return {
            **versions,
            "ranks": self._team.size,
            "options": self._options.describe(),
            "parameters": parameters,
        }


def _now(rate: Tensor | float) -> Tensor | float:
    """A tensor's value at this moment: a scheduler may change it in place before the step closes."""
    return rate.to(torch.float64, copy=True) if isinstance(rate, Tensor) else float(rate)

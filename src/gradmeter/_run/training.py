"""Optimizers that step together, or an engine, with the meter that measures them."""

from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any

from torch import Tensor

from .._backends import Backend, Request, backend_for, refuse_bare
from .._backends.optimizers import Optimizers
from .._backends.optimizers.wrappers import parameters_of
from .._collectives import failing_together, note_own_gpu
from .._layout import fsdp2
from .._layout.axis import whole_job
from . import models, optimizers
from .changes import Changes
from .losses import Losses
from .meter import HiddenMeter
from .ranks import Ranks, find_ranks, stages_as_model
from .scalers import Scalers
from .settings import Settings


class Training:
    """It turns the session's events into the meter's steps."""

    def __init__(
        self,
        steppers: list[Any],
        backend: Backend,
        ranks: Ranks,
        steps: int,
        label: str,
        losses: Losses,
        loss_divisor: Callable[[], Tensor | float],
        settings: Settings,
    ) -> None:
        """An engine has no `steppers`, and its backend tells the meter of its steps.

        `loss_divisor` turns a rank's sum of losses into a term of their mean over ranks.
        """
        self.steppers, self.ranks, self._label = steppers, ranks, label
        self._losses, self._loss_divisor, self._settings = losses, loss_divisor, settings
        self.has_stepped = False
        self.measured_at: int | None = None
        """While its gradients are measured and not yet used: the steps that the session had seen."""
        self._stepped: list[Any] = []
        self._passes_used = -1
        self.meter = HiddenMeter(backend, ranks, settings.tracks, steps, self._loss)
        self.changes = Changes([param.parameter for param in self.meter.table.known], ranks.reduces_late)

    def holds_any(self, parameter_ids: Set[int]) -> bool:
        return any(optimizers.holds_any(own, parameter_ids) for own in self.steppers)

    def open(self, is_alone: bool, in_use: list[Path]) -> None:
        """It gets the run folder itself if it is the first, and nothing else is being trained."""
        meter, job = self.meter, whole_job()
        if meter.world.index > 0:
            self._settings.note_explained()
            return
        is_whole = meter.world.size == job.size
        name = self._label if is_whole else f"{self._label}-rank-{meter.world.ranks[0]}"
        meter.open(self._settings.take_folder(name, is_alone and is_whole, meter.first_step > 1, in_use))

    def measure(self, steps_seen: int) -> None:
        if self.measured_at is None:
            self.measured_at = steps_seen
            self.meter.before_update()
            self.meter.check(self.changes.take())

    def note_step(self, optimizer: Any) -> None:
        if self.measured_at is not None and optimizer not in self._stepped:
            self._stepped.append(optimizer)
            if len(self._stepped) == len(self.steppers):
                self.has_stepped = True
                self.finish()

    def is_waiting_after(self, optimizer: Any) -> bool:
        """Whether that one has stepped, and the others have not."""
        return optimizer in self._stepped

    def interrupt(self) -> None:
        """More gradients are coming. Either the clip was not the last word, or an optimizer sits this out."""
        if self._stepped:
            self.finish()
        elif self.measured_at is not None:
            self.measured_at = None
            self.meter.suspend_update()

    def finish(self) -> None:
        self.measured_at, self._stepped, self._passes_used = None, [], self._losses.passes
        self.meter.after_update()

    def _loss(self) -> Tensor | None:
        if self._losses.passes == self._passes_used:  # The gradients were not made by `backward()`.
            return None
        total = self._losses.total_for(parameter for own in self.steppers for parameter in parameters_of(own))
        return None if total is None else total / self._loss_divisor()


def of_optimizers(steppers: list[Any], losses: Losses, scalers: Scalers, settings: Settings) -> Training:
    """Every rank that shares the model has to come here at the same step."""
    parameters = [parameter for own in steppers for parameter in parameters_of(own)]
    roots = models.find_roots(parameters)
    ranks = find_ranks(roots, parameters, len(steppers))
    model = stages_as_model(parameters, ranks.pipeline) if ranks.pipeline else models.as_model(roots)
    with failing_together(ranks.world):
        note_own_gpu(parameters)
        if backend_for(model, steppers) is not Optimizers:
            raise TypeError("it belongs to an engine, whose own step gradmeter has not seen")
        refuse_bare([*parameters, *(parameter for root in roots for parameter in root.parameters())])
        request = Request(ranks.world, ranks.pipeline, scalers.of_gradients, clips=False, skips=False)
        backend = optimizers.Unhooked(model, steppers, request, scalers)
    label, divisor = models.label_of(roots, parameters), _divisor_of(parameters)
    steps = optimizers.steps_taken(steppers)
    return Training(steppers, backend, ranks, steps, label, losses, lambda: divisor, settings)


def _divisor_of(parameters: Sequence[Tensor]) -> float:
    """Where FSDP2 is told to add up the workers' gradients, as in torchtitan, their losses add up too."""
    managed = fsdp2.managed()
    return next((managed[id(own)].share_of_mean for own in parameters if id(own) in managed), 1.0)

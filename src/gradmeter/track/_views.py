"""What a tracker is shown at set-up, after the update, and when it reports."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._backends import Backend
from .._collectives import distinct
from .._format.keys import REDUCTIONS, SUBJECTS, Metric
from .._kernels import move
from .._layout.params import Model, chunks_of, named_modules
from .._plugins.views import Setup, Shards, StepView, Totals
from .._reduce import AllReduces
from .._table import Selection, Step

_NEUTRAL = {"sum": 0.0, "mean": 0.0, "norm": 0.0, "max": -math.inf, "min": math.inf}


@dataclass
class Declared:
    """A metric, and the subjects that it has on this table."""

    metric: Metric
    subjects: Sequence[str]
    are_parameters: bool

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(f"{self.metric.key}/{subject}" for subject in self.subjects)

    @functools.cached_property
    def keys_with_whole(self) -> tuple[str, ...]:
        return (self.metric.key, *self.keys)


class TrackerSetup(Setup):
    """The model and the chosen parameters, before any step."""

    def __init__(self, selection: Selection, backend: Backend) -> None:
        super().__init__(selection)
        self._backend = backend
        self._declared: dict[str, Declared] = {}
        self._keeps_weights = False
        self.model: Model = backend.model

    def modules(self) -> dict[str, nn.Module]:
        """This rank's modules, without wrappers, by the names that start their parameters' names."""
        pairs = (pair for prefix, chunk in chunks_of(self.model) for pair in named_modules(chunk, prefix))
        return {prefix.removesuffix("."): module for prefix, module in pairs}

    def all_names(self, names: Iterable[str]) -> list[str]:
        """The names that any rank gives, such as those of its stage's modules, in the same order on all."""
        found = distinct(list(names), self._selection.table.world)
        return list(dict.fromkeys(name for own, _ in found for name in own))

    def declare(
        self,
        key: str,
        subject: str = "parameter",
        reduction: str | None = None,
        subjects: Sequence[str] | None = None,
    ) -> None:
        """Says that `report` will log `key`, and `key/<subject>` for each subject.

        Args:
            key: `source/metric`, such as `grad/underflow`.
            subject: `"parameter"`, `"module"`, `"expert"`, `"rank"`, or `"model"` for a single number.
            reduction: How the whole model's value follows from the subjects': `"sum"`, `"mean"`, `"max"`,
                `"min"` or `"norm"`. With None there is no such value, unless `log` is given one.
            subjects: Their names, the same on every rank. For parameters, the chosen ones by default.
        """
        if (
            not isinstance(key, str)
            or key.count("/") != 1
            or not all(key.split("/"))
            or not key.isprintable()
        ):
            raise ValueError(f"A metric's key must be 'source/metric', such as 'grad/underflow', not {key!r}")
        if subject not in SUBJECTS:
            raise ValueError(f"subject must be one of {', '.join(SUBJECTS)}, not {subject!r}")
        if reduction not in (None, *REDUCTIONS):
            raise ValueError(f"reduction must be None or one of {', '.join(REDUCTIONS)}, not {reduction!r}")
        if subjects is None and subject not in ("parameter", "model"):
            raise ValueError(
                f"{key} has a value for each {subject}, so declare needs their names as subjects="
            )
        are_parameters = subjects is None and subject == "parameter"
        names = self.names if are_parameters else tuple(subjects or ())
        self._declared[key] = Declared(Metric(key, subject, reduction), names, are_parameters)

    def keep_old_weights(self) -> None:
        """Makes `old_weights` available in `on_update`, for one copy of the weights on measured steps."""
        self._keeps_weights = True


class UpdateView(StepView):
    """A step whose optimizers have stepped."""

    def __init__(
        self,
        step: Step,
        selection: Selection,
        all_reduces: AllReduces,
        totals: Totals,
        old: Mapping[int, Tensor] | None,
    ) -> None:
        super().__init__(step, selection, all_reduces)
        self._totals, self._old = totals, old

    @property
    def weights(self) -> Shards:
        return self._weights()

    @property
    def old_weights(self) -> Shards:
        """The weights before the step, if `setup.keep_old_weights()` was called."""
        if (old := self._old) is None:
            raise RuntimeError("Call setup.keep_old_weights() in the tracker's setup to get old_weights")
        return Shards(self, lambda position, _: self._lend(old[self._selection.rows[position]]))

    def optimizer_state(self, key: str) -> Shards:
        """The state of that name that is shaped like its parameter. It is empty where there is none."""
        states = self._step.optimizer_state(key, self._selection)
        return Shards(self, lambda position, _: None if (x := states[position]) is None else self._lend(x))


class ReportView(StepView):
    """A step whose measurements have been merged, so that all here is the same on every rank."""

    def __init__(
        self,
        step: Step,
        setup: TrackerSetup,
        all_reduces: AllReduces,
        totals: Totals,
        state: dict[str, Tensor],
    ) -> None:
        super().__init__(step, setup._selection, all_reduces)
        self._declared, self._totals = setup._declared, totals
        self.state = state
        """What `setup` made."""

    @property
    def norms(self) -> Tensor:
        """Each chosen parameter's raw 2-norm."""
        return self._selection.of(self._totals.norms)

    @property
    def applied(self) -> Tensor:
        """False if a skip rule or a loss scaler passed over the step."""
        return self._totals.is_applied

    def log(
        self, key: str, values: Tensor, *, whole: Tensor | None = None, keep: Tensor | None = None
    ) -> None:
        """Logs a declared metric.

        Args:
            values: One for each subject, in their order; or the single number.
            whole: The whole model's value, in place of the one that the declared reduction gives.
            keep: Which subjects have a value on this step. By default all, but for frozen parameters.
        """
        if (declared := self._declared.get(key)) is None:
            raise ValueError(f"{key!r} was not declared. Call setup.declare({key!r}, ...) in setup.")
        readings, reduction = self._step.readings, declared.metric.reduction
        count = 1 if declared.metric.subject == "model" else len(declared.subjects)
        for name, given, wanted in (("values", values, count), ("keep", keep, count), ("whole", whole, 1)):
            if (given is not None or name == "values") and not (
                isinstance(given, Tensor) and given.numel() == wanted
            ):
                found = tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__
                raise ValueError(f"{name} of {key} must be a tensor of {wanted} numbers, not {found}")
        values = values.detach()
        if declared.metric.subject == "model":
            readings.add((key,), values, keep)
            return
        if keep is None and declared.are_parameters:
            keep = self._selection.of(self._totals.is_trained)
        if whole is None and reduction and count:
            whole = _reduced(values.reshape(-1).double(), reduction, keep)
        if whole is not None:
            readings.add((key,), whole.detach(), None if keep is None else keep.any())
        readings.add(declared.keys, values, keep)

    def _log_table(self, keys: Sequence[str], table: Sequence[Tensor], keep: Tensor) -> None:
        """Logs many metrics in no operator. Each key's row has the whole's value, and then the subjects'."""
        for key, values in zip(keys, table):
            self._step.readings.add(self._declared[key].keys_with_whole, values, keep)


def _reduced(values: Tensor, reduction: str, keep: Tensor | None) -> Tensor:
    if keep is not None:
        values = values.where(move(keep, values.device).reshape(-1), _NEUTRAL[reduction])
    if reduction == "mean":
        return values.sum() / (len(values) if keep is None else keep.sum())
    if reduction == "norm":
        return torch.linalg.vector_norm(values)
    return values.sum() if reduction == "sum" else values.amax() if reduction == "max" else values.amin()

"""The order of events in Lightning's `Trainer`."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._extras import require
from .._patches import replaced, wrapped
from ..clip import Value
from ._callback import FOLDER, Metered

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Lightning comes under two names, and a trainer takes only callbacks of its own package.
    _names = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])]
    _bases = [require(name, "lightning").Callback for name in _names or ["lightning"]]
    Callback = type("Callback", tuple(_bases), {})


class GradmeterCallback(Metered, Callback):
    """Runs a meter in a `Trainer`. It takes the options of `gradmeter.attach`.

    `clip` defaults to `gradient_clip_val`, which the trainer then leaves to the meter, and `log` to the
    folder `gradmeter` in `trainer.log_dir`. The meter is `self.meter`. With `keep_batches=True` it is given
    each batch to `keep`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._loaded: dict[str, Any] | None = None
        self._folder: str | None = None
        self._last_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stop()
        saved = self.state_dict() if trainer.global_step else {}
        self._loaded = None
        self._folder = None if "log" in self._options else _run_folder(trainer, saved.get("folder"))
        self._last_step = self._start(
            trainer.strategy.model,
            trainer.optimizers,
            saved.get("meter"),
            trainer.global_step // max(len(trainer.optimizers), 1),  # It counts each optimizer's steps.
            clip=self._take_clip(trainer, pl_module),
            log=self._folder,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        ).step
        # `on_before_backward` sees the loss only after a scaler has multiplied it.
        self._undo.enter_context(wrapped(trainer.strategy, "backward", self._recording(trainer)))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._keep(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self.meter is None or self.meter.step == self._last_step:
            return
        self._last_step = self.meter.step
        # `self.log` would round to float32, and repeat a tracker's last values on steps that have none.
        loggers = trainer._logger_connector
        if trainer.loggers and loggers.should_update_logs:
            taken = trainer.callback_metrics
            found = self._whole_model_keys() if trainer.is_global_zero else {}
            loggers.log_metrics({key: value for key, value in found.items() if key not in taken})

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self.meter is None:
            return self._loaded or {}
        return {"meter": self.meter.state_dict(), "folder": self._folder}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # There is no meter until the optimizers have been made.

    def _recording(self, trainer: Any) -> Callable[..., Any]:
        def backward(inner: Callable[..., Any], closure_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.meter and closure_loss.numel() == 1:
                self.meter.record(loss=closure_loss.detach().double() * trainer.accumulate_grad_batches)
            return inner(closure_loss, *args, **kwargs)

        return backward

    def _take_clip(self, trainer: Any, module: Any) -> float | Value | None:
        hook = type(module).configure_gradient_clipping.__qualname__
        if module.automatic_optimization and not hook.startswith("LightningModule."):
            advice = "Remove it, and pass the limit or a policy to GradmeterCallback as clip=."
            if self._has_own_clip:
                raise ValueError(f"{hook} and clip= would clip twice. {advice}")
            warnings.warn(
                f"{hook} runs before gradmeter measures, so gradients that it clips are reported as raw. "
                + advice,
                stacklevel=2,
            )
            return None
        limit = trainer.gradient_clip_val or 0
        self._undo.enter_context(replaced(trainer, "gradient_clip_val", None))
        if limit <= 0:
            return None
        return Value(limit) if trainer.gradient_clip_algorithm == "value" else limit


def _run_folder(trainer: Any, earlier: str | None) -> str:
    """A resumed run gets a new `version_N` from its logger, but its steps go on in the first folder."""
    output = str(trainer.log_dir or trainer.default_root_dir)
    if "://" in output:
        raise ValueError(f"A run folder must be local, and {output} is not. Give GradmeterCallback a log=.")
    root = Path((trainer.loggers and trainer.loggers[0].save_dir) or trainer.default_root_dir).absolute()
    if isinstance(earlier, str) and root.resolve() in Path(earlier).resolve().parents:
        return earlier
    return str(Path(output, FOLDER).absolute())

"""The order of events in Hugging Face's `Trainer`.

It clips before any callback runs, and shows callbacks neither the loss nor the checkpoint's folder. So for
the length of a run a few methods of the one trainer are wrapped, all of them in `_connect`.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._extras import require
from .._patches import wrapped
from .._versions import release, relying_on, require_floor
from ._callback import FOLDER, Metered

require("transformers", "transformers")

from transformers import TrainerCallback  # noqa: E402

_STATE_FILE = "gradmeter.pt"


class GradmeterCallback(Metered, TrainerCallback):
    """Runs a meter in a `Trainer`. It takes the options of `gradmeter.attach`.

    `clip` defaults to `max_grad_norm`, which the trainer then leaves to the meter, and `log` to the folder
    `gradmeter` in `output_dir`. The meter is `self.meter`. With `keep_batches=True` it is given each batch
    to `keep`.
    """

    def __init__(self, **options: Any) -> None:
        require_floor("transformers")
        super().__init__(**options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        require_floor("accelerate")
        self._stop()
        trainer, checkpoint, trial = _running_trainer()
        self._trainer, self._losses = trainer, list[Tensor]()
        self._unkept: list[Any] = []
        """The micro-batch under way, until it has been kept."""
        file = Path(checkpoint, _STATE_FILE) if checkpoint else None
        with relying_on("transformers"):
            folder = Path(trainer._get_output_dir(trial), FOLDER)
        try:
            self._start(
                trainer.model_wrapped,
                trainer.optimizer,
                torch.load(file, weights_only=True) if file and file.is_file() else None,
                state.global_step,
                clip=args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
                log=folder,
            )
            self._connect(trainer)
        except BaseException:
            self._stop()
            raise

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._record_loss()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    @property
    def _steps_in_backward(self) -> bool:
        return self.meter is not None and self.meter._backend.steps_in_backward

    def _connect(self, trainer: Any) -> None:
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer.accelerator, "backward", self._backward),
            (trainer, "training_step", self._training_step),
            (trainer, "compute_loss", self._compute_loss),
            (trainer, "log", self._log),
            (trainer, "_save_optimizer_and_scheduler", self._save),
        ]
        if release("transformers") >= (5, 3):
            wrappers += [
                (trainer, "_clip_grad_norm", self._leave_gradients),
                (trainer, "_get_grad_norm", self._unscale),
                (trainer, "_run_epoch", self._stop_on_error),
            ]
        else:  # The whole loop is one method, which is already running. These are the calls that it makes.
            if getattr(trainer, "use_apex", False) or hasattr(trainer.optimizer, "clip_master_grads"):
                raise ValueError(
                    "Under Apex, or SageMaker's model parallelism in fp16, this version of the Trainer clips "
                    "where GradmeterCallback can't take over. Use torch's mixed precision."
                )
            wrappers += [
                (trainer.accelerator, "clip_grad_norm_", self._unscale),
                (trainer, "get_batch_samples", self._stop_on_error),
                (trainer, "training_step", self._stop_on_error),
                (trainer.optimizer, "step", self._stop_on_error),
                (trainer, "_maybe_log_save_evaluate", self._stop_on_error),
                (trainer.callback_handler, "call_event", self._stop_on_error),
            ]
        for target, name, wrapper in wrappers:
            self._undo.enter_context(wrapped(target, name, wrapper))

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._unkept = [inputs]
        result = step(model, inputs, *args, **kwargs)
        self._keep_once()
        return result

    def _compute_loss(
        self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """This is what the model trains on. In RL, `training_step` gets only prompts, of several steps."""
        if self._unkept:
            self._unkept = [inputs]
            self._keep_once()
        return compute(model, inputs, *args, **kwargs)

    def _keep_once(self) -> None:
        if self._unkept:
            self._keep(self._unkept.pop())

    def _backward(self, backward: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        self._keep_once()  # A subclass need not call `compute_loss`, and DeepSpeed steps in here.
        self._losses.append(loss.detach().double())
        if self._trainer.accelerator.sync_gradients and self._steps_in_backward:
            self._record_loss()
        return backward(loss, **kwargs)

    def _record_loss(self) -> None:
        if self._losses and self.meter:
            self.meter.record(loss=sum(self._losses))  # The trainer has weighted each by its share.
            self._losses.clear()

    def _leave_gradients(self, *_: Any, **__: Any) -> None:
        pass

    def _unscale(self, *_: Any, **__: Any) -> None:
        """Even with no limit, the trainer's norm multiplies the gradients, which spreads one NaN to all."""
        if not self._steps_in_backward:
            self._trainer.accelerator.unscale_gradients()

    def _log(self, log: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs and (found := self._whole_model_keys()):
            logs = {**logs, "grad_norm": found["grad/norm"]}
            logs.update({key: value for key, value in found.items() if key not in logs})
        return log(logs, *args, **kwargs)

    def _save(self, save: Callable[..., Any], output_dir: str) -> Any:
        result = save(output_dir)
        if self.meter and self._trainer.args.should_save:
            torch.save(self.meter.state_dict(), Path(output_dir, _STATE_FILE))
        return result

    def _stop_on_error(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except BaseException:
            self._stop()
            raise


def _running_trainer() -> tuple[Any, str | None, Any]:
    """The trainer that is calling, the checkpoint that it resumes from, and its search trial."""
    from transformers import Trainer

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        found = frame.f_locals
        if isinstance(found.get("self"), Trainer) and "resume_from_checkpoint" in found:
            return found["self"], found["resume_from_checkpoint"], found.get("trial")
    raise RuntimeError(
        "GradmeterCallback runs in Trainer.train(). In a loop of your own, use gradmeter.attach."
    )

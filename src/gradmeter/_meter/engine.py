"""A DeepSpeed engine as a meter's source: its order of events, its loss scale, and how it skips a step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .._layout import deepspeed
from .._layout.entries import Entry
from .._patches import replaced, wrapped
from .._plan import Plan
from .._plan.step import Owner
from .source import Events, sole_control, unwrapping


class Engine:
    scaler = None

    def __init__(self, engine: Any, optimizers: list[Any], clips: bool) -> None:
        self._engine, self.model = engine, engine.module
        self._inner: Any = getattr(engine, "basic_optimizer", None)
        if self._inner is None:
            raise ValueError("This DeepSpeed engine has no optimizer, so there is no step to measure")
        if not all(self._inner in unwrapping(given) for given in optimizers):
            raise ValueError("A DeepSpeed engine steps its own optimizer: write attach(engine), without one")
        holder = deepspeed.holder_of(engine.optimizer)
        if holder is None or (what := _unsupported(engine)):
            what = what if holder else type(engine.optimizer).__name__
            raise ValueError(f"gradmeter can't measure a DeepSpeed engine that uses {what}")
        if clips and engine.gradient_clipping() > 0:
            raise ValueError(
                f"DeepSpeed clips to {engine.gradient_clipping():g} itself, so clip= would clip twice. Set "
                '"gradient_clipping": 0 in its config (the default is not 0), or leave clip= out.'
            )
        self._holder, self._undo = holder, ExitStack()

    def entries(self) -> list[Entry]:
        return list(self._holder.entries(self.model))

    def owners(self, plan: Plan) -> list[Owner | None]:
        # Copies, because the engine's scheduler moves the learning rate before the step closes.
        owners = [Owner(self._inner, dict(group)) for group in self._inner.param_groups]
        slots = (getattr(entry, "slot", None) for entry in plan.entries)
        return [owners[slot.group] if slot else None for slot in slots]

    def scales(self, plan: Plan, owners: list[Owner | None]) -> Tensor | None:
        engine = self._engine
        # A wrapper drops a step that is not finite even with no loss scale, as if it had one of 1.
        if not (deepspeed.is_wrapper(engine.optimizer) or engine.torch_autocast_enabled()):
            return None
        # The engine has several scalers. Scaling a 1 shows which, if any, its `backward` has applied.
        expected = engine._manual_backward_expected
        with torch.enable_grad():
            scale = engine.scale(plan.upload(1.0).requires_grad_().clone()).detach()
        engine._manual_backward_expected = expected
        return scale.double().expand(len(owners))

    def learning_rates(self) -> list[Tensor | float | None]:
        return [group.get("lr") for group in self._inner.param_groups]

    def connect(self, events: Events) -> None:
        if events.changes_gradients:
            self._undo.enter_context(sole_control([self._engine], "engine"))
        self._events = events
        # `step()` calls this at accumulation boundaries alone, with the gradients reduced and not clipped.
        self._undo.enter_context(wrapped(self._engine, "_take_model_step", self._step))

    def disconnect(self) -> None:
        self._undo.close()

    def _step(self, take_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        engine, events = self._engine, self._events
        try:
            skip = events.open()
        finally:
            self._holder.release()
        norm = events.norm()
        assert norm is not None
        with ExitStack() as stack:
            if skip is not None and bool(skip):  # A host read. DeepSpeed makes its own for overflows.
                stack.enter_context(_as_overflow(engine.optimizer, is_real=not norm.isfinite()))
            take_step(*args, **kwargs)
        if events.changes_gradients and (own := engine.get_global_grad_norm()) is not None:
            # The engine's own was taken after the meter had clipped.
            engine._global_grad_norm = norm if isinstance(own, Tensor) else norm.item()
        events.close()


@contextmanager
def clip_turned_off(engine: Any) -> Iterator[None]:
    """For trainers, which copy their own limit into the engine's config."""
    with replaced(engine._config, "gradient_clipping", 0.0), replaced(engine.optimizer, "clip_grad", 0.0):
        yield


@contextmanager
def _as_overflow(wrapper: Any, is_real: bool) -> Iterator[None]:
    """Sends the wrapper's next step down its path for overflows, which only drops the gradients."""

    def overflow(*_: Any, **__: Any) -> bool:
        wrapper.overflow = True
        return True

    changes: dict[str, Any]
    if hasattr(wrapper, "_overflow_check_and_loss_scale_update"):  # Stage 3.
        changes = {"_overflow_check_and_loss_scale_update": overflow}
    elif hasattr(wrapper, "check_grad_overflow"):  # Stages 1 and 2.
        changes = {"check_grad_overflow": True, "check_overflow": overflow}
    elif deepspeed.is_wrapper(wrapper):
        changes = {"step": getattr(wrapper, "_skip_invalid_grad_norm", overflow)}
    else:
        changes = {"step": overflow, "overflow": True}
    if not is_real:
        changes["_update_scale"] = lambda _: None
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(replaced(wrapper, name, value))
        yield


def _unsupported(engine: Any) -> str | None:
    is_zero = engine.zero_optimization()
    found = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "expert parallelism": engine.has_moe_layers,
        "optimizer offload to NVMe": getattr(engine.optimizer, "swap_optimizer", False),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "its own Muon under ZeRO, which overwrites gradients with updates": is_zero
        and any(group.get("use_muon") for group in engine.basic_optimizer.param_groups),
    }
    return next((what for what, is_used in found.items() if is_used), None)

"""A DeepSpeed engine's order of events, its loss scale, and how it skips a step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels import move
from ..._layout.params import LocalParam, chunks_of
from ..._patches import replaced, wrapped
from ..._table import OptimizerGroup, ParamTable
from ..base import Backend, Events, Request, as_list, sole_control, watching_zero_grad
from ..optimizers.wrappers import unwrap
from . import partitions

_NEEDS_ENGINE = (
    "DeepSpeed holds the gradients of these parameters, so they can't be read from the parameters. Call "
    "gradmeter.attach(engine) on what deepspeed.initialize returned, and use its clip= and meter.grad_norm."
)


class DeepSpeed(Backend):
    """An engine that `deepspeed.initialize` returned, measured inside `engine.step()`."""

    hides_workers = "a DeepSpeed engine"
    steps_in_backward = True

    @classmethod
    def accepts(cls, model: Any, optimizer: Any) -> bool:
        if partitions.is_engine(model):
            return True
        in_chunks = any(partitions.is_engine(chunk) for _, chunk in chunks_of(model))
        if in_chunks or any(map(partitions.is_wrapper, as_list(optimizer))):
            raise TypeError(_NEEDS_ENGINE)
        return False

    @classmethod
    def refuse_bare(cls, parameters: Iterable[Tensor]) -> None:
        # ZeRO leaves no gradient on its parameters.
        if any("ds_tensor" in vars(x) or "_hp_mapping" in vars(x) for x in parameters):
            raise TypeError(_NEEDS_ENGINE)

    @classmethod
    @contextmanager
    def handing_over_clip(cls, model: Any) -> Iterator[float | None]:
        limit = model.gradient_clipping() or None
        with replaced(model._config, "gradient_clipping", 0.0), replaced(model.optimizer, "clip_grad", 0.0):
            yield limit

    def __init__(self, engine: Any, optimizer: Any, request: Request) -> None:
        for name, given in (("pipeline", request.pipeline), ("scaler", request.scaler)):
            if given is not None:
                raise ValueError(f"{name}= can't be used with a DeepSpeed engine: leave it out")
        self._engine, self.model = engine, engine.module
        self._inner: Any = getattr(engine, "basic_optimizer", None)
        if self._inner is None:
            raise ValueError("This DeepSpeed engine has no optimizer, so there is no step to measure")
        if optimizer is not None and unwrap(optimizer).optimizers != unwrap(self._inner).optimizers:
            raise ValueError("A DeepSpeed engine steps its own optimizer: write attach(engine), without one")
        found = partitions.partitions_of(engine.optimizer)
        if found is None or (what := _unsupported(engine)):
            what = what if found else type(engine.optimizer).__name__
            raise ValueError(f"gradmeter can't measure a DeepSpeed engine that uses {what}")
        if request.clips and engine.gradient_clipping() > 0:
            raise ValueError(
                f"DeepSpeed clips to {engine.gradient_clipping():g} itself, so clip= would clip twice. Set "
                '"gradient_clipping": 0 in its config (the default is not 0), or leave clip= out.'
            )
        self._partitions, self._request = found, request

    def params(self) -> list[LocalParam]:
        return list(self._partitions.params(self.model))

    def groups(self, table: ParamTable) -> list[OptimizerGroup | None]:
        # Copies, because the engine's scheduler moves the learning rate before the step is over.
        groups = [OptimizerGroup(self._inner, dict(group)) for group in self._inner.param_groups]
        slots = (getattr(param, "slot", None) for param in table.params)
        return [groups[slot.group] if slot else None for slot in slots]

    def loss_scales(self, table: ParamTable, groups: list[OptimizerGroup | None]) -> Tensor | None:
        engine = self._engine
        # A wrapper drops a step that is not finite even with no loss scale, as if it had one of 1.
        if not (partitions.is_wrapper(engine.optimizer) or engine.torch_autocast_enabled()):
            return None
        # The engine has several scalers. Scaling a 1 shows which, if any, its `backward` has applied.
        # It is on the engine's device, since torch's scaler copies its scale to any other without waiting.
        one = torch.ones((), dtype=torch.float64, device=engine.device, requires_grad=True)
        with torch.enable_grad(), _flag_kept(engine, "_manual_backward_expected"):
            scale = engine.scale(one.clone()).detach()
        return move(scale, table.device).double().expand(len(groups))

    def learning_rates(self) -> list[Tensor | float | None]:
        return [group.get("lr") for group in self._inner.param_groups]

    @contextmanager
    def connected(self, events: Events) -> Iterator[None]:
        with ExitStack() as stack:
            if self._request.changes_gradients:
                stack.enter_context(sole_control([self._engine], "engine"))
            stack.enter_context(watching_zero_grad([self._engine, self._engine.optimizer], events))
            # `step()` calls this at accumulation boundaries alone, with gradients reduced and not clipped.
            stack.enter_context(wrapped(self._engine, "_take_model_step", partial(self._step, events)))
            yield

    def _step(self, events: Events, take_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        engine = self._engine
        try:
            skip = events.before_update()
        finally:
            self._partitions.release()
        norm = events.grad_norm
        assert norm is not None
        with ExitStack() as stack:
            if skip is not None and bool(skip):  # A host read. DeepSpeed makes its own for overflows.
                stack.enter_context(_as_overflow(engine.optimizer, is_real=not norm.isfinite()))
            take_step(*args, **kwargs)
        if self._request.changes_gradients and (own := engine.get_global_grad_norm()) is not None:
            # The engine's own was taken after the meter had clipped.
            engine._global_grad_norm = norm if isinstance(own, Tensor) else norm.item()
        events.after_update()


@contextmanager
def _flag_kept(engine: Any, name: str) -> Iterator[None]:
    before = getattr(engine, name)
    try:
        yield
    finally:
        setattr(engine, name, before)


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
    elif partitions.is_wrapper(wrapper):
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

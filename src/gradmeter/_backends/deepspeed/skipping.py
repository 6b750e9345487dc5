"""How to make a DeepSpeed engine drop a step: by its own path for overflows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..._patches import replaced, wrapped
from ..._versions import release
from .partitions import is_wrapper


@contextmanager
def as_overflow(engine: Any, is_real: bool) -> Iterator[None]:
    """A step in this block only drops the gradients. The loss scale falls only if the overflow `is_real`."""
    wrapper = engine.optimizer

    def overflow(*_: Any, **__: Any) -> bool:
        wrapper.overflow = True
        return True

    def check(method: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        overflow()  # Some versions act on the flag within this method, and others clear it there.
        method(*args, **kwargs)
        return overflow()

    def drop(*_: Any, **__: Any) -> bool:
        wrapper.zero_grad()
        if is_wrapper(wrapper) and engine.fp16_enabled():
            wrapper._update_scale(True)
        return overflow()

    with ExitStack() as stack:
        # Left set, the flag would drop every later step, unless the wrapper works it out anew for each.
        if not (is_wrapper(wrapper) and (engine.fp16_enabled() or release("deepspeed") >= (0, 20))):
            stack.enter_context(replaced(wrapper, "overflow", True))
        if not is_real:
            stack.enter_context(replaced(wrapper, "_update_scale", lambda _: None))
        if type(wrapper).__name__ == "DeepSpeedZeroOptimizer":  # Stages 1 and 2.
            stack.enter_context(replaced(wrapper, "check_grad_overflow", True))
            stack.enter_context(wrapped(wrapper, "check_overflow", overflow))
        elif engine.zero_optimization_stage() == 3:
            stack.enter_context(wrapped(wrapper, "_overflow_check_and_loss_scale_update", check))
        else:
            stack.enter_context(replaced(wrapper, "step", drop))
        yield

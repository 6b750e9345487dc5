"""Where in a backward pass a hook is running, through the autograd engine's private functions."""

from collections.abc import Callable

import torch


def current_task() -> int:
    """A number for this call of `backward` or `autograd.grad`."""
    return torch._C._current_graph_task_id()


def after_task(callback: Callable[[], None]) -> None:
    """Calls `callback` at the end of the current task, after DDP and FSDP have finished reducing."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def is_within_task() -> bool:
    """From a callback of `after_task`: whether a node of another task is waiting for the one that ended."""
    return torch._C._current_autograd_node() is not None


def is_only_returning_gradients() -> bool:
    """From a parameter's hook: whether this is `autograd.grad`, which leaves `.grad` alone."""
    try:
        torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # torch refuses this question about a leaf in just that case.
        return True
    return False

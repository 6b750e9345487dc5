"""What kind of forward pass a module's hook is running in, through torch's private state."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import NamedTuple

import torch
from torch import nn
from torch.utils import _python_dispatch

from .autograd import current_task


class Callers(NamedTuple):
    """What has called the model. Neither `torch.compile` nor a pipeline tells a hook, so the stack must."""

    is_compiled: bool = False
    is_dry_run: bool = False
    """A pipeline stage is finding its shapes, on made-up input."""
    divisor: int = 1
    """What a pipeline schedule will divide the gradients by after backward."""


def callers() -> Callers:
    found, frame = Callers(), inspect.currentframe()
    while frame := frame.f_back if frame else None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "torch._dynamo.eval_frame" and _is_compile_wrapper(frame.f_code):
            found = found._replace(is_compiled=True)
        elif module == "torch.distributed.pipelining.stage" and function.endswith("_inference"):
            found = found._replace(is_dry_run=True)
        elif module == "torch.distributed.pipelining.schedules" and function == "step":
            schedule = frame.f_locals["self"]
            found = found._replace(divisor=schedule._n_microbatches if schedule.scale_grads else 1)
    return found


def _is_compile_wrapper(code: CodeType) -> bool:
    # In torch 2.7 it shares its name with the wrapper of `torch.compiler.disable`, which has no callback.
    return code.co_name == "compile_wrapper" or (code.co_name == "_fn" and "callback" in code.co_freevars)


def is_compiled(module: nn.Module) -> bool:
    """Whether it came from `torch.compile`, or it or its `forward` was compiled in place."""
    forward = module.forward
    is_wrapped = hasattr(forward, "_torchdynamo_orig_callable")
    return module._compiled_call_impl is not None or (
        is_wrapped and not getattr(forward, "_torchdynamo_disable", False)
    )


def is_in_backward() -> bool:
    """A forward pass that runs then is a checkpoint's recomputation."""
    return current_task() != -1


def is_in_function() -> bool:
    """Whether gradients are off because this is a `Function`'s `forward`, as in a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@contextmanager
def unobserved(device: torch.device) -> Iterator[None]:
    """Hides operators from autograd, autocast and selective checkpointing, which replays them by number."""
    with ExitStack() as stack:
        while type(_python_dispatch._get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint":
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield

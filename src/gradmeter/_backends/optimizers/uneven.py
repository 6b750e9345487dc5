"""DDP's `join()`, in which ranks that have run out of data stand in for DDP's collectives and no others."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..._patches import replaced, wrapped

_MESSAGE = (
    "A rank has run out of data inside join() while others go on, and it can't take part in gradmeter's "
    "all-reduce. Give every rank the same number of batches, as DistributedSampler does. Or close the meter "
    "and call gradmeter.clip_grad_norm_, which needs no collective under DDP."
)


@contextmanager
def refusing_uneven_inputs(model: DistributedDataParallel) -> Iterator[None]:
    """Raises on every rank at the first forward pass that one of them misses. Even data goes through."""
    with ExitStack() as stack:
        is_counting = False

        def join_hook(make: Callable[..., Any], **options: Any) -> Any:
            nonlocal is_counting
            if not is_counting:
                is_counting = True
                stack.enter_context(model.register_forward_pre_hook(_count_ranks))
            hook = make(**options)
            # `Join` calls this on ranks that have left the loop, after it has answered `_count_ranks`.
            stack.enter_context(replaced(hook, "main_hook", _refuse))
            return hook

        stack.enter_context(wrapped(model, "join_hook", join_hook))
        yield


def _count_ranks(model: Any, inputs: Any) -> None:
    config = model._join_config
    if config.enable and not config.throw_on_early_termination:
        active = torch.ones(1, device=model.join_device)
        dist.all_reduce(active, group=model.join_process_group)
        if active.item() < dist.get_world_size(model.join_process_group):  # A host read, as `Join` makes.
            _refuse()


def _refuse() -> None:
    raise RuntimeError(_MESSAGE)

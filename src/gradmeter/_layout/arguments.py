"""Turns what the plain functions are given into tensors and their shardings."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import dtensor, fsdp1, fsdp2, megatron
from .params import FSDP1_NEEDS_MODULE, find_params
from .sharding import PLAIN, Sharding, make_sharding, sharding_of

Parameters = nn.Module | Tensor | Iterable[nn.Module | Tensor]


class Found(NamedTuple):
    """Each parameter once, with its sharding; and what Megatron's modules say of those within them."""

    parameters: list[Tensor]
    shardings: list[Sharding]
    layout: megatron.Layout


def find_parameters(given: Parameters) -> Found:
    """A flat parameter stays whole: its padding has no gradient."""
    tensors = items = _items(given, "parameters")
    known: dict[int, Sharding] = {}
    modules: list[nn.Module] = []
    if not all(issubclass(kind, Tensor) for kind in set(map(type, items))):
        tensors, modules = [], [item for item in items if isinstance(item, nn.Module)]
        for item in items:
            tensors += _of_module(item, known) if isinstance(item, nn.Module) else [_tensor(item)]
    if resting := fsdp2.resting_parameters():
        tensors = [resting.get(id(tensor), tensor) for tensor in tensors]
    if len(set(map(id, tensors))) < len(tensors):
        tensors = list({id(tensor): tensor for tensor in tensors}.values())
    if tensors and all(map(_looks_like_a_gradient, tensors)):
        raise TypeError(
            "These tensors have no gradients and can't get any, so they look like gradients themselves. "
            "Pass the parameters, or use gradmeter.get_total_norm for the norm of tensors."
        )
    try:  # Only a module tells how its flattened parameters are spread.
        shardings = [known[id(x)] if fsdp1.is_flattened(x) else sharding_of(x) for x in tensors]
    except KeyError:
        raise TypeError(FSDP1_NEEDS_MODULE) from None
    layout = megatron.layout_of(modules, tensors)
    if places := layout.places:
        shardings = [places[id(x)].sharding(x) if id(x) in places else y for x, y in zip(tensors, shardings)]
    return Found(tensors, shardings, layout)


def find_tensors(given: Tensor | Iterable[Tensor]) -> tuple[list[Tensor], list[Sharding]]:
    """Bare tensors with their shardings, without marks."""
    items = _items(given, "tensors")
    are_plain = set(map(type, items)) == {Tensor}  # Then they need no more Python calls each.
    tensors = items if are_plain else [_tensor(item) for item in items if item is not None]
    if any(map(fsdp1.is_flattened, tensors)):
        raise TypeError(FSDP1_NEEDS_MODULE)
    if are_plain:
        return tensors, [PLAIN] * len(tensors)
    shardings, last = [], PLAIN
    for spec in (dtensor.spec_of(x) if isinstance(x, DTensor) else None for x in tensors):
        # Gradients are new at each step, so a note on one would not last. But neighbours lie alike.
        if spec and not (spec.mesh is last.mesh and spec.placements == last.placements):
            last = make_sharding(spec)
        shardings.append(last if spec else PLAIN)
    return tensors, shardings


def _items(given: Any, argument: str) -> list[Any]:
    if isinstance(given, Tensor | nn.Module):
        return [given]
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a module, a tensor or an iterable, not {type(given).__name__}")
    return list(given.values() if isinstance(given, Mapping) else given)


def _tensor(item: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item
    hints = {
        tuple: " Use parameters(), not named_parameters().",
        dict: " Pass the model, not an optimizer's parameter groups.",
        type(None): " Pass the parameters, not their gradients.",
    }
    raise TypeError(f"Expected tensors, but found a {type(item).__name__}.{hints.get(type(item), '')}")


def _of_module(module: nn.Module, known: dict[int, Sharding]) -> list[Tensor]:
    modules = list(module.modules())
    if not fsdp1.handles(modules):
        return [found for part in modules for found in part._parameters.values() if found is not None]
    params = find_params(module)
    known.update((id(param.parameter), param.sharding) for param in params)
    return [param.parameter for param in params]


def _looks_like_a_gradient(tensor: Tensor) -> bool:
    if not tensor.is_leaf:
        return not tensor.retains_grad
    return not (tensor.requires_grad or isinstance(tensor, nn.Parameter)) and tensor.grad is None

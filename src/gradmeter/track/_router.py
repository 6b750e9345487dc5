"""How evenly a mixture of experts spreads its tokens."""

import json
import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks
from .._format.keys import Globs
from .._kernels import move, upload
from .._layout import passes
from .._plugins.views import GradientsView
from ._forward.tracker import ForwardTracker, local_values, tensors_in
from ._views import ReportView, TrackerSetup

_ROUTER_CLASS = re.compile(r"(Router|Gating|Gate)$")
_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts", "n_experts", "out_features")
_TOP_KS = ("top_k", "topk", "num_experts_per_tok")
_HOW = "Name its module with match=, and give top_k= if it returns only scores."


class Router(ForwardTracker):
    """`router/max_load`, `router/idle` and `router/entropy`, from the tokens that each expert gets.

    Args:
        match: Globs on the names of the routers; by default, those of Transformers and torchtitan. A router
            returns the chosen experts' numbers, or a score for each expert.
        top_k: How many experts a token goes to, for a router that returns only scores and has no `top_k`.
    """

    def __init__(self, every: int = 10, match: Globs | None = None, top_k: int | None = None) -> None:
        super().__init__(every, match=match)
        self._top_k = None if top_k is None else _checks.count(top_k, "top_k")

    def setup(self, setup: TrackerSetup) -> None:
        super().setup(setup)
        known = setup.all_names(name for name in self._modules if self._is_router(name))
        outermost = [name for name in known if name.rpartition(".")[0] not in known]
        names = self._chosen(setup.all_names(filter(None, self._modules)), outermost)
        own = (json.dumps([name, self._experts_of(name, setup)]) for name in names if name in self._modules)
        counts = dict(map(json.loads, setup.all_names(own)))
        for name in names:
            if not counts[name]:
                raise ValueError(f"Router can't tell how many experts {name} has. Set num_experts on it.")
            if (self._top_k or 0) > counts[name]:
                raise ValueError(f"top_k={self._top_k}, but {name} has only {counts[name]} experts")
        if not names:
            if not self._is_automatic or any("experts" in name for name in setup.names):
                self._say_once("none", f"Router found no router that it knows, and measures nothing. {_HOW}")
            return
        self._names, self._counts = names, [counts[name] for name in names]
        self._experts = upload(self._counts, self._device)
        for key, reduction in (("router/max_load", "max"), ("router/idle", "max"), ("router/entropy", "min")):
            setup.declare(key, "module", reduction, names)

    def report(self, step: ReportView) -> None:
        if self._names:
            # Ranks that route the same tokens multiply every count alike, which changes none of these.
            tokens = self._merged.value
            shares = tokens / tokens.sum(1, keepdim=True)
            keep = tokens.sum(1) > 0
            step.log("router/max_load", shares.amax(1) * self._experts, keep=keep)
            step.log("router/idle", self._experts - (tokens > 0).sum(1), keep=keep)
            step.log("router/entropy", torch.special.entr(shares).sum(1), keep=keep)

    def _start(self, hooks: ExitStack) -> None:
        self._tokens, self._has_run = self._zeros(len(self._names), max(self._counts)), False
        for row, module in self._held():
            self._after(module, partial(self._see, row))

    def _see(self, row: int, _: nn.Module, inputs: Any, output: Any) -> None:
        if not self._is_counted():
            return
        self._has_run, tensors = True, tensors_in(output)
        with passes.unobserved(tensors[0].device if tensors else self._device):
            if (chosen := self._choices(row, tensors)) is None:
                name = self._names[row]
                self._say_once("output", f"Router can't read the chosen experts off {name}'s output. {_HOW}")
                return
            chosen, count = chosen.flatten().long(), self._counts[row]
            # `bincount` would wait for a GPU. A number that is no expert's marks a token that was dropped.
            is_routed = ((chosen >= 0) & (chosen < count)).long()
            tokens = chosen.new_zeros(count).scatter_add_(0, chosen.clamp(0, count - 1), is_routed)
            self._tokens[row, :count] += move(tokens, self._device)

    def _choices(self, row: int, tensors: list[Tensor]) -> Tensor | None:
        """The router's own choice if it returns that, since a bias or a group limit may overrule scores."""
        count, top_k = self._counts[row], self._top_k or self._top_k_of(self._names[row])
        scores = [x for x in tensors if x.is_floating_point() and x.ndim > 1 and x.shape[-1] == count]
        for tensor in (x for x in tensors if x.dtype in (torch.int32, torch.int64) and x.ndim):
            is_for_each_token = tensor.ndim > 1 and tensor.shape[-1] == (
                top_k or min(tensor.shape[-1], count - 1)
            )
            is_top_1 = top_k in (1, None) and any(tensor.shape == x.shape[:-1] for x in scores)
            if is_for_each_token or is_top_1 or len(tensors) == 1:
                return local_values(tensor)
        values = local_values(scores[-1]) if scores else None
        if values is None or top_k is None or values.shape[-1] != count:
            return None
        return values.topk(top_k).indices

    def _ask(self, step: GradientsView) -> None:
        if not (self._has_run or self._is_automatic) and self._held():
            self._say_once("idle", "Router saw none of its routers run with gradients in this step.")
        self._merged = step.reduce.sum(self._tokens, over="ranks")

    def _is_router(self, name: str) -> bool:
        module, (parent, _, leaf) = self._modules[name], name.rpartition(".")
        if _ROUTER_CLASS.search(type(module).__name__) and _number(module, _EXPERT_COUNTS):
            return True
        is_beside_experts = leaf in ("gate", "router") and hasattr(self._modules.get(parent), "experts")
        return is_beside_experts and bool(self._top_k or self._top_k_of(name))

    def _top_k_of(self, name: str) -> int | None:
        return _number(self._modules[name], _TOP_KS) or _number(
            self._modules.get(name.rpartition(".")[0]), _TOP_KS
        )

    def _experts_of(self, name: str, setup: TrackerSetup) -> int | None:
        module = self._modules[name]
        linear = [own.out_features for own in module.modules() if isinstance(own, nn.Linear)]
        parent = self._modules.get(name.rpartition(".")[0])
        weight = dict(zip(setup.names, setup.shapes)).get(f"{name}.weight", ())
        found = (_number(module, _EXPERT_COUNTS), _number(parent, _EXPERT_COUNTS), *linear[-1:], *weight[:1])
        return next(filter(None, found), None)


def _number(module: nn.Module | None, names: tuple[str, ...]) -> int | None:
    return next((x for name in names if type(x := getattr(module, name, None)) is int), None)

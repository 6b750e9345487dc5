"""Sees the calls that compute attention, and passes each on unchanged."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._higher_order_ops.flex_attention import flex_attention as flex_operator
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from ..._layout import dtensor
from ..._patches import replaced, wrapped
from ..._versions import release
from . import logits
from .logits import Logits
from .tracker import local_values

_PRODUCTS = (
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    torch.bmm,
    Tensor.bmm,
    torch.baddbmm,
    torch.einsum,
)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


class Unreadable(Exception):
    """This rank's tensors are not enough to rebuild the logits. Its text says why."""


class AttentionCalls(TorchFunctionMode):
    """While it is entered, `see` gets a function that makes the logits of each call."""

    def __init__(self, see: Callable[[Callable[[], Logits]], None]) -> None:
        super().__init__()
        self._see = see
        self._is_paused = False
        self._product_size: int | None = None
        self._fused_heads = 1
        self._flex_call: tuple[Any, ...] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is flex_operator:
            # This much can be traced, and adds nothing to the graph of a compiled `flex_attention`.
            self._flex_call = args[0], args[1], args[3], args[4][-1], args[5], *args[7:]
        if torch.compiler.is_compiling() or function is flex_operator or self._is_paused:
            return function(*args, **kwargs)
        self.finish_call()
        if function is F.multi_head_attention_forward:
            return self._look_inside(function, types, args, kwargs)
        result = function(*args, **kwargs)
        if function is F.scaled_dot_product_attention:
            self._report(partial(_sdpa, *args, **kwargs))
        elif function in _PRODUCTS and _is_batched(args):
            self._product_size = result.numel()
        elif function in _SOFTMAXES and args and args[0].numel() == self._product_size and result.ndim >= 3:
            self._product_size = None
            if (args[1] if len(args) > 1 else kwargs.get("dim")) in (-1, result.ndim - 1):
                self._report(lambda: logits.of_softmax(_local(args[0]), self._fused_heads))
        return result

    def finish_call(self) -> None:
        """Measures a call of FlexAttention, now that it has left its graph."""
        if (call := self._flex_call) is not None:
            self._flex_call = None
            self._report(partial(_flex, *call))

    def watching_transformers(self) -> AbstractContextManager[None]:
        """Its back ends other than `sdpa` and `eager` call kernels that torch does not see."""
        library = sys.modules.get("transformers.modeling_utils")
        back_ends = getattr(library, "ALL_ATTENTION_FUNCTIONS", None)
        if back_ends is None:
            return nullcontext()
        if hasattr(back_ends, "get_interface"):
            return wrapped(back_ends, "get_interface", self._get_back_end)
        # Earlier versions index the registry, which looks in this table of its own first.
        watched = {name: self._get_back_end(back_ends.get, name) for name in back_ends}
        return replaced(back_ends, "_local_mapping", watched)

    def _get_back_end(self, get: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        back_end = get(name, *args, **kwargs)
        if torch.compiler.is_compiling() or name in ("sdpa", "flex_attention"):
            return back_end
        return partial(self._call_back_end, back_end, name in ("eager", None))

    def _call_back_end(
        self, back_end: Callable[..., Any], is_eager: bool, module: nn.Module, *args: Any, **options: Any
    ) -> Any:
        # With sinks, an eager back end shifts the logits before its softmax.
        if torch.compiler.is_compiling() or self._is_paused or (is_eager and options.get("s_aux") is None):
            return back_end(module, *args, **options)
        given = dict(zip(("query", "key", "value", "attention_mask"), args)) | options
        # Before Transformers 5, FlashAttention goes by the module, whatever it is told.
        is_padded = getattr(given.get("attention_mask"), "ndim", 0) == 2
        if given.get("is_causal") is None or (is_padded and release("transformers") < (5, 0)):
            given["is_causal"] = not is_eager and getattr(module, "is_causal", True)
        self._report(partial(_transformers, given))
        self._is_paused = True
        try:
            return back_end(module, *args, **options)
        finally:
            self._is_paused, self._flex_call = False, None

    def _look_inside(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`nn.MultiheadAttention` is one call to a mode, unless it asks to see that call's parts."""
        self._fused_heads = args[4]
        try:
            with self:
                return _redispatch(function, types, args, kwargs)
        finally:
            self._fused_heads = 1

    def _report(self, make: Callable[[], Logits]) -> None:
        self._is_paused = True
        try:
            self._see(make)
        finally:
            self._is_paused = False


def _redispatch(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs the body of one of torch's Python functions, which would otherwise call the mode again."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)(*args, **kwargs)


def _is_batched(args: Any) -> bool:
    """Whether two activations are multiplied, and not an activation and a weight."""
    operands = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args
    return sum(isinstance(x, Tensor) and x.ndim >= 3 for x in operands) >= 2


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Logits:
    if type(attn_mask).__name__ == "CausalBias":
        options = {"scaling": scale, "is_causal": True}
        if attn_mask.variant.name == "LOWER_RIGHT":  # type: ignore[union-attr]
            return logits.of_transformers(_local(query), _local(key), None, options)
        attn_mask, is_causal = None, True
    mask = None if attn_mask is None else _local(attn_mask)
    return logits.of_sdpa(_local(query), _local(key), mask, is_causal, scale)


def _flex(
    query: Tensor,
    key: Tensor,
    score_mod: Any,
    mask_mod: Any,
    scale: float,
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> Logits:
    """Where the two functions have been traced, the tensors that they had captured come as arguments."""
    return logits.of_flex(
        _local(query),
        _local(key),
        lambda *indices: score_mod(*indices, *score_buffers),
        lambda *indices: mask_mod(*indices, *mask_buffers),
        scale,
    )


def _transformers(given: Mapping[str, Any]) -> Logits:
    query, key, mask = _local(given["query"]), _local(given["key"]), given.get("attention_mask")
    if hasattr(mask, "mask_mod"):
        return logits.of_flex(query, key, None, given["attention_mask"].mask_mod, given.get("scaling"))
    if query.ndim != 4 or not (mask is None or getattr(mask, "ndim", 0) in (2, 4)):
        raise Unreadable("its back end takes tensors of an unknown form")
    return logits.of_transformers(query, key, mask, given)


def _local(tensor: Tensor) -> Tensor:
    dims = [dtensor.shard_dim(way) for way in tensor.placements] if isinstance(tensor, DTensor) else []
    if any(dim is not None and dim % tensor.ndim >= tensor.ndim - 2 for dim in dims):
        raise Unreadable("its sequence is spread over ranks")
    if tensor.is_nested or (values := local_values(tensor)) is None:
        raise Unreadable("its input is a nested tensor or a Partial DTensor")
    return values

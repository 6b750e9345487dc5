"""How many launches CUDA makes for an operator, as read from the source of torch 2.13 built for CUDA 13."""

import math

import torch

# MultiTensorApply.cuh. A build for CUDA 12 or ROCm fits a seventh as many tensors and chunks in a launch.
_TENSORS_BY_DEPTH, _CHUNKS, _CHUNK = {1: 770, 2: 448, 3: 336}, 2240, 65_536
_CLEANED_UP = 400  # ForeachReduceOp.cu
_CONCATENATED = 128  # Shape.cu

_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_local_scalar_dense"}
_FREE |= {"_unsafe_view", "lift_fresh", "unsafe_split", "squeeze_", "unsqueeze_"}


def launches(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    if operator.is_view or name in _FREE:
        return 0
    if name in ("_foreach_norm", "_foreach_max"):  # Zeroing, the reduction, and merging its chunks.
        is_fused = _are_dense(args[0]) and (len(args) == 1 or args[1] in (1, 2, math.inf))
        return (
            1 + _fused(args[0], 1) + math.ceil(len(args[0]) / _CLEANED_UP) if is_fused else 2 * len(args[0])
        )
    if name.startswith(("_foreach", "_fused", "_amp_foreach")):
        return _foreach(name, *args[:2])
    if name in ("cat", "stack"):
        is_batched = len({tensor.dtype for tensor in args[0]}) == 1
        return math.ceil(len(args[0]) / _CONCATENATED) if is_batched else len(args[0])
    if name == "count_nonzero":
        return 3
    return 1 + makes_wide_copy(operator, args, kwargs)


def makes_wide_copy(operator, args, kwargs):
    """Whether it is a reduction that first copies its input to the dtype that it adds in."""
    name = operator.overloadpacket.__name__
    if name in ("sum", "mean", "linalg_vector_norm"):
        return args[0].dtype == torch.bool or kwargs.get("dtype") not in (None, args[0].dtype)
    return name == "count_nonzero"


def _foreach(name, tensors, other=None):
    is_fused, depth = _are_dense(tensors), 1 if name.endswith("_") else 2
    if isinstance(other, torch.Tensor) and not name.startswith("_amp"):
        is_fused &= other.dtype == tensors[0].dtype
    elif isinstance(other, list | tuple) and isinstance(other[0], torch.Tensor):
        depth += 1
        is_fused &= _are_dense(other) and all(a.shape == b.shape for a, b in zip(tensors, other))
        is_fused &= name == "_foreach_copy_" or other[0].dtype == tensors[0].dtype
    return _fused(tensors, depth) if is_fused else len(tensors)


def _fused(tensors, depth):
    chunks = sum(math.ceil(tensor.numel() / _CHUNK) for tensor in tensors)
    return max(math.ceil(len(tensors) / _TENSORS_BY_DEPTH[depth]), math.ceil(chunks / _CHUNKS))


def _are_dense(tensors):
    return len({tensor.dtype for tensor in tensors}) == 1 and all(
        tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor) for tensor in tensors
    )

"""The plain functions' work on real tensors: kernels, marks and pipelines."""

import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .._backends import refuse_bare
from .._collectives import sum_over, table_device
from .._kernels import TensorBatch, constant
from .._layout import dtensor
from .._layout.arguments import Parameters, find_parameters, find_tensors
from .._layout.axis import Axis, Group, as_axis
from .._layout.foreign import refuse_unknown_shards
from .._layout.gradients import GradientShards, gradient_of
from .._layout.sharding import Sharding
from .._reduce.total_norm import TotalNorm
from .._warnings import warn


def result_dtype(tensors: Iterable[Any]) -> torch.dtype:
    is_narrow = {tensor.dtype for tensor in tensors}.isdisjoint((torch.float64, torch.complex128))
    return torch.float32 if is_narrow else torch.float64


class Given:
    """The tensors that a plain function is to measure or change, with their layout."""

    def __init__(
        self,
        tensors: list[Tensor | None],
        parameters: list[Tensor],
        shardings: list[Sharding],
        pipeline: Axis | None,
        are_gradients: bool,
    ) -> None:
        self._tensors, self._parameters, self._shardings = tensors, parameters, shardings
        self._pipeline, self._are_gradients = pipeline, are_gradients
        self._device = self._result_device()
        self._measured: TensorBatch | None = None

    @classmethod
    def gradients(cls, given: Parameters, pipeline: Group | None = None, to_clip: bool = False) -> "Given":
        parameters, shardings, layout = find_parameters(given)
        stages = layout.pipeline if pipeline is None else as_axis(pipeline, "pipeline")
        _warn_if_empty(parameters, given, stages)
        gradients = [parameter.grad for parameter in parameters]
        if type(None) in set(map(type, gradients)):
            refuse_bare(parameters)
            gradients = list(map(gradient_of, parameters))
            # A stage can't know about the others without waiting for them.
            if to_clip and stages is None and all(gradient is None for gradient in gradients):
                warn(
                    "No parameter has a gradient, so the norm is 0 and nothing is clipped. Clip after "
                    "backward() and before zero_grad()."
                )
        unplaced = parameters
        if places := layout.places:
            unplaced = [parameter for parameter in parameters if id(parameter) not in places]
            gradients = [
                places[id(parameter)].cut(own) if own is not None and id(parameter) in places else own
                for parameter, own in zip(parameters, gradients)
            ]
        refuse_unknown_shards(unplaced, stages)
        return cls(gradients, parameters, shardings, stages, are_gradients=True)

    @classmethod
    def tensors(cls, given: Tensor | Iterable[Tensor], pipeline: Group | None) -> "Given":
        tensors, shardings = find_tensors(given)
        stages = None if pipeline is None else as_axis(pipeline, "pipeline")
        _warn_if_empty(tensors, given, stages)
        return cls(list(tensors), tensors, shardings, stages, are_gradients=False)

    def norm(self, p: float) -> tuple[Tensor, Tensor]:
        """In float64, and as it is to be returned."""
        total = TotalNorm(self._shardings, self._pipeline, same_lists=self._are_gradients)
        shards = self._shards()
        reduced = TensorBatch(shards.reduced, self._device)
        self._measured = reduced if shards.reduced is shards.stored else None
        dtype = result_dtype((self._measured and reduced.one_of_each_kind()) or self._parameters)
        return total.of(reduced, p, dtype)

    def scale_(self, factor: Tensor) -> None:
        stored = self._measured or TensorBatch(_local(self._tensors), self._device)
        stored.scale_(factor)

    def clamp_(self, limit: float) -> None:
        """A `Partial` gradient is summed first, since its terms may each be within the limit."""
        shards, rows = self._shards(), range(len(self._tensors))
        TensorBatch(shards.reduced, self._device).clamp_(constant(limit, self._device))
        shards.write_back(rows, constant(True, self._device, torch.bool).expand(len(rows)))

    def _shards(self) -> GradientShards:
        return GradientShards(self._tensors, self._parameters, self._shardings, sum_over)

    def _result_device(self) -> torch.device:
        """That of the first gradient, as in torch; failing that, where one would be."""
        trainable = (parameter for parameter in self._parameters if parameter.requires_grad)
        own = next((x.device for x in itertools.chain(self._tensors, trainable) if x is not None), None)
        if self._pipeline is not None:
            return table_device(self._pipeline, own, remember=True)
        return own or next((x.device for x in self._parameters if not x.is_meta), torch.device("cpu"))


def _local(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else dtensor.local(tensor) for tensor in tensors]


def _warn_if_empty(found: list[Tensor], given: object, pipeline: Axis | None) -> None:
    is_empty_stage = pipeline is not None and isinstance(given, Sized | torch.nn.Module)
    if not found and not is_empty_stage:
        warn(
            "gradmeter was given an empty set of tensors, so the norm is 0 and nothing is clipped. "
            "A generator such as model.parameters() is spent after one use: pass the model, or a list."
        )

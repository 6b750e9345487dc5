"""Which axes of a parameter are its outputs, as far as its module says."""

from typing import Literal

from torch import nn

from .params import LocalParam

Orientation = Literal["linear", "embedding", "convolution", "transposed convolution"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_INPUTS_FIRST = (nn.Embedding, nn.EmbeddingBag)
# Known by name, so that neither Transformers nor Megatron-Core need be imported.
_INPUTS_FIRST_BY_NAME = ("Conv1D", "VocabParallelEmbedding")
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def orientation_of(param: LocalParam) -> Orientation:
    module = param.module
    if not param.attribute.startswith("weight"):
        return "linear"
    if isinstance(module, _CONVOLUTIONS):
        return "convolution"
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        return "transposed convolution"
    is_named = any(kind.__name__ in _INPUTS_FIRST_BY_NAME for kind in type(module).__mro__)
    return "embedding" if is_named or isinstance(module, _INPUTS_FIRST) else "linear"

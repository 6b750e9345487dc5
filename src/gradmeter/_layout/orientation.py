"""Which axes of a parameter are its outputs, as far as its module says."""

from typing import Literal

from torch import nn

from .params import LocalParam

Orientation = Literal["linear", "embedding", "convolution", "transposed convolution"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_INPUTS_FIRST = (nn.Embedding, nn.EmbeddingBag)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def orientation_of(param: LocalParam) -> Orientation:
    module = param.module
    if not param.attribute.startswith("weight"):
        return "linear"
    if isinstance(module, _CONVOLUTIONS):
        return "convolution"
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        return "transposed convolution"
    # Hugging Face's Conv1D is known by name, so that Transformers need not be imported.
    is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
    return "embedding" if is_conv1d or isinstance(module, _INPUTS_FIRST) else "linear"

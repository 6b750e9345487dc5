"""Runs a compiled model eagerly on measured steps.

A graph that was compiled without hooks ignores those added later, and one that was compiled with them is
another graph. So no hook is ever compiled: other steps keep their graph, and nothing is compiled twice.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import nn

from ..._layout import passes

_stance = ExitStack()
_holders: set[int] = set()
_told: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class EagerSteps:
    """One tracker's hold on the compiler's stance, which the whole process shares."""

    def __init__(self, chunks: Sequence[nn.Module]) -> None:
        self._chunks = chunks
        self._is_called_compiled: bool | None = None
        """Only a pass shows whether a compiled function calls the model, so until one it may."""
        self._release: Callable[[], object] | None = None

    def start(self) -> None:
        if self._is_called_compiled is not False or self._has_compiled_module():
            if not _holders:
                _stance.enter_context(torch.compiler.set_stance("force_eager"))
            _holders.add(id(self))
            self._release = weakref.finalize(self, _let_go, id(self))

    def note_pass(self, is_called_compiled: bool) -> None:
        """A model that is not compiled leaves the stance alone, and so a compiled loss or optimizer too."""
        self._is_called_compiled = self._is_called_compiled or is_called_compiled
        if not self._release:
            return
        if not (self._is_called_compiled or self._has_compiled_module()):
            self.stop()
        elif self._chunks[0] not in _told:
            _told.add(self._chunks[0])
            logging.getLogger("gradmeter").warning(
                "This model is compiled. Steps that Activations, Attention or Router measure run eagerly, "
                "with eager mode's rounding, random numbers and memory."
            )

    def stop(self) -> None:
        release, self._release = self._release, None
        if release:
            release()

    def _has_compiled_module(self) -> bool:
        return any(passes.is_compiled(module) for chunk in self._chunks for module in chunk.modules())


def _let_go(holder: int) -> None:
    _holders.discard(holder)
    if not _holders:
        _stance.close()

"""The largest attention logit, and the entropy of attention, for each module that attends."""

import math
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _checks
from .._format.keys import matches
from .._kernels import move
from .._layout import passes
from .._plugins.views import GradientsView
from ._forward.attention_calls import AttentionCalls, Unreadable
from ._forward.logits import Logits, summarize
from ._forward.ranks import TensorParallel
from ._forward.tracker import ForwardTracker, subject_of
from ._views import ReportView, TrackerSetup

_MOST_HEADS = 256
"""Ranks learn of each other's heads only from a table, whose size they must know beforehand."""
_ATTENTION_CLASS = re.compile(r"(Attention|Attn|MHA)$")
_NEVER_ATTENDS = re.compile(r"Norm|Linear|Conv\dD|Embedding$|Activation$|ScaleMaskSoftmax$")


class _Running(threading.local):
    """The modules that are in their `forward`, outermost first."""

    def __init__(self) -> None:
        self.rows: list[int] = []


class Attention(ForwardTracker):
    """`attention/max_logit` and `attention/entropy`, of the innermost module around each call of attention.

    Args:
        rows: How many queries of each sequence to measure. Beyond that, they are evenly spaced.
    """

    def __init__(self, every: int = 50, rows: int = 256) -> None:
        super().__init__(every)
        self._rows = _checks.count(rows, "rows")

    def setup(self, setup: TrackerSetup) -> None:
        super().setup(setup)
        self._names = setup.all_names(name for name, x in self._modules.items() if self._may_attend(name, x))
        table = setup._selection.table
        self._parallel, self._is_whole = TensorParallel(setup), table.pipeline is None
        subjects = list(map(subject_of, self._names))
        setup.declare("attention/max_logit", "module", "max", subjects)
        setup.declare("attention/entropy", "module", "min", subjects)

    def report(self, step: ReportView) -> None:
        entropy, queries = self._merged.value
        keep = (queries > 0).any(1)
        step.log("attention/max_logit", self._merged_largest.value, keep=keep)
        step.log("attention/entropy", (entropy / queries).where(queries > 0, math.inf).amin(1), keep=keep)

    def _may_attend(self, name: str, module: nn.Module) -> bool:
        if module in self._chunks or isinstance(module, nn.MultiheadAttention):
            return True
        kind = type(module)
        is_plain = kind.__module__.startswith("torch.nn.modules") or _NEVER_ATTENDS.search(kind.__name__)
        return not (is_plain or matches(name, ["*experts.*"]))

    def _start(self, hooks: ExitStack) -> None:
        self._sums = self._zeros(2, len(self._names), _MOST_HEADS)
        self._largest = self._zeros(len(self._names)) - math.inf
        self._running, self._calls = _Running(), AttentionCalls(self._see)
        self._expected: dict[int, None] = {}
        self._explained: set[int] = set()
        """Modules within which attention was seen."""
        hooks.enter_context(self._calls.watching_transformers())
        hooks.callback(self._abandon)
        for row, module in self._held():
            self._before(module, partial(self._enter, row))
            self._after(module, partial(self._leave, row), always=True)

    def _enter(self, row: int, module: nn.Module, _: Any) -> None:
        rows = self._running.rows
        if not rows and not self._is_counted():
            return
        if rows:
            self._calls.finish_call()
        else:
            self._calls.__enter__()
        rows.append(row)
        if _ATTENTION_CLASS.search(type(module).__name__) and self._is_counted():
            self._expected[row] = None

    def _leave(self, row: int, *_: Any) -> None:
        rows = self._running.rows
        if rows[-1:] == [row]:
            self._calls.finish_call()
            rows.pop()
            if not rows:
                self._calls.__exit__(None, None, None)

    def _abandon(self) -> None:
        """A `KeyboardInterrupt` runs no hook on its way out of a pass."""
        if self._running.rows:
            self._running.rows.clear()
            self._calls.__exit__(None, None, None)

    def _see(self, make: Callable[[], Logits]) -> None:
        if not (self._running.rows and self._is_counted()):
            return
        row, partners = self._running.rows[-1], self._parallel.own
        self._explained.update(self._running.rows)
        try:
            with passes.unobserved(self._device):
                logits = make()
                heads, room = logits.shape[1], _MOST_HEADS // partners.size
                if heads > room:
                    raise Unreadable(f"it has over {_MOST_HEADS} heads")
                if 0 in logits.shape:
                    return
                with passes.unobserved(logits.device):
                    largest, sums = summarize(logits, self._rows)
                # Tensor-parallel ranks have different heads, and data-parallel ones more of the same.
                self._sums[:, row, partners.place * room :][:, :heads] += move(sums, self._device)
                torch.maximum(self._largest[row], move(largest, self._device), out=self._largest[row])
        except Unreadable as reason:
            self._say_once(str(reason), f"Attention leaves out {subject_of(self._names[row])}: {reason}.")

    def _ask(self, step: GradientsView) -> None:
        unseen = [subject_of(self._names[row]) for row in self._expected if row not in self._explained]
        if unseen or (not self._explained and self._is_whole and not self._is_automatic):
            where = f"{len(unseen)} modules, such as {unseen[-1]}" if unseen else "this model"
            self._say_once(
                "unseen",
                f"Attention saw no attention in {where}. It sees scaled_dot_product_attention, "
                "FlexAttention, Transformers' back ends and a softmax of a product, but no other kernel.",
            )
        self._merged = step.reduce.sum(self._sums, over="ranks")
        self._merged_largest = step.reduce.max(self._largest, over="ranks")

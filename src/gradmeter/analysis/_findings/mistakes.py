"""The everyday mistakes that a meter has noticed, and workers that all read the same data."""

from collections.abc import Iterator

import numpy as np

from ..._format import keys
from .._catalog import NORM, WORKER_NORMS, Catalog, counted
from .._tables import Block
from .finding import Finding, finding, listed
from .spells import Spell, Spells

_LEAST_STEPS = 3
_SAME = 1e-6


class Mistakes:
    """Turns the keys that a meter writes for a mistake into one finding for each."""

    families = (
        NORM,
        keys.NOT_ZEROED,
        keys.STATE_EMPTY,
        keys.SCHEDULE_RESTARTED,
        *(f"{key}{suffix}" for key in (keys.NOT_OPTIMIZED, keys.EVAL_MODE) for suffix in ("", "/*")),
    )

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._spells = {
            keys.NOT_OPTIMIZED: Spells(1, penalty=0),
            keys.NOT_ZEROED: Spells(_LEAST_STEPS, penalty=1),
            keys.EVAL_MODE: Spells(_LEAST_STEPS, penalty=1),
        }
        self._tensors: dict[str, int] = {}
        self._resets: list[Finding] = []

    def add(self, block: Block) -> None:
        steps = block[NORM].steps
        for key, spells in self._spells.items():
            spells.add(steps, block[key].at(steps)[0] > 0)
            if len(block[key].steps):
                self._tensors.setdefault(key, int(block[key].row[0]))
        emptied, restarted = block[keys.STATE_EMPTY].steps, block[keys.SCHEDULE_RESTARTED].steps
        for step in sorted({*emptied.tolist(), *restarted.tolist()}):
            self._resets.append(_state_reset(step - 1, step in emptied, step in restarted))

    def findings(self) -> Iterator[Finding]:
        yield from self._resets
        explainers = self._not_optimized, self._not_zeroed, self._eval_mode
        for spells, explain in zip(self._spells.values(), explainers):
            # A mistake that comes back in each epoch is still one mistake.
            if found := [*spells.ended, *filter(None, [spells.open if spells.counts else None])]:
                yield explain(found[0], found[-1].last_step)

    def _not_optimized(self, spell: Spell, last: int) -> Finding:
        names, count = self._catalog.subjects(f"{keys.NOT_OPTIMIZED}/*"), self._tensors[keys.NOT_OPTIMIZED]
        more = f" and {count - 3:,} more" if count > 3 else ""
        which = ", ".join(names[:3]) + more if more else listed(names or [counted(count, "tensor")])
        sentences = [
            f"{which} had gradients, but no optimizer updates {'it' if count == 1 else 'them'}.",
            "Build the optimizer from model.parameters() after all layers and adapters have been added,",
            "or set requires_grad=False on what is not to be trained.",
        ]
        span = max(1, spell.first_step - keys.PATIENCE_STEPS + 1), last
        return finding("not_optimized", "warning", span, sentences, next(iter(names), None), tensors=count)

    def _not_zeroed(self, spell: Spell, last: int) -> Finding:
        sentences = [
            "each step's gradients were added to those of the step before.",
            "Call optimizer.zero_grad() after optimizer.step().",
        ]
        return finding("not_zeroed", "warning", (spell.first_step, last), sentences)

    def _eval_mode(self, spell: Spell, last: int) -> Finding:
        name = next(iter(self._catalog.subjects(f"{keys.EVAL_MODE}/*")), None)
        sentences = [
            "the model was trained in eval mode, "
            "in which dropout is off and batch norm's statistics stand still.",
            "Call model.train() after loading the model, and again after each evaluation.",
        ]
        return finding("eval_mode", "warning", (spell.first_step, last), sentences, name)


def _state_reset(step: int, is_empty: bool, has_restarted: bool) -> Finding:
    lost = {"optimizer": is_empty, "scheduler": has_restarted}
    facts = ["the optimizer's state was empty"] * is_empty + [
        "the schedule had started again"
    ] * has_restarted
    sentences = [
        f"after the resume, {' and '.join(facts)}.",
        "Unless that is meant, save and load "
        f"{' and '.join(f'{own}.state_dict()' for own in lost if lost[own])} too.",
    ]
    evidence = {"empty_state": int(is_empty), "restarted_schedule": int(has_restarted)}
    return finding("state_reset", "warning", (step, step), sentences, None, None, **evidence)


class SameData:
    """Different batches never give gradients that agree to six digits."""

    families = (WORKER_NORMS, "workers/cosine")

    def __init__(self, catalog: Catalog) -> None:
        self._by_norm, self._by_direction = Spells(_LEAST_STEPS, penalty=1), Spells(1, penalty=1)

    def add(self, block: Block) -> None:
        norms, cosines = (block[family] for family in self.families)
        if len(norms.values) > 1:
            lowest, highest = norms.values.min(axis=0), norms.values.max(axis=0)
            is_known = np.isfinite(highest) & (highest > 0)
            self._by_norm.add(norms.steps[is_known], (highest - lowest <= _SAME * highest)[is_known])
        is_known = np.isfinite(cosines.row)
        self._by_direction.add(cosines.steps[is_known], cosines.row[is_known] >= 1 - _SAME)

    def findings(self) -> Iterator[Finding]:
        spells = [own.open for own in (self._by_norm, self._by_direction) if own.open and own.counts]
        if spells := [*spells, *self._by_norm.ended, *self._by_direction.ended]:
            sentences = [
                "all workers had the same gradient, so they seem to read the same data.",
                "Give the data loader a DistributedSampler, or give each rank its own shard or seed.",
            ]
            span = min(spell.first_step for spell in spells), max(spell.last_step for spell in spells)
            yield finding("same_data", "warning", span, sentences)

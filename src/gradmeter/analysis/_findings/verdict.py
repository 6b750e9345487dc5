"""What to say first of a run, and which of its findings to show."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from .._catalog import counted
from .finding import KINDS, SEVERITIES, Finding

_FAILURES = {
    "diverged": "diverged from step {:,} and did not recover",
    "nonfinite": "not finite from step {:,} and did not recover",
    "no_gradient": "not training, with next to no gradient from step {:,}",
    "zero_lr": "not training, with a learning rate of 0 from step {:,}",
    "skipping": "not training, with steps skipped from step {:,}",
}
_MOST_AFTERSHOCKS = 3


def verdict(findings: Sequence[Finding], span: tuple[int, int]) -> str:
    """One line on the whole run."""
    counts = Counter(finding["severity"] for finding in findings)
    steps = f"in steps {span[0]:,} to {span[1]:,}"
    if failure := _first_failure(findings):
        return "Failure: " + _FAILURES[failure["kind"]].format(failure["step"])
    if counts["warning"]:
        return f"No failure, but {counted(counts['warning'], 'warning')} {steps}"
    return f"No failures or warnings {steps}" if findings else f"No findings {steps}"


def tally(findings: Sequence[Finding]) -> str:
    """Such as `3 spike, 1 growth`."""
    return ", ".join(
        f"{count:,} {kind}" for kind, count in Counter(own["kind"] for own in findings).most_common()
    )


def worst_severity(findings: Sequence[Finding]) -> str | None:
    return min((finding["severity"] for finding in findings), key=SEVERITIES.index, default=None)


def most_urgent(findings: Sequence[Finding], count: int) -> list[Finding]:
    """At most `count` findings, in step order. Within a severity, kinds take turns, largest first."""
    by_kind = defaultdict(list)
    for number, finding in enumerate(findings):
        by_kind[SEVERITIES.index(finding["severity"]), KINDS.index(finding["kind"])].append(number)
    turns = [
        (severity, turn, urgency, number)
        for (severity, urgency), own in by_kind.items()
        for turn, number in enumerate(sorted(own, key=lambda number: -_size(findings[number])))
    ]
    return [findings[number] for number in sorted(number for *_, number in sorted(turns)[:count])]


def without_aftershocks(findings: Sequence[Finding]) -> list[Finding]:
    """A run that has failed goes on spiking. Only the largest of those spikes are worth reading."""
    if (failure := _first_failure(findings)) is None:
        return list(findings)
    later = [
        own for own in findings if own["kind"] in ("spike", "loss_spike") and own["step"] > failure["step"]
    ]
    dropped = set(map(id, later)) - set(map(id, most_urgent(later, _MOST_AFTERSHOCKS)))
    return [finding for finding in findings if id(finding) not in dropped]


def _first_failure(findings: Sequence[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding["severity"] == "failure"), None)


def _size(finding: Finding) -> float:
    evidence = finding["evidence"]
    return evidence.get("peak_ratio") or evidence.get("peak_loss", 0) - evidence.get("usual_loss", 0)

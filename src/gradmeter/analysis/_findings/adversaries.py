"""A loss that is set against another network's, as in a GAN, need not fall."""

from .finding import SEVERITIES, Finding, finding

_BLOW_UP = 10
"""Adversarial losses are of the order of 1. One that is this far above both that and its best has broken."""
_EXCUSE = "Another optimizer takes turns with this one. If they are adversaries, as in a GAN, that is usual."


def excused(found: Finding) -> Finding:
    """A loss that rose or never fell is one degree less grave, unless it blew up or is not finite."""
    kind, evidence = found["kind"], found["evidence"]
    has_risen = kind == "diverged" and "broken_step" not in evidence
    if has_risen and evidence["loss"] < _BLOW_UP * max(abs(evidence["usual_loss"]), 1):
        what = f"rose from {evidence['usual_loss']:.3g} to {evidence['loss']:.3g}"
    elif kind == "stalled":
        what = f"has not fallen from {evidence['first_loss']:.3g}"
    else:
        return found
    severity = SEVERITIES[SEVERITIES.index(found["severity"]) + 1]
    sentences = [f"the loss {what}.", _EXCUSE, "If not, check the learning rate."]
    span = found["step"], int(evidence["last_step"])
    return finding(kind, severity, span, sentences, None, None, **evidence)

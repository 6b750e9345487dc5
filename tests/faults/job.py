"""A job whose numbers are known: at step n the gradient is n·[3, 4], and the loss is n plus the job's tag."""

import warnings

import torch

import gradmeter
from tests.support import holding, with_grad


class Job:
    def __init__(self, log, tag=0.0, **options):
        self.weight, self._tag = with_grad([0.0, 0.0]), tag
        self.optimizer = torch.optim.SGD([self.weight], lr=1.0)
        self.meter = gradmeter.attach(holding(w=self.weight), self.optimizer, log=log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.meter.close()

    def run(self, steps, **recorded):
        for _ in range(steps):
            number = self.meter.step + 1
            self.weight.grad = number * torch.tensor([3.0, 4.0])
            self.meter.record(loss=number + self._tag, **recorded)
            self.optimizer.step()

    def checkpoint(self):
        """Also makes the run folder catch up."""
        return self.meter.state_dict()


def read(path):
    """The tag of each step in a run, all of whose numbers must be right, and the reader's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        table = gradmeter.load(path).to_arrow(["grad/norm", "loss"]).to_pylist()
    norms, losses = (
        {x["step"]: x["value"] for x in table if x["key"] == key} for key in ("grad/norm", "loss")
    )
    assert len(table) == 2 * len(losses)
    assert norms == {step: 5 * step for step in losses}
    return {step: loss - step for step, loss in losses.items()}, [str(x.message) for x in caught]


def tagged(first, last, tag=0.0):
    return dict.fromkeys(range(first, last + 1), tag)

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from gradmeter import attach, clip, skip, track
from tests import layouts
from tests.ranks import run_ranks
from tests.support import close

OPTIONS = {
    "fixed": {"clip": lambda step: step / 50},
    "value": {"clip": clip.Value(0.01)},
    "adaptive": {"clip": clip.Adaptive(1.05), "skip": skip.NonFinite()},
    "zclip": {"clip": clip.ZClip(warmup=5), "skip": skip.Outlier(3, 8)},
    "percentile": {"clip": clip.Percentile(30, 6)},
    "unitwise": {"clip": clip.Unitwise(exclude="*bias")},
    "all": {
        "clip": [clip.Adaptive(1.05, match="first.*"), clip.ZClip(warmup=3, exclude="first.*")],
        "skip": skip.Outlier(3, 8),
        "track": track.Noise(4, 0.9),
    },
}


def start(make_job, options, lr=0.01):
    job = make_job()
    optimizer = job.optimizer(torch.optim.AdamW, lr=lr)
    return job, optimizer, job.attach(optimizer, **options)


def train(job, optimizer, meter, steps):
    found = []
    for step in steps:
        job.backward(step, scale=20.0 if step % 5 == 4 else 1.0, pieces=2)
        optimizer.step()
        optimizer.zero_grad()
        found.append((meter.step, meter.latest()))
    return found


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("stop", [3, 8])
def test_a_resumed_run_equals_the_unbroken_one(name, stop):
    unbroken, resumed, file = (
        start(layouts.single, OPTIONS[name]),
        start(layouts.single, OPTIONS[name]),
        io.BytesIO(),
    )
    train(*unbroken, range(1, stop + 1))
    torch.save([part.state_dict() for part in (unbroken[0].model, *unbroken[1:])], file)
    for part, state in zip(
        (resumed[0].model, *resumed[1:]), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    ):
        part.load_state_dict(state)
    assert train(*resumed, range(stop + 1, 16)) == train(*unbroken, range(stop + 1, 16))
    assert all(map(torch.equal, resumed[0].parameters(), unbroken[0].parameters()))


def _save(rank, folder):
    job, optimizer, meter = start(layouts.fsdp2, OPTIONS["all"], lr=0.0)
    train(job, optimizer, meter, range(1, 8))
    dcp.save({"meter": meter}, checkpoint_id=folder)
    return meter.state_dict(), train(job, optimizer, meter, range(8, 12))


def _load(rank, make_job, folder):
    job, optimizer, meter = start(make_job, OPTIONS["all"], lr=0.0)
    dcp.load({"meter": meter}, checkpoint_id=folder)
    return meter.state_dict(), train(job, optimizer, meter, range(8, 12))


def assert_same_state(first, second):
    for key, value in first.items():
        if isinstance(value, dict):
            torch.testing.assert_close(value, second[key], rtol=0, atol=0)
        else:
            assert value == second[key]


def test_a_distributed_checkpoint_loads_into_another_layout(tmp_path):
    (saved, expected), (other, _) = run_ranks(2, _save, tmp_path)
    assert_same_state(saved, other)
    for ranks, make_job in [(3, layouts.ddp), (1, layouts.single)]:
        for state, steps in run_ranks(ranks, _load, make_job, tmp_path):
            assert_same_state(saved, state)
            for (step, found), (same_step, wanted) in zip(steps, expected):
                keys = [key for key in wanted if key.startswith(("clip", "skip"))]
                assert [step, *map(found.get, keys)] == close([same_step, *map(wanted.get, keys)], 1e-4)


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (3, {"clip": clip.Percentile(window=4)}, r"another model.*weight \[3, 2\]"),
        (2, {"clip": clip.ZClip()}, "another clip policy.*ZClip"),
        (2, {"clip": clip.Percentile(window=4), "skip": skip.Outlier()}, "another skip rule"),
        (2, {"clip": clip.Percentile(window=5)}, "window"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(width, options, message):
    def meter_for(model, steps, **options):
        meter = attach(model, optimizer := torch.optim.SGD(model.parameters()), **options)
        model(torch.ones(2)).sum().backward()
        for _ in range(steps):
            optimizer.step()
        return meter

    meter = meter_for(nn.Linear(2, 2), 1, clip=clip.Percentile(window=4))
    before = meter.state_dict()
    with pytest.raises(ValueError, match=message):
        meter.load_state_dict(meter_for(nn.Linear(2, width), 3, **options).state_dict())
    assert_same_state(before, meter.state_dict())

"""Policies, skipping and resuming on each plain PyTorch row of docs/support.md, against float64."""

import math

from gradmeter import clip, skip
from tests.layouts import batch, each_layout, make_model, oracle_gradients
from tests.ranks import run_ranks
from tests.support import close, oracle_norm

STEPS, SKIPPED, RESUMED = range(1, 7), 3, 5


def _train(rank, make_job):
    job, found = make_job(), []
    optimizer = job.optimizer(lr=0.5)
    options = {"clip": clip.Adaptive(0.8, beta=0.5), "skip": skip.NonFinite()}
    meter = job.attach(optimizer, **options)
    for step in STEPS:
        if step == RESUMED:
            meter.close()
            state, meter = meter.state_dict(), job.attach(optimizer, **options)
            meter.load_state_dict(state)
        job.backward(step, scale=math.nan if step == SKIPPED else 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not meter.latest()["skip/skipped"]:
            found += [meter.step, meter.latest()["grad/norm"], meter.latest()["clip/norm_after"]]
    return job.tied, found


def _oracle(tied):
    model, averages, expected = make_model(tied).double(), {}, []
    for count, step in enumerate(step for step in STEPS if step != SKIPPED):
        gradients, clipped = oracle_gradients(model, *batch(step)), []
        for name, parameter in model.named_parameters():
            n = gradients[name].norm().item()
            e = n if count < 2 else averages[name]
            c = min(1, 0.8 * e / (n + 1e-6))
            averages[name] = (e + c * n) / 2
            clipped.append(c * gradients[name])
            parameter.data -= 0.5 * clipped[-1]
        expected += [step, oracle_norm(gradients.values()), oracle_norm(clipped)]
    return expected


@each_layout("single", "ddp", "fsdp1-FULL_SHARD-orig", "fsdp2", "hsdp", "sp", "fsdp2-experts", "gpipe")
def test_an_adaptive_clip_through_a_skip_and_a_resume(ranks, make_job):
    for tied, found in run_ranks(ranks, _train, make_job):
        assert found == close(_oracle(tied), 1e-4)

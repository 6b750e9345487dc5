"""Policies, skipping, resuming and `Drift` on each plain PyTorch row of docs/support.md, against float64."""

import math

from gradmeter import clip, skip, track
from gradmeter._layout.dtensor import local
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
    meter.close()
    return job.tied, found, _drift(rank, job, optimizer)


def _drift(rank, job, optimizer):
    """Its keys on a step as any other, and then on one with the embedding moved unlike on each rank."""
    found, chunks = [], job.model if isinstance(job.model, list) else [job.model]
    with job.attach(optimizer, track=track.Drift(every=1)) as meter:
        for shift in (0, rank + 1):
            job.backward(1)
            for name, parameter in (pair for chunk in chunks for pair in chunk.named_parameters()):
                if name.endswith("embed.weight"):
                    local(parameter).data += shift
            optimizer.step()
            optimizer.zero_grad()
            found.append({key: value for key, value in meter.latest().items() if key.startswith("drift/")})
    return found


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


@each_layout(
    "single", "ddp", "fsdp1-HYBRID_SHARD-orig", "fsdp2", "hsdp", "sp", "fsdp2-experts", "interleaved-tied"
)
def test_an_adaptive_clip_through_a_skip_and_a_resume_and_then_drift(ranks, make_job, request):
    has_replicas = request.node.callspec.id not in ("single", "fsdp2")
    clean, moved = {"drift/count": 0}, {"drift/count": 1, "drift/param/embed.weight": 1}
    for tied, found, drift in run_ranks(ranks, _train, make_job):
        assert drift == [clean, moved if has_replicas else clean]
        assert found == close(_oracle(tied), 1e-4)

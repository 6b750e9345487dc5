"""Real forward and backward passes under every layout, against one float64 process."""

import math

import torch

import gradmeter
from gradmeter import clip, track
from tests import oracles
from tests.layouts import batch, each_layout, loss_of, make_model, oracle_gradients
from tests.ranks import counting_collectives, run_ranks
from tests.support import close, oracle_norm

ORDERS = [0.5, 1, 2, 3, math.inf]
ROUNDING = 5e-6  # Of a float32 backward pass, against a float64 one.


def _norms_and_a_step(rank, make_job):
    job = make_job()
    optimizer = job.optimizer(lr=1.0)
    job.backward(1)
    norms = [gradmeter.grad_norm(job.model, p, pipeline=job.pipeline).item() for p in ORDERS]
    gradmeter.clip_grad_norm_(job.model, 0.2, pipeline=job.pipeline)
    meter = job.attach(optimizer, clip=0.1, skip=gradmeter.skip.NonFinite())
    optimizer.step()
    first = meter.latest()
    optimizer.zero_grad()
    if (loss := job.backward(2)) is not None:
        meter.record(loss=loss)
    optimizer.register_step_pre_hook(lambda *_: counted.append(counting.__exit__(None, None, None)))
    counting, counted = counting_collectives(), []
    ran = counting.__enter__()
    optimizer.step()
    return norms, first, meter.latest(), len(ran)


@each_layout()
def test_norms_and_clipping(ranks, make_job, request):
    results = run_ranks(ranks, _norms_and_a_step, make_job)
    assert all(result[:3] == results[0][:3] for result in results)
    norms, first, second, collectives = results[0]
    name = request.node.callspec.id
    assert collectives == (0 if ranks == 1 else 2 if name == "sp" else 1)

    model = make_model(tied="head.weight" not in str(first)).double()
    gradients = oracle_gradients(model, *batch(1))
    assert norms == close([oracle_norm(gradients.values(), p) for p in ORDERS], ROUNDING)
    norm = oracle_norm(gradients.values())
    expected = {f"grad/norm/{name}": 0.2 * x.norm().item() / norm for name, x in gradients.items()}
    expected |= {"grad/norm": 0.2, "clip/norm_after": 0.1, "clip/factor": 0.5, "clip/fraction": 1, "lr/0": 1}
    assert first == close({**expected, "skip/skipped": 0, "skip/total": 0}, 2e-5)

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter -= gradients[name] * 0.1 / norm
    tokens, targets = batch(2)
    assert second["loss"] == close(loss_of(model(tokens), targets).item(), ROUNDING)
    assert second["grad/norm"] == close(oracle_norm(oracle_gradients(model, tokens, targets).values()), 2e-5)


SOURCES = ("grad", "update", "update_no_decay", "param", "momentum_buffer")


def _tracked(rank, make_job, folder):
    gradmeter._matrix.schedule.ROUND_BYTES = 1500  # So that even this model takes many strips and rounds.
    job = make_job()
    optimizer = job.optimizer(lr=4.0, momentum=0.9)
    trackers = [track.Stats(SOURCES), track.MatrixNorms("all", SOURCES, spectrum=True)]
    with job.attach(optimizer, clip=clip.Unitwise(0.02), track=trackers, log=folder) as meter:
        job.backward(1)
        optimizer.step()
    return meter.latest()


@each_layout(
    *("single", "ddp-3", "zero", "fsdp1-FULL_SHARD-flat", "fsdp1-HYBRID_SHARD-orig", "fsdp1-tp", "fsdp2-3"),
    *("fsdp2-wrapped", "hsdp", "sp", "fsdp2-tp", "fsdp2-experts", "interleaved-tied", "1f1b-fsdp2-tied"),
)
def test_statistics_and_matrix_norms(ranks, make_job, tmp_path):
    found, *others = run_ranks(ranks, _tracked, make_job, tmp_path)
    assert all(other == found for other in others)
    model = make_model(tied="head.weight" not in str(found))
    weights = {name: x.detach().double() for name, x in model.named_parameters()}
    gradients = oracle_gradients(model, *batch(1))
    clipped = {
        name: oracles.unitwise(x, weights[name], 0.02, "experts" in name) for name, x in gradients.items()
    }
    updates = {name: -4 * x for name, x in clipped.items()}
    after = {name: weights[name] + updates[name] for name in weights}
    assert found["clip/norm_after"] == close(oracle_norm(clipped.values()), ROUNDING)
    run = gradmeter.load(tmp_path)
    for source, tensors in zip(SOURCES, [gradients, updates, updates, after, clipped]):
        groups = {"": tensors.values()} | {f"/{name}": [tensor] for name, tensor in tensors.items()}
        for suffix, group in groups.items():
            expected = oracles.stats(*group)
            own = {metric: found[f"{source}/{metric}{suffix}"] for metric in expected}
            assert own == close(expected, 1e-4, 1e-4 * expected["rms"] + 2e-7), (source, suffix)
        for subject, matrix in (pair for x in tensors.items() for pair in oracles.matrices_of(*x).items()):
            expected = oracles.matrix_metrics(matrix)
            for metric in set(expected) - {"condition_number", "rank"}:  # Those two turn on rounding noise.
                assert found[f"{source}/{metric}/{subject}"] == close(expected[metric], 1e-3), (
                    source,
                    subject,
                )
            sigma = torch.linalg.svdvals(matrix if matrix.ndim == 2 else matrix.diag()).tolist()
            assert run.spectrum(source, subject, 1).tolist() == close(sigma, 1e-4, 1e-4 * sigma[0])

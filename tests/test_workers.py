"""Noise, Correlation and Drift, against float64 gradients of each piece."""

import itertools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import gradmeter
from gradmeter import track
from gradmeter._workers.sketch import Sketch
from gradmeter.track._drift import checksum
from tests import layouts
from tests.layouts import LAYOUTS, batch, each_layout, make_model, oracle_gradients
from tests.ranks import counting_collectives, run_ranks
from tests.support import close, holding, host_reads, whole, with_grad
from tests.versions import needs

PIECES = {1: 2, 2: 3}  # Micro-batches at each step.


def expected_noise(pieces, batch_size):
    """`pieces` is [worker, micro-batch, entry]."""
    flat = pieces.flatten(0, 1)
    count, s, q = len(flat), flat.square().sum(1).mean().item(), flat.mean(0).square().sum().item()
    return batch_size * (s - q) * count / (count - 1), (count * q - s) / (count - 1)


def mean_correlation(workers, centered=True):
    units = nn.functional.normalize(workers - workers.mean(1, keepdim=True) * centered, dim=1)
    pairs = [(a @ b).item() for a, b in itertools.combinations(units, 2)]
    return sum(pairs) / len(pairs) if pairs else math.nan


def _train_in_place(rank, make_job, sync_last_only):
    job, found = make_job(), []
    optimizer = job.optimizer(lr=0.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        meter = job.attach(optimizer, track=[track.Noise(5, smoothing=0.5), track.Correlation(every=1)])
        for step, pieces in PIECES.items():
            job.backward(step, pieces=pieces, sync_last_only=sync_last_only)
            optimizer.step()
            optimizer.zero_grad()
            found.append(meter.latest())
    left_out = any("leaves out" in str(warning.message) for warning in caught)
    return found, job.worker, job.tied, bool(job.schedule), left_out


LEFT_OUT = {"fsdp2-sp": ".norm.", "interleaved-tied": "embed", "1f1b-fsdp2-tied": "embed"}


@pytest.mark.parametrize("sync_last_only", [False, True])
@each_layout(
    *("single", "ddp", "ddp-3", "fsdp2", "fsdp2-3", "fsdp2-4", "fsdp2-wrapped", "hsdp", "tp", "fsdp2-tp"),
    *("fsdp2-sp", "fsdp2-experts", "gpipe", "interleaved-tied", "1f1b-fsdp2", "1f1b-fsdp2-tied"),
)
def test_every_key_matches_the_pieces(ranks, make_job, sync_last_only, request):
    results = run_ranks(ranks, _train_in_place, make_job, sync_last_only)
    steps, _, tied, is_pipeline, warned = results[0]
    assert all(repr(result[0]) == repr(steps) for result in results)
    left_out = LEFT_OUT.get(request.node.callspec.id.removesuffix(f"-{sync_last_only}"))
    assert warned == bool(left_out)
    workers = [result[1] for result in results]
    first_ranks = [workers.index(worker) for worker in range(max(workers) + 1)]

    model, averages, previous = make_model(tied), {}, None
    names = [name for name, _ in model.named_parameters() if not left_out or left_out not in name]
    for (step, count), found in zip(PIECES.items(), steps):
        count = 2 if is_pipeline else count
        data = zip(*(x.chunk(len(first_ranks) * count) for x in batch(step)))
        gradients = [oracle_gradients(model, *own) for own in data]
        pieces = {
            name: torch.stack([own[name] for own in gradients]).view(len(first_ranks), count, -1)
            for name in names
        }
        joined = torch.cat(list(pieces.values()), 2)

        expected = dict(zip(["noise/variance", "noise/signal"], expected_noise(joined, 5)))
        for suffix, own in [("", joined), *((f"/{name}", x) for name, x in pieces.items())]:
            averages[suffix] = 0.5 * averages.get(suffix, 0) + 0.5 * torch.tensor(expected_noise(own, 5))
            expected[f"noise/scale{suffix}"] = (averages[suffix][0] / averages[suffix][1]).item()
        for rank, own in zip(first_ranks, joined):
            expected[f"workers/norm/rank:{rank}"] = own.square().sum(1).mean().sqrt().item()
        assert {key: x for key, x in found.items() if key.startswith(("noise", "workers/norm"))} == close(
            expected, 2e-3
        )
        assert found["noise/variance"] == close(expected["noise/variance"], 1e-5)

        own = joined.sum(1)
        units = nn.functional.normalize(own, dim=1)
        expected = {
            "workers/correlation": mean_correlation(own),
            "workers/cosine": mean_correlation(own, False),
        }
        for rank, unit in zip(first_ranks, units):
            cosine = torch.cosine_similarity(unit, units.sum(0) - unit, dim=0).item()
            expected[f"workers/agreement/rank:{rank}"] = cosine if len(units) > 1 else math.nan
        final = torch.cat([x.flatten() for x in oracle_gradients(model, *batch(step)).values()])
        if previous is not None:
            expected["grad/cosine_previous"] = torch.cosine_similarity(final, previous, dim=0).item()
        assert {key: found[key] for key in expected} == close(expected, 0, 1e-5)
        assert ("grad/cosine_previous" in found) == (previous is not None)
        previous = final


def every_tracker():
    sources = ("grad", "update", "update_no_decay", "param", "exp_avg")
    simple = [
        track.Stats(sources, 1),
        track.MatrixNorms("all", sources, 2),
        track.MatrixNorms("stable_rank", every=1),
    ]
    return [*simple, track.Noise(4), track.Correlation(2), track.Drift(every=1)]


def _weights_with_and_without(rank, make_job):
    found = []
    for options in ({}, {"track": every_tracker()}, {"clip": 0.1}, {"clip": 0.1, "track": every_tracker()}):
        job = make_job()
        optimizer = job.optimizer(torch.optim.AdamW, lr=0.01)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            meter = job.attach(optimizer, **options) if options else None
            for step in (1, 2, 3):
                job.backward(step, pieces=2)
                optimizer.step()
                optimizer.zero_grad()
        assert meter is None or meter.latest().get("drift/count", 0) == 0
        found.append([*(whole(parameter) for parameter in job.parameters()), torch.get_rng_state()])
    return [all(map(torch.equal, *pair)) for pair in (found[:2], found[2:], found[1:3])]


@each_layout("single", "ddp-3", "fsdp2-wrapped", "hsdp", "fsdp2-sp", "1f1b-fsdp2-tied")
def test_trackers_change_no_bit_of_training(ranks, make_job):
    assert run_ranks(ranks, _weights_with_and_without, make_job) == [[True, True, False]] * ranks


def _costs(rank, make_job):
    job = make_job()
    optimizer = job.optimizer(torch.optim.AdamW, fused=True)
    job.attach(
        optimizer, clip=1.0, skip=gradmeter.skip.Outlier(), track=[track.Stats(every=1), track.Noise(4)]
    )
    for step in (1, 2):
        with host_reads() as in_backward:
            job.backward(step, pieces=2)
        with counting_collectives() as ran, host_reads() as in_step:
            optimizer.step()
    return len(ran), in_backward + in_step


@each_layout("hsdp")
def test_a_stats_and_noise_step_takes_four_collectives_and_no_host_read(ranks, make_job, torch_kernel):
    assert run_ranks(ranks, _costs, make_job) == [(4, [])] * ranks


def _linear_pieces(rank, inputs, wrap, scale=1.0, **options):
    """A model whose pieces are exactly `inputs[rank]`."""
    model = wrap(nn.Linear(inputs.shape[-1], 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=scale != 1)
    meter = gradmeter.attach(model, optimizer, track=track.Noise(1), scaler=scaler, **options)
    for piece in inputs[rank]:
        scaler.scale(model(piece).sum() / len(inputs[rank])).backward()
    scaler.step(optimizer)
    return meter.latest()


def _ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def _fsdp2(model, **options):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **options)


def _bfloat16(model):
    return _fsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def _divided_by_eight(model):
    _fsdp2(model).set_force_sum_reduction_for_comms(True)
    model.set_gradient_divide_factor(8)
    return model


@pytest.mark.parametrize(
    ("wrap", "scale", "factor"),
    [
        (_ddp, 1024.0, 1),
        (_bfloat16, 1.0, 1),
        pytest.param(_divided_by_eight, 1.0, 0.25, marks=needs("torch", "2.8", "A divide factor")),
    ],
)
def test_whatever_divides_the_gradient_is_found(wrap, scale, factor):
    inputs = torch.randn(2, 4, 100).bfloat16().float()
    found = run_ranks(2, _linear_pieces, inputs, wrap, scale)[0]
    assert (found["noise/variance"], found["noise/signal"]) == close(
        expected_noise(inputs.double() * factor, 1), 1e-4
    )


@pytest.mark.parametrize("wrap", [_ddp, _fsdp2])
def test_the_worker_that_is_not_finite_is_named(wrap):
    found = run_ranks(3, _linear_pieces, torch.tensor([[[3.0, 4]], [[math.inf, math.nan]], [[5, 12]]]), wrap)[
        0
    ]
    norms = [found[f"workers/norm/rank:{rank}"] for rank in range(3)]
    assert norms == close([5, math.nan, 13]) and math.isnan(found["noise/scale"])


def test_pieces_that_cancel():
    found = run_ranks(2, _linear_pieces, torch.tensor([[[3.0, 4]], [[-3, -4]]]), _ddp)[0]
    assert (found["noise/variance"], found["workers/norm/rank:1"]) == close((50, 5))


def _regression(rank, pieces, steps=300, size=12, examples=24):
    model = nn.Linear(size, 1, bias=False)
    nn.init.constant_(model.weight, size**-0.5)
    model = _ddp(model)
    optimizer, own = torch.optim.SGD(model.parameters(), lr=0.0), examples // pieces // dist.get_world_size()
    meter = gradmeter.attach(model, optimizer, track=track.Noise(own, smoothing=0.999))
    torch.manual_seed(rank)
    for _ in range(steps):
        for _ in range(pieces):
            ((model(torch.randn(own, size)) - torch.randn(own, 1)).square().mean() / 2 / pieces).backward()
        optimizer.step()
        optimizer.zero_grad()
    return meter.latest()["noise/scale"]


@pytest.mark.parametrize(("workers", "pieces"), [(1, 2), (1, 8), (2, 1), (2, 3), (3, 1)])
def test_the_noise_scale_of_linear_regression(workers, pieces):
    # With x ~ N(0, I), a weight error of length 1 and unit label noise, it is (d + 1) + d.
    assert run_ranks(workers, _regression, pieces)[0] == close(25, 0.1)


def _meter_with_noise(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    return gradmeter.attach(model, optimizer, track=track.Noise(1)), optimizer


def test_unused_thawed_and_discarded_pieces():
    model = holding(a=nn.Parameter(torch.ones(1)), b=nn.Parameter(torch.ones(1), requires_grad=False))
    meter, optimizer = _meter_with_noise(model)
    model.b.requires_grad_()
    torch.autograd.grad(100 * model.a.sum(), model.a)
    (50 * model.a.sum()).backward()
    optimizer.zero_grad()
    for parameter, size in ((model.a, 3), (model.b, 4), (model.a, 1)):
        (size * parameter.sum() / 3).backward()
    optimizer.step()
    expected = expected_noise(torch.tensor([[[3.0, 0], [0, 4], [1, 0]]]), 1)
    assert (meter.latest()["noise/variance"], meter.latest()["noise/signal"]) == close(expected, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model, inputs = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), torch.randn(4, 3)
    pieces = [torch.autograd.grad(model(x).square().sum(), model.parameters()) for x in inputs]
    meter, optimizer = _meter_with_noise(model)
    for x in inputs:
        hidden = checkpoint(model[1], model[0](x), use_reentrant=reentrant)
        (checkpoint(model[2], hidden, use_reentrant=reentrant).square().sum() / 4).backward()
    optimizer.step()
    flat = torch.stack([torch.cat([x.flatten() for x in piece]) for piece in pieces])
    assert meter.latest()["noise/variance"] == close(expected_noise(flat[None].double(), 1)[0], 1e-5)


def test_one_piece_warns_and_gives_nan():
    model = nn.Linear(2, 1)
    meter, optimizer = _meter_with_noise(model)
    model(torch.ones(2)).sum().backward()
    with pytest.warns(UserWarning, match="at least two pieces"):
        optimizer.step()
    assert all(math.isnan(meter.latest()[f"noise/{key}"]) for key in ("scale", "signal", "variance"))
    meter.close()
    assert not model.weight._backward_hooks


def _unsupported(rank):
    job = LAYOUTS["fsdp1-FULL_SHARD-orig"][1]()
    with pytest.raises(ValueError, match="FSDP1"):
        job.attach(job.optimizer(), track=track.Noise(1))
    job = layouts.ddp()
    gradmeter.mark_sharded(job.model.module.mix.experts, dist.group.WORLD)
    with pytest.warns(UserWarning, match=r"leaves out 1 parameters, such as mix\.experts"):
        job.attach(job.optimizer(), track=track.Correlation())


def test_attach_says_what_it_cannot_see():
    run_ranks(2, _unsupported)


def test_the_sketch_keeps_cosines_of_long_vectors():
    errors = []
    for shared in (0.0, 0.5, 3.0):
        common = shared * torch.randn(700, 1024) * torch.rand(1024) ** 4
        pair = [common + torch.randn(700, 1024) * torch.rand(700, 1) ** 4 for _ in range(2)]
        sketches = [Sketch(torch.device("cpu")) for _ in pair]
        for sketch, tensor in zip(sketches, pair):
            sketch.add(tensor, 12345, 1.0)
        found = torch.cosine_similarity(*(sketch.vector() for sketch in sketches), dim=0)
        errors.append(abs(found - torch.cosine_similarity(*(x.flatten() for x in pair), dim=0)))
    assert max(errors) < 0.012


def _correlations(rank, gradients):
    parameters = [with_grad(gradients[rank][:2]), with_grad(gradients[rank][2:])]
    return [
        gradmeter.gradient_correlation(parameters, centered=centered).item() for centered in (True, False)
    ]


@pytest.mark.parametrize(
    ("gradients", "expected"),
    [
        ([[1, 0, 2], [2, 0, 1]], 0.5),
        ([[0, 1, 2], [2, 1, 0]], -1),
        ([[3, 1, 2], [2, 1, -1]], 0.327327),
        ([[1, 0, 2], [0.1, 0.1, 0.1], [2, 0, 1]], 0.5),
        ([[1, 0, 2], [7, 7, 7]], math.nan),
        ([[1, 0, 2], [math.inf, 0, 1], [2, 0, 1]], math.nan),
    ],
)
def test_gradient_correlation_by_hand(gradients, expected):
    assert [found[0] for found in run_ranks(len(gradients), _correlations, gradients)] == close(
        [expected] * len(gradients), 1e-6
    )


def test_gradient_correlation_over_many_chunks():
    gradients = torch.randn(4, 1_200_000) + torch.randn(1_200_000) + 100
    expected = [mean_correlation(gradients.double(), centered) for centered in (True, False)]
    assert run_ranks(4, _correlations, gradients) == [close(expected)] * 4


def _unreduced(rank, make_job):
    job = make_job()
    with job._syncing(False):
        layouts.loss_of(
            job.model((data := [x.chunk(job.workers)[rank] for x in batch(1)])[0]), data[1]
        ).backward()
    return gradmeter.gradient_correlation(job.model).item()


@each_layout("ddp-3", "fsdp2-3")
def test_gradient_correlation_of_real_unreduced_gradients(ranks, make_job):
    own = [oracle_gradients(make_model(tied=True), *data) for data in zip(*(x.chunk(3) for x in batch(1)))]
    flat = torch.stack([torch.cat([x.flatten() for x in gradients.values()]) for gradients in own])
    assert run_ranks(ranks, _unreduced, make_job) == close([mean_correlation(flat)] * 3, 1e-5)


def _drift(rank, make_job, culprit):
    job, found = make_job(), []
    optimizer = job.optimizer(lr=0.0)
    meter = job.attach(optimizer, track=track.Drift(every=1))
    for step in (1, 2, 3):
        job.backward(step, pieces=1, sync_last_only=False)
        weight = job.parameters()[3]
        if step > 1 and rank == culprit:
            target = weight.grad if step == 2 else weight.detach()
            getattr(target, "_local_tensor", target).view(torch.int32)[0, 0] ^= 1
        optimizer.step()
        optimizer.zero_grad()
        found.append({key: value for key, value in meter.latest().items() if key.startswith("drift")})
    return found


@each_layout("ddp", "ddp-3", "hsdp")
def test_drift_finds_one_flipped_bit(ranks, make_job):
    outvoted = {"drift/outvoted/rank:1": 1} if ranks == 3 else {}
    flipped = [
        {"drift/count": 1, f"drift/{source}/first.up.weight": 1, **outvoted} for source in ("grad", "param")
    ]
    assert run_ranks(ranks, _drift, make_job, 1) == [[{"drift/count": 0}, *flipped]] * ranks


def _never_reduced(rank):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    meter = gradmeter.attach(model, optimizer, track=track.Drift("grad"))
    model(torch.full((2,), float(rank))).sum().backward()
    with pytest.warns(UserWarning, match="takes for replicas"):
        optimizer.step()
    return {key for key in meter.latest() if key.startswith("drift")}


def test_drift_finds_gradients_that_were_never_reduced():
    assert run_ranks(2, _never_reduced)[0] == {"drift/count", "drift/grad/weight"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_the_checksum_sees_every_bit_and_the_order(dtype):
    values, cpu = torch.randn(3, 2, dtype=dtype), torch.device("cpu")
    seen = {checksum(values, cpu).item(), checksum(values.T.contiguous().T, cpu).item()}
    assert len(seen) == 1
    for bit in range(8 * values.nbytes):
        changed = values.clone()
        changed.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        seen.add(checksum(changed, cpu).item())
    assert len(seen | {checksum(values.flip(0), cpu).item()}) == 2 + 8 * values.nbytes

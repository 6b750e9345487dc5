import math
from contextlib import nullcontext

import torch

import gradmeter
from gradmeter import clip, skip, track
from tests.gpu.device import (
    DEVICE,
    INTERPRETED,
    Case,
    assert_close,
    forcing,
    keep_busy,
    needs_gpu,
    needs_triton,
    no_host_wait,
    parameter_with,
)

POLICIES = [
    clip.Adaptive(1.1),
    clip.Fixed(1.0),
    clip.Fixed(0.5, "inf"),
    clip.Fixed(0.5, 3),
    clip.Value(0.5),
    clip.ZClip(warmup=2, max_norm=None),
    clip.Percentile(50),
    clip.Unitwise(0.1),
]
RULES = [skip.NonFinite(), skip.Outlier()]
TRACKERS = [track.Stats(every=1), track.Noise(batch_size=1), track.Correlation(every=1)]
WAITING_TRACKERS = [track.MatrixNorms("all", every=1, spectrum=True), track.Drift(every=1)]
SIZES = (1, 2, math.nan, 9)


def layer(device=DEVICE, dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 3).to(device, dtype)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)


def train(device, dtype, checked, **options):
    """The rows that reach a sink, and the weights, after steps on the same given gradients."""
    model, optimizer = layer(device, dtype)
    rows = []
    with gradmeter.attach(model, optimizer, log=lambda step, row: rows.append(row), **options) as meter:
        for size in SIZES:
            for parameter in model.parameters():
                parameter.grad = (size * torch.randn(parameter.shape)).to(device, dtype)
            loss = torch.tensor(2.0, device=device)
            with checked():
                meter.record(loss=loss, tokens=7)
                optimizer.step()
        meter.load_state_dict(meter.state_dict())
    return rows, model.weight.detach()


class TestTorch(Case):
    def check(self, **options):
        rows, weights = train(DEVICE, torch.float32, no_host_wait, skip=skip.Outlier(), **options)
        with forcing("torch"):
            expected, wide = train("cpu", torch.float64, nullcontext, skip=skip.Outlier(), **options)
        assert [row["skip/skipped"] for row in rows] == [0, 0, 1, 0]
        assert list(map(list, rows)) == list(map(list, expected))
        for row, other in zip(rows, expected):
            torch.testing.assert_close(row, other, rtol=1e-4, atol=1e-6, equal_nan=True)
        torch.testing.assert_close(weights.cpu().double(), wide, rtol=0, atol=1e-5)

    def test_policies_match_a_float64_run_and_never_wait(self):
        # The interpreter is slow, and the others launch no program that these do not.
        for policy in (POLICIES[0], POLICIES[4], POLICIES[-1]) if INTERPRETED else POLICIES:
            with self.subTest(repr(policy)):
                self.check(clip=policy)

    def test_stats_match_a_float64_run_and_never_wait(self):
        self.check(track=track.Stats(("grad", "update_no_decay", "exp_avg"), every=3))

    def test_each_groups_decay_is_left_out_whether_its_rate_is_a_number_or_a_tensor(self):
        model = torch.nn.ParameterList(parameter_with(torch.zeros(4)) for _ in range(4))
        rates = 0.5, torch.tensor(0.25, device=DEVICE), 0.125, 0.5
        groups = [{"params": [own], "lr": rate} for own, rate in zip(model, rates)]
        optimizer, model[3].grad = torch.optim.AdamW(groups, weight_decay=0.5, fused=True), None
        with gradmeter.attach(model, optimizer, track=track.Stats(("update", "update_no_decay"))) as meter:
            with no_host_wait():
                optimizer.step()
            found = meter.latest()
        assert [found[f"update/mean/{name}"] for name in range(4)] == [-0.25, -0.125, -0.0625, 0]
        assert found["update_no_decay/max_abs"] == 0

    def test_matrix_norms_match_a_float64_run(self):
        tracker = track.MatrixNorms(["rms_to_rms", "frobenius_norm"], ("grad", "update"), every=4)
        rows, _ = train(DEVICE, torch.float32, nullcontext, skip=skip.NonFinite(), track=tracker)
        with forcing("torch"):
            expected, _ = train("cpu", torch.float64, nullcontext, skip=skip.NonFinite(), track=tracker)
        torch.testing.assert_close(rows[-1], expected[-1], rtol=1e-4, atol=1e-6)

    def test_a_loss_scale_is_taken_out(self):
        model, optimizer = layer()
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
        with gradmeter.attach(model, optimizer, clip=1.0, scaler=scaler) as meter:
            scaler.scale(3 * model.weight[0, 0] + 4 * model.bias[0]).backward()
            with no_host_wait():
                scaler.step(optimizer)
            assert_close([meter.latest()[key] for key in ("grad/norm", "clip/norm_after")], [5, 1], 1e-6)

    def test_noise_over_micro_batches_never_waits(self):
        model, optimizer = layer()
        directions = torch.eye(3, device=DEVICE)[:2].unbind()
        with gradmeter.attach(model, optimizer, track=track.Noise(batch_size=1)) as meter:
            for checked in (nullcontext, no_host_wait):  # The first step finishes the set-up.
                optimizer.zero_grad()
                with checked():
                    for direction in directions:
                        ((model.bias * direction).sum() + 0 * model.weight.sum()).backward()
                    optimizer.step()
            # Two pieces of norm 2 at a right angle: s is 4 and q is 2.
            assert_close(meter.latest()["noise/variance"], 4, 1e-5)

    @needs_gpu
    def test_steps_run_ahead_of_a_busy_gpu_and_are_read_only_once_they_arrive(self):
        model, optimizer = layer()
        model.weight.grad, norms = torch.zeros_like(model.weight), []
        with gradmeter.attach(model, optimizer, clip=1e3, log=lambda _, row: norms.append(row["grad/norm"])):
            for _ in range(2):  # The first round compiles, and fills the cache of pinned memory.
                torch.cuda.synchronize()
                busy = keep_busy()
                for size in (1, 2, 3):
                    model.weight.grad[0, 0].fill_(size)
                    optimizer.step()
                ran_ahead = not busy.query()
        assert ran_ahead
        assert norms == [1, 2, 3] * 2


@needs_triton
class TestTriton(TestTorch):
    kernel = ""

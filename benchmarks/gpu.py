"""Both GPU kernels beside torch's clip and a plain copy: `make bench-gpu`.

`--cpu` runs the same code on a small model without a GPU, which checks the benchmark and measures nothing.
"""

import math
import os
import statistics
import sys
import time
from functools import partial

import torch

import gradmeter
from benchmarks.common import Idle
from gradmeter import clip, skip, track
from gradmeter._kernels import TensorBatch


def transformer(layers, width, hidden, vocabulary):
    """The shapes of a transformer's parameters."""
    block = [(width, width)] * 4 + [(hidden, width)] * 3 + [(width,)] * 2
    return [(vocabulary, width), *block * layers, (width,)]


MODELS = {
    "124M": transformer(12, 768, 2048, 50257),
    "1.1B": transformer(16, 2048, 5632, 128256),
    "1/4096 of 400B": [(-(-rows // 4096), *rest) for rows, *rest in transformer(126, 16384, 44032, 128256)],
}
# Each meter's passes over the gradients' bytes under the Triton kernel, and its options. None has to clip.
METERS = {
    "a meter's step": (1, {"clip": 1e9, "skip": skip.NonFinite()}),
    "a step with Value": (3, {"clip": clip.Value(1e9)}),
    "a step with Unitwise": (3, {"clip": clip.Unitwise(1e9)}),
    "a step with Stats": (5, {"track": track.Stats(every=1)}),
}


def time_calls(call, device, repeats):
    """Median seconds until the call returns to the host, and until the device has finished."""
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    samples = []
    for _ in range(3 + repeats):
        finish()
        started = time.perf_counter()
        call()
        returned = time.perf_counter()
        finish()
        samples.append((returned - started, time.perf_counter() - started))
    return [statistics.median(column) for column in zip(*samples[3:])]


def always_clipping(clip_norm, parameters, norm):
    """Each call has a lower limit than the last, so that no kernel can skip its multiplication."""
    limits = (norm * 0.95**number for number in range(1, 1000))
    return lambda: clip_norm(parameters, next(limits))


def cases(parameters, kernels):
    """Each one's name, its passes over the gradients' bytes, and a call."""
    gradients = [parameter.grad for parameter in parameters]
    weights, device = [parameter.detach() for parameter in parameters], gradients[0].device
    model, optimizer = torch.nn.ParameterList(parameters), Idle(parameters)

    def exact_norm():
        return math.hypot(*(x.double().norm().item() for x in gradients))

    yield "torch's clip", 3, always_clipping(torch.nn.utils.clip_grad_norm_, parameters, exact_norm())
    for kernel in kernels:
        os.environ["GRADMETER_KERNEL"] = kernel
        if not math.isclose(gradmeter.grad_norm(parameters).item(), norm := exact_norm(), rel_tol=2e-7):
            raise RuntimeError(f"The {kernel} kernel's norm is wrong")
        yield f"{kernel} kernel: clip", 3, always_clipping(gradmeter.clip_grad_norm_, parameters, norm)
        yield f"{kernel} kernel: norm", 1, partial(gradmeter.grad_norm, parameters)
        yield f"{kernel} kernel: statistics", 1, lambda: TensorBatch(gradients, device).stats()
        yield (
            f"{kernel} kernel: update statistics",
            2,
            lambda: TensorBatch(weights, device).update_stats(gradients),
        )
        for name, (passes, options) in METERS.items():
            with gradmeter.attach(model, optimizer, log=lambda step, row: None, **options):
                yield f"{kernel} kernel: {name}", passes, optimizer.step


def report(name, shapes, dtype, device, kernels, repeats):
    parameters = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    source, target = torch.zeros(2, sum(map(math.prod, shapes)), dtype=dtype, device=device)
    copy_speed = 2 * source.nbytes / time_calls(partial(target.copy_, source), device, repeats)[1]
    print(f"\n{name}: {len(shapes):,} tensors of {dtype}. A plain copy moves {copy_speed / 1e9:,.0f} GB/s.\n")
    print("| Case | Host, ms | Total, ms | Against torch's clip | Share of the copy's bandwidth |")
    print("|---|---|---|---|---|")
    peer = None
    for case, passes, call in cases(parameters, kernels):
        host, total = time_calls(call, device, repeats)
        peer = peer or total
        share = passes * source.nbytes / total / copy_speed
        print(
            f"| {case} | {host * 1e3:.2f} | {total * 1e3:.2f} | {total / peer:.2f} | {share:.0%} |",
            flush=True,
        )


def main(on_cpu=False):
    if on_cpu:
        device, models, repeats = torch.device("cpu"), {"tiny": transformer(1, 8, 16, 50)}, 1
    elif torch.cuda.is_available():
        device, models, repeats = torch.device("cuda", 0), MODELS, 30
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        sys.exit("torch sees no GPU.")
    has_triton = not on_cpu or os.environ.get("TRITON_INTERPRET") == "1"
    for name, shapes in models.items():
        for dtype in (torch.float32, torch.bfloat16):
            report(name, shapes, dtype, device, ["torch", "triton"][: 1 + has_triton], repeats)


if __name__ == "__main__":
    main(on_cpu="--cpu" in sys.argv)

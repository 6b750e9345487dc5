"""CUDA launches in a step, beside torch's clip. With no GPU they are estimated by the tests' stand-in."""

import os
import warnings

import torch

import gradmeter
from benchmarks.common import Idle, print_table
from gradmeter import clip, skip, track
from tests.gpu.device import DEVICE, ON_GPU, counting_launches, gpu_or_stand_in

_LLAMA_LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), *[(14336, 4096)] * 2, (4096, 14336)]
MODELS = {
    "300 small": [(4, 4)] * 300,
    "1,200 small": [(4, 4)] * 1200,
    "Llama 3 8B": [(128256, 4096), *[*_LLAMA_LAYER, (4096,), (4096,)] * 32, (4096,), (128256, 4096)],
}
METERS = {
    "A meter with clip, skip and log": {},
    "with `Adaptive` as its clip": {"clip": clip.Adaptive(1.5)},
    "with `Value`": {"clip": clip.Value(1.0)},
    "with `Unitwise`": {"clip": clip.Unitwise()},
    "and `Stats()`": {"track": track.Stats(every=1)},
    "and `Noise`, on one micro-batch": {"track": track.Noise(batch_size=8)},
}


def model_of(shapes, dtype=torch.bfloat16):
    model = torch.nn.ParameterList(torch.empty(shape, dtype=dtype, device=DEVICE) for shape in shapes)
    for parameter in model:
        parameter.grad = torch.empty_like(parameter)
        with torch.no_grad():
            parameter.fill_(1)
            parameter.grad.fill_(1)
    return model


def steady_launches(call, warm_ups=1):
    for _ in range(warm_ups):
        call()
    with counting_launches() as launches:
        call()
    return launches.total()


class _GivenGradients(torch.autograd.Function):
    """A loss whose backward pass hands over tensors that exist already, and so launches nothing itself."""

    @staticmethod
    def forward(context, gradients, *parameters):
        context.gradients = gradients
        return parameters[0].new_empty(())

    @staticmethod
    def backward(context, _):
        return None, *(gradient.detach() for gradient in context.gradients)


def meter_launches(model, micro_batches=1, **options):
    """What a meter adds to backward and to the optimizer's step."""
    optimizer, gradients = Idle(model.parameters()), [parameter.grad for parameter in model]
    loss = torch.ones((), device=DEVICE)

    def step(meter=None):
        if isinstance(options.get("track"), track.Noise):
            optimizer.zero_grad()
            for _ in range(micro_batches):
                _GivenGradients.apply(gradients, *model).backward()
        if meter:
            meter.record(loss=loss)
        optimizer.step()

    options = {"clip": 1.0, "skip": skip.NonFinite(), "log": lambda step, row: None, **options}
    with gradmeter.attach(model, optimizer, **options) as meter:
        with_meter = steady_launches(lambda: step(meter))
    return with_meter - steady_launches(step, warm_ups=0)


def column(shapes):
    with gpu_or_stand_in(compute=False):
        model = model_of(shapes)
        found = [steady_launches(lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))]
        for kernel in ("triton", "torch"):
            os.environ["GRADMETER_KERNEL"] = kernel
            found.append(steady_launches(lambda: gradmeter.clip_grad_norm_(model, 1.0)))
            found += [meter_launches(model, **options) for options in METERS.values()]
    return [f"{count:,}" for count in found]


def main():
    warnings.simplefilter("ignore")
    # A real GPU would need 50 GB for Llama's weights, gradients and copy.
    models = {name: shapes for name, shapes in MODELS.items() if not (ON_GPU and "Llama" in name)}
    calls = [(call, kernel) for kernel in ("`triton`", "`torch`") for call in ("`clip_grad_norm_`", *METERS)]
    rows = zip([("torch's clip", ""), *calls], *map(column, models.values()))
    title = "Launches in a step, " + ("counted by the profiler" if ON_GPU else "estimated")
    print_table(title, ["Call", "Kernel", *models], [(*call, *counts) for call, *counts in rows])


if __name__ == "__main__":
    main()

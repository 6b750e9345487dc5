"""The norm and the clip beside torch's, on GPT-2's gradients."""

import torch
from torch.nn import utils

import gradmeter
from benchmarks.common import extra_megabytes, gpt2_shapes, print_table, side_by_side, with_gradients


def rows_for(dtype):
    parameters = list(with_gradients(gpt2_shapes(), dtype))
    gradients = [parameter.grad for parameter in parameters]
    as_many_bytes = torch.randn(sum(gradient.nbytes for gradient in gradients) // 4)
    limit = gradmeter.grad_norm(parameters).item()

    def lower():
        nonlocal limit
        limit *= 0.9
        return limit

    def norm():
        gradmeter.get_total_norm(gradients)

    pairs = {
        "norm, beside `get_total_norm`": (norm, lambda: utils.get_total_norm(gradients)),
        "norm, beside summing as many bytes": (norm, as_many_bytes.sum),
        "clip with nothing to scale": (
            lambda: gradmeter.clip_grad_norm_(parameters, 1e9),
            lambda: utils.clip_grad_norm_(parameters, 1e9),
        ),
        "clip that scales": (
            lambda: gradmeter.clip_grad_norm_(parameters, lower()),
            lambda: utils.clip_grad_norm_(parameters, lower()),
        ),
    }
    for name, (ours, theirs) in pairs.items():
        own, peer = side_by_side({"ours": ours, "theirs": theirs}, rounds=25).values()
        times = (f"{own * 1e3:.0f} ms", f"{peer * 1e3:.0f} ms", f"{peer / own:.2f}x")
        yield name, str(dtype).removeprefix("torch."), *times, f"{extra_megabytes(ours):.0f} MB"


def main():
    torch.set_num_threads(2)
    rows = [row for dtype in (torch.float32, torch.bfloat16) for row in rows_for(dtype)]
    print_table("Norm and clip", ["Call", "dtype", "gradmeter", "torch", "Speed", "Extra memory"], rows)

"""What the ranks' fork server imports once, so that no rank has to."""

import importlib

import torch

import gradmeter

for name in ("_dynamo", "distributed.checkpoint", "distributed.optim", "distributed.pipelining", "testing"):
    importlib.import_module(f"torch.{name}")
for name in ("pytest", "hypothesis", "torch.distributed.tensor.parallel", "tests.layouts", "tests.old_torch"):
    importlib.import_module(name)
for name in gradmeter.__all__:
    getattr(gradmeter, name)

# Loads the compiled loops. The tensors are too small to start any thread, which a fork would lose.
for dtype in (torch.float32, torch.bfloat16, torch.float64):
    parameter = torch.nn.Parameter(torch.ones(2, dtype=dtype))
    parameter.grad = torch.ones(2, dtype=dtype)
    gradmeter.clip_grad_norm_(parameter, 1.0)

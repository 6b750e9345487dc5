"""What a script's steps really were, worked out in float64 by the script itself, without gradmeter."""

import os
import sys
from collections import defaultdict

import torch
from torch import nn
from torch.distributed.tensor import DTensor

STEPS, LIMIT = 6, 0.05


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.drop = nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.mix(self.norm(x)).relu())


class Net(nn.Module):
    """Its dropout makes the weights depend on the random stream."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


def loss_of(model, seed=None):
    x = torch.randn(4, 8, generator=None if seed is None else torch.Generator().manual_seed(seed))
    return (model(x).float() - x[:, :3]).square().mean()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def gradients_of(model):
    return {name: own.grad for name, own in model.named_parameters() if own.grad is not None}


class Truth:
    """For each run folder, the rows that it should have; and the weights at the end."""

    def __init__(self):
        self.rows, self.weights = defaultdict(list), []

    def note(self, gradients, loss=None, folder="", scale=1):
        norms = {name: float(whole(own).double().norm() / scale) for name, own in gradients.items()}
        row = {f"grad/norm/{name}": norm for name, norm in norms.items()}
        row["grad/norm"] = sum(norm**2 for norm in norms.values()) ** 0.5
        self.rows[folder].append(
            row if loss is None else {**row, "loss": float(torch.as_tensor(loss).detach())}
        )

    def end(self, *models):
        self.weights = [whole(own).clone() for model in models for own in model.parameters()]
        return {"rows": dict(self.rows), "weights": [*self.weights, torch.get_rng_state()]}

    def save(self, *models):
        """To the file that is the script's last argument."""
        result = self.end(*models)
        if os.environ.get("RANK", "0") == "0":
            torch.save(result, sys.argv[-1])


def copies_of_gradients(model):
    """For trainers that clip out of sight: a dict that has each gradient as backward last left it."""
    copies = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(
                lambda own, name=name: copies.update({name: own.grad.clone()})
            )
    return copies

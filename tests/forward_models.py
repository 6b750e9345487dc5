"""A small mixture-of-experts transformer, and float64 oracles of what the forward trackers write."""

import copy
import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradmeter import track
from tests.support import close, oracle_norm

VOCABULARY, WIDTH, HEADS, EXPERTS, TOP_K = 19, 16, 4, 4, 2
SOURCES = ("act/", "act_grad/", "attention/", "router/")


class SelfAttention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.dropout, self.seen = dropout, None

    def forward(self, x):
        layers = self.q, self.k, self.v
        q, k, v = (layer(x).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for layer in layers)
        if self.seen is not None:
            self.seen.append(causal(3 * q @ k.mT).detach())
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=3.0, dropout_p=self.dropout)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mixture(nn.Module):
    top_k = TOP_K

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4)
        nn.init.constant_(self.gate.bias[-1], -50)

    def forward(self, x):
        scores = self.gate(x)
        top = scores.topk(TOP_K)
        weights = torch.zeros_like(scores).scatter(-1, top.indices, top.values.softmax(-1).to(scores))
        return (torch.einsum("...i,eoi->...eo", x, self.experts).tanh() * weights[..., None]).sum(-2)


class Block(nn.Module):
    checkpointing = None

    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.attention, self.mix = nn.LayerNorm(WIDTH), SelfAttention(dropout), Mixture()

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mix(x)


class Checkpointed(nn.Sequential):
    options = None

    def forward(self, x):
        for module in self:
            is_kept = self.options is None or not isinstance(module, Block)
            x = module(x) if is_kept else checkpoint(module, x, **self.options)
        return x


def make_model(dropout=0.0):
    torch.manual_seed(1)
    model = Checkpointed()
    model.embed, model.first, model.second = nn.Embedding(VOCABULARY, WIDTH), Block(dropout), Block(dropout)
    model.head = nn.Linear(WIDTH, VOCABULARY)
    return model


def trackers(every=1):
    return [track.Activations(every), track.Attention(every), track.Router(every)]


def tokens_of(step, batch=8, length=6):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(step))


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), (tokens.flatten() * 3 + 1) % VOCABULARY)


def causal(scores):
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)


def forward_keys(latest, sources=SOURCES):
    return {key: value for key, value in latest.items() if key.startswith(sources)}


def attention_oracle(scores):
    """From masked logits [batch, head, query, key]."""
    has_key = scores.amax(-1) > -math.inf
    entropy = torch.special.entr(scores.double().softmax(-1)).sum(-1).where(has_key, 0)
    lowest = (entropy.sum((0, 2)) / has_key.sum((0, 2))).min()
    return {"attention/max_logit": scores.max(), "attention/entropy": lowest}


def router_oracle(chosen, experts):
    shares = chosen.flatten().bincount(minlength=experts).double() / chosen.numel()
    entropy = -sum(share * math.log(share) for share in shares.tolist() if share)
    return {
        "router/max_load": shares.max() * experts,
        "router/idle": (shares == 0).sum(),
        "router/entropy": entropy,
    }


def activation_oracle(output):
    sizes = {"act": output.detach(), "act_grad": output.grad}
    found = {f"{source}/rms": x.square().mean().sqrt() for source, x in sizes.items()}
    found |= {f"{source}/max_abs": x.abs().max() for source, x in sizes.items()}
    return found | {"act/nonfinite": (~output.isfinite()).sum()}


def as_keys(by_module):
    found, wholes = {}, defaultdict(list)
    for name, metrics in by_module.items():
        for key, value in metrics.items():
            found[f"{key}/{name}"] = float(value)
            wholes[key].append(float(value))
    return found | {key: (min if "entropy" in key else max)(values) for key, values in wholes.items()}


def keep_outputs(model, names):
    outputs = {}

    def keep(module, _, output):
        output = output[0] if isinstance(output, tuple) else output
        output.retain_grad()
        outputs[named[module]] = output

    named = {model.get_submodule(name): name for name in names}
    for module in named:
        module.register_forward_hook(keep)
    return outputs


def oracle(model, tokens):
    """What one float64 process gives for the whole batch."""
    model = copy.deepcopy(model).double()
    model.options, model.first.attention.seen, model.second.attention.seen = None, [], []
    outputs = keep_outputs(model, ["first", "second", "head", "first.mix.gate", "second.mix.gate"])
    loss_of(model(tokens), tokens).backward()
    found = {name: activation_oracle(outputs[name]) for name in ("first", "second", "head")}
    experts = {}
    for name in ("first", "second"):
        block = model.get_submodule(name)
        found[f"{name}.attention"] = attention_oracle(block.attention.seen[0])
        found[f"{name}.mix.gate"] = router_oracle(outputs[f"{name}.mix.gate"].topk(TOP_K).indices, EXPERTS)
        for number, gradient in enumerate(block.mix.experts.grad):
            experts[f"grad/norm/{name}.mix.experts[{number}]"] = gradient.norm().item()
    return as_keys(found), experts, {name: x.grad for name, x in model.named_parameters()}


def check_first_step(found, eps=1e-3, limit=math.inf):
    """For `make_model` on `tokens_of(1)`, under Adam, whose debiased v is then the gradient's square."""
    expected, experts, gradients = oracle(make_model(), tokens_of(1))
    assert forward_keys(found) == close(expected, 2e-5)
    assert {key: found[key] for key in experts} == close(experts, 2e-5)
    factor = min(1, limit / oracle_norm(gradients.values()))
    gradients = {name: x * factor for name, x in gradients.items()}
    adam = {
        name: {
            "adam/under_eps": (x.abs() < eps).double().mean(),
            "adam/rms": (x / x.abs().clamp(min=eps)).square().mean().sqrt(),
        }
        for name, x in gradients.items()
    }
    assert forward_keys(found, "adam/") == close(as_keys(adam), 1e-4, 1e-4)

"""Small language models that fail from their hyperparameters alone, after Wortsman et al., arXiv:2309.14322.

Each scenario gives a run, or with `cured` its twin: the same weights and data, and the one known cure.
"""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

TEXT = "".join(topics[key] for key in sorted(topics))
_BYTES = torch.tensor(list(TEXT.encode()))
WIDTH, HEADS, LENGTH, BATCH, EXPERTS = 64, 2, 32, 8, 8


class Scenario(NamedTuple):
    model: nn.Module
    loss: Callable
    """From tokens, what to backpropagate and the cross-entropy."""
    rate: float
    warm_up: int = 50
    eps: float = 1e-8
    steps: int = 600


class SelfAttention(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.q_norm, self.k_norm = (
            nn.LayerNorm(WIDTH // HEADS, bias=False) if qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.attention = SelfAttention(qk_norm)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class LanguageModel(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.embed, self.embed_position = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(qk_norm), Block(qk_norm))
        self.norm, self.head = nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 256, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.embed_position.weight)))


def batches(seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(_BYTES) - LENGTH - 1, (BATCH, 1), generator=generator)
        yield _BYTES[starts + torch.arange(LENGTH + 1)]


def _dense(qk_norm, **options):
    model = LanguageModel(qk_norm)

    def loss(tokens):
        logits = model(tokens[:, :-1])
        entropy = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        return entropy + 1e-4 * logits.logsumexp(-1).square().mean(), entropy

    return Scenario(model, loss, **options)


def healthy(cured):
    """An ordinary rate, with and without QK-norm."""
    return _dense(qk_norm=cured, rate=3e-3)


def attention_growth(cured):
    """The rate rises to 0.1. The twin has QK-norm."""
    return _dense(qk_norm=cured, rate=0.1, warm_up=600)


def under_eps(cured):
    """A toy's gradients are large, so eps is 1e-4 for them to sink under it. The twin's is 1e-15."""
    return _dense(qk_norm=True, rate=0.02, eps=1e-15 if cured else 1e-4)


def idle_experts(cured):
    """Qwen3-MoE, with 2 of 8 experts for a token, at a high rate. The twin has Switch's balance loss."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(vocab_size=256, num_experts=EXPERTS, use_cache=False, **sizes, **counts)
    model = Qwen3MoeForCausalLM(config)

    def imbalance(logits):
        load = logits.topk(2).indices.flatten().bincount(minlength=EXPERTS) / (2 * len(logits))
        return EXPERTS * (load * logits.softmax(-1).mean(0)).sum()

    def loss(tokens):
        output = model(tokens[:, :-1], output_router_logits=True)
        entropy = F.cross_entropy(output.logits.flatten(0, 1), tokens[:, 1:].flatten())
        return entropy + 0.05 * sum(map(imbalance, output.router_logits)) if cured else entropy, entropy

    return Scenario(model, loss, rate=0.06, steps=500)


SCENARIOS = {own.__name__: own for own in (attention_growth, under_eps, healthy, idle_experts)}

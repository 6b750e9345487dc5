"""Small models that really learn, each with its data and optimizer, for planting faults in."""

from collections.abc import Callable
from functools import cache, partial
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

LETTERS = 96


class Task(NamedTuple):
    model: nn.Module
    batch: Callable
    """From a generator to inputs and targets."""
    loss: Callable
    optimizer: Callable
    sites: list[str]
    """The linear layers in which a fault may be planted."""
    warm_up: int = 0


def mlp():
    teacher = nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 4)).requires_grad_(False)

    def batch(generator):
        inputs = torch.randn(32, 24, generator=generator)
        return inputs, 3 * teacher(inputs) + 0.3 * torch.randn(32, 4, generator=generator)

    hidden = [module for _ in range(2) for module in (nn.Linear(48, 48), nn.ReLU())]
    model = nn.Sequential(nn.Linear(24, 48), nn.ReLU(), *hidden, nn.Linear(48, 4))
    return Task(
        model, batch, functional.mse_loss, partial(torch.optim.SGD, lr=0.02, momentum=0.9), ["0", "2", "4"]
    )


def cnn():
    patterns = torch.randn(10, 2, 8, 8)

    def batch(generator):
        labels = torch.randint(10, (24,), generator=generator)
        return 0.4 * patterns[labels] + torch.randn(24, 2, 8, 8, generator=generator), labels

    model = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(128, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 10)),
    )
    return Task(model, batch, functional.cross_entropy, partial(torch.optim.Adam, lr=1e-3), ["5", "7"])


@cache
def _text():
    return (
        torch.tensor(list("".join(topics.values())[:200_000].encode("ascii", "ignore"))).sub(32).clamp(0, 95)
    )


def _text_batch(generator):
    starts = torch.randint(len(_text()) - 17, (6, 1), generator=generator)
    windows = _text()[starts + torch.arange(17)]
    return windows[:, :-1], windows[:, 1:]


def _text_loss(output, targets):
    return functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), targets.flatten())


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.norm2, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.Linear(2 * width, width),
        )

    def forward(self, x):
        x = x + self.out(
            functional.scaled_dot_product_attention(*self.qkv(self.norm1(x)).chunk(3, -1), is_causal=True)
        )
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class _Transformer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.position = nn.Embedding(LETTERS, width), nn.Embedding(16, width)
        self.blocks = nn.Sequential(_Block(width), _Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, LETTERS)

    def forward(self, letters):
        return self.head(self.norm(self.blocks(self.embed(letters) + self.position.weight)))


def gpt():
    sites = [f"blocks.{block}.{layer}" for block in range(2) for layer in ("qkv", "up", "down")]
    return Task(
        _Transformer(), _text_batch, _text_loss, partial(torch.optim.AdamW, lr=3e-3), sites, warm_up=20
    )


class _Recurrent(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.mix = nn.Embedding(LETTERS, width), nn.Linear(width, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.up, self.head = nn.Linear(width, 2 * width), nn.Linear(2 * width, LETTERS)

    def forward(self, letters):
        return self.head(self.up(self.gru(self.mix(self.embed(letters)))[0]).relu())


def gru():
    return Task(
        _Recurrent(),
        _text_batch,
        _text_loss,
        partial(torch.optim.RMSprop, lr=1e-3),
        ["mix", "up"],
        warm_up=10,
    )


def lora():
    """PEFT's adapters on a small Llama. Every A has no gradient at first, since every B starts at zero."""
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=LETTERS, use_cache=False, **sizes)
    )
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    )
    return Task(model, _text_batch, _text_loss, partial(torch.optim.AdamW, lr=1e-3), [], warm_up=15)


MODELS = {"mlp": mlp, "cnn": cnn, "gpt": gpt, "gru": gru, "lora": lora}

"""A language model over 16 words, for the trainers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]


def tiny_model(family="llama", **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": len(WORDS)}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    rest = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "initializer_range": 0.2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | heads | rest | changes))

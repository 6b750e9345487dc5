"""TRL's SFT, DPO and GRPO trainers on a tiny Llama. It does not import gradmeter.

Every step takes eight sequences or pairs, in two micro-batches on each rank, with plain SGD.
"""

import copy

import huggingface_hub.constants
import torch.distributed as dist
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.integrations.tiny_llama import WORDS, tiny_model

# TRL reports each new trainer to the Hub, and the environment may have been read before a test could set it.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

KINDS = ("sft", "dpo", "grpo")
LIMIT = 0.05


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def examples(kind, count=8):
    """A good answer goes on through the alphabet. Lengths differ, so a mean of means would be wrong."""

    def letters(first, length, stride=1):
        return "".join(f" {WORDS[2 + (first + stride * place) % 14]}" for place in range(length))

    rows = []
    for number in range(count):
        prompt, good = letters(number, 2), letters(number + 2, 1 + number % 4)
        answers = {
            "sft": {"completion": good},
            "dpo": {"chosen": good, "rejected": letters(number + 7, 1 + number % 3, -1)},
            "grpo": {},
        }
        rows.append({"prompt": prompt, **answers[kind]})
    return Dataset.from_list(rows)


def early_letters(completions, **_):
    return [float(sum(word in "abcd" for word in text.split())) for text in completions]


def make_trainer(kind, folder, model=None, callbacks=(), reward=early_letters, own=None, **changes):
    """`changes` go to the trainer's config, and `own` to the trainer."""
    model = tiny_model() if model is None else model
    arguments = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "ddp_backend": "gloo" if dist.is_initialized() else None,
        "max_steps": 3,
        "per_device_train_batch_size": 4 // (dist.get_world_size() if dist.is_initialized() else 1),
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "lr_scheduler_type": "constant",
        "max_grad_norm": LIMIT,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    own = {"train_dataset": examples(kind), "processing_class": tokenizer(), **(own or {})}
    if kind == "dpo" and "peft_config" not in own:  # TRL would load the reference by the model's name.
        own.setdefault("ref_model", copy.deepcopy(model))
    if kind == "grpo":
        arguments |= {"num_generations": 4, "max_completion_length": 4}
        own["reward_funcs"] = reward
    config = getattr(trl, f"{kind.upper()}Config")(**arguments | changes)
    return getattr(trl, f"{kind.upper()}Trainer")(model, args=config, callbacks=list(callbacks), **own)

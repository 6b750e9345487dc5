"""A tiny GPT-2 under the real Trainer. Every step takes all eight examples, in two micro-batches."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import SequentialSampler

from tests.integrations.cases import oracle_training

TOKENS = torch.randint(31, (8, 6), generator=torch.Generator().manual_seed(0))
LIMIT = 0.25


def workers():
    return dist.get_world_size() if dist.is_initialized() else 1


def tiny_gpt2(layout=None):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0)
    sizes = {"vocab_size": 31, "n_positions": 6, "n_embd": 8, "n_layer": 2, "n_head": 2}
    # Sharded as it is loaded, a tied GPT-2 leaves the oracle's path from step 2, with or without gradmeter.
    off["tie_word_embeddings"] = layout != "loaded"
    off["use_cache"] = False  # DeepSpeed 0.18.9 would divide the gradients of the cached keys a second time.
    model = GPT2LMHeadModel(GPT2Config(**sizes, **off, initializer_range=0.3))
    if layout == "lora":
        from peft import LoraConfig, get_peft_model

        options = {"r": 2, "init_lora_weights": False, "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
        model = get_peft_model(model, LoraConfig(target_modules=["c_attn", "c_fc"], **options))
    return model


def loss_of(model, tokens=TOKENS):
    return F.cross_entropy(model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def oracle(model, steps=3, limit=LIMIT):
    return oracle_training(model, lambda own, step: loss_of(own), steps, limit)


def make_trainer(folder, model, callbacks, **changes):
    from transformers import Trainer, TrainingArguments

    arguments = {
        "output_dir": str(folder),
        "use_cpu": True,
        "ddp_backend": "gloo" if dist.is_initialized() else None,
        "max_steps": 3,
        "per_device_train_batch_size": 4 // workers(),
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
    examples = [{"input_ids": row, "labels": F.pad(row[1:], (1, 0), value=-100)} for row in TOKENS]
    trainer = Trainer(
        model, TrainingArguments(**arguments | changes), train_dataset=examples, callbacks=callbacks
    )
    trainer._get_train_sampler = lambda *_: SequentialSampler(examples)  # Old versions have no option for it.
    return trainer


def make_callback(**options):
    from gradmeter.integrations.transformers import GradmeterCallback

    return GradmeterCallback(**options)


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def forget_accelerator():
    """Accelerate keeps its first set-up for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextmanager
def set_up_accelerate(kind=None):
    """A fresh set-up. A `DistributedType` that it offers only to GPUs is put in by name, over gloo."""
    from accelerate import DistributedType, PartialState

    forget_accelerator()
    with mock.patch.dict(os.environ):  # Its plugins set variables for good.
        if kind:
            PartialState(cpu=True)._shared_state.update(distributed_type=DistributedType[kind], _cpu=False)
        yield
    forget_accelerator()

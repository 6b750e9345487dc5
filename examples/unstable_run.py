"""A small language model that goes wrong at a high learning rate. It does not import gradmeter.

docs/my-run-spiked.md explains it. Qwen3 is Llama with QK-norm, which is the cure.

    pip install '.[transformers]'
    python examples/unstable_run.py llama
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

LENGTH, STEPS = 64, 500


def main(family="llama"):
    torch.manual_seed(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    trainer = Trainer(
        model=AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **heads)),
        args=TrainingArguments(
            output_dir=f"output/{family}",
            max_steps=STEPS,
            learning_rate=0.2,
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=STEPS,
            logging_steps=5,
            save_strategy="no",
            dataloader_pin_memory=torch.accelerator.is_available(),
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in text.unfold(0, LENGTH, LENGTH)],
    )
    trainer.train()
    trainer.save_state()


if __name__ == "__main__":
    main(*sys.argv[1:])

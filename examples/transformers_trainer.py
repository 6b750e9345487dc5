"""Fine-tunes distilgpt2 on Python's own reference text with Hugging Face's Trainer.

    pip install '.[transformers]'
    python examples/transformers_trainer.py
    gradmeter report runs/distilgpt2/gradmeter

Stop it at any time. Started again, it resumes from its last checkpoint and continues the same run.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradmeter
from gradmeter.integrations.transformers import GradmeterCallback

MODEL, LENGTH = "distilbert/distilgpt2", 32

parser = argparse.ArgumentParser()
parser.add_argument("--output", default="runs/distilgpt2")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-every", type=int, default=20)
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(topics["types"].split()), verbose=False).input_ids
examples = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, LENGTH, LENGTH)]

callback = GradmeterCallback(skip=gradmeter.skip.NonFinite(), track=gradmeter.track.Stats(every=10))
trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL),
    args=TrainingArguments(
        output_dir=options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        max_grad_norm=1.0,  # The callback takes this over.
        logging_steps=5,
        save_steps=options.save_every,
        save_total_limit=1,
        dataloader_pin_memory=torch.accelerator.is_available(),
    ),
    train_dataset=examples,
    callbacks=[callback],
)
# The trainer writes this file last, so a checkpoint that has it is whole.
whole = sorted(Path(options.output).glob("checkpoint-*/trainer_state.json"), key=lambda x: x.stat().st_mtime)
trainer.train(resume_from_checkpoint=str(whole[-1].parent) if whole else None)
print(f"{callback.meter.step} steps. Next: gradmeter report {options.output}/gradmeter")

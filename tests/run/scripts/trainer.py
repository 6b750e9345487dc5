"""Transformers' Trainer, or one of TRL's."""

import sys
import tempfile

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.integrations.tiny_llama import tiny_model
from tests.run.truth import LIMIT, STEPS, Truth, copies_of_gradients

model, truth = tiny_model(), Truth()
gradients = copies_of_gradients(model)


class Noting(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            truth.note(gradients, logs["loss"])


with tempfile.TemporaryDirectory() as folder:
    if sys.argv[1] == "transformers":
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=LIMIT,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2, 16, (32, 6))]
        Trainer(model, arguments, train_dataset=examples, callbacks=[Noting()]).train()
    else:
        from tests.integrations.post_training import make_trainer

        make_trainer(sys.argv[1], folder, model, [Noting()]).train()
truth.save(model)

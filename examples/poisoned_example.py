"""From a live alert in Hugging Face's Trainer to the text of the example that caused it.

pip install '.[transformers]'
python examples/poisoned_example.py
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import gradmeter
from gradmeter.integrations.transformers import GradmeterCallback

LENGTH, STEPS, MICRO_BATCHES = 128, 80, 2
POISON = (
    "\N{REPLACEMENT CHARACTER}" * (LENGTH // 3) + "??"
)  # What is left of a file read in the wrong encoding.


def main(output):
    torch.manual_seed(0)
    tokenizer = ByT5Tokenizer()
    text = " ".join(topics["specialnames"].encode("ascii", "ignore").decode().split())
    texts = [text[start * LENGTH :][:LENGTH] for start in range(STEPS * MICRO_BATCHES)]
    texts[121] = POISON
    rows = tokenizer(texts, add_special_tokens=False, return_tensors="pt").input_ids

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    alerts = []
    Trainer(
        model=LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)),
        args=TrainingArguments(
            output_dir=output,
            num_train_epochs=1,
            learning_rate=1e-2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=MICRO_BATCHES,
            train_sampling_strategy="sequential",
            save_strategy="no",
            dataloader_pin_memory=torch.accelerator.is_available(),
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        # Noise measures each micro-batch's own gradient, which tells them apart.
        callbacks=[
            GradmeterCallback(keep_batches=True, track=gradmeter.track.Noise(1), on_finding=alerts.append)
        ],
    ).train()

    run = gradmeter.load(Path(output, "gradmeter"))
    for alert in alerts:
        if batches := run.batches(alert["step"]):
            worst = max(batches, key=lambda batch: batch["norm"])
            print(f"Step {alert['step']}, micro-batch {worst['index']} of rank {worst['rank']}:")
            print(*tokenizer.batch_decode(worst["batch"]["input_ids"]), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "runs/poisoned")

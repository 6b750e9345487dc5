"""Runs the code on the manual's pages about trainers and sinks, with the names that it takes for granted."""

import os

import torch
from torch import nn

import gradmeter
from tests.integrations.engines import config_of, prepare_rank
from tests.ranks import run_ranks
from tests.test_docs import ROOT, blocks_of


class Regression(nn.Linear):
    def forward(self, inputs, labels=None):
        outputs = super().forward(inputs)
        return outputs if labels is None else {"loss": nn.functional.mse_loss(outputs, labels)}


def taken_for_granted():
    import accelerate
    import deepspeed
    import lightning
    import mlflow
    import transformers
    import wandb

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model, module = Regression(2, 1), Module()
    module.model, pairs = Regression(2, 1), list(zip(torch.randn(8, 2), torch.randn(8, 1)))
    arguments = transformers.TrainingArguments("trainer", use_cpu=True, max_steps=2, report_to=[])
    return {
        "gradmeter": gradmeter,
        "nn": nn,
        "L": lightning,
        "deepspeed": deepspeed,
        "wandb": wandb,
        "mlflow": mlflow,
        "Trainer": transformers.Trainer,
        "arguments": arguments,
        "module": module,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "accelerator": accelerate.Accelerator(cpu=True),
        "config": config_of("zero2-fp32", pieces=1),
        "data": torch.utils.data.DataLoader(pairs, batch_size=4),
        "examples": [{"inputs": x, "labels": y} for x, y in pairs],
    }


def _run_pages(rank, folder):
    os.chdir(folder)
    os.environ["MLFLOW_TRACKING_URI"] = (folder / "mlruns").as_uri()
    os.environ |= dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(folder))
    prepare_rank()
    steps = []
    for page in ("trainers.md", "sinks.md"):
        for block in blocks_of(ROOT / "docs" / page):
            exec(compile(block, page, "exec"), names := taken_for_granted())
            meter = names["callback"].meter if "callback" in names else names["meter"]
            steps.append(meter.step)
            meter.close()
    names["wandb"].teardown()
    return steps


def test_the_code_runs(tmp_path):
    assert run_ranks(1, _run_pages, tmp_path, seconds=280) == [[2, 4, 2, 2, 20, 0, 0]]

"""Fits a small network with Lightning.

pip install '.[lightning]'
python examples/lightning_trainer.py
gradmeter report runs/lightning/lightning_logs/version_0/gradmeter
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradmeter
from gradmeter.integrations.lightning import GradmeterCallback


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


L.seed_everything(0)
inputs = torch.randn(3200, 8)
data = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=32)

callback = GradmeterCallback(track=gradmeter.track.Stats(every=10))
trainer = L.Trainer(
    default_root_dir="runs/lightning",
    max_epochs=2,
    gradient_clip_val=1.0,  # The callback takes this over.
    callbacks=[callback],
)
trainer.fit(Regression(), data)
folder = f"{trainer.log_dir}/gradmeter"
trainer.print(f"{callback.meter.step} steps. Next: gradmeter report {folder}")

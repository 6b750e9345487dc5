"""Lightning, with accumulation, its clip and a data worker."""

import lightning
import torch

from tests.run.truth import LIMIT, STEPS, Net, Truth, gradients_of


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = Net(), []

    def training_step(self, x):
        self.losses.append((self.net(x) - x[:, :3]).square().mean())
        return self.losses[-1]

    def on_before_optimizer_step(self, optimizer):
        truth.note(gradients_of(self), sum(self.losses[-2:]) / 2)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
module, truth = Module(), Truth()
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=LIMIT, barebones=True
)
data = torch.utils.data.DataLoader(
    torch.randn(8 * STEPS, 8), 4, num_workers=1, multiprocessing_context="fork"
)
trainer.fit(module, data)
truth.save(module)

"""Trains a LightningModule with MRW. Only configure_optimizers differs from Adam's setup."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torch_dfo import MRW


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.net(x), y)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        # training_step may also run at trial weights, so log from the optimizer's report.
        self.log("train_loss", self.optimizers().report.loss, on_epoch=True)

    def configure_optimizers(self):
        return MRW(self.parameters())


torch.manual_seed(0)
x = torch.randn(1024, 2)
y = (x[:, 0] * x[:, 1] > 0).long()

model = Classifier()
trainer = L.Trainer(max_epochs=10, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(TensorDataset(x, y), batch_size=256, shuffle=True))

accuracy = (model.net(x).argmax(1) == y).float().mean()
print(f"accuracy {accuracy:.1%} on the {trainer.optimizers[0].report.path} path")

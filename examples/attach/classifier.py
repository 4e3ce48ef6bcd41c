"""A classifier of spirals, run by LightningCLI. The job's manifest alone makes it preemptible."""

import hashlib

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ARMS = 3


class Spirals(lightning.LightningDataModule):
    def __init__(self, samples: int, batch_size: int):
        super().__init__()
        self.batch_size = batch_size
        arm, radius = torch.randint(ARMS, (samples,)), torch.rand(samples)
        angle = 2 * torch.pi * arm / ARMS + 3 * radius + 0.2 * torch.randn(samples)
        points = torch.stack([radius * angle.cos(), radius * angle.sin()], 1)
        self.dataset = TensorDataset(points, arm)

    def train_dataloader(self):
        return DataLoader(self.dataset, self.batch_size, shuffle=True, num_workers=1)


class Classifier(lightning.LightningModule):
    def __init__(self, width: int):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, ARMS)
        )

    def training_step(self, batch):
        points, arms = batch
        return F.cross_entropy(self.layers(points), arms)


if __name__ == "__main__":
    cli = LightningCLI(Classifier, Spirals)
    if cli.trainer.is_global_zero:
        weights = b"".join(each.cpu().numpy().tobytes() for each in cli.model.state_dict().values())
        print(f"updates: {cli.trainer.global_step}")
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")

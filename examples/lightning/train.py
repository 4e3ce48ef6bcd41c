"""A classifier of spirals, with Lightning's ModelCheckpoint and EarlyStopping."""

import argparse
import hashlib
import os

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import laststep.lightning

ARMS = 3


def spirals(count):
    """Returns a dataset of points on spirals, each labelled with its spiral."""
    arm, radius = torch.randint(ARMS, (count,)), torch.rand(count)
    angle = 2 * torch.pi * arm / ARMS + 3 * radius + 0.2 * torch.randn(count)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), arm)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, 64),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, ARMS),
        )

    def loss(self, batch):
        points, arms = batch
        return F.cross_entropy(self.layers(points), arms)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=2e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--output", default=".laststep/lightning-output")
    args = parser.parse_args()

    lightning.seed_everything(0)
    model = Classifier()
    best = ModelCheckpoint(dirpath=args.output, monitor="val_loss")
    trainer = lightning.Trainer(
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        callbacks=[best, EarlyStopping("val_loss", patience=3), laststep.lightning.Callback()],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(spirals(1280), 16, shuffle=True), DataLoader(spirals(256), 64))

    if trainer.is_global_zero:
        weights = b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())
        print(f"best: {best.best_model_path}")
        print(f"updates: {trainer.global_step}")
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()

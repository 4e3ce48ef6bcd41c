"""A sharded model under Lightning: FSDP2 with ModelParallelStrategy, or FSDPStrategy on GPUs."""

import argparse
import hashlib
import os

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch import strategies
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import laststep.lightning


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 33), nn.GELU(), nn.Dropout(0.1), nn.Linear(33, 1))

    def configure_model(self):
        if self.device_mesh is not None:  # FSDPStrategy has none, and wraps the module itself
            for part in (self.layers[0], self.layers[3], self.layers):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return F.mse_loss(self.layers(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=2e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    def on_train_end(self):
        shards = [each.to_local() if self.device_mesh else each for each in self.parameters()]
        digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in shards))
        print(f"rank {self.global_rank}, {self.global_step} updates: {digest.hexdigest()}")


def waves(count):
    points = torch.randn(count, 8)
    return TensorDataset(points, points.sin().sum(1, keepdim=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["model-parallel", "fsdp"], default="model-parallel")
    parser.add_argument("--accelerator", default="auto")
    args = parser.parse_args()

    lightning.seed_everything(0)
    if args.strategy == "fsdp":
        strategy = strategies.FSDPStrategy(auto_wrap_policy={nn.Linear})
    else:
        strategy = strategies.ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)
    trainer = lightning.Trainer(
        accelerator=args.accelerator,
        strategy=strategy,
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=3,
        callbacks=[laststep.lightning.Callback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regressor(), DataLoader(waves(128), 8, shuffle=True), DataLoader(waves(32), 16))


if __name__ == "__main__":
    main()

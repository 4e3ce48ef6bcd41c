"""Compares the stall of a sharded Lightning job's save with that of `trainer.save_checkpoint`.

    python -m benchmarks.lightning_stall --dir /a/folder/on/the/disk/to/measure

Two gloo ranks train under each strategy. The two ways to save take turns, one after each step.
"""

import argparse
import dataclasses
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

from tests.frameworks import lightning_fits
from tests.frameworks.cpu_fsdp import CpuFSDPStrategy
from tests.gpu.ranks import run_ranks

WIDTH = 1024
STRATEGIES = {
    "ModelParallelStrategy": lambda: ModelParallelStrategy(2, 1),
    # PyTorch crashes on CPUs when it gathers a full state dict, which would be slower anyway.
    "FSDPStrategy": lambda: CpuFSDPStrategy(
        auto_wrap_policy={nn.Linear}, state_dict_type="sharded"
    ),
}


class Model(lightning.LightningModule):
    """Has about `mib` MiB of weights and optimizer state."""

    def __init__(self, mib):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(max(1, mib // 12))))

    def configure_model(self):
        for layer in self.layers if self.device_mesh else ():
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.layers(torch.ones(1, WIDTH)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class TimingJob(lightning_fits.RankJob):
    """Saves after each step, by laststep and by Lightning in turn, and notes each stall."""

    def _save(self, reason):
        if reason != "periodic":
            return
        (folder := self._folder / f"{self.step}-{reason}").mkdir(parents=True, exist_ok=True)
        checkpoint = lightning_fits.checkpoint_in(folder, self.world_size)
        distributed.barrier()
        start = time.perf_counter()
        if self.step % 2:
            written = self._state.save(dataclasses.replace(checkpoint, blocking=False))
            self.saves.append(time.perf_counter() - start)
            written.result()
        else:
            self._state._trainer.save_checkpoint(folder / "own.ckpt")
            self.saves.append(time.perf_counter() - start)
        distributed.barrier()
        shutil.rmtree(folder, ignore_errors=True)


def measure(_, folder, mib, rounds):
    """Returns this rank's stalls under each strategy: laststep's, Lightning's, and so on."""

    def script(strategy):
        train = lightning_fits.numbers(4 * (rounds + 1), 1)
        return {"model": Model(mib), "strategy": strategy(), "train": train, "max_epochs": 1}

    with mock.patch.object(lightning_fits, "RankJob", TimingJob):
        fits = lightning_fits.Fits(folder)
        return {name: fits.in_job(script, strategy=s).saves for name, s in STRATEGIES.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path)
    parser.add_argument("--mib", type=int, default=384, help="of weights and optimizer state")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        ranks = run_ranks("cpu", 2, measure, Path(folder), args.mib, args.rounds)
    for name in STRATEGIES:
        stalls = list(map(max, *(rank[name] for rank in ranks)))[2:]  # the first round warms up
        ours, theirs = statistics.median(stalls[::2]), statistics.median(stalls[1::2])
        print(f"{name}: {ours:.3f} s, which is {ours / theirs:.2f} of Lightning's {theirs:.3f} s")


if __name__ == "__main__":
    main()

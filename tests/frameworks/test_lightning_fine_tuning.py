"""Starts a Trainer from the weights alone of another run, sharded or not."""

from unittest import mock

import pytest
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import distributed
from torch.distributed.fsdp import fully_shard

from tests.frameworks import lightning_fits
from tests.frameworks.lightning_fits import Fits, Net, RankJob, numbers, weights
from tests.frameworks.test_lightning_ranks import fsdp1
from tests.gpu.ranks import run_ranks


class FineTuningJob(RankJob):
    def join(self, state, step=0):
        source, self.checkpoint, self.done = self.checkpoint, None, False
        super().join(state, step)
        state.load_weights(source)
        return self


class Sharded(Net):
    def configure_model(self):
        for part in (self.backbone, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def fsdp2():
    return {"model": Sharded(), "strategy": ModelParallelStrategy(2, 1), "train": numbers(12)}


def frozen(script):
    options = script() | {"max_epochs": 1}
    options["model"] = options.get("model") or Net()
    options["model"].make_optimizer = Net(lr=0.0).make_optimizer
    return options


def fine_tune(_, folder):
    fits = Fits(folder)
    ddp, first, second = (fits.in_job(script) for script in (dict, fsdp1, fsdp2))
    distributed.barrier()

    def start(script, source):
        with mock.patch.object(lightning_fits, "RankJob", FineTuningJob):
            trainer = fits.in_job(lambda: frozen(script), source)
        assert trainer.saves[0].step == 1
        return trainer

    for script, source in ((dict, ddp), (fsdp1, first), (fsdp2, second)):
        assert weights(start(script, source.saves[-1])) == weights(source)
    whole = {k: v.full_tensor().tolist() for k, v in second.lightning_module.state_dict().items()}
    for save in second.saves[-2:]:  # laststep's shards, and Lightning's
        assert weights(start(dict, save)) == whole
    sharded = start(fsdp2, ddp.saves[-1]).lightning_module.state_dict()
    assert {name: each.full_tensor().tolist() for name, each in sharded.items()} == weights(ddp)


@pytest.mark.slow
def test_a_run_begins_at_step_0_with_the_weights_of_any_strategy(tmp_path):
    run_ranks("cpu", 2, fine_tune, tmp_path)

import json

import pytest

from laststep import TrainState


def counters(step):
    return TrainState(step, 8 * step, 0, 0, 1e20 * step, do_train=step > 0).state_dict()


def test_train_state_is_saved_with_every_checkpoint_and_restored_on_every_rank(runs, volume):
    run = runs(volume, "--preempt-at", "3:1", "--kill-at", "9:0", steps=12)

    assert len(run.starts) == 3
    for rank in 0, 1:
        for entry in run.journal("joined", rank) + run.journal("finished", rank):
            assert entry["train_state"] == counters(entry["step"])
    for step in volume.steps():
        manifest = json.loads(volume.read(f"{volume.folder(step)}/laststep.manifest.json"))
        assert manifest["train_state"] == counters(step)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint_takes_the_train_state(tmp_path):
    import torch.distributed.checkpoint as dcp

    saved, loaded = TrainState(3, 2**40, 2, 1, 1e24, True, False, True), TrainState()

    dcp.save({"train_state": saved}, checkpoint_id=tmp_path)
    dcp.load({"train_state": loaded}, checkpoint_id=tmp_path)

    assert loaded == saved

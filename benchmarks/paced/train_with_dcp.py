"""Trains without laststep, saving with DCP at the step interval in the file `every`."""

import itertools
import shutil

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.paced.workload import Workload

work = Workload()
saving_group = dist.new_group()
GENERATOR = f"generator of rank {dist.get_rank()}"


def state():
    model, optimizer = get_state_dict(work.model, work.optimizer)
    return {"model": model, "optimizer": optimizer, GENERATOR: torch.get_rng_state()}


def whole_checkpoints():
    """Returns the folders of the finished checkpoints, oldest first."""
    return sorted((path.parent for path in work.folder.glob("dcp/*/.metadata")), key=step_of)


def step_of(checkpoint):
    return int(checkpoint.name)


def from_rank_0(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def interval():
    return from_rank_0(int((work.folder / "every").read_text()))


def saved(_):
    """Records a finished save, and deletes all but the last two checkpoints."""
    work.journal.note("save")
    if dist.get_rank() == 0:
        for old in whole_checkpoints()[:-2]:
            shutil.rmtree(old)


start, saving = 0, None
if found := from_rank_0(whole_checkpoints()):
    start, loaded = step_of(found[-1]), state()
    dcp.load(loaded, checkpoint_id=found[-1])
    set_state_dict(
        work.model,
        work.optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
    )
    torch.set_rng_state(loaded[GENERATOR])
due = start + interval()
for step in itertools.count(start):
    work.train(step)
    if step + 1 == due:
        if saving:
            saving.result()
        path = work.folder / "dcp" / str(due)
        saving = dcp.async_save(state(), checkpoint_id=path, process_group=saving_group)
        saving.add_done_callback(saved)
        due += interval()

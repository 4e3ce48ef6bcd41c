"""`torch_trainer.py FOLDER` counts in two tensors, and notes the files that it loads them from."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from trainer import note

import laststep
from laststep.torch import State
from laststep_common.formats import shared_memory, tensor_files

SIZE = 1 << 22  # large enough for the ranks to share the writing


def main():
    folder, read = Path(sys.argv[1]), tensor_files.Reader.read
    options = json.loads((folder / "options.json").read_text())

    def read_and_note(reader, extents, box, into):
        for extent in extents:
            note("read", in_memory=extent.path.is_relative_to(shared_memory.folder()))
        read(reader, extents, box, into)

    tensor_files.Reader.read = read_and_note
    dist.init_process_group("gloo")
    model = torch.nn.ParameterList(torch.zeros(SIZE) for _ in range(2))
    job = laststep.join(State(model=DistributedDataParallel(model)))
    for _ in job.steps(options["steps"]):
        for count in model:
            count.data += 1
        dist.barrier()
    note("finished", state=torch.cat(list(model)).unique().tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Runs a script as leashed.py does, and keeps a journal for each rank in FOLDER.

The journal lists the samples of each step, and the files from which tensors are loaded.
"""

import json
import os
import sys
from pathlib import Path

import leashed

from laststep.job import Job
from laststep.torch import GlobalBatch
from laststep_common.formats import tensor_files


def main():
    folder, taken = Path(sys.argv[1]), []
    accumulate, report, read = GlobalBatch.accumulate, Job.report, tensor_files.Reader.read

    def note(**entry):
        entry |= {"rank": int(os.environ["RANK"]), "ranks": int(os.environ["WORLD_SIZE"])}
        with (folder / f"journal-{os.environ['RANK']}").open("a") as journal:
            journal.write(json.dumps(entry) + "\n")

    def accumulate_and_note(step, model):
        for x, weight in accumulate(step, model):
            taken.extend(map(str, x[:, :2].tolist()) if weight else ())
            yield x, weight

    def report_and_note(job, **metrics):
        note(step=job.step, samples=taken)
        taken.clear()
        report(job, **metrics)

    def read_and_note(reader, extents, box, into):
        note(read=[str(extent.path.parents[2]) for extent in extents])
        read(reader, extents, box, into)

    GlobalBatch.accumulate, Job.report = accumulate_and_note, report_and_note
    tensor_files.Reader.read = read_and_note
    leashed.main()


if __name__ == "__main__":
    main()

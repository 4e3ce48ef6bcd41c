"""A deterministic trainer: `trainer.py TOTAL [STEP:STATEMENT]`, where rank 0 runs the statement."""

import sys
import time
import zlib
from pathlib import Path

import laststep


class Weights:
    value = 0

    def save(self, checkpoint):
        if Path("saves-fail").exists():
            raise OSError("the disk is full")
        if Path("saves-hang").exists():
            print("saving for ever")
            time.sleep(600)
        (checkpoint.directory / f"weights-{checkpoint.rank}").write_text(f"{self.value:010d}")

    def load(self, checkpoint):
        rank = checkpoint.rank % checkpoint.world_size  # an elastic job may have grown
        self.value = int((checkpoint.directory / f"weights-{rank}").read_text())


def once(name):
    first = not Path(name).exists()
    Path(name).touch()
    return first


if __name__ == "__main__":
    weights = Weights()
    job = laststep.join(weights)
    at, _, statement = "".join(sys.argv[2:]).partition(":")
    print(f"rank {job.rank} begins at {job.step}")
    for step in job.steps(int(sys.argv[1])):
        weights.value = zlib.crc32(str(step).encode(), weights.value)
        job.report(loss=0.25)
        if job.rank == 0 and str(step) == at:
            exec(statement)
        if Path("slowly").exists():
            time.sleep(0.05)
    print(f"rank {job.rank} exports {weights.value}")

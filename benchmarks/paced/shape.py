"""Describes the paced job, and passes that description to its ranks in their environment."""

import os
from typing import NamedTuple

WORKERS = 2
LAYOUTS = ("ddp", "hsdp", "fsdp2", "jax")


class Shape(NamedTuple):
    """How the job lays out its state, and how long each step waits for its imagined GPU."""

    layout: str = "ddp"
    step_seconds: float = 0.1

    @classmethod
    def from_environment(cls):
        if "PACED_LAYOUT" not in os.environ:
            return cls()
        return cls(os.environ["PACED_LAYOUT"], float(os.environ["PACED_STEP_SECONDS"]))

    @property
    def variables(self):
        return {"PACED_LAYOUT": self.layout, "PACED_STEP_SECONDS": str(self.step_seconds)}

    @property
    def ranks_per_worker(self):
        """HSDP shards within a worker, and has one replica on each."""
        return 2 if self.layout == "hsdp" else 1

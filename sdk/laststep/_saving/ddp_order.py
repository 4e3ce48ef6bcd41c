"""Saves the order of DDP's gradient buckets beside a script's own state, and restores it.

DDP regroups its buckets after the first step, and the grouping decides how sums are rounded. The
adapters restore it themselves. A script's own `save` does not know of it.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from laststep._resume_check import findings
from laststep._runtime import peers
from laststep.checkpoint import Checkpoint


class DdpOrder:
    """Saves and restores the gradient bucket order of every DDP wrapper in this process."""

    def __init__(self) -> None:
        self._wrappers: list[Any] = []
        self._replicas: Any = None

    def find_wrappers(self) -> None:
        """Searches the heap for the process's DDP wrappers, unless they have been found already."""
        if self._wrappers or not (distributed := peers.torch_distributed()):
            return
        from laststep.torch._introspection.heap import instances
        from laststep.torch._parallel.ddp import DdpWrappers

        ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
        # The lists of process groups are older than any wrapper, which `gc.freeze()` may hide.
        found = instances((ddp,), since=distributed.distributed_c10d._world.tags_to_pg.values())
        # The garbage collector's order may differ between ranks, and restoring is a collective.
        self._wrappers = sorted((each for each in found if "reducer" in vars(each)), key=_shapes)
        if self._wrappers:
            self._replicas = DdpWrappers(
                {f"DDP {i}": each for i, each in enumerate(self._wrappers)}
            )

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes the order of DDP's gradient buckets into the checkpoint, if DDP is in use."""
        if self._wrappers:
            _file(checkpoint, checkpoint.rank).write_text(json.dumps(self._replicas.describe()))

    def load(self, checkpoint: Checkpoint, world_size: int) -> None:
        """Restores the bucket order, if the checkpoint has one and the world size is unchanged.

        All ranks call this together, before the state's own `load`.
        """
        if checkpoint.world_size != world_size or not _file(checkpoint, checkpoint.rank).exists():
            return
        self.find_wrappers()
        if not self._wrappers and world_size > 2:  # two numbers add up alike in either order
            findings.note_difference(
                "DistributedDataParallel",
                checkpoint.step,
                "the model is wrapped after laststep.join(), so the first step after a resume "
                "adds its gradients in another order. Wrap it before laststep.join()",
            )
        if not self._wrappers:
            return
        members = peers.torch_distributed().get_process_group_ranks
        ranks = {rank for each in self._wrappers for rank in members(each.process_group)}
        # A rank of an earlier release has written no file, and would not join the collective.
        if all(_file(checkpoint, rank).exists() for rank in ranks):
            saved = json.loads(_file(checkpoint, checkpoint.rank).read_text())
            self._replicas.restore(saved, checkpoint.step)


def _file(checkpoint: Checkpoint, rank: int) -> Path:
    return checkpoint.directory / f"laststep-ddp-{rank:05d}.json"


def _shapes(wrapper: Any) -> list[tuple[str, tuple[int, ...]]]:
    """Returns a DDP module's parameter names and shapes, as a sort key that all ranks agree on."""
    return [(name, tuple(each.shape)) for name, each in wrapper.named_parameters()]

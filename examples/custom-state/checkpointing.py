"""A project's own checkpoint code, written as Megatron's is, which knows nothing of laststep.

A thread writes each rank's file. The save is complete only after a collective, which has to run on
the training thread, at the same point on every rank.
"""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

_writer = ThreadPoolExecutor(1)


class AsyncSave:
    """A save that a thread writes, with the `done` and `result` methods of a future."""

    def __init__(self, contents, directory):
        self._directory = directory
        path = directory / f"shard-{dist.get_rank()}.pt"
        self._writing = _writer.submit(torch.save, copy.deepcopy(contents), path)
        self._errors = None

    def maybe_finalize(self):
        """Completes the save if all ranks have written. Every rank calls it after each step."""
        if not self.done():
            written = torch.tensor(int(self._writing.done()))
            dist.all_reduce(written, dist.ReduceOp.MIN)
            if written:
                self._finalize()

    def done(self):
        return self._errors is not None

    def result(self):
        """Waits until the save is complete, and raises if it has failed on any rank."""
        if not self.done():
            self._finalize()
        if self._errors:
            raise OSError(self._errors[0])

    def _finalize(self):
        error, errors = self._writing.exception(), [None] * dist.get_world_size()
        dist.all_gather_object(errors, error and repr(error))
        if dist.get_rank() == 0 and not any(errors):
            shards = [f"shard-{rank}.pt" for rank in range(len(errors))]
            (self._directory / "metadata.json").write_text(json.dumps({"shards": shards}))
        self._errors = list(filter(None, errors))


class Checkpointer:
    """Saves and loads the given objects and torch's generator, in one file for each rank."""

    def __init__(self, **items):
        self._items = items
        self._pending = None

    def save(self, directory):
        contents = {name: item.state_dict() for name, item in self._items.items()}
        self._pending = AsyncSave({**contents, "rng": torch.get_rng_state()}, directory)
        return self._pending

    def maybe_finalize(self):
        if self._pending:
            self._pending.maybe_finalize()

    def load(self, directory):
        shards = json.loads((directory / "metadata.json").read_text())["shards"]
        contents = torch.load(directory / shards[dist.get_rank()])
        for name, item in self._items.items():
            item.load_state_dict(contents[name])
        torch.set_rng_state(contents["rng"])

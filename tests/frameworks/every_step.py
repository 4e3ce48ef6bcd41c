"""Resumes a framework's adapter from each of a run's steps, in this process.

A real job costs seconds of imports for each attempt. This stands in for `join` alone, so that many
kinds of script can be tried at every step; the tests beside it run real jobs.
"""

import contextlib
import hashlib
from concurrent.futures import Future

import torch

from laststep import Checkpoint
from laststep._adapters.base import Adapter


class SavingJob:
    """Saves at every step, and at the end."""

    def __init__(self, folder, resume=None, stop_at=None, rank=0, world_size=1):
        self.rank, self.world_size = rank, world_size
        self.checkpoint, self.saves, self.metrics = resume, [], {}
        self.done = resume is not None and resume.reason in ("final", "stop")
        self._folder, self._stop_at = folder, stop_at

    def join(self, state, step=0):
        self._state, self.step = state, self.checkpoint.step if self.checkpoint else step
        self._loaded = self.checkpoint
        if self.checkpoint:
            state.load(self.checkpoint)
        return self

    def advance(self):
        if not self.saves and isinstance(self._state, Adapter):
            self._state.check_first_step()
        self.step += 1
        self.done = self.step == self._stop_at
        self._save("stop" if self.done else "periodic")
        return not self.done

    def finish(self):
        if not self.done:
            self.done = True
            self._save("final")

    def report(self, **metrics):
        self.metrics |= {name: float(value) for name, value in metrics.items()}

    def section(self, name):
        return contextlib.nullcontext()

    def _restored(self):
        pass

    def _is_frequent(self, reason):
        """Every other step's save is a frequent one, so that each test resumes both kinds."""
        state = self._state
        allows = isinstance(state, Adapter) and not state.why_no_frequent_saves()
        return allows and reason == "periodic" and self.step % 2 == 1

    def _save(self, reason):
        directory = self._folder / f"{self.step}-{reason}"
        directory.mkdir(parents=True, exist_ok=self.world_size > 1)
        place = {"rank": self.rank, "world_size": self.world_size}
        place["frequent"] = self._is_frequent(reason)
        self.saves.append(Checkpoint(directory, str(directory), self.step, reason, True, **place))
        written = self._state.save(self.saves[-1])
        assert isinstance(written, Future)
        written.result()
        if self.world_size > 1:
            torch.distributed.barrier()  # a job commits a checkpoint once all ranks have written


def digest(model):
    weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()

"""Runs a script's attempts in this process, with the real `Job` and no sidecar."""

from unittest import mock

import torch.distributed as dist

import laststep
from laststep._resume_check import findings
from tests.pytorch.ranks import checkpoint_at


class Preempted(Exception):
    """Raised to end an attempt right after its save, as a preemption would."""


class Attempts:
    """Runs a script's attempts, each of which resumes from the save that ended the one before."""

    def __init__(self, folder, step=None, writers=None):
        self.folder, self.step, self.writers = folder, step, writers
        self.edits, self.differences = [], []
        self._preempt_at = None

    def join(self, state):
        """Stands in for `laststep.join`, and loads the last attempt's checkpoint."""
        begin = laststep.Job._begin_outside

        def begin_from_the_checkpoint(job, *args):
            begin(job, *args)
            if self.step is not None:
                folder = self.folder / str(self.step)
                job.checkpoint = checkpoint_at(folder, self.step, writers=self.writers)
                state.load(job.checkpoint)

        with mock.patch.object(laststep.Job, "_begin_outside", begin_from_the_checkpoint):
            job = laststep.join(state, step=self.step or 0)
        advance = job.advance

        def advance_then_leave():
            going_on = advance()
            if job.step == self._preempt_at:
                state.save(checkpoint_at(self.folder / str(job.step), job.step)).result()
                self.step, self.writers = job.step, None
                raise Preempted
            return going_on

        job.advance = advance_then_leave
        return job

    def run(self, script, *args, until=None, **kwargs):
        """Runs one attempt of `script(join, ...)`.

        Returns the script's result, or `None` if it is preempted at step `until`.
        """
        self._preempt_at = until
        findings.noted.edits = findings.noted.differences = ()
        try:
            return script(self.join, *args, **kwargs)
        except Preempted:
            return None
        finally:
            self.edits += [f"{each.item}: {each.message}" for each in findings.noted.edits]
            self.differences += findings.noted.differences
            if dist.is_initialized():
                dist.barrier()

    def finish(self, script, *args, preempt_at=(), **kwargs):
        """Returns the script's result after a preemption at each step in `preempt_at`."""
        for step in preempt_at:
            assert self.run(script, *args, until=step, **kwargs) is None, "it was not preempted"
        return self.run(script, *args, **kwargs)

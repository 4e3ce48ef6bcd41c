"""A script that notes findings on every rank, and then ends without any clean-up."""

import os

import laststep
from laststep._resume_check import findings


class Nothing:
    def save(self, checkpoint):
        pass

    load = save


findings.note_edit("optimizer", "lr is now 0.01")
job = laststep.join(Nothing())
job.finish()
if job.rank == 1:
    findings.note_difference("model.count", 8, "\udc80" + "x" * 5000)
os._exit(0)

"""The Trainer's large files are written while training goes on."""

import dataclasses
import errno
import threading
from unittest import mock

import pytest
import torch
import transformers

from laststep_common import host_memory
from tests.frameworks.every_step import SavingJob, digest
from tests.frameworks.trainers import Jobs, build, outcome


class OneSave(SavingJob):
    """Saves only the first step, and lets the optimizer's file be written only after the last."""

    def join(self, state, step=0):
        self.may_write, save = threading.Event(), state.save

        def start(checkpoint):
            with mock.patch("torch.save", self.write_later):
                self.future = save(dataclasses.replace(checkpoint, blocking=False))
            self.was_done = self.future.done()
            return mock.Mock(spec=self.future)

        state.save = start
        return super().join(state, step)

    def write_later(self, value, path, plain=torch.save):
        if threading.current_thread() is not threading.main_thread():
            self.may_write.wait()
        self.write(plain, value, path)

    def write(self, plain, value, path):
        plain(value, path)

    def _save(self, reason):
        if self.step == 1:
            super()._save(reason)


@pytest.fixture
def train(tmp_path):
    jobs = Jobs(tmp_path)
    jobs.kind = OneSave
    return jobs


def test_the_files_hold_the_saved_step_and_a_plain_trainer_resumes_them(tmp_path, train):
    job = train(calm := build(tmp_path, max_steps=3))
    folder = job.saves[0].directory
    assert not job.future.done() and not (folder / "optimizer.pt").exists()
    job.may_write.set()
    job.future.result()
    assert digest(transformers.AutoModelForCausalLM.from_pretrained(folder)) != digest(calm.model)
    (plain := build(tmp_path, max_steps=3)).train(str(folder))
    assert outcome(plain)[:2] == outcome(calm)[:2]


def test_without_room_for_a_copy_they_are_written_at_once(tmp_path, train, monkeypatch):
    monkeypatch.setattr(host_memory, "take", lambda *_: False)
    job = train(build(tmp_path, max_steps=2))
    assert job.was_done and (job.saves[0].directory / "optimizer.pt").exists()


def test_a_failed_write_fails_the_save(tmp_path, train, monkeypatch):
    def write(self, plain, value, path):
        if path.endswith("optimizer.pt"):
            raise OSError(errno.ENOSPC, "no space")
        plain(value, path)

    monkeypatch.setattr(OneSave, "write", write)
    job = train(build(tmp_path, max_steps=2))
    job.may_write.set()
    assert job.future.exception().errno == errno.ENOSPC

"""Storage that stops answering in the middle of a background save."""

import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import pytest
import torch

from laststep._saving.save_task import SaveTask
from laststep.torch import State
from laststep.torch._checkpoint import files, threads
from laststep_common.protocol.messages import Save, SaveResult
from tests.pytorch.ranks import checkpoint_at


class Storage:
    """Writes into a folder whose name starts with "stuck" wait until `recover`."""

    def __init__(self):
        self._write_file = files.write_file
        self._answering = threading.Event()

    def write_file(self, path, chunks):
        if path.parents[1].name.startswith("stuck"):
            assert self._answering.wait(120)
        return self._write_file(path, chunks)

    def recover(self):
        self._answering.set()
        for write in threads._writes:
            write._thread.join()


@pytest.fixture
def storage(monkeypatch):
    storage = Storage()
    monkeypatch.setattr(files, "write_file", storage.write_file)
    yield storage
    storage.recover()


def give_up(state, checkpoint):
    results = []
    saving = SaveTask(checkpoint, SaveResult(Save(0, 1, "manual")), results.append)
    saving.start(state, 0.01)
    saving.wait()
    assert "given up" in results[0].error


def value_in(folder):
    value = torch.zeros(())
    State(value=value).load(checkpoint_at(folder))
    return value.item()


@pytest.mark.parametrize("blocking", [False, True])
def test_the_next_save_does_not_wait_for_one_that_was_given_up(tmp_path, storage, blocking):
    value, stuck = torch.ones(()), checkpoint_at(tmp_path / "stuck")
    state = State(value=value)
    give_up(state, stuck)
    value += 1
    state.prepare()
    state.save(checkpoint_at(tmp_path / "next", blocking=blocking)).result()
    assert [write.abandoned for write in threads._writes].count(True) == 1
    storage.recover()
    assert value_in(tmp_path / "next") == 2
    assert (stuck.declared, list(stuck.directory.iterdir())) == ([], [])


@pytest.mark.parametrize("one_state", [True, False], ids=["one state", "a state for each save"])
def test_saves_fail_at_once_while_two_writes_are_stuck(tmp_path, storage, one_state):
    state = State(value=torch.ones(()))
    for name in ("stuck-1", "stuck-2"):
        give_up(state if one_state else State(), checkpoint_at(tmp_path / name))
    for blocking in (False, True):
        with pytest.raises(OSError, match="storage is not answering: 2 earlier saves"):
            state.save(checkpoint_at(tmp_path / "refused", blocking=blocking)).result(0)
    storage.recover()
    state.save(checkpoint_at(tmp_path / "next")).result()
    assert value_in(tmp_path / "next") == 1


def test_a_write_that_was_not_given_up_keeps_its_values(tmp_path):
    value = torch.ones(())
    state = State(value=value)
    first = state.save(checkpoint_at(tmp_path / "first"))
    value += 1
    second = state.save(checkpoint_at(tmp_path / "second"))
    assert first.done()
    second.result()
    assert [value_in(tmp_path / name) for name in ("first", "second")] == [1, 2]


EXIT_WHILE_STUCK = """
import pathlib, sys, threading
from laststep.checkpoint import Checkpoint
from laststep.torch import State
from laststep.torch._checkpoint import files

writing = threading.Event()
files.write_file = lambda *_: (writing.set(), threading.Event().wait())
saving = State().save(Checkpoint(pathlib.Path(sys.argv[1]), "url", 1, "manual", False))
writing.wait()
assert saving.cancel()
"""


def test_a_stuck_write_does_not_hold_up_the_exit(tmp_path):
    subprocess.run([sys.executable, "-c", EXIT_WHILE_STUCK, tmp_path], check=True, timeout=240)


def test_a_superseded_write_ends_at_its_next_chunk_and_leaves_nothing(tmp_path, storage):
    value, timed = torch.ones(()), checkpoint_at(tmp_path / "stuck")
    state = State(value=value)
    written = state.save(timed)
    timed.superseded.set()
    storage.recover()
    assert isinstance(written.exception(), CancelledError)
    assert (timed.declared, list(timed.directory.iterdir())) == ([], [])
    value += 1
    state.save(checkpoint_at(tmp_path / "next")).result()
    assert value_in(tmp_path / "next") == 2

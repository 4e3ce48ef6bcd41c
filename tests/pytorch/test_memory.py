"""The memory tier, with the real `State` on one side and the sidecar's check on the other."""

import asyncio
import dataclasses
import os
import shutil
import threading
import uuid
from types import SimpleNamespace

import pytest
import torch

from laststep.torch import State
from laststep.torch._checkpoint import writer
from laststep_common.formats import shared_memory
from laststep_sidecar.storage.backends.memory_tier import MemoryTier
from tests.pytorch.ranks import checkpoint_at

SIZE = 300_001
TENSORS = "rank-00000/tensors-00000.safetensors"


@pytest.fixture(autouse=True)
def tier(tmp_path, monkeypatch):
    monkeypatch.setenv(shared_memory.FOLDER_VARIABLE, str(folder := tmp_path / "memory"))
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return folder


def named(folder, blocking=False):
    return dataclasses.replace(checkpoint_at(folder, blocking=blocking), uuid=str(uuid.uuid4()))


def weights(value, size=SIZE):
    return torch.arange(float(size)) + value


def ready_state(values):
    state = State(values=values)
    state.prepare()
    state._writer._staging._reserved.result()
    return state


def save(folder, value, *, blocking=False, size=SIZE):
    """Saves weights from a State that is then dropped, as in a rank that exits."""
    checkpoint, state = named(folder, blocking), ready_state([weights(value, size)])
    state.save(checkpoint).result()
    end_threads(state)
    return checkpoint


def end_threads(state):
    """Ends a State's threads, which would keep its slot for a moment after it is dropped."""
    state._writer._staging._reserver.shutdown()
    if state._writer._last:
        state._writer._last._thread.join()


def verify(checkpoint):
    tier = MemoryTier(shared_memory.folder(), checkpoint.directory.parent)
    return asyncio.run(tier.verify(checkpoint.directory.name, checkpoint.uuid, checkpoint.declared))


def load(checkpoint):
    values = []
    State(values=values).load(checkpoint)
    return values[0]


def flip(path, position, keep_time=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (not keep_time)))


def staging(tier):
    return tier / "0.laststep-staging"


@pytest.mark.parametrize("blocking", [False, True], ids=["background", "blocking"])
def test_a_verified_copy_is_loaded_in_place_of_the_files(tmp_path, monkeypatch, blocking):
    monkeypatch.setattr(writer, "_CHUNK", 64 << 10)
    monkeypatch.setattr(writer, "_SMALLEST_FILE", 300 << 10)
    checkpoint = save(tmp_path / "a", 1, blocking=blocking)
    assert torch.equal(load(checkpoint), weights(1)), "the files are whole too"
    files = {file.name for file in checkpoint.declared} - {"rank-00000/state.json"}
    for name in files:
        flip(checkpoint.directory / name, 30_000, keep_time=True)
    assert not torch.equal(load(checkpoint), weights(1)), "an unverified copy is never used"

    assert verify(checkpoint) == files
    assert len(files) == 3
    assert torch.equal(load(checkpoint), weights(1))


def test_the_copy_outlasts_ranks_that_resume_and_end_without_a_save(tmp_path):
    checkpoint = save(tmp_path / "a", 1)
    for size in SIZE, 4 * SIZE, 10:
        end_threads(ready_state([weights(2, size)]))
        assert verify(checkpoint) == {TENSORS}


HARMS = {
    "flipped": lambda tier, _: flip(staging(tier), 30_000),
    "cut": lambda tier, _: os.truncate(staging(tier), 30_000),
    "deleted": lambda tier, _: staging(tier).unlink(),
    "garbled label": lambda tier, _: (tier / "0.laststep-label").write_bytes(b'\xff{"uuid'),
    "no folder": lambda tier, _: shutil.rmtree(tier),
    "overwritten": lambda tier, _: save(tier.parent / "later", 2),
    "original touched": lambda _, original: os.utime(original, (1, 1)),
}


@pytest.mark.parametrize("harm", HARMS)
def test_storage_is_used_if_the_copy_is_missing_stale_or_damaged(tmp_path, tier, harm):
    checkpoint = save(tmp_path / "a", 1)
    assert verify(checkpoint), "by an earlier attempt"
    HARMS[harm](tier, checkpoint.directory / TENSORS)

    assert verify(checkpoint) == set()
    assert torch.equal(load(checkpoint), weights(1))


@pytest.mark.parametrize("harm", [lambda path: flip(path, 30_000), os.unlink])
def test_a_copy_hides_no_change_to_the_storage(tmp_path, harm):
    checkpoint = save(tmp_path / "a", 1)
    harm(checkpoint.directory / TENSORS)
    assert verify(checkpoint) == set()


@pytest.mark.parametrize("blocking", [False, True], ids=["background", "blocking"])
def test_a_save_that_fails_leaves_no_copy_of_either_checkpoint(tmp_path, tier, blocking):
    first = save(tmp_path / "a", 1)
    (tmp_path / "file").touch()
    failed = named(tmp_path / "file/b", blocking)

    assert isinstance(ready_state([weights(2)]).save(failed).exception(), OSError)

    assert list(tier.glob("*-label")) == []
    assert torch.equal(load(first), weights(1))


def test_the_tier_holds_one_share_however_many_saves_and_attempts(tmp_path, tier):
    for number, size in enumerate([SIZE, 8 * SIZE, 8 * SIZE, 2 * SIZE]):
        save(tmp_path / str(number), number, size=size)
        assert sum(path.stat().st_size for path in tier.iterdir()) < 4.1 * size + (1 << 20)
    shared_memory.clear(tier)
    assert not tier.exists()


def test_without_room_or_when_turned_off_saves_go_on(tmp_path, tier, monkeypatch, caplog):
    save(tmp_path / "small", 0, size=10)
    full = SimpleNamespace(f_bavail=1, f_blocks=1, f_frsize=4096)
    monkeypatch.setattr(os, "fstatvfs", lambda _: full)

    checkpoint = save(tmp_path / "a", 1)

    assert caplog.text.count("no room") == 1
    assert (verify(checkpoint), staging(tier).stat().st_size) == (set(), 0)
    assert torch.equal(load(checkpoint), weights(1))
    shared_memory.clear(tier)
    monkeypatch.setenv(shared_memory.FOLDER_VARIABLE, "")
    assert torch.equal(load(save(tmp_path / "b", 2)), weights(2))
    assert not tier.exists()


def test_two_states_never_share_the_memory_and_the_second_moves_in_later(tmp_path):
    first, second = ready_state([weights(1)]), ready_state([weights(2)])
    a, b, c = (named(tmp_path / name) for name in "abc")
    for state, checkpoint in (first, a), (second, b):
        state.save(checkpoint).result()
    assert (verify(a), verify(b)) == ({TENSORS}, set())
    assert torch.equal(load(a), weights(1))

    end_threads(first)
    del first
    second.save(c).result()

    assert verify(c) == {TENSORS}
    assert torch.equal(load(c), weights(2))


def test_no_save_overwrites_a_copy_that_another_rank_is_reading(tmp_path, tier):
    checkpoint = save(tmp_path / "a", 1)
    state, before = ready_state([weights(2)]), staging(tier).read_bytes()
    saving = threading.Thread(target=lambda: state.save(named(tmp_path / "b")).result())
    with shared_memory.offers(tier, checkpoint.uuid) as offers:
        assert len(offers) == 1
        saving.start()
        saving.join(0.2)
        assert staging(tier).read_bytes() == before
    saving.join()
    assert staging(tier).read_bytes() != before

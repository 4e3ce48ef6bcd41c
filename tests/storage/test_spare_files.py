"""The memory tier's spare files, which spare the next copy of a peer's shard its allocation."""

import asyncio
import os

import pytest

from laststep_common.formats import shared_memory
from laststep_common.memory_allocator import Allocator
from laststep_sidecar.storage.backends.memory_folder import SPARES, MemoryFolder
from laststep_sidecar.storage.tiers.local import LocalTier

MIB = 1 << 20


@pytest.fixture
def budget(monkeypatch):
    budget = {"bytes": 100 * MIB}

    def has_room(memory, size, training=True):
        return size <= 0 or shared_memory.size_of(memory) + size <= budget["bytes"]

    monkeypatch.setattr(shared_memory, "has_room", has_room)
    return budget


@pytest.fixture
def files(tmp_path, budget):
    allocator = Allocator(tmp_path)
    yield MemoryFolder(tmp_path)
    allocator.close()


def spares(root):
    return {path.stat().st_ino: path.stat().st_size for path in root.glob(f"{SPARES}/*")}


async def created(files, name, size):
    with await files.create_file(name, size) as file:
        status = os.fstat(file.fileno())
        assert (status.st_size, file.tell()) == (size, 0)
        return status.st_ino


@pytest.mark.parametrize("size", [3 * MIB - 5, 3 * MIB, 3 * MIB + 5])
async def test_a_new_file_is_the_spare_that_is_closest_in_size(files, tmp_path, size):
    await files.reserve([MIB, 3 * MIB, 100])
    before = spares(tmp_path)
    assert sorted(before.values()) == [MIB, 3 * MIB]

    assert before[await created(files, "copy/a", size)] == 3 * MIB
    assert await created(files, "copy/small", 100) not in before
    assert [*spares(tmp_path).values()] == [MIB]


async def test_a_replaced_copy_becomes_the_only_spares(files, tmp_path):
    inode = await created(files, "copy/a", 2 * MIB)
    await files.reserve([MIB])

    await files.recycle_folder("copy")

    assert spares(tmp_path) == {inode: 2 * MIB}


async def test_a_recycled_folder_never_lacks_files_under_its_own_name(files, tmp_path):
    await created(files, "copy/a", MIB)
    recycling = asyncio.create_task(files.recycle_folder("copy"))
    await asyncio.sleep(0)
    assert not (tmp_path / "copy").exists()
    await created(files, "copy/new", 100)

    await recycling

    assert await files.sizes("copy") == {"new": 100}
    assert shared_memory.size_of(tmp_path) == MIB + 100


async def test_a_file_that_another_folder_links_is_never_overwritten(files, tmp_path):
    inode = await created(files, "copy/a", MIB)
    await files.link("copy/a", "resume/a")
    await files.recycle_folder("copy")

    assert await created(files, "next/a", MIB) != inode


async def test_a_link_that_the_trainer_puts_in_a_spares_place_is_not_followed(files, tmp_path):
    await files.reserve([MIB])
    (spare,) = tmp_path.glob(f"{SPARES}/*")
    (other := tmp_path / "other").write_bytes(b"kept")
    spare.unlink()
    spare.symlink_to(other)

    await created(files, "copy/a", MIB)

    assert other.read_bytes() == b"kept"


async def test_there_are_no_spares_unless_two_more_saves_would_fit(files, tmp_path, budget):
    budget["bytes"] = 5 * MIB
    await files.reserve([2 * MIB])
    await created(files, "copy/a", 2 * MIB)
    await files.recycle_folder("copy")

    assert spares(tmp_path) == {}


async def test_spares_count_as_room_until_they_are_given_up(files, tmp_path, budget):
    await files.reserve([2 * MIB])
    budget["bytes"] = 0
    await files.require_room(2 * MIB)

    await files.reserve([])

    assert spares(tmp_path) == {}
    with pytest.raises(OSError, match="no room"):
        await files.require_room(2 * MIB)


async def test_a_restarted_sidecar_deletes_the_spares(files, tmp_path):
    await files.reserve([MIB])

    await LocalTier(MemoryFolder(tmp_path)).recover()

    assert shared_memory.size_of(tmp_path) == 0

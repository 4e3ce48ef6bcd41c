"""Checkpoints of more files than a record in the store can list."""

import collections
import errno
import json
from datetime import UTC, datetime

import pytest

from laststep_common.protocol.messages import File
from laststep_sidecar.storage import manifest
from laststep_sidecar.storage.backends.interface import MAX_READ_BYTES
from laststep_sidecar.storage.repository import Repository
from laststep_store.schema import keys
from tests.sidecar.rig import until, untouched

# Long names pass the store's limit of 1 MiB with few files, which keeps these tests quick.
WRITE_MANY = """
def write_many(checkpoint, count):
    write(checkpoint)
    folder = checkpoint.directory.joinpath(*["d" * 250] * 3)
    folder.mkdir(parents=True)
    for number in range(count):
        (folder / f"{number:0250d}").write_bytes(b"x")
"""


def save_many(rig, count):
    rig.ranks[0].run(WRITE_MANY)
    rig.ranks[0].next_save(f"lambda checkpoint: write_many(checkpoint, {count})")
    rig.all("train(job.step + 1)")


def checksums_in(folder):
    return json.loads((folder / manifest.CHECKSUMS).read_text())["files"]


@pytest.mark.parametrize("workers", [1, 2])
def test_each_file_is_read_once_and_the_store_lists_none(rig, workers):
    calls, stored = collections.Counter(), []

    async def counting(operation, arguments, proceed):
        calls[operation] += 1
        if operation == "transact":
            stored.extend(len(getattr(write, "value", b"")) for write in arguments[1])
        return await proceed()

    rig.start(workers=workers, every_steps=1, tap=counting)
    save_many(rig, 1200)
    rig.tidied(1)

    listed = checksums_in(rig.folder(1))
    assert len(listed) == calls["measure"] == 1200 + workers
    assert all(file["checksum"] for file in listed)
    assert calls["sizes"] == 1 + workers
    assert calls["read"] + calls["write"] < 30
    assert max(stored) < 4096
    assert list(rig.folder(1).glob("laststep.checksums.*.json")) == []
    assert rig.restart() == [1] * workers


def test_damage_to_one_of_many_files_is_found(rig):
    rig.start(workers=1, every_steps=1)
    rig.all("train(1)")
    save_many(rig, 100)
    rig.tidied(2)
    next(rig.folder(2).rglob("*077")).write_bytes(b"y")
    assert rig.restart() == [1]


def test_a_disk_too_full_for_the_checksums_does_not_hold_up_a_resume(rig):
    async def full(operation, arguments, proceed):
        if operation == "write" and "laststep.checksums" in arguments[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        return await proceed()

    rig.start(workers=1, every_steps=1, tap=full)
    save_many(rig, 100)
    until(lambda: rig.report(0).storage_error)

    assert rig.restart(tap=full) == [1]
    rig.pods[0].tap = untouched
    until(lambda: rig.records.history()[0].checksummed)
    assert len(checksums_in(rig.folder(1))) == 101


def test_a_coordinator_that_knows_no_parts_gets_the_checksums_in_the_report(rig):
    rig.start(workers=1, every_steps=1)
    rig.tidied(0)
    checkpoint_state = json.loads(rig.records.raw[keys.CHECKPOINT_STATE])
    del checkpoint_state["reads_parts"]
    rig.commit(
        rig.records.transaction().put(keys.CHECKPOINT_STATE, json.dumps(checkpoint_state).encode())
    )
    save_many(rig, 100)
    rig.tidied(1)
    assert len(rig.report(0).findings.files) == len(checksums_in(rig.folder(1))) == 101


class Listed:
    """A `StorageBackend` with one folder of files that exist only in its listing."""

    def __init__(self, count, name_length):
        self._sizes = {f"{number:0{name_length}d}": 10**9 for number in range(count)}
        self.written = {}

    async def sizes(self, folder):
        return self._sizes

    async def read(self, name):
        return self.written.get(name)

    async def write(self, name, data):
        self.written[name] = data


def draft():
    details = {"sequence": 1, "attempt": 1, "step": 1, "reason": "manual", "world_size": 1}
    return manifest.Manifest(uuid="u", timestamp=datetime.now(UTC), **details)


async def test_the_lists_of_125_000_files_can_be_read_back():
    files = Listed(125_000, name_length=60)
    repository = Repository(files)
    await repository.seal("f", draft())
    sizes = await files.sizes("f")
    await repository.add_checksums("f", (File(*each, "crc32:00000000") for each in sizes.items()))
    assert [len(data) < MAX_READ_BYTES for data in files.written.values()] == [True, True]


@pytest.mark.parametrize(
    ("count", "name_length", "refusal"),
    [
        (125_001, 6, "can have 125,000 files, and this one has 125,001"),
        (16_000, 980, "16,000 files would pass the limit of 16 MiB"),  # only with the checksums
    ],
)
async def test_a_checkpoint_past_a_limit_is_refused_before_any_file_is_read(
    count, name_length, refusal
):
    files = Listed(count, name_length)
    with pytest.raises(ValueError, match=refusal):
        await Repository(files).seal("f", draft())
    assert files.written == {}

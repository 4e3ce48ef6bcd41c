"""The sidecar follows no link that a trainer could have made.

`outside` stands for what only the sidecar's container holds.
"""

import contextlib
import json
import os
import shutil
import zlib
from pathlib import Path

import pytest

from laststep_common.formats import shared_memory
from laststep_common.protocol.messages import File
from laststep_sidecar.storage.backends.bucket import Bucket
from laststep_sidecar.storage.backends.memory_tier import MemoryTier
from laststep_sidecar.storage.backends.volume import Volume
from laststep_sidecar.storage.locations import open_repository
from laststep_sidecar.storage.repository import Repository, Unusable
from laststep_sidecar.storage.staging import BucketStaging
from laststep_store.schema.keys import JobKey
from tests.sidecar.rig import Rig

NAME = "step-000000001-00000000-0000-5000-8000-000000000000"
RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"
PUBLIC = File("deep/a", 6, f"crc32:{zlib.crc32(b'public'):08x}")
LINKS = [NAME, f"{NAME}/deep", f"{NAME}/deep/a"]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fill(folder, data):
    (folder / NAME / "deep").mkdir(parents=True)
    (folder / NAME / "deep/a").write_bytes(data)
    return folder


@pytest.fixture
def root(tmp_path):
    return fill(tmp_path / "root", b"public")


@pytest.fixture
def outside(tmp_path):
    folder = fill(tmp_path / "outside", b"hidden")
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before


def link(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.mark.parametrize("name", LINKS)
async def test_a_volume_reads_nothing_through_a_link(root, outside, name):
    link(root / name, outside / name)
    volume = Volume(root)
    for operation in volume.read, volume.measure:
        with pytest.raises(OSError, match=f"{name} is a symbolic link"):
            await operation(f"{NAME}/deep/a")
    if name == NAME:
        with pytest.raises(OSError, match="is a symbolic link"):
            await volume.sizes(NAME)
    else:
        assert await volume.sizes(NAME) == {}


@pytest.mark.parametrize("name", [*LINKS, f"{NAME}/deep/a.tmp"])
async def test_a_volume_writes_and_deletes_nothing_through_a_link(root, outside, name):
    link(root / name, outside / name.removesuffix(".tmp"))
    volume, before = Volume(root), snapshot(outside)
    for operation in volume.create, volume.write:
        for file in "a", "b":
            with contextlib.suppress(OSError):
                await operation(f"{NAME}/deep/{file}", b"ours")
    await volume.delete(f"{NAME}/deep/a")
    await volume.delete_folder(f"{NAME}/deep")
    await volume.delete_folder(NAME)
    assert (snapshot(root), snapshot(outside)) == ({}, before)


async def test_a_named_pipe_is_refused_rather_than_waited_for(root):
    os.mkfifo(root / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        await Volume(root).measure("pipe")


async def test_the_path_itself_may_be_a_link(root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    volume = Volume(tmp_path / "alias")
    await volume.write("note", b"ours")
    assert (await volume.read(f"{NAME}/deep/a"), (root / "note").read_bytes()) == (
        b"public",
        b"ours",
    )


@pytest.mark.parametrize("name", ["", "laststep.damaged", "laststep.committed"])
async def test_a_link_in_a_checkpoint_s_place_or_marks_is_refused_by_name(tmp_path, outside, name):
    path = shutil.copytree(RUN, tmp_path / "run")
    newest = path / max((await Repository(Volume(path)).scan()).committed)
    link(newest / name, outside / NAME / ("deep/a" if name else ""))
    with pytest.raises(Unusable, match=f"{newest / name} is a symbolic link.*initFrom"):
        await Repository(Volume(path)).scan()


async def test_a_link_in_place_of_a_run_s_notes_is_refused(root, outside):
    repository = Repository(Volume(root))
    for name in "laststep.owner.json", "laststep.rollback.json":
        link(root / name, outside / NAME / "deep/a")
    for call in repository.claim(JobKey("a", "b")), repository.last_rollback():
        with pytest.raises(Unusable, match="is a symbolic link"):
            await call


async def test_a_link_pins_a_checkpoint_as_a_file_does(root):
    link(root / NAME / "laststep.pinned", root / "absent")
    assert await Repository(Volume(root)).is_pinned(NAME)


@pytest.mark.parametrize("name", LINKS)
async def test_a_link_that_is_made_as_an_upload_begins_is_not_followed(bucket, root, outside, name):
    class Overtaken(Bucket):
        async def upload(self, source, key):
            link(root / name, outside / name)
            await super().upload(source, key)

    await BucketStaging(Overtaken(bucket.url), root).upload(NAME, [PUBLIC])
    assert bucket.read(f"{NAME}/deep/a") == b"public"


@pytest.mark.parametrize("name", LINKS)
async def test_a_fetch_replaces_a_link_in_the_staging_directory(bucket, root, outside, name):
    bucket.write(f"{NAME}/deep/a", b"public")
    link(root / name, outside / name)
    await open_repository(bucket.url, str(root)).staging.fetch(NAME, [PUBLIC])
    assert (root / NAME / "deep/a").read_bytes() == b"public"


def offer(place, root):
    """Leave a good copy of the checkpoint's one file in memory, as a rank does."""
    place.mkdir()
    original = root / NAME / PUBLIC.name
    files = [[str(original), "", 0, PUBLIC.size, *shared_memory.stamp_of(original)]]
    (place / "0.laststep-staging").write_bytes(b"public")
    (place / "0.laststep-label").write_text(json.dumps({"uuid": "u", "files": files}))
    return place


async def test_the_memory_tier_does_not_mark_a_copy_through_a_link(root, outside, tmp_path):
    place = offer(tmp_path / "memory", root)
    link(place / "0.laststep-verified", outside / NAME / "deep/a")
    assert await MemoryTier(place, root).verify(NAME, "u", [PUBLIC]) == {PUBLIC.name}
    assert (outside / NAME / "deep/a").read_bytes() == b"hidden"


@pytest.mark.parametrize(
    "name", ["memory", "memory/0.laststep-label", "memory/0.laststep-staging", f"root/{NAME}/deep"]
)
async def test_the_memory_tier_uses_no_copy_behind_a_link(root, tmp_path, name):
    place = offer(tmp_path / "memory", root)
    (tmp_path / name).symlink_to((tmp_path / name).rename(tmp_path / "moved"))
    assert await MemoryTier(place, root).verify(NAME, "u", [PUBLIC]) == set()
    assert list(tmp_path.rglob("*verified")) == []


def test_a_sidecar_that_starts_again_replaces_a_link_in_its_socket_s_place(tmp_path, outside):
    target = outside / NAME / "deep/a"
    target.chmod(0o600)
    with Rig(tmp_path / "checkpoints") as rig:
        rig.launch(workers=1)
        [pod] = rig.pods
        pod.kill_sidecar()
        link(pod.socket, target)
        pod.start_sidecar()
        assert rig.all("join()") == [0]
        assert pod.socket.lstat().st_mode & 0o777 == 0o666
    assert target.stat().st_mode & 0o777 == 0o600

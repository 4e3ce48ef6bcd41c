"""The sidecar follows no link that a trainer could have made.

`outside` stands for what only the sidecar's container holds.
"""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from laststep_common.formats import done_files, shared_memory
from laststep_common.memory_allocator import Allocator
from laststep_sidecar.storage import shards
from laststep_sidecar.storage.backends.nofollow import LinkError
from laststep_sidecar.storage.backends.volume import Volume
from laststep_sidecar.storage.locations import open_pod_tiers, open_repository
from laststep_sidecar.storage.repository import Damage, Repository, Unusable
from laststep_sidecar.storage.tiers.stored import StorageTier, download
from laststep_store.schema.keys import JobKey
from tests.sidecar.rig import Rig
from tests.storage.shards import KEY, NAME, described, draft_of, never

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"
PUBLIC = described("deep/a", b"public")
LINKS = [NAME, f"{NAME}/deep", f"{NAME}/deep/a"]
SHARD_LINKS = [name.replace(NAME, KEY.folder) for name in LINKS]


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
    shutil.copytree(folder / NAME, folder / KEY.folder)
    (folder / KEY.folder / shards.RECORD).write_text(draft_of([PUBLIC]).model_dump_json())
    (folder / done_files.folder(NAME)).mkdir()
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before
    assert {path.stat().st_nlink for path in before if path.is_file()} == {1}


@pytest.fixture(params=["memory", "disk"])
def tier(request, root):
    """One of a pod's tiers, in the folder `root`."""
    with contextlib.closing(Allocator(root)):
        yield getattr(open_pod_tiers(str(root), str(root)), request.param)


@pytest.fixture
async def other(tmp_path):
    """Another tier, which holds a good copy of the shard."""
    disk = open_pod_tiers(str(fill(tmp_path / "other", b"public")), None).disk
    await disk.seal(draft_of())
    return disk


def link(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.mark.parametrize("name", LINKS)
async def test_a_volume_reads_nothing_through_a_link(root, outside, name):
    link(root / name, outside / name)
    volume = Volume(root)
    with (root / "copy").open("wb") as copy, pytest.raises(OSError, match="is a symbolic link"):
        await volume.download(f"{NAME}/deep/a", copy)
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
async def test_no_shard_is_made_of_what_is_behind_a_link(tier, root, outside, name):
    link(root / name, outside / name)
    with pytest.raises(OSError, match="is a symbolic link"):
        await tier.seal(draft_of())
    assert await tier.describe(KEY) is None


@pytest.mark.parametrize("name", LINKS)
async def test_a_link_that_is_made_as_a_save_is_sealed_is_not_followed(
    tier, root, outside, name, monkeypatch
):
    async def overtaken(source, target, proceed=tier.files.link):
        link(root / name, outside / name)
        await proceed(source, target)

    monkeypatch.setattr(tier.files, "link", overtaken)
    with pytest.raises(OSError, match="is a symbolic link"):
        await tier.seal(draft_of())
    assert await tier.describe(KEY) is None


@pytest.mark.parametrize("name", [*SHARD_LINKS, f"{KEY.folder}/{shards.RECORD}"])
@pytest.mark.parametrize("how", ["sealed", "copied"])
async def test_a_new_shard_replaces_a_link_in_its_folder(tier, other, root, outside, name, how):
    (root / KEY.folder / "deep").mkdir(parents=True)
    link(root / name, outside / name)

    await (tier.seal(draft_of()) if how == "sealed" else tier.put(draft_of([PUBLIC]), other, never))

    assert not (root / name).is_symlink()
    assert await tier.describe(KEY) == draft_of([PUBLIC])
    assert (root / KEY.folder / PUBLIC.name).read_bytes() == b"public"


@pytest.mark.parametrize("name", SHARD_LINKS)
async def test_nothing_behind_a_link_in_a_shard_is_sent_or_resumed(
    tier, other, place, root, outside, name
):
    await tier.seal(draft_of())
    link(root / name, outside / name)
    hidden = described(PUBLIC.name, b"hidden")  # the trainer chooses the checksums too
    shard = draft_of([hidden])

    with pytest.raises(OSError, match="is a symbolic link"):
        tier.open(KEY, hidden.name)
    for receiver in StorageTier(open_repository(place.url)), other:
        with pytest.raises(OSError, match="is a symbolic link"):
            await receiver.put(shard, tier, never)
    with pytest.raises((OSError, Damage), match="is a symbolic link"):
        await tier.fetch(NAME, hidden, tier, KEY)
    assert place.snapshot() == {}


@pytest.mark.parametrize("name", [KEY.folder, f"{KEY.folder}/{shards.RECORD}"])
async def test_a_restarted_sidecar_recovers_no_shard_behind_a_link(tier, root, outside, name):
    await tier.seal(draft_of())
    link(root / name, outside / name)
    assert await tier.recover() == []
    assert await tier.files.folders() == [NAME]


@pytest.mark.parametrize("name", [*LINKS, *SHARD_LINKS, shared_memory.PLACE_PREFIX + NAME])
async def test_a_tier_deletes_nothing_through_a_link(tier, root, outside, name):
    await tier.seal(draft_of())
    link(root / name, outside / name.removeprefix(shared_memory.PLACE_PREFIX))
    await tier.drop(KEY)
    await tier.clear(lambda _: True)
    assert await tier.files.folders() == []


@pytest.mark.parametrize("name", SHARD_LINKS)
async def test_a_link_that_is_made_as_an_upload_begins_is_not_followed(
    tier, place, root, outside, name, monkeypatch
):
    repository = open_repository(place.url)

    async def overtaken(*arguments, proceed=repository.files.upload):
        link(root / name, outside / name)
        await proceed(*arguments)

    monkeypatch.setattr(repository.files, "upload", overtaken)
    with pytest.raises(LinkError):  # when the files are verified after their upload
        await StorageTier(repository).put(await tier.seal(draft_of()), tier, never)
    assert place.read(f"{NAME}/deep/a") == b"public"


@pytest.mark.parametrize("name", [*LINKS, done_files.folder(NAME)])
async def test_an_upload_replaces_a_link_on_the_volume(other, root, outside, name):
    link(root / name, outside / name)
    shard = draft_of([PUBLIC], origin="any")

    await StorageTier(open_repository(str(root))).put(shard, other, never)

    assert not (root / name).is_symlink()
    assert (root / NAME / "deep/a").read_bytes() == b"public"


@pytest.mark.parametrize("name", LINKS)
async def test_a_fetch_replaces_a_link_in_a_tier(bucket, tier, root, outside, name):
    bucket.write(f"{NAME}/deep/a", b"public")
    link(root / name, outside / name)
    await download(tier, open_repository(bucket.url), NAME, [PUBLIC])
    assert (root / NAME / "deep/a").read_bytes() == b"public"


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

"""Every tier keeps the promises of `Tier`, and a peer answers only the job's own pods."""

import asyncio
import contextlib
import dataclasses
import errno
import functools
import random
import socket
import struct
import threading
import time

import psutil
import pytest

from laststep_common.formats import done_files, shared_memory
from laststep_common.formats.naming import checkpoint_name
from laststep_common.memory_allocator import Allocator
from laststep_common.protocol.messages import (
    LauncherStatus,
    MemoryBudget,
    RankStatus,
    Save,
    SaveResult,
)
from laststep_sidecar.app import Sidecar
from laststep_sidecar.storage.backends import memory_folder
from laststep_sidecar.storage.locations import open_pod_tiers, open_repository
from laststep_sidecar.storage.origin import Origin
from laststep_sidecar.storage.repository import Damage, Missing, one_by_one
from laststep_sidecar.storage.shards import RECORD, Shard, ShardKey
from laststep_sidecar.storage.tiers import peer_server, wire
from laststep_sidecar.storage.tiers.interface import PeerError, Sender
from laststep_sidecar.storage.tiers.peer import PeerTier
from laststep_sidecar.storage.tiers.peer_server import PeerServer
from laststep_sidecar.storage.tiers.stored import StorageTier
from laststep_sidecar.worker.copies import keeper
from laststep_sidecar.worker.state import Identity
from laststep_store.kv.memory import MemoryStore
from laststep_store.schema.keys import JobKey
from laststep_store.schema.records import Attempt, CheckpointState, Peer, Peers, Policy
from tests.support import wait

ATTEMPT = Attempt("job", 2, "token", "running", ("a", "b"), policy=Policy("/", peer_copies="auto"))
ORIGIN = Origin(
    token="token", job_uid="job", attempt=2, revision="", world_size=2, run="job", first_sequence=1
)
SAVE = Save(0, 10, "periodic")
KEY = ShardKey(checkpoint_name("token", SAVE), 0, 0)
FILES = {"empty": b"", "large": random.Random(0).randbytes(700_001), "a folder/é": b"weights"}


def never():
    return False


async def until(condition):
    return await asyncio.to_thread(wait.until, condition, 30)


class Pod:
    """A pod's tiers and the server for its peers. None of its sidecar's tasks runs."""

    def __init__(self, folder, uid):
        self.uid, self.memory, self.disk = uid, folder / f"memory-{uid}", folder / f"disk-{uid}"
        for each in self.memory, self.disk:
            each.mkdir()
        self.allocator = Allocator(self.memory)
        self.tiers = open_pod_tiers(str(self.disk), str(self.memory))
        job, identity = JobKey("tests", "job"), Identity(uid, 0)
        self.sidecar = Sidecar(job, identity, MemoryStore(), time, open_repository, self.tiers)
        self.worker, self.server = self.sidecar.worker, PeerServer(self.sidecar.host, "127.0.0.1")
        self.worker.attempt = ATTEMPT
        self.worker.holdings.listed((ATTEMPT.token, False))
        listener = self.server.listener
        self.peer = Peer(uid, 0, f"node-{uid}", "127.0.0.1", listener.port, listener.key)
        self.serving = asyncio.create_task(self.server.run())

    async def save(self):
        """Writes `FILES` as ranks do, and returns their shard."""
        for name, data in FILES.items():
            (self.memory / KEY.name / name).parent.mkdir(parents=True, exist_ok=True)
            (self.memory / KEY.name / name).write_bytes(data)
        draft = Shard(
            key=KEY,
            world_size=2,
            token="token",
            attempt=2,
            origin=ORIGIN.model_dump_json(),
            writer=self.uid,
            result=SaveResult(SAVE, staged=True),
        )
        shard = await self.tiers.memory.seal(draft)
        self.worker.holdings.add(shard, self.tiers.memory)
        return shard

    def change_a_byte(self):
        with (self.memory / KEY.folder / "large").open("r+b") as file:
            file.seek(500_000)
            file.write(bytes([FILES["large"][500_000] ^ 1]))

    def is_empty(self):
        return [path.name for path in self.memory.iterdir() if path.is_dir()] == []

    async def close(self):
        self.serving.cancel()
        await asyncio.wait([self.serving])
        self.allocator.close()


@pytest.fixture
async def pods(tmp_path):
    pods = Pod(tmp_path, "a"), Pod(tmp_path, "b")
    for pod in pods:
        pod.worker.peers = Peers(tuple(each.peer for each in pods))
    await asyncio.sleep(0)
    yield pods
    for pod in pods:
        await pod.close()


@pytest.fixture
def sender(pods):
    return pods[0]


@pytest.fixture
def receiver(pods):
    return pods[1]


@pytest.fixture
async def shard(sender):
    return await sender.save()


@pytest.fixture(params=["memory", "disk", "peer", "volume", "bucket"])
def tier(request, receiver):
    if request.param in ("volume", "bucket"):
        place = request.getfixturevalue(request.param)
        return StorageTier(open_repository(place.url), continues=True)
    return link_to(receiver) if request.param == "peer" else getattr(receiver.tiers, request.param)


def link_to(pod, uid="a", attempt=2, **changes):
    return PeerTier(dataclasses.replace(pod.peer, **changes), Sender(uid, attempt))


def file_of(shard, name):
    return next(file for file in shard.result.files if file.name == name)


async def read(tier, file, folder):
    """Returns what a tier has of a file, or None."""
    with (folder / "read").open("wb") as destination:
        found = await tier.get(KEY, file, destination)
    return found and (folder / "read").read_bytes()[: found.size]


def connect(pod):
    return socket.create_connection((pod.peer.host, pod.peer.port), 30)


def read_to_the_end(stream):
    with contextlib.suppress(ConnectionResetError):
        return b"".join(iter(functools.partial(stream.recv, 1 << 16), b""))
    return b""


# What every tier does.


async def test_a_tier_has_nothing_before_a_put_and_every_byte_after(tier, sender, shard, tmp_path):
    assert await tier.describe(KEY) is None
    assert await read(tier, file_of(shard, "large"), tmp_path) is None

    for _ in "the first time", "again":
        await tier.put(shard, sender.tiers.memory, never)

        found = await tier.describe(KEY)
        assert (found.key, found.origin, found.result) == (KEY, shard.origin, shard.result)
        assert {f.name: await read(tier, f, tmp_path) for f in shard.result.files} == FILES
    assert await tier.describe(dataclasses.replace(KEY, first_rank=1, last_rank=1)) is None


async def test_a_shard_with_a_changed_byte_does_not_become_a_copy(tier, sender, shard):
    sender.change_a_byte()

    with pytest.raises((Damage, OSError), match=r"large.*checksum"):
        await tier.put(shard, sender.tiers.memory, never)

    assert await tier.describe(KEY) is None


async def test_a_shard_that_has_lost_a_file_does_not_become_a_copy(tier, sender, shard):
    (sender.memory / KEY.folder / "large").unlink()

    with pytest.raises((Damage, OSError), match="large"):
        await tier.put(shard, sender.tiers.memory, never)

    assert await tier.describe(KEY) is None


async def test_a_cancelled_put_does_not_become_a_copy(tier, sender, shard):
    with pytest.raises(OSError, match="no longer wanted"):
        await tier.put(shard, sender.tiers.memory, lambda: True)

    assert await tier.describe(KEY) is None


async def test_a_fetch_finds_a_wrong_or_missing_file_in_any_tier(tier, sender, shard):
    await tier.put(shard, sender.tiers.memory, never)
    large, disk = file_of(shard, "large"), sender.tiers.disk
    wrong = {"checksum": file_of(shard, "empty").checksum}, {"size": large.size - 1}

    for change in wrong:
        with pytest.raises(Damage, match="large"):
            await disk.fetch("fetched", dataclasses.replace(large, **change), tier, KEY)
    with pytest.raises(Missing):
        await disk.fetch("fetched", dataclasses.replace(large, name="other"), tier, KEY)

    assert list((sender.disk / "fetched").iterdir()) == []


# A pod's own tiers.


async def test_a_restarted_sidecar_keeps_whole_copies_and_deletes_the_others(sender, shard):
    memory = sender.tiers.memory
    assert await memory.recover() == [shard]

    (sender.memory / KEY.folder / RECORD).write_text("{")

    assert await memory.recover() == []
    assert await memory.files.folders() == [KEY.name]


async def test_a_shard_outlives_the_ranks_folder_and_takes_its_room_once(sender, shard):
    assert shard.size <= shared_memory.size_of(sender.memory) < shard.size + 4096

    await sender.tiers.memory.clear(lambda name: True)

    assert await sender.tiers.memory.files.folders() == [KEY.folder]
    assert await sender.tiers.memory.damage_in(KEY, shard.result.files) == {}


@pytest.mark.parametrize("name", ["../outside", "/etc/passwd", RECORD])
async def test_a_description_that_names_a_file_outside_its_save_is_invalid(shard, name):
    with pytest.raises(ValueError, match="outside its save"):
        Shard.model_validate_json(shard.model_dump_json().replace('"large"', f'"{name}"'))


@pytest.mark.parametrize("leaving", [False, True])
async def test_a_notice_frees_the_spare_files_for_the_pods_own_save(sender, receiver, leaving):
    await sender.tiers.memory.files.reserve([1 << 20])
    sender.worker.peers = Peers((dataclasses.replace(sender.peer, leaving=leaving), receiver.peer))

    await sender.sidecar.tasks["reserve"]()

    assert shared_memory.size_of(sender.memory) == (0 if leaving else 1 << 20)


@pytest.mark.parametrize(("activity", "spares"), [("restore", 0), ("step", 1)])
async def test_spare_files_are_allocated_only_while_the_ranks_train(
    sender, shard, monkeypatch, activity, spares
):
    monkeypatch.setattr(keeper, "RESERVE_SECONDS", -1)
    monkeypatch.setattr(memory_folder, "SMALLEST_SPARE", 1000)
    sender.worker.ranks = {0: RankStatus(activity=activity)}

    await sender.sidecar.tasks["reserve"]()

    assert len([*sender.memory.glob(f"{memory_folder.SPARES}/*")]) == spares


# The storage.


async def test_another_holder_replaces_what_a_damaged_copy_left_in_storage(place, pods, tmp_path):
    first, second = [await pod.save() for pod in pods]
    repository = open_repository(place.url)
    upload = repository.files.upload

    async def upload_after_damage(*arguments):
        pods[0].change_a_byte()
        await upload(*arguments)

    repository.files.upload = upload_after_damage
    with pytest.raises(Damage):
        await StorageTier(repository, continues=True).put(first, pods[0].tiers.memory, never)
    assert not any(name.startswith(done_files.PREFIX) for name in place.snapshot())

    storage = StorageTier(open_repository(place.url), continues=True)
    await storage.put(second, pods[1].tiers.memory, never)

    assert await read(storage, file_of(second, "large"), tmp_path) == FILES["large"]


async def test_an_upload_that_is_cancelled_leaves_no_damaged_file(place, sender, shard):
    repository = open_repository(place.url)
    upload, repository.gather_transfers = repository.files.upload, one_by_one
    sender.change_a_byte()

    async def upload_until_a_notice(source, name, is_cancelled):
        if not name.endswith("large"):
            raise OSError("the transfer is no longer wanted")
        await upload(source, name, is_cancelled)

    repository.files.upload = upload_until_a_notice
    files = file_of(shard, "large"), file_of(shard, "empty")
    shard = shard.model_copy(update={"result": SaveResult(SAVE, files=files)})
    with pytest.raises(Damage):
        await StorageTier(repository).put(shard, sender.tiers.memory, never)

    assert await repository.files.measure(f"{KEY.name}/large") is None


@pytest.mark.parametrize("uploaded", ["before the damage", "after the damage"])
async def test_a_restarted_sidecar_keeps_only_a_good_upload_of_a_damaged_file(
    place, sender, shard, uploaded
):
    repository, path = open_repository(place.url), f"{KEY.name}/large"
    storage = StorageTier(repository, continues=True)
    await repository.files.make_folder(KEY.name)
    sender.change_a_byte()
    if uploaded == "before the damage":
        await repository.files.write(path, FILES["large"])
        await storage.put(shard, sender.tiers.memory, never)
        assert await storage.describe(KEY)
    else:
        await repository.files.write(path, (sender.memory / path).read_bytes())
        with pytest.raises(Damage):
            await storage.put(shard, sender.tiers.memory, never)
        assert await repository.files.measure(path) is None


# Peers.


@pytest.mark.parametrize("key", ["wrong", ""])
async def test_a_peer_refuses_every_request_without_its_secret(pods, shard, key, tmp_path):
    sender, receiver = pods
    calls = [
        lambda: link_to(sender, key=key).describe(KEY),
        lambda: read(link_to(sender, key=key), file_of(shard, "large"), tmp_path),
        lambda: link_to(receiver, key=key).put(shard, sender.tiers.memory, never),
    ]

    for call in calls:
        with pytest.raises(PeerError, match=r"worker 0 on node-.: .* this job's secret"):
            await call()

    assert receiver.is_empty()


async def test_a_request_that_skips_the_proof_gets_no_file(sender, shard):
    request = wire.Request(kind="get", key=KEY, file="a folder/é").model_dump_json().encode()

    with connect(sender) as stream:
        stream.sendall(struct.pack("!i", len(request)) + request)
        answer = await asyncio.to_thread(read_to_the_end, stream)

    assert FILES["a folder/é"] not in answer
    assert sender.peer.key.encode() not in answer


@pytest.mark.parametrize("sent_by", [{"attempt": 1}, {"uid": "unlisted"}], ids=str)
async def test_a_peer_takes_no_copy_from_a_stale_or_unlisted_pod(sender, receiver, shard, sent_by):
    with pytest.raises(PeerError, match="takes no part in the job's latest attempt"):
        await link_to(receiver, **sent_by).put(shard, sender.tiers.memory, never)

    assert receiver.is_empty()


def give_notice(pod):
    peers = (dataclasses.replace(p, leaving=p.uid == pod.uid) for p in pod.worker.peers.pods)
    pod.worker.peers = Peers(tuple(peers))


def exceed_the_budget(pod):
    pod.worker.observe_launcher(LauncherStatus(port=1, memory=MemoryBudget(1, 0, exceeded=True)))


def use_all_memory(pod):
    shared_memory.record_peak(pod.memory, 1 << 60)


def lose_the_launcher(pod):
    pod.allocator.close()


def discard_the_save(pod):
    pod.worker.latest_state = CheckpointState("token", ready=True, settled=1)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (give_notice, "it has a notice"),
        (exceed_the_budget, "its memory tier has no room"),
        (use_all_memory, shared_memory.NO_ROOM),
        (lose_the_launcher, "launcher"),
        (discard_the_save, "no longer needs that save"),
    ],
)
async def test_a_peer_says_why_it_takes_no_copy(sender, receiver, shard, change, why):
    change(receiver)

    with pytest.raises(PeerError, match=f"worker 0 on node-b: .*{why}"):
        await link_to(receiver).put(shard, sender.tiers.memory, never)

    assert receiver.is_empty()


async def test_a_failure_without_a_message_is_not_taken_for_success(sender, receiver, shard):
    async def fail(shard, sender):
        raise TimeoutError

    receiver.sidecar.host.accept = fail

    with pytest.raises(PeerError, match="TimeoutError"):
        await link_to(receiver).put(shard, sender.tiers.memory, never)


async def test_a_peer_serves_no_file_outside_a_held_shard(sender, shard, tmp_path):
    (sender.memory / KEY.folder / "unlisted").write_text("secret")
    (sender.memory / KEY.folder / "large").unlink()
    (sender.memory / KEY.folder / "large").symlink_to("unlisted")
    names = ["unlisted", "large", RECORD, f"../{KEY.name}/large", str(sender.memory / "x"), ""]

    for name in names:
        file = dataclasses.replace(file_of(shard, "large"), name=name)
        assert await read(link_to(sender), file, tmp_path) is None, name

    sender.worker.holdings.remove(KEY)
    assert await read(link_to(sender), file_of(shard, "empty"), tmp_path) is None


@pytest.mark.parametrize("has_secret", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("!i", 2) + b"{}",
        struct.pack("!i", 2) + b"\xff\xfe",
        struct.pack("!i", wire.MAX_MESSAGE_BYTES + 1),
        struct.pack("!iQ", -1, 1 << 62),
        struct.pack("!i", -2),
        struct.pack("!i", 100) + b"cut short",
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
async def test_a_peer_hangs_up_on_a_garbled_message_and_serves_on(sender, shard, data, has_secret):
    def babble():
        with connect(sender) as stream, contextlib.ExitStack() as stack:
            if has_secret:
                stack.enter_context(wire.authenticated(stream, sender.peer.key, listens=False))
            stream.sendall(data)
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_WR)
            return read_to_the_end(stream)

    assert KEY.name.encode() not in await asyncio.to_thread(babble)
    assert await link_to(sender).describe(KEY) == shard


@pytest.mark.slow
async def test_neither_end_waits_for_ever_for_a_silent_one(sender, shard, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 1)
    with connect(sender) as silent_client, socket.create_server(("127.0.0.1", 0)) as silent_server:
        assert await link_to(sender).describe(KEY) == shard

        with pytest.raises(PeerError, match="no answer within 1 s"):
            await link_to(sender, port=silent_server.getsockname()[1]).describe(KEY)

        await asyncio.to_thread(read_to_the_end, silent_client)


async def test_a_peer_serves_on_after_it_has_failed_to_accept_a_connection(tmp_path, monkeypatch):
    loop, failures = asyncio.get_running_loop(), [OSError(errno.EMFILE, "too many open files")]
    accept = loop.sock_accept

    async def fail_once(listener):
        if failures:
            raise failures.pop()
        return await accept(listener)

    monkeypatch.setattr(loop, "sock_accept", fail_once)
    monkeypatch.setattr(peer_server, "ACCEPT_RETRY_SECONDS", 0)
    pod = Pod(tmp_path, "a")
    shard = await pod.save()

    assert await link_to(pod).describe(KEY) == shard
    await pod.close()


class Stall:
    """Makes a pod's answers for the large file wait until `go_on` is set."""

    def __init__(self, pod):
        self.has_begun, self.go_on = threading.Event(), threading.Event()
        self._open, pod.sidecar.host.open = pod.sidecar.host.open, self

    def __call__(self, key, name):
        if name == "large":
            self.has_begun.set()
            self.go_on.wait(30)
        return self._open(key, name)


@pytest.mark.parametrize(
    "event", ["cancelled", "sender stops", "receiver stops", "notice", "new attempt"]
)
async def test_an_interrupted_transfer_leaves_nothing_in_the_peer(pods, shard, event, monkeypatch):
    monkeypatch.setattr(peer_server, "WORKING_SECONDS", 0.01)
    (sender, receiver), stall, cancelled = pods, Stall(pods[0]), threading.Event()
    putting = asyncio.create_task(
        link_to(receiver).put(shard, sender.tiers.memory, cancelled.is_set)
    )
    await until(stall.has_begun.is_set)
    assert not receiver.is_empty()

    if event == "cancelled":
        cancelled.set()
    elif event.endswith("stops"):
        await (sender if event == "sender stops" else receiver).close()
    else:
        if event == "notice":
            give_notice(receiver)
        else:
            receiver.worker.attempt = dataclasses.replace(ATTEMPT, number=3, token="next")
        stall.go_on.set()

    with pytest.raises(OSError, match=r"no longer wanted|node-b"):
        await putting
    await until(receiver.is_empty)
    stall.go_on.set()
    assert receiver.worker.holdings.shards == {}


async def test_transfers_leak_no_descriptor_and_no_thread(sender, receiver, shard):
    def in_use():
        threads = {t for t in threading.enumerate() if not t.name.startswith("asyncio")}
        return threads, psutil.Process().num_fds()

    threads, descriptors = in_use()

    for _ in range(5):
        await link_to(receiver).put(shard, sender.tiers.memory, never)
        receiver.worker.holdings.remove(KEY)
        await receiver.tiers.memory.drop(KEY)
        for refused in link_to(receiver, key="wrong"), link_to(receiver, attempt=1):
            with pytest.raises(PeerError):
                await refused.put(shard, sender.tiers.memory, never)
    sender.change_a_byte()
    with pytest.raises(PeerError, match="damaged"):
        await link_to(receiver).put(shard, sender.tiers.memory, never)

    await until(lambda: (now := in_use())[0] <= threads and now[1] <= descriptors)

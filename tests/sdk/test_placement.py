"""Which saves a pod's ranks write to the memory tier, and when they resume from there."""

import asyncio
import contextlib
import dataclasses
import os
import queue
import shutil
from types import SimpleNamespace

import pytest

from laststep._adapters.base import Adapter
from laststep._runtime.session import RankSession
from laststep._runtime.sync_state import SyncState
from laststep._runtime.training_thread import TrainingThread
from laststep._saving import backlog, placement
from laststep._saving.checkpointer import Checkpointer
from laststep_common import host_memory
from laststep_common.formats import shared_memory
from laststep_common.host_memory import Budget
from laststep_common.protocol import messages
from laststep_common.protocol.messages import Committed, Decision, RankOrders, Save, SaveResult
from tests.sidecar.rig import PATIENCE, until

BUCKET = {"url": "s3://runs/a"}


class Own:
    failure = None

    def save(self, checkpoint):
        self.last = checkpoint
        if self.failure:
            raise self.failure
        (checkpoint.directory / f"file-{checkpoint.rank}").write_bytes(bytes(100))

    def load(self, checkpoint):
        self.last = checkpoint


class Announcing(Own, Adapter):
    needs_shared_directory = False

    def use_memory_tier(self, folder):
        shared_memory.announce(folder, 100)


class Overriding(Announcing):
    def save(self, checkpoint):
        super().save(checkpoint)


class Rank:
    """A rank's checkpointer, with the test in the place of its sidecar and its training thread."""

    def __init__(self, monkeypatch, index, state, orders):
        self._monkeypatch, self._index, self.state = monkeypatch, index, state
        self._become()
        self.session = session = RankSession(0)
        session._connection = SimpleNamespace(connected=True, send_status=lambda: None)
        self._results = queue.Queue()
        session.deliver = self._results.put
        self.checkpointer = Checkpointer(state, session)
        session.rank.apply_orders(orders)
        self.resumed = self.checkpointer.load()
        self.checkpointer.memory_tier.note_trained()

    def _become(self):
        for name in ("RANK", "LOCAL_RANK"):
            self._monkeypatch.setenv(name, str(self._index))

    def save(self, ordinal, reason="periodic", **details):
        """Makes a save, and returns whether it has gone to memory."""
        self._become()
        self.checkpointer.start_write(SaveResult(Save(ordinal, ordinal + 1, reason, **details)))
        self.result = self._results.get(timeout=PATIENCE)
        return self.state.last.memory is not None

    @property
    def status(self):
        return self.session._status()


class Pod:
    def __init__(self, folder, monkeypatch):
        self.memory, self.volume, self.free = folder / "memory", folder / "volume", 1 << 30
        self._monkeypatch = monkeypatch
        self.memory.mkdir()
        monkeypatch.setattr(host_memory, "budgets", lambda: [Budget(1 << 30, self.free)])
        monkeypatch.setenv(messages.SOCKET_VARIABLE, str(folder))
        monkeypatch.setenv(messages.TOKEN_VARIABLE, "token")
        monkeypatch.delenv(shared_memory.FOLDER_VARIABLE, raising=False)

    def start(self, kind=Announcing, ranks=1, **changes):
        self._monkeypatch.setenv("WORLD_SIZE", str(ranks))
        orders = RankOrders(
            gate="open",
            directory=str(self.volume),
            url=str(self.volume),
            ranks_per_worker=ranks,
            peer_copies="auto",
            memory_directory=str(self.memory),
        )
        orders = dataclasses.replace(orders, **changes)
        return [Rank(self._monkeypatch, index, kind(), orders) for index in range(ranks)]

    @property
    def places(self):
        return list(self.memory.glob(f"{shared_memory.PLACE_PREFIX}*"))


@pytest.fixture
def pod(tmp_path, monkeypatch):
    return Pod(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("kind", "orders", "may_stage", "shared", "why"),
    [
        (Announcing, {}, True, False, None),
        (Announcing, {"peer_copies": "never"}, False, True, None),
        (Announcing, {"peer_copies": "never", **BUCKET}, False, False, None),
        (Announcing, {"memory_directory": None}, False, False, None),
        (Own, {}, False, True, placement.NEEDS_SHARED_DIRECTORY),
        (Overriding, {}, False, True, placement.NEEDS_SHARED_DIRECTORY),
        (Own, {"peer_copies": "always"}, True, False, None),
        (Own, BUCKET, True, False, None),
    ],
)
def test_the_state_and_the_spec_decide_whether_saves_may_go_to_memory(
    pod, kind, orders, may_stage, shared, why
):
    (rank,) = pod.start(kind, **orders)
    in_memory = rank.save(0)
    assert (rank.status.may_stage, rank.status.not_in_memory) == (may_stage, why)
    assert rank.state.last.shared == shared
    assert rank.result.staged == (in_memory or "url" in orders)
    assert bool(pod.places) == may_stage


def test_the_variable_turns_the_tier_off(pod, monkeypatch):
    monkeypatch.setenv(shared_memory.FOLDER_VARIABLE, "")
    (rank,) = pod.start()
    assert not rank.save(0)
    assert rank.status.not_in_memory == placement.TURNED_OFF


def test_a_sidecar_of_another_user_uploads_only_to_a_bucket(pod, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    (on_volume,), (on_bucket,) = pod.start(), pod.start(**BUCKET)
    assert (on_volume.save(0), on_bucket.save(1)) == (False, True)
    assert "runAsUser" in on_volume.status.not_in_memory


def test_the_first_rank_to_arrive_decides_for_the_pod(pod):
    first, second = pod.start(ranks=2)
    assert first.save(0)
    pod.free = 0
    assert second.save(0)
    assert first.state.last.directory.parent == pod.memory
    assert not second.save(1)
    pod.free = 1 << 30
    assert not first.save(1)
    assert first.status.not_in_memory == second.status.not_in_memory == shared_memory.NO_ROOM
    assert first.save(2)
    assert first.status.not_in_memory is None


def test_final_saves_suspensions_and_saves_without_a_sidecar_go_to_the_volume(pod):
    (rank,) = pod.start()
    assert not rank.save(0, "final", end="total")
    assert not rank.save(1, "suspend", interrupts=True)
    assert rank.save(2, "preemption", interrupts=True)
    rank.session._connection.connected = False
    assert not rank.save(3)


def test_the_retry_of_a_save_that_failed_in_memory_goes_elsewhere_on_all_ranks(pod):
    first, second = pod.start(ranks=2, **BUCKET)
    second.state.failure = RuntimeError("file write failed")
    second.checkpointer._lockstep._world_size = 1  # it has skipped no collective
    assert first.save(0) and second.save(0) and second.result.error
    assert [first.save(ordinal) for ordinal in (1, 2, 3)] == [False, False, True]


def test_a_state_that_announces_nothing_asks_for_twice_the_pods_last_save(pod):
    ranks = pod.start(Own, ranks=2, **BUCKET)
    assert [rank.save(0) for rank in ranks] == [False, False]
    assert shared_memory.need(pod.memory, 2) == 400
    assert [rank.save(1) for rank in ranks] == [True, True]


def test_on_a_volume_the_size_is_measured_once_the_save_is_committed(pod):
    ranks = pod.start(Own, ranks=2, peer_copies="always")
    assert [rank.save(0) for rank in ranks] == [False, False]
    assert shared_memory.need(pod.memory, 2) is None
    (ranks[0].state.last.directory / backlog.MANIFEST).touch()
    ranks[0]._become()
    session = ranks[0].session
    session._on_orders(dataclasses.replace(session.rank.orders, settled_saves=1))
    until(lambda: shared_memory.need(pod.memory, 2) == 400)


@pytest.mark.parametrize(
    ("token", "is_durable", "loaded", "public"),
    [
        ("token", True, "memory", "volume"),
        ("token", False, "memory", "memory"),
        ("earlier", True, "volume", "volume"),
    ],
)
def test_a_resume_loads_from_memory_if_the_note_is_for_this_attempt(
    pod, token, is_durable, loaded, public
):
    (pod.memory / shared_memory.RESUME_FILE).write_bytes(shared_memory.resume_note(token, "step-5"))
    (pod.volume / "step-5").mkdir(parents=True)
    if is_durable:
        (pod.volume / "step-5" / backlog.MANIFEST).touch()
    (rank,) = pod.start(resume=Committed("uuid", "step-5", 5, "periodic", 1))
    assert rank.state.last.directory == getattr(pod, loaded) / "step-5"
    assert rank.resumed.directory == getattr(pod, public) / "step-5"


def test_rank_0_prunes_the_volume_but_never_the_memory_tier(pod, monkeypatch):
    monkeypatch.setattr(backlog, "PATIENCE_SECONDS", -1)
    (rank,) = pod.start(origin="", best_metric="")
    saves = rank.checkpointer._backlog
    saves._watching = True  # the test takes the thread's place
    assert rank.save(0) and rank.save(1)
    for folder in pod.memory.glob("*step-*"):  # the sidecar's upload
        if folder.is_dir():
            shutil.copytree(folder, pod.volume / folder.name)
    saves._prune(list(saves._saves))
    assert [len(list(root.glob("step-*"))) for root in (pod.memory, pod.volume)] == [2, 1]


def test_only_the_save_of_the_decision_names_the_leaving_ranks():
    state = SyncState()
    decision = Decision(1, 1, "preemption", interrupts=True, leaving=(1,))
    state.apply_orders(
        RankOrders(gate="open", closed_rounds=1, decisions=(decision,), ranks_per_worker=2)
    )
    state.count_step()
    save, _ = state.arrive()
    assert state.leaving(save) == {2, 3}
    assert not state.leaving(state.repeat(save))


@pytest.mark.parametrize(
    ("save", "needs_storage", "skips"),
    [
        (Save(0, 1, "periodic"), False, False),
        (Save(0, 1, "preemption", interrupts=True), False, False),
        (Save(0, 1, "preemption"), True, True),
        (Save(0, 1, "resize", interrupts=True), False, False),
        (Save(0, 1, "suspend", interrupts=True), False, True),
    ],
)
def test_a_save_that_only_the_volume_can_protect_goes_straight_there(save, needs_storage, skips):
    orders = RankOrders(directory="/volume", url="/volume")
    assert placement.skips_memory(orders, save, needs_storage) == skips
    assert not placement.skips_memory(dataclasses.replace(orders, **BUCKET), save, needs_storage)


def test_the_best_is_not_given_while_an_earlier_attempts_save_may_beat_it():
    state, best = SyncState(), Committed("uuid", "step-5", 5, "manual", 1)
    state.apply_orders(RankOrders(gate="open", best_is_pending=True))

    async def wait_until(condition, for_round):
        state.apply_orders(RankOrders(gate="open", best=best))

    io = SimpleNamespace(stall=contextlib.nullcontext, wait_until=wait_until)
    assert asyncio.run(TrainingThread(state, io).wait_for_best()) == best


def test_an_own_state_has_the_same_path_in_memory_as_in_the_staging_directory(pod):
    (rank,) = pod.start(Own, **BUCKET)
    assert not rank.save(0)
    assert rank.save(1)
    directory = rank.state.last.directory
    assert directory.parent == pod.volume
    assert (pod.memory / directory.name / "file-0").stat().st_size == 100

import pytest

from laststep_store.kv.interface import MAX_VALUE_BYTES, Changes, Outage, Put, Snapshot
from laststep_store.kv.memory import MemoryStore
from laststep_store.schema import keys
from laststep_store.schema.record_cache import Mirror, encode
from laststep_store.schema.records import Attempt, Report, Rounds

JOB = keys.JobKey("team", "gpt")
ATTEMPT = Attempt("uid", 1, "token", "running", members=("a", "b"))
REPORT = Report(token="token", step=7)
RECORDS = {
    JOB.prefix + keys.ATTEMPT: encode(ATTEMPT),
    JOB.prefix + keys.REPORTS + "a": encode(REPORT),
    JOB.prefix + keys.REPORTS + "b": encode(REPORT),
    JOB.prefix + keys.ALIVE + "a": b"",
}


@pytest.fixture
def mirror():
    mirror = Mirror(JOB)
    mirror.apply(Snapshot(RECORDS))
    return mirror


@pytest.mark.parametrize(
    "value",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        b'{"token": "token", "step": "many"}',
        encode(REPORT)[:-1],
        b"[" * 100_000,
        encode(REPORT) + b" " * MAX_VALUE_BYTES,
    ],
    ids=["empty", "binary", "a list", "wrong type", "cut short", "deep", "oversized"],
)
def test_an_unreadable_record_is_absent_and_harms_no_other(mirror, value):
    mirror.apply(Changes({JOB.prefix + keys.REPORTS + "a": value}))
    assert mirror.member_reports() == [Report(), REPORT]
    assert (mirror.attempt, mirror.alive, mirror.connected) == (ATTEMPT, {"a"}, True)


async def test_a_garbled_record_can_be_swapped(mirror):
    store = MemoryStore()
    await store.transact({}, [Put(JOB.prefix + keys.ATTEMPT, b"junk")])
    mirror.apply(Snapshot(await store.read(JOB.prefix)))
    assert mirror.attempt is None
    assert await mirror.transaction().swap(keys.ATTEMPT, ATTEMPT).commit(store)
    assert not await mirror.transaction().swap(keys.ATTEMPT, ATTEMPT).commit(store)


def test_a_later_release_s_fields_and_keys_are_ignored(mirror):
    newer = b'{"token": "token", "step": 8, "novelty": 1}'
    mirror.apply(Changes({JOB.prefix + keys.REPORTS + "a": newer, JOB.prefix + "novel/x": b"?"}))
    assert [report.step for report in mirror.member_reports()] == [8, 7]


def test_an_outage_keeps_what_is_known_and_a_snapshot_replaces_it(mirror):
    mirror.apply(Outage("down"))
    assert (mirror.connected, mirror.attempt) == (False, ATTEMPT)
    mirror.apply(Snapshot({}))
    assert (mirror.connected, mirror.attempt) == (True, None)
    assert not (mirror.raw or mirror.reports or mirror.alive)


def test_another_attempt_s_records_do_not_count(mirror):
    mirror.apply(Changes({JOB.prefix + keys.ROUNDS: encode(Rounds("earlier"))}))
    assert (mirror.rounds, mirror.latest_rounds) == (None, Rounds("earlier"))

import pytest

from laststep_store.kv.interface import MAX_VALUE_BYTES, Changes, Outage, Put, Snapshot
from laststep_store.kv.memory import MemoryStore
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache, encode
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
def record_cache():
    record_cache = RecordCache(JOB)
    record_cache.apply(Snapshot(RECORDS))
    return record_cache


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
def test_an_unreadable_record_is_absent_and_harms_no_other(record_cache, value):
    record_cache.apply(Changes({JOB.prefix + keys.REPORTS + "a": value}))
    assert record_cache.member_reports() == [Report(), REPORT]
    assert (record_cache.attempt, record_cache.alive, record_cache.connected) == (
        ATTEMPT,
        {"a"},
        True,
    )


async def test_a_garbled_record_can_be_swapped(record_cache):
    store = MemoryStore()
    await store.transact({}, [Put(JOB.prefix + keys.ATTEMPT, b"junk")])
    record_cache.apply(Snapshot(await store.read(JOB.prefix)))
    assert record_cache.attempt is None
    assert await record_cache.transaction().swap(keys.ATTEMPT, ATTEMPT).commit(store)
    assert not await record_cache.transaction().swap(keys.ATTEMPT, ATTEMPT).commit(store)


def test_a_later_release_s_fields_and_keys_are_ignored(record_cache):
    newer = b'{"token": "token", "step": 8, "novelty": 1}'
    record_cache.apply(
        Changes({JOB.prefix + keys.REPORTS + "a": newer, JOB.prefix + "novel/x": b"?"})
    )
    assert [report.step for report in record_cache.member_reports()] == [8, 7]


def test_an_outage_keeps_what_is_known_and_a_snapshot_replaces_it(record_cache):
    record_cache.apply(Outage("down"))
    assert (record_cache.connected, record_cache.attempt) == (False, ATTEMPT)
    record_cache.apply(Snapshot({}))
    assert (record_cache.connected, record_cache.attempt) == (True, None)
    assert not (record_cache.raw or record_cache.reports or record_cache.alive)


def test_another_attempt_s_records_do_not_count(record_cache):
    record_cache.apply(Changes({JOB.prefix + keys.ROUNDS: encode(Rounds("earlier"))}))
    assert (record_cache.rounds, record_cache.latest_rounds) == (None, Rounds("earlier"))

from laststep_store.kv.etcd.usage import OVERHEAD_BYTES, Usage
from laststep_store.kv.interface import Changes, Snapshot
from laststep_store.schema.keys import namespace_prefix

KEY = namespace_prefix("team") + "gpt/token"
EMPTY = len(KEY) + OVERHEAD_BYTES


def test_stored_bytes_follow_puts_deletions_and_a_new_snapshot():
    usage = Usage()
    usage.apply(Snapshot({KEY: b"x" * 100}))
    assert usage.stored == {"team": EMPTY + 100}
    usage.apply(Changes({KEY: b"", KEY.replace("team", "team-b"): b""}))
    assert usage.stored == {"team": EMPTY, "team-b": EMPTY + 2}
    usage.apply(Changes({KEY: None}))
    assert (dict(usage.stored), usage.key_count) == ({"team-b": EMPTY + 2}, 1)
    usage.apply(Snapshot({}))
    assert not usage.stored


def test_a_key_outside_any_job_counts_by_its_bytes():
    usage, prefix = Usage(), namespace_prefix("team")
    usage.apply(Changes({prefix + "\N{SNOWMAN}\udcff": b""}))
    assert usage.stored == {"team": len(prefix) + 4 + OVERHEAD_BYTES}


def test_writes_count_for_one_window_even_if_they_were_overwritten():
    usage = Usage()
    usage.apply(Changes({KEY: b"from before this replica acted"}))
    assert usage.advance(0, 10) == {}
    usage.apply(Changes({KEY: None}, superseded=[(KEY, 1000)]))
    assert usage.advance(1, 10) == usage.advance(10, 10) == {"team": 2 * EMPTY + 1000}
    assert usage.advance(11, 10) == {}


def test_writes_over_a_long_pause_count_only_for_the_windows_part_of_it():
    usage = Usage()
    usage.advance(0, 10)
    usage.apply(Changes({KEY: b"x" * (4000 - EMPTY)}))
    assert usage.advance(40, 10) == {"team": 1000}

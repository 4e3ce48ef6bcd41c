"""How much the memory tier may hold, and how the launcher allocates it for the sidecar."""

import errno
import os
import random
import secrets
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from laststep_common import host_memory, memory_allocator
from laststep_common.formats import shared_memory
from laststep_common.host_memory import Budget
from laststep_common.memory_allocator import Allocator, allocate, require_room
from laststep_common.memory_budget import Usage, budget, report
from tests.sidecar.rig import PATIENCE, until

MIB, GIB = 1 << 20, 1 << 30


def usage(used, held=0, peak=0, space=1000, node_free=900):
    """Describes a container of 100 GiB on a node of 1,000 GiB. `used` includes `held`."""
    limits = Budget(1000 * GIB, node_free * GIB), Budget(100 * GIB, int((100 - used) * GIB))
    return Usage(limits, int(held * GIB), space * GIB, peak * GIB)


@pytest.mark.parametrize(
    ("measured", "training", "expected"),
    [
        (usage(30), True, 60),
        (usage(50, held=20), True, 60),
        (usage(30, peak=70), True, 20),
        (usage(30), False, 20),
        (usage(95), True, 0),
        (usage(35, held=5, space=2), True, 7),
        (usage(30, node_free=110), True, 10),
    ],
)
def test_the_budget_is_what_every_limit_leaves_beside_the_peak(measured, training, expected):
    assert budget(measured, training) == expected * GIB


def test_a_script_that_is_starting_may_grow_into_the_larger_reserve():
    assert not report(usage(80, held=40), False, None).exceeded
    assert report(usage(95, held=40), False, None).exceeded
    assert not report(usage(99, held=1e-6), True, None).exceeded


def test_the_report_is_steady_while_the_use_wavers_and_follows_a_real_change():
    noise, reports = random.Random(0), [None]
    for _ in range(1000):
        reports.append(report(usage(90 + noise.uniform(-1, 1), held=50), True, reports[-1]))
    assert len(set(reports[100:])) == 1
    relieved = report(usage(30, held=20), True, reports[-1])
    assert (relieved.budget, relieved.exceeded) == (80 * GIB, False)


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """Returns a tier whose budget is 9 MiB, at a path that is too long for a socket's address."""
    (folder := tmp_path / ("long" * 40)).mkdir()
    monkeypatch.setattr(
        host_memory, "budgets", lambda: [Budget(10 * MIB, 10 * MIB - shared_memory.size_of(folder))]
    )
    monkeypatch.setattr(memory_allocator, "PIECE_BYTES", MIB // 4)
    allocator = Allocator(folder)
    yield folder
    allocator.close()


def allocated(memory, name, size):
    with (memory / name).open("wb") as file:
        try:
            allocate(memory, file.fileno(), size)
        except OSError as error:
            assert error.errno == errno.ENOSPC
        return os.fstat(file.fileno()).st_size


def test_concurrent_requests_get_all_or_nothing_and_stay_within_the_budget(memory):
    assert allocated(memory, "first", 2 * MIB) == 2 * MIB
    with ThreadPoolExecutor(8) as threads:
        sizes = list(threads.map(lambda n: allocated(memory, str(n), 2 * MIB), range(8)))
    assert set(sizes) <= {0, 2 * MIB}
    assert 0 < sum(sizes) <= 7 * MIB


def test_the_room_for_a_save_under_way_is_not_given_to_the_sidecar(memory):
    shared_memory.announce(memory, 6 * MIB)
    shared_memory.begin_write(memory, "step-1")
    with pytest.raises(OSError, match="no room"):
        require_room(memory, 4 * MIB)
    (memory / "step-1").mkdir()
    (memory / "step-1" / "half").write_bytes(bytes(3 * MIB))
    require_room(memory, 2 * MIB)
    shared_memory.end_write(memory)
    require_room(memory, 5 * MIB)


def test_ranks_and_the_allocator_reckon_with_the_recorded_peak(memory):
    shared_memory.record_peak(memory, 8 * MIB)
    assert not shared_memory.has_room(memory, 2 * MIB)
    assert allocated(memory, "copy", 2 * MIB) == 0


def test_only_pool_files_that_no_checkpoint_links_to_lessen_the_need(memory):
    (pool := memory / shared_memory.POOL / "0").mkdir(parents=True)
    for name in ("free", "used"):
        (pool / name).write_bytes(bytes(100))
    os.link(pool / "used", memory / "file")
    shared_memory.announce(memory, 250)
    assert (shared_memory.need(memory, 1), shared_memory.need(memory, 2)) == (150, None)


def test_a_missing_launcher_is_not_taken_for_a_lack_of_room(tmp_path):
    Allocator(tmp_path).close()
    with pytest.raises(ConnectionRefusedError):
        require_room(tmp_path, 1)


@pytest.fixture
def local_tier():
    yield (folder := shared_memory.SHARED_MEMORY / f"laststep-{secrets.token_hex(8)}")
    shared_memory.clear(folder)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_the_launcher_serves_the_tier_and_clears_it_only_at_a_sighup(start, local_tier, hangs_up):
    launcher = start(["true"], LASTSTEP_MEMORY=str(local_tier))
    assert 0 < launcher.status.memory.budget < launcher.status.memory.limit
    assert allocated(local_tier, "copy", 4096) == 4096
    if hangs_up:
        launcher.process.send_signal(signal.SIGHUP)
    else:
        launcher.order(exit_code=0)
    launcher.process.wait(PATIENCE)
    assert local_tier.exists() != hangs_up


def test_the_launcher_forgets_the_write_of_a_rank_that_has_died(start, local_tier):
    script = (
        "from laststep_common.formats.shared_memory import *; "
        "announce(folder(), 1 << 60); begin_write(folder(), 'step-1')"
    )
    launcher = start([sys.executable, "-S", "-c", script], LASTSTEP_MEMORY=str(local_tier))
    launcher.launch()
    assert [exit.code for exit in launcher.exits()] == [0]
    until(lambda: not shared_memory.unwritten(local_tier))
    require_room(local_tier, 4096)


def test_a_launcher_with_the_tier_turned_off_reports_no_budget(start):
    assert start(["true"], LASTSTEP_MEMORY="").status.memory is None

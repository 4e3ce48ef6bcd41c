"""When the launcher takes a rank for one that the kernel no longer runs."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from laststep.launcher.stuck_ranks import BLOCKED_SECONDS, STOPPED_SECONDS, StuckRanks
from laststep_common import process_tree
from tests.sidecar.rig import until

PTRACE_SEIZE = 0x4206


class Watched:
    """A real process under a `StuckRanks` whose clock the test moves."""

    def __init__(self, process):
        self.process, self.now = process, 0
        self.ranks = StuckRanks(lambda: self.now)

    def reach(self, state):
        until(lambda: psutil.Process(self.process.pid).status() == state)
        # A state shows just before the switch is counted. The kernel names `wchan` only after it.
        until(lambda: (Path(f"/proc/{self.process.pid}/wchan").read_text() or "0") != "0")

    def spend(self, seconds):
        """Polls once a second, and returns the pids of the stopped and the blocked processes."""
        for _ in range(int(seconds)):
            self.now += 1
            self.ranks.poll([self.process.pid])
        return self.ranks.stopped, self.ranks.blocked


@pytest.fixture
def watch():
    processes = []

    def start(*command):
        processes.append(subprocess.Popen(command, start_new_session=True))
        return Watched(processes[-1])

    yield start
    for process in processes:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stop(watched):
    watched.process.send_signal(signal.SIGSTOP)
    watched.reach(psutil.STATUS_STOPPED)


def test_only_one_long_stop_counts(watch):
    watched = watch("sleep", "600")
    watched.reach(psutil.STATUS_SLEEPING)
    assert watched.spend(2 * BLOCKED_SECONDS) == ((), ())
    for _ in range(3):  # no sample sees it run in between
        watched.process.send_signal(signal.SIGCONT)
        watched.reach(psutil.STATUS_SLEEPING)
        stop(watched)
        assert watched.spend(STOPPED_SECONDS - 1) == ((), ())
    assert watched.spend(2) == ((watched.process.pid,), ())


def test_a_pause_of_the_launcher_itself_does_not_count(watch):
    stop(watched := watch("sleep", "600"))
    watched.spend(1)
    watched.now += 3600
    assert watched.spend(1) == ((), ())


def test_a_rank_under_a_debugger_does_not_count(watch):
    stop(watched := watch("sleep", "600"))
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, watched.process.pid, 0, 0) == 0
    assert process_tree.scheduling(watched.process.pid) is None
    assert watched.spend(2 * STOPPED_SECONDS) == ((), ())


def test_a_lasting_uninterruptible_sleep_counts(watch, tmp_path):
    # The parent of a `vfork` is in state D until its child, which waits for a FIFO here, executes.
    os.mkfifo(fifo := tmp_path / "fifo")
    actions = f"[(os.POSIX_SPAWN_OPEN, 0, {str(fifo)!r}, os.O_RDONLY, 0)]"
    script = f"import os; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={actions})"
    watched = watch(sys.executable, "-S", "-c", script)
    until(psutil.Process(watched.process.pid).children)
    watched.reach(psutil.STATUS_DISK_SLEEP)
    assert watched.spend(BLOCKED_SECONDS - 1) == ((), ())
    assert watched.spend(2) == ((), (watched.process.pid,))

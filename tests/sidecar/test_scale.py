"""What a sidecar writes to the store and to its log, however large the job and fast the ranks."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from laststep_common.protocol import messages
from laststep_common.protocol.messages import Hello, RankStatus, Save, Vote
from laststep_sidecar.app import Sidecar
from laststep_sidecar.coordinator.warning_log import WarningLog
from laststep_sidecar.storage.locations import open_pod_tiers
from laststep_sidecar.worker.heartbeat import PROGRESS_REPORTS_PER_JOB, REPEAT_SECONDS
from laststep_sidecar.worker.state import Identity
from laststep_store.kv.interface import Changes, Snapshot
from laststep_store.schema import keys
from laststep_store.schema.record_cache import decode, encode
from laststep_store.schema.records import Attempt, CheckpointState, Outcome, Report, Rounds

NO_TIERS = open_pod_tiers("/nonexistent", None)
KEY = keys.JobKey("team", "gpt")


class Member:
    """A sidecar, with the test as its clock, its store and its rank."""

    def __init__(self, worker, workers):
        self.now, self.writes = 0.0, 0
        clock = SimpleNamespace(monotonic=lambda: self.now)
        self.sidecar = Sidecar(
            KEY, Identity(str(worker), worker), self, clock, lambda _: None, NO_TIERS
        )
        attempt = Attempt("job", 1, "token", "running", tuple(map(str, range(workers))))
        self.sidecar.observe_store(Snapshot({KEY.prefix + keys.ATTEMPT: encode(attempt)}))
        self._hello = Hello(messages.VERSION, worker, "token")

    async def transact(self, guards, writes):
        self.writes += 1
        self.report = decode(Report, writes[0].value)
        return True

    async def report_step(self, step, **changes):
        self.now += 0.125
        status = RankStatus(True, step, beat=step, metrics={"loss": step}, **changes)
        self.sidecar.worker.observe_rank(self._hello, status, self.now)
        await self.sidecar.tasks["report"]()


@pytest.mark.parametrize(
    ("worker", "workers", "seconds"),
    [(1, 2, 1), (0, 1024, 1), (1, 4 * PROGRESS_REPORTS_PER_JOB, 4), (1, 1024, REPEAT_SECONDS)],
)
async def test_progress_is_reported_less_often_in_a_large_job(worker, workers, seconds):
    member = Member(worker, workers)
    for step in range(480):
        await member.report_step(step)
    assert member.writes == 60 / seconds


async def test_a_vote_and_a_lasting_activity_do_not_wait_in_a_large_job():
    member = Member(1, 1024)
    await member.report_step(1)
    await member.report_step(1, vote=Vote(1, 2))
    assert member.writes == 2
    for _ in range(10):
        await member.report_step(1, vote=Vote(1, 2), activity="section:eval")
    assert member.report.activities == ("section:eval",)


async def test_each_problem_is_logged_once_and_nothing_else(caplog):
    sidecar = Member(0, 2).sidecar
    warnings = WarningLog(sidecar.context)
    saved, failed = Outcome(Save(0, 5, "manual"), 0), Outcome(Save(1, 9, "manual"), 0, 0, "full")
    for name, record in [
        (keys.ROUNDS, Rounds("token", closed=1)),
        (keys.CHECKPOINT_STATE, CheckpointState("token", outcomes=(saved,))),
        (keys.ROUNDS, Rounds("token", closed=2, aborts=1)),
        (keys.ROUNDS, Rounds("token", closed=2, aborts=1, open=True)),
        (keys.CHECKPOINT_STATE, CheckpointState("token", outcomes=(saved, failed))),
        (keys.ROUNDS, Rounds("token", closed=3)),
    ]:
        sidecar.observe_store(Changes({KEY.prefix + name: encode(record)}))
        await warnings.log_new_problems()
    aborted, unsaved = caplog.records
    assert (aborted.message, aborted.round) == ("the round was aborted", 2)
    assert (unsaved.message, unsaved.step) == ("the save failed: full", 9)


def test_a_log_line_is_json_whatever_the_text():
    script = r"""
import logging
from laststep_store import logs
logs.configure("ours")
logs.add_context_fields(lambda: {"job": "team/gpt", "attempt": 2, "worker": 0, "round": None})
logging.getLogger("theirs").info("chatter")
logging.getLogger("ours").warning("%s", 'a\n"b"\x1b[2J\udcff')
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr
    assert b"\x1b" not in output
    line = json.loads(output)
    assert line.pop("time")
    assert line == {
        "level": "WARNING",
        "logger": "ours",
        "message": 'a\n"b"\x1b[2J\udcff',
        "job": "team/gpt",
        "attempt": 2,
        "worker": 0,
    }

"""What a job costs the operator: when it is large, when it reports, and when it has finished."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import LauncherStatus, Vote
from laststep_operator.controller.cache.informer_cache import ArchivedJob, InformerCache
from laststep_operator.controller.predicates import is_only_progress, priority_for_report
from laststep_operator.controller.workqueue import Priority
from laststep_operator.kube.notice_sources import Rules
from laststep_store.schema import keys
from laststep_store.schema.records import Report, WatchdogState
from tests.operator.api.jobs import manifest
from tests.operator.plan.world import KEY, World

REPORT = Report(LauncherStatus(1, "token", running=True), True, "token", step=1, step_seconds=1)


def test_the_status_does_not_grow_with_the_job():
    def size(workers):
        world = World(workers=workers).start()
        for worker in range(workers):
            world.report(worker, metrics={f"loss-{worker:03}-{n:02}": 1.0 for n in range(32)})
        world.settle()
        assert len(world.status.metrics) == 32
        return len(world.status.model_dump_json())

    assert size(100) - size(2) < 20


def test_steps_and_metrics_change_the_status_only_in_what_can_wait():
    world = World().start(step=10)
    before = world.status
    for worker in 0, 1:
        world.report(worker, step=20, metrics={"loss": 0.5}, train_state={"step": 20})
    world.settle(seconds=5)
    assert world.status.step == 20
    assert is_only_progress(before, world.status)
    world.fail()
    assert not is_only_progress(before, world.status)


def test_what_the_watchdog_learns_is_not_sent_back_to_every_worker():
    world = World().start()
    attempt = world.attempt
    world.put(keys.WATCHDOG_STATE, WatchdogState(attempt.token, {"save": 7}))
    world.settle()
    assert (world.attempt, world.status.longest_seconds) == (attempt, {"save": 7})


@pytest.mark.parametrize(
    ("changes", "priority"),
    [
        ({"step": 2, "beat": 2, "metrics": {"loss": 1.0}, "vote": Vote(1, 3)}, Priority.PROGRESS),
        ({"launcher": LauncherStatus(1, "token", running=False)}, None),
        ({"stalled": True}, None),
        ({"launcher": replace(REPORT.launcher, terminating=True)}, Priority.NOTICE),
    ],
)
def test_a_report_is_as_urgent_as_what_has_changed(changes, priority):
    assert priority_for_report(REPORT, replace(REPORT, **changes)) is priority


def finished_job(version, annotations=None, **status):
    body = manifest({})
    body["metadata"] = {
        "namespace": KEY.namespace,
        "name": KEY.name,
        "uid": "job",
        "generation": 1,
        "resourceVersion": str(version),
        "creationTimestamp": "2020-01-01T00:00:00Z",
        "annotations": annotations,
    }
    ended = {"phase": "Failed", "observedGeneration": 1, "completionTime": "2020-01-02T00:00:00Z"}
    return body | {"status": ended | status}


def test_a_finished_job_is_archived_until_it_gets_a_command():
    informer_cache = InformerCache(Rules.from_json("{}"), lambda *_: None)
    informer_cache.jobs.put(finished_job(1))
    assert isinstance(informer_cache.jobs.get((KEY.namespace, KEY.name)), ArchivedJob)
    assert (informer_cache.current_jobs(), informer_cache.active_jobs) == ([], set())
    assert informer_cache.job(KEY).finished
    informer_cache.jobs.put(finished_job(2, {"laststep.dev/retry": "1"}))
    assert [job.commands for job in informer_cache.current_jobs()] == [{"retry": "1"}]


def test_a_finished_job_whose_status_cannot_be_read_harms_nothing():
    informer_cache = InformerCache(Rules.from_json("{}"), lambda *_: None)
    informer_cache.jobs.put(finished_job(1, completionTime="2999-01-01T00:00:00Z", step="many"))
    assert (informer_cache.job(KEY), informer_cache.current_jobs()) == (None, [])

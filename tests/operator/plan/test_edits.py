"""An edit that needs new pods is tried first, and the job goes on without one that fails."""

import pytest

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.edits import PULL_SECONDS
from laststep_operator.plan.objects import Notice
from tests.operator.plan.world import World, spec

TYPO = {"template.spec.containers.0.workdir": "/data"}
NEW_IMAGE = {"template.spec.containers.0.image": "newer"}
REFUSED = {"refusal": 'unknown field "spec.containers[0].workdir"'}
NOT_FOUND = {"asked_for_images": True, "pull_errors": {"newer": "ErrImagePull: not found"}}


def edited(change, findings, **original):
    world = World(**original).start()
    world.spec, world.findings = spec(**original | change), findings
    world.settle()
    return world


def verdict(world):
    condition = world.condition("EditAccepted")
    return condition.status, condition.reason


def restart_operator(world):
    world.trial = None
    world.status = TrainingJobStatus.model_validate(world.status.model_dump(mode="json"))


def test_nothing_is_asked_of_the_workers_before_the_edit_has_been_tried():
    world = World().start()
    world.spec = spec(**TYPO)
    assert world.plan().relays == []
    world.settle()
    assert (verdict(world), world.trying) == (("True", "Accepted"), None)
    assert world.records.requests["spec"].interrupts


@pytest.mark.parametrize(
    ("change", "findings", "field"),
    [
        (TYPO, REFUSED, "spec.containers[0].workdir"),
        (NEW_IMAGE, NOT_FOUND, "spec.template.spec.containers[0].image"),
    ],
)
def test_a_failed_edit_is_named_and_the_job_trains_on(change, findings, field):
    world = edited(change, findings)
    world.settle(3600)
    assert (world.status.phase, world.records.requests) == ("Running", {})
    assert field in world.condition("EditAccepted").message
    assert [e.type for e in world.events.values() if field in e.message] == ["Warning"]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"ranksPerWorker": 2, "python": "python3.12", "preload": ["torch"], "launch": "PerWorker"},
        {"checkpoint.everySteps": 5, "checkpoint.initFrom": "s3://other/run"},
        {"attach": True},
        {"gang": {"kind": "Volcano"}, "sidecar": {"resources": {"limits": {"cpu": 2}}}},
    ],
)
def test_a_pod_that_is_lost_meanwhile_is_replaced_from_the_accepted_spec(more):
    world = edited(TYPO | more, REFUSED)
    restart_operator(world)
    survivor = world.pod(0)
    world.notify(1, Notice("taint", lead_seconds=120))
    assert [pod.revision for pod in world.replacements] == [spec().revision]
    world.settle(120)
    world.interrupt(12)
    world.start(12)
    assert (world.counts, world.end.steps_lost, world.pod(0)) == ((2, 1, 0), 0, survivor)
    assert (world.attempt.revision, verdict(world)) == (spec().revision, ("False", "Refused"))


def test_a_gang_keeps_its_size_while_an_edit_is_held_back():
    world = edited(TYPO | {"workers": 3}, REFUSED, gang={"kind": "Volcano"})
    assert (world.records.requests, len(world.pods)) == ({}, 2)


def test_changes_that_need_no_new_pods_apply_meanwhile():
    world = edited(TYPO | {"checkpoint.keep": 7, "workers": 3}, REFUSED)
    assert world.attempt.policy.keep == 7
    assert [pod.revision for pod in world.replacements] == [spec().revision]


def test_an_edit_that_is_taken_back_restarts_nothing():
    world = edited(NEW_IMAGE, NOT_FOUND)
    world.spec = spec()
    world.settle()
    assert (verdict(world), world.trying) == (("True", "Accepted"), None)
    assert world.records.requests == {}


def test_an_edit_goes_ahead_once_its_image_has_been_pushed():
    world = edited(NEW_IMAGE, NOT_FOUND)
    world.findings = {"asked_for_images": True}
    world.interrupt(12, "manual")
    assert (world.end.cause, world.start().attempt.revision) == ("SpecChanged", world.spec.revision)


def test_a_long_pull_is_not_waited_for():
    world = edited(NEW_IMAGE, {"asked_for_images": True, "pulling_since": World().now})
    world.settle(PULL_SECONDS - 1)
    assert (verdict(world), world.records.requests) == (("False", "Checking"), {})
    world.settle(1)
    assert world.records.requests["spec"].interrupts


def test_a_missing_image_stays_refused_while_the_job_has_no_node_to_ask():
    world = edited(NEW_IMAGE, NOT_FOUND, workers=1)
    restart_operator(world)
    world.findings = {}
    world.terminate(0, disrupted=True)
    world.answer()
    assert world.trying.node is None
    assert world.start().attempt.revision == spec(workers=1).revision


def test_a_suspended_job_resumes_only_with_the_spec_as_it_is_written():
    world = edited(TYPO | {"suspend": True}, REFUSED)
    world.interrupt(12, "suspend")
    assert (world.status.phase, world.end.steps_lost, world.trying) == ("Suspended", 0, None)
    world.spec = spec(**TYPO)
    assert world.start().attempt.revision == world.spec.revision

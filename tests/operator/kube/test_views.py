import pytest

from laststep_operator.kube.notice_sources import Rules
from laststep_operator.kube.views import node_view, pod_view
from laststep_operator.plan.objects import Notice, Termination

DEADLINE = "1970-01-01T00:10:00Z"
RUNNING = {"running": {}}


def view(trainer=RUNNING, sidecar=RUNNING, library=None, last=None, deleted=None, **status):
    """Statuses come in alphabetical order, and a webhook has put its proxy first."""
    metadata = {"name": "p", "uid": "u", "annotations": {"laststep.dev/trainer": "trainer"}}
    return pod_view(
        {
            "metadata": {**metadata, "deletionTimestamp": deleted},
            "spec": {
                "terminationGracePeriodSeconds": 600,
                "initContainers": [{"name": "sidecar", "restartPolicy": "Always"}, {"name": "lib"}],
                "containers": [{"name": "proxy"}, {"name": "trainer"}],
            },
            "status": {
                "phase": "Running",
                "initContainerStatuses": [
                    {"name": "lib", "state": library or ended(0, "Completed")},
                    {"name": "sidecar", "state": sidecar, "lastState": last},
                ],
                "containerStatuses": [
                    {"name": "proxy", "state": RUNNING},
                    {"name": "trainer", "state": trainer},
                ],
                **status,
            },
        }
    )


def ended(code, reason="Error", message=""):
    return {"terminated": {"exitCode": code, "reason": reason, "message": message}}


def waiting(reason, message=None):
    return {"waiting": {"reason": reason, "message": message}}


def target(reason, kind="DisruptionTarget", status="True"):
    return [{"type": kind, "status": status, "reason": reason}]


def test_a_pod_that_is_not_ours_has_no_owner():
    pod = pod_view({"metadata": {"name": "p", "uid": "u"}, "spec": {"containers": [{"name": "c"}]}})
    assert (pod.job_uid, pod.worker, pod.termination) == ("", -1, None)


def test_a_deletions_time_is_its_deadline():
    pod = view(deleted=DEADLINE)
    assert pod.deleting
    assert pod.notices == (Notice("pod deletion", deadline=600, kind="eviction"),)


@pytest.mark.parametrize(
    ("kind", "reason", "lead", "urgent"),
    [
        ("DisruptionTarget", "PreemptionByScheduler", 600, True),
        ("DisruptionTarget", "EvictionByEvictionAPI", 600, False),
        ("DisruptionTarget", "DeletionByTaintManager", 600, False),
        ("DisruptionTarget", "DeletionByPodGC", 600, False),
        ("DisruptionTarget", "TerminationByKubelet", 30, False),
        ("TerminationTarget", "WorkloadEvicted", 600, True),
    ],
)
def test_a_disruption_is_a_notice_until_it_clears(kind, reason, lead, urgent):
    notice = Notice(f"{kind} {reason}", lead_seconds=lead, urgent=urgent, kind="eviction")
    assert view(conditions=target(reason, kind)).notices == (notice,)
    assert view(conditions=target(reason, kind, "False")).notices == ()


OWN_LIMIT = 'Usage of EmptyDir volume "x" exceeds the limit "1Gi".'


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({}, None),
        ({"sidecar": ended(1)}, None),
        ({"trainer": ended(0, "Completed")}, Termination(False, 0, "Completed")),
        ({"trainer": ended(1, message="boom")}, Termination(False, 1, "Error", "boom")),
        ({"trainer": ended(137, "OOMKilled")}, Termination(False, 137, "OOMKilled")),
        ({"trainer": ended(137), "deleted": DEADLINE}, Termination(True, 137, "Error")),
        ({"trainer": ended(255, "Unknown")}, Termination(True, 255, "Unknown")),
        (
            {"trainer": ended(137), "conditions": target("TerminationByKubelet")},
            Termination(True, 137, "TerminationByKubelet"),
        ),
        (
            {"trainer": ended(137, "OOMKilled"), "reason": "Evicted", "message": "low"},
            Termination(True, 137, "OOMKilled", "low"),
        ),
        (
            {"trainer": {}, "phase": "Failed", "reason": "OutOfcpu", "message": "no room"},
            Termination(True, None, "OutOfcpu", "no room"),
        ),
        (
            {"trainer": ended(137), "reason": "Evicted", "message": OWN_LIMIT},
            Termination(False, 137, "Evicted", OWN_LIMIT),
        ),
        (
            {"trainer": waiting("PodInitializing"), "library": ended(2, message="full")},
            Termination(False, 2, "Error", "init container lib failed: full"),
        ),
    ],
)
def test_a_pods_end_is_classified_as_a_disruption_or_a_failure(state, expected):
    assert view(**state).termination == expected


def test_a_pod_is_finished_only_when_nothing_runs():
    assert not view(trainer=ended(0)).finished
    assert view(trainer=ended(0), phase="Succeeded").finished


UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"trainer": waiting("ContainerCreating")}, None),
        ({"trainer": waiting("PodInitializing")}, None),
        ({"conditions": [UNSCHEDULABLE | {"message": "0/3 nodes"}]}, "Unschedulable: 0/3 nodes"),
        (
            {"trainer": waiting("ErrImagePull", "not found")},
            "container trainer: ErrImagePull: not found",
        ),
        (
            {"sidecar": waiting("CreateContainerConfigError", "no secret")},
            "container sidecar: CreateContainerConfigError: no secret",
        ),
        (
            {"sidecar": waiting("CrashLoopBackOff", "back-off"), "last": ended(137, "OOMKilled")},
            "container sidecar: CrashLoopBackOff: back-off: OOMKilled",
        ),
    ],
)
def test_a_pod_that_cannot_start_shows_why(state, expected):
    assert view(**state).blocker == expected


@pytest.mark.parametrize(
    ("labels", "zone"), [({}, ""), ({"topology.kubernetes.io/zone": "b"}, "b")]
)
def test_a_node_has_the_zone_of_its_label(labels, zone):
    assert node_view({"metadata": {"name": "n", "labels": labels}}, Rules()).zone == zone

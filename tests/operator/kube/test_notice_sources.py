import json
from datetime import datetime

import pytest

from laststep_operator.kube.notice_sources import Rules
from laststep_operator.kube.views import node_view
from laststep_operator.plan.objects import Notice

NOW = "2026-03-02T19:00:00Z"
SOON = datetime.fromisoformat("2026-03-02T19:01:45Z").timestamp()
GKE = "cloud.google.com"
NTH = "aws-node-termination-handler"
ANNOTATION = "annotation laststep.dev/notice"
SHUTDOWN = {"type": "Ready", "status": "False", "message": "[x, node is shutting down]"}


def view(taints=(), conditions=(), labels=None, value=None, now=NOW, rules=None, **spec):
    ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now}
    annotations = {} if value is None else {"laststep.dev/notice": value}
    body = {
        "metadata": {"name": "n", "labels": labels, "annotations": annotations},
        "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints], **spec},
        "status": {"conditions": list({c["type"]: c for c in [ready, *conditions]}.values())},
    }
    return node_view(body, Rules.from_json(rules and json.dumps(rules)))


def aks(message, kind="VMEventScheduled", status="True"):
    return {"conditions": [{"type": kind, "status": status, "message": message}]}


@pytest.mark.parametrize(
    ("signal", "lead"),
    [
        ({"taints": [f"{NTH}/spot-itn"] * 2}, 120),
        ({"taints": [f"{NTH}/asg-lifecycle-termination"]}, 120),
        ({"taints": [f"{NTH}/scheduled-maintenance"]}, 120),
        ({"taints": ["karpenter.sh/disrupted"]}, 120),
        ({"taints": ["ToBeDeletedByClusterAutoscaler"]}, 600),
        ({"taints": [f"{GKE}/impending-node-termination"]}, 3600),
        (
            {
                "taints": [f"{GKE}/impending-node-termination"],
                "labels": {f"{GKE}/gke-spot": "true"},
            },
            15,
        ),
        ({"labels": {f"{GKE}/active-node-maintenance": "ONGOING"}}, 3600),
        ({"conditions": [SHUTDOWN]}, 30),
        ({"conditions": [SHUTDOWN], "labels": {f"{GKE}/gke-preemptible": "true"}}, 15),
        (aks("Redeploy Scheduled: . DurationInSeconds: -1."), 600),
        (aks("Reboot Started: . DurationInSeconds: -1."), 30),
        (aks("Freeze Scheduled: Mon, 02 Mar 2026 19:01:45 GMT. Terminate Scheduled"), 300),
        (aks("", "PreemptScheduled"), 30),
        (aks("", "PreemptionScheduled"), 30),
    ],
)
def test_notices_and_their_lead_times(signal, lead):
    node = view(**signal)
    assert [(n.hint, n.deadline, n.lead_seconds) for n in node.notices] == [(False, None, lead)]
    assert node.ready


@pytest.mark.parametrize(
    "signal",
    [
        {"taints": [f"{NTH}/rebalance-recommendation"]},
        {"unschedulable": True},
        {"unschedulable": True, "taints": ["node.kubernetes.io/unschedulable"]},
        {"labels": {f"{GKE}/scheduled-maintenance-time": str(int(SOON))}},
        aks("an event of a new kind"),
        aks("SpotRebalanceRecommendation Advisory: .", "PreemptionScheduled"),
    ],
)
def test_early_warnings_are_hints(signal):
    assert [notice.hint for notice in view(**signal).notices] == [True]


@pytest.mark.parametrize(
    "signal",
    [
        {},
        {"taints": ["DeletionCandidateOfClusterAutoscaler"]},
        {"taints": ["kubernetes.azure.com/scalesetpriority", f"{GKE}/gke-spot"]},
        {"taints": ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"]},
        {"taints": ["karpenter.sh/unregistered"]},
        {"labels": {f"{GKE}/gke-spot": "true", f"{GKE}/active-node-maintenance": "DONE"}},
        aks("Freeze Scheduled: Mon, 02 Mar 2026 19:01:45 GMT. DurationInSeconds: 6."),
        aks("Preempt Scheduled", status="False"),
        aks("", "FreezeScheduled"),
    ],
)
def test_harmless_signals_give_no_notice(signal):
    assert view(**signal).notices == ()


def test_an_aks_event_keeps_its_source_when_it_starts():
    (before,) = view(**aks("Preempt Scheduled: Mon, 02 Mar 2026 19:01:45 GMT. For more")).notices
    (after,) = view(**aks("Preempt Started: . For more")).notices
    assert before.deadline == SOON
    assert before.source == after.source


@pytest.mark.parametrize(
    "signal",
    [
        {"conditions": [{"type": "Ready", "status": "Unknown"}]},
        {"conditions": [{"type": "Ready", "status": "False", "message": "PLEG is not healthy"}]},
        {"taints": ["node.kubernetes.io/out-of-service"]},
    ],
)
def test_a_node_that_is_down_is_unready_and_has_no_notice(signal):
    node = view(**signal)
    assert (node.ready, node.notices) == (False, ())


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *(
            (text, Notice(ANNOTATION, kind="annotation"))
            for text in ["", "now", "notice", "true", "hinted", "5", "0s"]
        ),
        ("2026-13-45T99:00:00Z", Notice(ANNOTATION, kind="annotation")),
        ("2026-03-09T19:00:00", Notice(ANNOTATION, kind="annotation")),
        ("10m", Notice(ANNOTATION, lead_seconds=600, kind="annotation")),
        ("Notice: 1m30s, for a new fan", Notice(ANNOTATION, lead_seconds=90, kind="annotation")),
        ("2026-03-02T19:01:45Z", Notice(ANNOTATION, deadline=SOON, kind="annotation")),
        (
            ' "2026-03-02 20:01:45+01:00" rack 4',
            Notice(ANNOTATION, deadline=SOON, kind="annotation"),
        ),
        ("HINT bad fan", Notice(f"{ANNOTATION}=hint", hint=True, kind="annotation")),
        (
            "[agent: notice 2026-03-02T19:01:45Z AWS spot]",
            Notice("node agent: AWS spot", deadline=SOON, kind="agent"),
        ),
    ],
)
def test_the_annotation_gives_a_deadline_a_lead_time_or_a_hint(value, expected):
    assert view(value=value).notices == (expected,)


def test_a_far_event_becomes_a_notice_an_hour_before():
    value = "2026-03-09T12:00:00Z"
    assert view(value=value, now="2026-03-09T10:59:00Z").notices == ()
    assert len(view(value=value, now="2026-03-09T11:00:00Z").notices) == 1


def test_a_far_event_hides_no_near_one():
    value = "[agent: notice 2026-03-02T19:01:45Z AWS x] [agent: notice 2026-03-02T19:30:00Z AWS x]"
    (notice,) = view(value=f"2027-01-01T00:00Z {value}").notices
    assert notice.deadline == SOON


def test_a_stale_heartbeat_does_not_hide_a_fresh_annotation():
    body = {
        "metadata": {
            "name": "n",
            "annotations": {"laststep.dev/notice": "2026-03-02T19:01:45Z"},
            "managedFields": [{"manager": "kubectl-annotate", "time": NOW}],
        },
        "status": {
            "conditions": [
                {"type": "Ready", "status": "True", "lastHeartbeatTime": "2020-01-01T00:00:00Z"}
            ]
        },
    }
    assert node_view(body, Rules()).notices == (
        Notice(ANNOTATION, deadline=SOON, kind="annotation"),
    )


def test_configured_rules_add_to_and_replace_the_built_in_ones():
    rules = {
        "taints": [{"key": "x/going"}, {"key": "karpenter.sh/disrupted", "hint": True}],
        "conditions": [{"type": "GpuFault", "leadSeconds": 45}],
    }
    taints = ["x/going", "karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"]
    assert set(view(taints, rules=rules, **aks("", "GpuFault")).notices) == {
        Notice("taint x/going", kind="taint"),
        Notice("taint karpenter.sh/disrupted", hint=True, kind="taint"),
        Notice("taint ToBeDeletedByClusterAutoscaler", lead_seconds=600, kind="taint"),
        Notice("condition GpuFault", lead_seconds=45, kind="condition"),
    }


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{", "Invalid JSON"),
        ('{"taint": []}', "taint"),
        ('{"taints": [{"key": "k", "leadSeconds": -1}]}', "taints.0.leadSeconds"),
        ('{"conditions": [{"hint": true}]}', "conditions.0.type"),
    ],
)
def test_bad_rules_are_refused(text, named):
    with pytest.raises(ValueError, match=f"LASTSTEP_NOTICES.*{named}"):
        Rules.from_json(text)

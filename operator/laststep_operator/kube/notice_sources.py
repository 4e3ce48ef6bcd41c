"""Recognizes the signals on a Node or a Pod that announce its end, and turns them into notices.

To add a notice source:

- A Node taint with a fixed lead time is one more entry in `_BUILT_IN_TAINTS`.
- Any other signal on a Node is a generator like `_gke_label_notices`, listed in `node_notices`.
- A signal on a Pod goes into `pod_notices`.
- A signal that only a cloud's metadata service has is an `EventSource` in `node_agent/clouds.py`.

Users add taints and conditions without code, through the chart's `notices` value.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, ValidationError

from laststep_operator.api import notice_annotation
from laststep_operator.api.notice_annotation import (
    AZURE_LEAD_SECONDS,
    HORIZON_SECONDS,
    NOTICE_ANNOTATION,
)
from laststep_operator.api.status.cost import Capacity
from laststep_operator.api.times import parse_http_time, parse_time
from laststep_operator.api.values import Strict
from laststep_operator.plan.objects import DEFAULT_LEAD_SECONDS, Notice, NoticeKind

Body = Mapping[str, Any]


_GKE_TAINT = "cloud.google.com/impending-node-termination"
_GKE_ACTIVE_LABEL = "cloud.google.com/active-node-maintenance"
_GKE_SCHEDULED_LABEL = "cloud.google.com/scheduled-maintenance-time"
_GKE_SPOT_LABELS = ("cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible")
_GKE_MAINTENANCE_SECONDS = 3600.0
_GKE_SPOT_SECONDS = 15.0
_AWS_SPOT_SECONDS = 120.0
# Each has the value `spot`, in either case, on a spot node.
_CAPACITY_LABELS = (
    "karpenter.sh/capacity-type",
    "eks.amazonaws.com/capacityType",
    "node.kubernetes.io/lifecycle",
    "kubernetes.azure.com/scalesetpriority",
)

# Conditions that name their event only in their message, and those named after it.
_AKS_CONDITIONS = {"VMEventScheduled": None, "PreemptionScheduled": "Preempt"} | {
    f"{event}Scheduled": event for event in AZURE_LEAD_SECONDS
}
_AKS_EVENT = re.compile(
    r"\b(Preempt|Terminate|Redeploy|Reboot|Freeze) ?(Scheduled|Started)\b"
    r"(?: ?: ?(\w{3}, \d\d? \w{3} \d{4} [\d:]{8} GMT))?"
)


class Rule(Strict):
    """What a Node taint or condition means: a hint, or a notice that gives `lead_seconds`."""

    hint: bool = False
    lead_seconds: float = Field(DEFAULT_LEAD_SECONDS, ge=0, allow_inf_nan=False)

    def notice(self, source: str, kind: NoticeKind) -> Notice:
        """Returns the notice or hint for a Node taint or condition that this rule matches.

        `source` describes the taint or condition for users, and `kind` says which of the two it is.
        """
        return Notice(source, hint=self.hint, lead_seconds=self.lead_seconds, kind=kind)


class _TaintRule(Rule):
    """A rule that a user has configured for the Node taint with this key."""

    key: str = Field(min_length=1)


class _ConditionRule(Rule):
    """A rule that a user has configured for the Node condition of this type."""

    type: str = Field(min_length=1)


class _Settings(Strict):
    """The JSON document in `LASTSTEP_NOTICES`."""

    taints: list[_TaintRule] = Field([])
    conditions: list[_ConditionRule] = Field([])


_BUILT_IN_TAINTS = {
    "aws-node-termination-handler/spot-itn": Rule(lead_seconds=120),
    "aws-node-termination-handler/asg-lifecycle-termination": Rule(lead_seconds=120),
    "aws-node-termination-handler/scheduled-maintenance": Rule(lead_seconds=120),
    "aws-node-termination-handler/rebalance-recommendation": Rule(hint=True),
    # The taint does not say why, so assume the shortest cause: a spot interruption.
    "karpenter.sh/disrupted": Rule(lead_seconds=120),
    "ToBeDeletedByClusterAutoscaler": Rule(lead_seconds=600),
}


@dataclass(frozen=True)
class Rules:
    """The Node taints, by key, and the Node conditions, by type, that count as notices."""

    taints: Mapping[str, Rule] = field(default_factory=_BUILT_IN_TAINTS.copy)
    conditions: Mapping[str, Rule] = field(default_factory=dict)

    @classmethod
    def from_json(cls, text: str | None) -> "Rules":
        """Returns the built-in rules, extended or replaced by the JSON of `LASTSTEP_NOTICES`.

        Raises `ValueError` if the text is not valid.
        """
        try:
            settings = _Settings.model_validate_json((text or "").strip() or "{}")
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
            raise ValueError(f"LASTSTEP_NOTICES is not valid: {'; '.join(faults)}") from None
        return cls(
            taints={**_BUILT_IN_TAINTS, **{rule.key: rule for rule in settings.taints}},
            conditions={rule.type: rule for rule in settings.conditions},
        )


def node_notices(node: Body, rules: Rules) -> tuple[Notice, ...]:
    """Returns a Node's notices and hints, except those due more than `HORIZON_SECONDS` from now."""
    # A new source of notices on Nodes is one more generator in this list.
    found = [
        *_taint_notices(node, rules),
        *_condition_notices(node, rules),
        *_gke_label_notices(node),
        *_annotation_notices(node),
    ]
    now = _last_written(node)
    due = [
        notice
        for notice in found
        if now is None or notice.deadline is None or notice.deadline - now <= HORIZON_SECONDS
    ]
    # One notice for each source, since a taint may be there with several effects.
    due.sort(key=lambda notice: (notice.source, -(notice.deadline or 0)))
    return tuple({notice.source: notice for notice in due}.values())


def pod_notices(pod: Body) -> tuple[Notice, ...]:
    """Returns the notices that a Pod's eviction, preemption or deletion gives."""
    deadline = parse_time(pod["metadata"].get("deletionTimestamp"))
    grace = pod.get("spec", {}).get("terminationGracePeriodSeconds", DEFAULT_LEAD_SECONDS)
    notices = []
    # Kueue sets the condition TerminationTarget on a pod that it stops.
    for kind in "DisruptionTarget", "TerminationTarget":
        if condition := true_condition(pod, kind):
            reason = condition.get("reason", "")
            # A deletion follows, with the pod's own grace; only the kubelet gives less.
            lead = min(grace, DEFAULT_LEAD_SECONDS) if reason == "TerminationByKubelet" else grace
            known = None if reason == "TerminationByKubelet" else deadline
            # Volcano gives the scheduler's reason too. A handover would keep its capacity waiting.
            urgent = kind == "TerminationTarget" or reason == "PreemptionByScheduler"
            source = f"{kind} {reason}".strip()
            notices.append(
                Notice(source, deadline=known, lead_seconds=lead, urgent=urgent, kind="eviction")
            )
    if deadline is not None:
        notices.append(Notice("pod deletion", deadline=deadline, kind="eviction"))
    return tuple(notices)


def usual_notice_seconds(node: Body) -> float:
    """Returns how much notice the Node's cloud gives before it reclaims a spot machine."""
    if _is_on_aws(node):
        return _AWS_SPOT_SECONDS
    return _GKE_SPOT_SECONDS if _is_gke_spot(node) else DEFAULT_LEAD_SECONDS


def may_be_spot(node: Body) -> bool:
    """Returns whether a Node is a spot machine. On AWS, a Node without a capacity label counts."""
    return capacity(node) != "on-demand"


def capacity(node: Body) -> Capacity:
    """Returns whether a Node is a spot machine. Only on AWS may a spot Node lack a label for it."""
    labels = node["metadata"].get("labels") or {}
    kinds = {labels[label].lower() for label in _CAPACITY_LABELS if label in labels}
    if "spot" in kinds or _is_gke_spot(node):
        return "spot"
    return "unknown" if _is_on_aws(node) and not kinds else "on-demand"


def conditions(body: Body) -> list[Body]:
    """Returns the conditions in a Kubernetes object's status."""
    return body.get("status", {}).get("conditions") or []


def true_condition(body: Body, kind: str) -> Body | None:
    """Returns an object's condition of this type, if that condition's status is True."""
    return next((c for c in conditions(body) if c["type"] == kind and c["status"] == "True"), None)


def taint_keys(node: Body) -> set[str]:
    """Returns the keys of a Node's taints."""
    return {taint["key"] for taint in node.get("spec", {}).get("taints") or []}


def is_shutting_down(node: Body) -> bool:
    """Returns whether the Node's kubelet has begun a graceful node shutdown."""
    return any(
        condition["type"] == "Ready"
        and condition["status"] == "False"
        and "node is shutting down" in f"{condition.get('reason')} {condition.get('message')}"
        for condition in conditions(node)
    )


def _taint_notices(node: Body, rules: Rules) -> Iterator[Notice]:
    """Yields a notice for each known taint, and a hint if the Node is cordoned."""
    keys = taint_keys(node)
    for key in keys:
        if key in rules.taints:
            yield rules.taints[key].notice(f"taint {key}", "taint")
        elif key == _GKE_TAINT:
            lead = _GKE_SPOT_SECONDS if _is_gke_spot(node) else _GKE_MAINTENANCE_SECONDS
            yield Notice(f"taint {key}", lead_seconds=lead, kind="taint")
    if node.get("spec", {}).get("unschedulable") or "node.kubernetes.io/unschedulable" in keys:
        yield Notice("cordon", hint=True)


def _condition_notices(node: Body, rules: Rules) -> Iterator[Notice]:
    """Yields the notices of a graceful shutdown, of configured conditions, and of AKS events."""
    if is_shutting_down(node):
        lead = _GKE_SPOT_SECONDS if _is_gke_spot(node) else DEFAULT_LEAD_SECONDS
        yield Notice("node shutdown", lead_seconds=lead, kind="shutdown")
    for condition in conditions(node):
        kind = condition["type"]
        if condition["status"] != "True":
            continue
        if kind in rules.conditions:
            yield rules.conditions[kind].notice(f"condition {kind}", "condition")
        elif kind in _AKS_CONDITIONS:
            yield from _aks_notices(condition)


def _aks_notices(condition: Body) -> Iterator[Notice]:
    """Yields a notice for each Azure Scheduled Event that an AKS Node condition describes."""
    source = f"condition {condition['type']}"
    message = condition.get("message") or ""
    events = _AKS_EVENT.findall(message)
    # A rebalance recommendation uses the same condition type as an eviction.
    is_advice = "SpotRebalanceRecommendation" in message
    if not (events or is_advice) and (named := _AKS_CONDITIONS[condition["type"]]):
        events = [(named, "Scheduled", "")]
    if not events:
        # It may be a Freeze, which is common and harmless: worth a save, not a restart.
        yield Notice(source, hint=True, kind="condition")
    for event, state, not_before in events:
        if event in AZURE_LEAD_SECONDS:
            yield Notice(
                f"{source} ({event})",
                deadline=parse_http_time(not_before),
                lead_seconds=AZURE_LEAD_SECONDS[event if state == "Scheduled" else "Preempt"],
                kind="condition",
            )


def _gke_label_notices(node: Body) -> Iterator[Notice]:
    """Yields a notice for GKE host maintenance in progress, and a hint for a scheduled one."""
    labels = node["metadata"].get("labels") or {}
    if labels.get(_GKE_ACTIVE_LABEL) == "ONGOING":
        yield Notice(
            f"label {_GKE_ACTIVE_LABEL}", lead_seconds=_GKE_MAINTENANCE_SECONDS, kind="condition"
        )
    if (start := labels.get(_GKE_SCHEDULED_LABEL, "")).isdecimal():
        yield Notice(
            f"label {_GKE_SCHEDULED_LABEL}", hint=True, deadline=float(start), kind="condition"
        )


def _annotation_notices(node: Body) -> Iterator[Notice]:
    """Yields the notices that the node agent or a person has put in the Node's annotation."""
    value = (node["metadata"].get("annotations") or {}).get(NOTICE_ANNOTATION)
    for entry in notice_annotation.agent_entries(value):
        yield _entry_notice(entry, f"node agent: {entry.text}", "agent")
    if (personal := notice_annotation.personal_part(value)) is not None:
        entry = notice_annotation.parse_entry(personal)
        source = f"annotation {NOTICE_ANNOTATION}{'=hint' if entry.hint else ''}"
        yield _entry_notice(entry, source, "annotation")


def _entry_notice(entry: notice_annotation.Entry, source: str, kind: NoticeKind) -> Notice:
    lead = entry.lead_seconds or DEFAULT_LEAD_SECONDS
    return Notice(source[:120], entry.hint, entry.deadline, lead, kind=kind)


def _last_written(node: Body) -> float | None:
    """Returns the latest timestamp in a Node's heartbeats and `managedFields`, if it has any.

    The caller uses it as the current time when it decides whether a notice's deadline is near. A
    kubelet updates its Node at least every five minutes, and the Node is parsed again each time, so
    no timer is needed.
    """
    stamps = [condition.get("lastHeartbeatTime") for condition in conditions(node)]
    stamps += [entry.get("time") for entry in node["metadata"].get("managedFields") or []]
    return max(filter(None, map(parse_time, stamps)), default=None)


def _is_on_aws(node: Body) -> bool:
    return bool(node.get("spec", {}).get("providerID", "").startswith("aws:"))


def _is_gke_spot(node: Body) -> bool:
    labels = node["metadata"].get("labels") or {}
    return any(labels.get(label) == "true" for label in _GKE_SPOT_LABELS)

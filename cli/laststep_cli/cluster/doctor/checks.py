"""Draws the conclusions of `laststep doctor` from facts about the cluster, without I/O.

A check of something that the user may not see has the verdict `unknown`, and never `ok`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from laststep_cli.cluster.output import age, seconds_since
from laststep_operator.api.status import timeline
from laststep_operator.kube.notice_sources import Rules, node_notices
from laststep_operator.plan import formatting

Body = dict[str, Any]

NAME_LABEL = "app.kubernetes.io/name"
HANDLER, KARPENTER = "aws-node-termination-handler", "karpenter"
PROGRAMS = ("laststep", HANDLER, KARPENTER)
# Far longer than the operator takes, and than clocks differ.
_OVERDUE_SECONDS = 60.0
_NO_WORKLOADS = "you may not list Deployments, StatefulSets and DaemonSets across the cluster"


@dataclass(frozen=True)
class Facts:
    """Holds what `laststep doctor` read from the cluster.

    A list is None if the user may not list those objects.
    """

    server: str
    namespace: str
    installed: bool
    rights: set[str]
    """What the user may do with the namespace's jobs, out of `list`, `logs` and `control`."""
    jobs: list[Body] | None
    workloads: list[Body] | None
    """The Deployments, StatefulSets and DaemonSets of the programs in `PROGRAMS`."""
    nodes: list[Body] | None
    leases: list[Body] | None
    now: float


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report: what was checked, the verdict, and why."""

    subject: str
    verdict: Literal["ok", "warning", "failed", "unknown"]
    message: str


def findings(facts: Facts) -> Iterator[Finding]:
    """Yields the findings of all checks, in the order in which they are printed."""
    yield Finding("cluster", "ok", facts.server)
    if not facts.installed:
        yield Finding("install", "failed", "laststep is not installed: install its Helm chart")
        return
    yield Finding("install", "ok", "it serves TrainingJobs of laststep.dev/v1")
    for check in _rights, _operator, _store, _relays, _notice_signals, _jobs:
        yield from check(facts)


def _rights(facts: Facts) -> Iterator[Finding]:
    """Checks whether the user may list jobs, control them and read their logs."""
    where = f"in {facts.namespace} you may"
    if "list" not in facts.rights:
        advice = "ask for the role laststep-view or laststep-edit"
        yield Finding("rights", "failed", f"{where} not list TrainingJobs: {advice}")
    elif "control" in facts.rights:
        yield Finding("rights", "ok", f"{where} see and control jobs")
    else:
        yield Finding("rights", "warning", f"{where} see jobs, but not save, stop or change them")
    if "logs" not in facts.rights:
        yield Finding("rights", "warning", f"{where} not read pods' logs")


def _operator(facts: Facts) -> Iterator[Finding]:
    """Checks that the operator is ready, holds its Lease, and writes the jobs' statuses."""
    if facts.workloads is None:
        yield Finding("operator", "unknown", f"its replicas: {_NO_WORKLOADS}")
    elif not _component(facts, "operator"):
        yield Finding("operator", "warning", "no Deployment from laststep's chart runs it")
    for each in _component(facts, "operator"):
        yield _readiness("operator", each, least=1)
    if facts.leases is None:
        yield Finding("operator", "unknown", "whether a replica acts: you may not list Leases")
    elif not facts.leases:
        yield Finding("operator", "failed", "no replica has ever taken the Lease")
    for lease in facts.leases or ():
        holder, renewed = lease["spec"].get("holderIdentity"), lease["spec"].get("renewTime")
        if holder and renewed and seconds_since(renewed, facts.now) < _OVERDUE_SECONDS:
            yield Finding("operator", "ok", f"{holder} is the leader")
        else:
            yield Finding("operator", "failed", f"no replica holds the Lease {_name(lease)}")
    jobs = facts.jobs or []
    ignored = [
        job["metadata"]["name"]
        for job in jobs
        if not job.get("status", {}).get("observedGeneration")
        and seconds_since(job["metadata"]["creationTimestamp"], facts.now) > _OVERDUE_SECONDS
    ]
    written = [
        entry["time"]
        for job in jobs
        for entry in job["metadata"].get("managedFields", [])
        if entry.get("subresource") == "status" and "time" in entry
    ]
    if ignored:
        why = f"it is down, or does not watch {facts.namespace}"
        yield Finding(
            "operator", "failed", f"it has not reconciled {formatting.some(ignored)}: {why}"
        )
    elif written:
        seconds = seconds_since(max(written), facts.now)
        message = f"it last wrote a job's status in {facts.namespace} {age(seconds)} ago"
        yield Finding("operator", "ok" if seconds < _OVERDUE_SECONDS else "unknown", message)


def _store(facts: Facts) -> Iterator[Finding]:
    """Checks that etcd has a quorum, and that the operator can reach it."""
    if facts.workloads is None:
        yield Finding("store", "unknown", f"its members: {_NO_WORKLOADS}")
    for each in _component(facts, "etcd"):
        yield _readiness("store", each, least=_desired_replicas(each) // 2 + 1)
    conditions = [each for _, each in _conditions(facts) if each["type"] == "StoreReachable"]
    statuses = {each["status"] for each in conditions}
    if over := next((each for each in conditions if each.get("reason") == "OverShare"), None):
        yield Finding("store", "failed", over["message"])
    elif "False" in statuses:
        message = "the operator cannot reach it: jobs train on, but nothing is committed"
        yield Finding("store", "failed", message)
    elif statuses:
        yield Finding("store", "ok", "the operator reached it when it last wrote a job's status")
    else:
        why = f"only an unfinished job's status records that, and {facts.namespace} shows none"
        yield Finding("store", "unknown", f"whether the operator reaches it: {why}")


def _relays(facts: Facts) -> Iterator[Finding]:
    """Checks that something passes the cloud's preemption warnings on to the cluster.

    It looks for laststep's node agent, the AWS Node Termination Handler and Karpenter.
    """
    yield Finding("notices", "ok", "drains, evictions and pod deletions need nothing installed")
    if facts.workloads is None:
        programs = f"the node agent, {HANDLER} or Karpenter"
        yield Finding("notices", "unknown", f"whether {programs} runs: {_NO_WORKLOADS}")
        return
    relays = [_readiness("notices", each, least=1) for each in _component(facts, "node-agent")]
    for each in facts.workloads:
        program = each["metadata"]["labels"][NAME_LABEL]
        if program == HANDLER and _variable(each, "TAINT_NODE") != "true":
            message = f"{_name(each)} sets no taints, so its drain is the first sign: set taintNode"
            relays.append(Finding("notices", "warning", message))
        elif program == KARPENTER and _variable(each, "INTERRUPTION_QUEUE") == "":
            if "aws" in _clouds(facts):
                message = f"{_name(each)} has no interruption queue, and misses spot interruptions"
                relays.append(Finding("notices", "warning", message))
        elif program != "laststep":
            relays.append(_readiness("notices", each, least=1))
    yield from relays
    if "aws" in _clouds(facts) and not relays:
        message = "nothing seen here relays AWS's spot warnings: turn on the chart's nodeAgent"
        yield Finding("notices", "warning", message)
    for cloud, service in ("gce", "GKE"), ("azure", "AKS"):
        if cloud in _clouds(facts) and not _component(facts, "node-agent"):
            message = f"{service} marks its nodes itself; a cluster of your own needs the nodeAgent"
            yield Finding("notices", "unknown", message)


def _notice_signals(facts: Facts) -> Iterator[Finding]:
    """Reports which preemption notices are on nodes now, and which have reached jobs in the past.

    It also lists the taints and node conditions that this installation adds to those that count as
    notices.
    """
    settings = [_variable(each, "LASTSTEP_NOTICES") for each in _component(facts, "operator")]
    try:
        rules = Rules.from_json(next(iter(settings), None))
    except ValueError as error:
        yield Finding("notices", "failed", str(error))
        return
    if own := sorted(rules.taints.keys() - Rules().taints.keys()) + sorted(rules.conditions):
        yield Finding("notices", "ok", f"rules of this install: {', '.join(own)}")
    if facts.nodes is None:
        yield Finding("notices", "unknown", "which nodes have one now: you may not list Nodes")
    else:
        raised = Counter(each.source for node in facts.nodes for each in node_notices(node, rules))
        now = [f"{source} on {formatting.count(n, 'node')}" for source, n in raised.most_common()]
        nodes = formatting.count(len(facts.nodes), "node")
        yield Finding("notices", "ok", f"raised now: {formatting.some(now) or f'none, on {nodes}'}")
    lines = [
        line
        for job in facts.jobs or ()
        for line in job.get("status", {}).get("chronicle", {}).get("notices", [])
    ]
    latest = {
        notice.source.partition(" for worker")[0]: notice.time
        for notice in sorted(timeline.read(timeline.NoticeEntry, lines))
    }
    if seen := [f"{source}, {age(facts.now - at)} ago" for source, at in reversed(latest.items())]:
        yield Finding("notices", "ok", f"have reached jobs here: {formatting.some(seen, 5)}")


def _jobs(facts: Facts) -> Iterator[Finding]:
    """Warns of the jobs that are invalid, cannot save, or save too slowly for their notice."""
    messages_by_condition: dict[str, list[str]] = {}
    for name, each in _conditions(facts):
        if each["type"] in ("Valid", "Saving", "FitsNotice") and each["status"] == "False":
            messages_by_condition.setdefault(each["type"], []).append(
                f"{name}: {each.get('message', '')}"
            )
    for messages in messages_by_condition.values():
        yield Finding("jobs", "warning", formatting.some(messages))


def _conditions(facts: Facts) -> Iterator[tuple[str, Body]]:
    """Yields each condition of each unfinished job, with the job's name."""
    for job in facts.jobs or ():
        if "completionTime" not in (status := job.get("status", {})):
            yield from ((job["metadata"]["name"], each) for each in status.get("conditions", []))


def _component(facts: Facts, name: str) -> list[Body]:
    """Returns the Deployments and other workloads that run one part of laststep, such as `etcd`.

    `name` is the value of their label `app.kubernetes.io/component`.
    """
    wanted = {NAME_LABEL: "laststep", "app.kubernetes.io/component": name}
    return [w for w in facts.workloads or () if wanted.items() <= w["metadata"]["labels"].items()]


def _readiness(subject: str, workload: Body, least: int) -> Finding:
    """Judges a workload by its ready pods. It has failed if fewer than `least` are ready."""
    status, wanted = workload.get("status", {}), _desired_replicas(workload)
    if status.get("desiredNumberScheduled") == 0:  # a pool of spot nodes may have shrunk to none
        return Finding(subject, "warning", f"{_name(workload)} has no node to run on at present")
    ready = status.get("readyReplicas", status.get("numberReady", 0))
    message = f"{_name(workload)} has {ready} of {formatting.count(wanted, 'pod')} ready"
    if ready < least:
        return Finding(subject, "failed", message)
    return Finding(subject, "warning" if ready < wanted else "ok", message)


def _desired_replicas(workload: Body) -> int:
    scheduled = workload.get("status", {}).get("desiredNumberScheduled", 0)
    return int(workload["spec"].get("replicas", scheduled))


def _variable(workload: Body, name: str) -> str | None:
    """Returns the value of an environment variable in a workload's containers.

    The value is empty if the variable is not set, and None if it comes from `valueFrom`.
    """
    containers = workload["spec"]["template"]["spec"]["containers"]
    given = [each for c in containers for each in c.get("env", []) if each["name"] == name]
    return "" if not given else None if "valueFrom" in given[0] else given[0].get("value", "")


def _clouds(facts: Facts) -> set[str]:
    """Returns the clouds that the nodes' provider ids name, such as `aws` or `gce`."""
    return {node["spec"].get("providerID", "").partition(":")[0] for node in facts.nodes or ()}


def _name(body: Body) -> str:
    return f"{body['metadata']['namespace']}/{body['metadata']['name']}"

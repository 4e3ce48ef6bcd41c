"""Defines the faults. Each is prepared ahead, so that it can be injected within a short phase."""

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from laststep.launcher.forkserver.forking import PROCESS_NAME
from tests.chaos.job import WORKERS
from tests.e2e.harness.jobs import SIDECAR, SPOT_TAINT
from tests.e2e.harness.operator_replica import NAMESPACE

# Only these faults may count against the job's `maxFailures`.
MAY_COUNT_AS_FAILURES = ("rank killed", "launcher killed")
# These may lose steps: they end a rank at once or at a deadline, or lose the records.
DESTRUCTIVE = (*MAY_COUNT_AS_FAILURES, "node shut down", "node powered off", "node frozen")
DESTRUCTIVE += ("pod deleted by force", "pod signalled", "etcd wiped")
# These keep saves from being committed for as long as they last.
SAVE_BLOCKERS = ("storage refusing", "storage away", "sidecar away")

WEIGHTS = {
    "rank killed": 4,
    "rank paused": 3,
    "launcher killed": 2,
    "launcher terminated": 2,
    "sidecar killed": 6,
    "sidecar away": 2,
    "sidecar paused": 3,
    "node tainted": 3,
    "node drained": 2,
    "node cordoned": 2,
    "node shut down": 1,
    "node powered off": 2,
    "node frozen": 2,
    "pod deleted by force": 1,
    "pod signalled": 2,
    "template edited": 2,
    "job suspended": 2,
    "storage refusing": 4,
    "storage slow": 2,
    "storage away": 4,
    "operator killed": 4,
    "operator frozen": 2,
    "etcd member killed": 2,
    "etcd leader killed": 3,
    "etcd leader frozen": 2,
    "etcd killed": 2,
    "etcd wiped": 1,
}


class Fault(NamedTuple):
    """A prepared fault, with the functions that inject and heal it and its longest duration."""

    target: str
    """The name of the affected component, which has only one fault at a time."""
    inject: Callable
    heal: Callable = lambda: None
    longest_seconds: float = 0


def kinds_for(storage):
    """Returns the kinds of fault that apply to a job with this storage."""
    return [kind for kind in WEIGHTS if kind != "storage away" or hasattr(storage, "go_away")]


def restarts_the_job(kind):
    """Returns whether a fault of this kind is expected to end the running attempt."""
    parts = ("sidecar", "operator", "etcd", "storage")
    harmless = kind.startswith(parts) or kind.endswith("paused")
    return kind == "etcd wiped" or not (harmless or kind == "node cordoned")


def prepare(kind, job, operators, random):
    """Returns a fault of this kind, or raises LookupError if it has no target just now."""
    part = kind.split()[0]
    if part == "etcd":
        return _of_store(kind, job.cluster.store, random)
    if part == "operator":
        return _of_operator(kind, job.cluster, operators)
    if part == "storage":
        return _of_storage(kind, job.storage)
    if kind == "template edited":
        labels = {"edited": str(time.time_ns())}
        return Fault("template", lambda: job.patch(template={"metadata": {"labels": labels}}))
    if kind == "job suspended":
        return Fault("job", lambda: job.patch(suspend=True), lambda: job.patch(suspend=False), 8)
    worker = random.choice([0, *range(WORKERS)])  # The coordinator has the most to lose.
    if part in ("node", "pod"):
        return _of_node(kind, job, worker)
    process = job.process(worker, SIDECAR if part == "sidecar" else "trainer")
    if part == "rank":
        process = [
            child for child in process.children() if child.name() != PROCESS_NAME.decode()
        ].pop()
    target = f"worker {worker}'s {part}"
    if kind == "sidecar away":
        return _keep_down(target, _on_node(job, job.pod(worker)).containers[SIDECAR], process)
    if kind.endswith("paused"):
        return Fault(target, process.suspend, process.resume, 10 if part == "sidecar" else 3)
    return Fault(target, process.kill if kind.endswith("killed") else process.terminate)


def _on_node(job, pod):
    """Returns the pod as its node runs it."""
    return job.cluster.node(pod["spec"]["nodeName"]).pods[pod["metadata"]["uid"]]


def _keep_down(target, container, process):
    """Returns a fault that kills a container and prevents its restart until it is healed."""

    def inject():
        process.kill()
        container.kept_down = True

    def heal():
        container.kept_down = False

    return Fault(target, inject, heal, 22)


def _of_storage(kind, storage):
    if kind == "storage refusing":
        return Fault("storage", storage.refuse_writes, storage.heal, 20)
    if kind == "storage slow":
        return Fault("storage", storage.slow_down, storage.heal, 12)
    return Fault("storage", storage.go_away, storage.heal, 22)


def _of_node(kind, job, worker):
    cluster, pod = job.cluster, job.pod(worker)
    name, pod_name = pod["spec"]["nodeName"], pod["metadata"]["name"]
    node = cluster.node(name)

    def set_taints(*taints):
        cluster.patch("node", name, {"spec": {"taints": list(taints)}})

    def drain():
        cluster.evict(pod_name)
        cluster.cordon(name)

    def boot():
        node.power_off()  # If its pods have not ended by now, their time is up.
        node.power_on()

    def signal_all():
        for sandbox in _on_node(job, pod).sandboxes():
            sandbox.send_to_all(signal.SIGTERM)

    def uncordon():
        cluster.cordon(name, False)

    spot = {"key": SPOT_TAINT, "effect": "NoSchedule"}
    return {
        "node tainted": Fault(name, lambda: set_taints(spot), set_taints, 6),
        "node drained": Fault(name, drain, uncordon, 4),
        "node cordoned": Fault(name, lambda: cluster.cordon(name), uncordon, 4),
        "node shut down": Fault(name, node.shut_down, boot, 8),
        "node powered off": Fault(name, node.power_off, node.power_on, 18),
        "node frozen": Fault(name, node.freeze, node.thaw, 22),
        "pod signalled": Fault(name, signal_all, boot, 15),
        "pod deleted by force": Fault(
            pod_name, lambda: cluster.delete("pod", pod_name, gracePeriodSeconds=0)
        ),
    }[kind]


def _of_operator(kind, cluster, operators):
    holder = cluster.api.get("lease", "laststep-operator", NAMESPACE)["spec"]["holderIdentity"]
    leader = {each.name: each for each in operators if each.running}[holder]
    if kind == "operator killed":
        return Fault(leader.name, leader.kill, leader.start, 3)
    return Fault(leader.name, leader.freeze, leader.thaw, 16)


def _of_store(kind, store, random):
    if kind == "etcd killed":
        return Fault("etcd", store.kill, store.start, 10)
    if kind == "etcd wiped":
        return Fault("etcd", store.kill, store.wipe, 1)
    member = store.leader() if "leader" in kind else random.choice(store.members)
    if kind.endswith("frozen"):
        return Fault("etcd", lambda: store.freeze(member), store.thaw, 6)
    return Fault("etcd", lambda: store.kill(member), store.start, 4)

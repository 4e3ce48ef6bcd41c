"""Emulates a kubelet, on a machine that tests can power off, freeze or shut down."""

import contextlib
import ipaddress
import itertools
import signal
import threading
import time

import requests

from tests.e2e.harness import links
from tests.e2e.harness.api import NotFound, timestamp
from tests.e2e.harness.pod import Pod

HEARTBEAT_SECONDS = 10
CAPACITY = {
    "cpu": "64",
    "memory": "256Gi",
    "ephemeral-storage": "1Ti",
    "nvidia.com/gpu": "8",
    "pods": "110",
}
_API_ERRORS = (requests.RequestException, NotFound)


class ProcessNode:
    """A Kubernetes node that runs its pods' containers as sandboxed local processes."""

    def __init__(self, api, number, directory):
        self.name = f"node-{number}"
        self.pods = {}  # By UID. Deleted ones stay, for their logs.
        self._api = api
        self._directory = directory / self.name
        self._address = ipaddress.ip_address(f"127.{number + 1}.0.1")
        self._pod_addresses = (str(self._address + n) for n in itertools.count(1))
        self._bound = {}  # What the API server says should be here.
        self._reported = {}
        self._gone = set()
        self._state = "off"
        self._shutdown_grace = None
        self._next_heartbeat = 0
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._crash = None

    def __enter__(self):
        self.power_on()
        for work in self._watch, self._run:
            threading.Thread(target=work, name=self.name, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self.power_off()
        for pod in self.pods.values():
            pod.remove_volumes()

    def power_off(self):
        """Kills every process on the node, and stops its heartbeats.

        Its peers see their connections close, which after a real power cut they do not: `freeze`
        gives that.
        """
        with self._lock:
            self.freeze()  # So that no process sees another die.
            for pod in self.pods.values():
                for container in pod.containers.values():
                    container.lose_power()
            self._state = "off"

    def power_on(self):
        """Boots the node, and registers it again if its Node object was deleted."""
        with self._lock:
            if self._state == "off":
                self._register()
                self._state, self._shutdown_grace, self._next_heartbeat = "on", None, 0

    def freeze(self):
        """Stops the node's processes and heartbeats, leaving their connections open."""
        with self._lock:
            if self._state == "on":
                self._state = "frozen"
                self._send_to_all(signal.SIGSTOP)

    def thaw(self):
        with self._lock:
            if self._state == "frozen":
                self._state = "on"
                self._send_to_all(signal.SIGCONT)

    @contextlib.contextmanager
    def disconnected(self):
        """Drops all packets to and from the pods' addresses. With `freeze`, that is a power cut.

        The connections that the pods open come from 127.0.0.1, so they still reach the store.
        """
        links.cut(self._address)
        try:
            yield
        finally:
            links.restore(self._address)

    def shut_down(self, grace=30):
        """Begins a graceful node shutdown. The power goes off once the pods have ended."""
        with self._lock:
            self._shutdown_grace = grace
            self._heartbeat()

    @property
    def powered(self):
        return self._state != "off"

    def reset(self):
        """Reboots the node without its pods, which must already have left the API server."""
        with self._lock:
            if self._crash:
                raise RuntimeError(f"{self.name} crashed") from self._crash
            self.power_off()
            for pod in self.pods.values():
                pod.remove_volumes()
            self._gone.update(self.pods, self._bound)
            self.pods, self._reported = {}, {}
            self.power_on()
            self._heartbeat()

    def _send_to_all(self, number):
        for pod in self.pods.values():
            for sandbox in pod.sandboxes():
                sandbox.send_to_all(number)

    def _watch(self):
        while not self._closed.is_set():
            try:
                for pods in self._api.follow("pods", fieldSelector=f"spec.nodeName={self.name}"):
                    self._bound = pods
                    self._changed.set()
            except _API_ERRORS:
                self._closed.wait(0.5)

    def _run(self):
        while not self._closed.is_set():
            self._changed.wait(0.1)
            self._changed.clear()
            with self._lock:
                try:
                    if self._state == "on":
                        self._sync()
                except Exception as error:
                    self._crash = error
                    raise

    def _sync(self):
        """Renews the Lease and syncs every pod. Failed API calls are retried on the next pass."""
        if time.monotonic() >= self._next_heartbeat:
            with contextlib.suppress(*_API_ERRORS):
                self._heartbeat()
        bound = self._bound
        settled = True
        for uid in (bound.keys() | self.pods.keys()) - self._gone:
            try:
                self._sync_pod(uid, bound.get(uid))
            except _API_ERRORS:
                settled = False
        ended = all(pod.ended for pod in self.pods.values())
        if self._shutdown_grace is not None and settled and ended:
            self.power_off()

    def _sync_pod(self, uid, manifest):
        if uid not in self.pods:
            if self._shutdown_grace is not None:
                message = "Pod was rejected as the node is shutting down."
                self._report(
                    manifest, {"phase": "Failed", "reason": "NodeShutdown", "message": message}
                )
                return
            directory = self._directory / f"{manifest['metadata']['name'][:100]}.{uid}"
            address = next(self._pod_addresses)
            self.pods[uid] = Pod(self._api, manifest, directory, address, str(self._address))
            if manifest["status"]["phase"] == "Failed":  # Rejected before the last boot.
                self.pods[uid].terminate(0)
        pod = self.pods[uid]
        if manifest is None:
            pod.terminate(0)
        else:
            pod.manifest = manifest
        if self._shutdown_grace is not None:
            pod.shut_down(self._shutdown_grace)
        pod.sync()
        if manifest is not None:
            self._report(manifest, pod.status())
        if pod.ended and (manifest is None or "deletionTimestamp" in manifest["metadata"]):
            pod.remove_volumes()
            if manifest is not None:
                final = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
                self._api.delete("pod", pod.name, pod.namespace, **final)
            self._gone.add(uid)

    def _report(self, manifest, status):
        """Writes a pod's status when it changes, or when a controller has overwritten it."""
        metadata = manifest["metadata"]
        report = status, _ready(manifest).get("status")
        if self._reported.get(metadata["uid"]) != report:
            body = {"metadata": {"uid": metadata["uid"]}, "status": status}
            name = f"{metadata['name']}/status"
            self._api.patch("pod", name, body, metadata["namespace"], "strategic-merge")
            self._reported[metadata["uid"]] = report

    def _register(self):
        try:
            self._api.get("node", self.name)
        except NotFound:
            labels = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux"}
            addresses = [{"type": "InternalIP", "address": str(self._address)}]
            status = {"capacity": CAPACITY, "allocatable": CAPACITY, "addresses": addresses}
            metadata = {"name": self.name, "labels": labels}
            self._api.create("node", {"metadata": metadata, "status": status})

    def _heartbeat(self):
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        node = self._api.get("node", self.name)
        if self._shutdown_grace is None:
            status, reason, message = "True", "KubeletReady", "kubelet is posting ready status"
        else:
            status, reason, message = "False", "KubeletNotReady", "node is shutting down"
        if _ready(node).get("reason") != reason:
            ready = {"type": "Ready", "status": status, "reason": reason, "message": message}
            ready |= {"lastHeartbeatTime": timestamp(), "lastTransitionTime": timestamp()}
            body = {"status": {"conditions": [ready]}}
            self._api.patch("node", f"{self.name}/status", body, style="strategic-merge")
        owner = {"apiVersion": "v1", "kind": "Node", "name": self.name}
        lease = {
            "metadata": {
                "name": self.name,
                "ownerReferences": [owner | {"uid": node["metadata"]["uid"]}],
            },
            "spec": {
                "holderIdentity": self.name,
                "leaseDurationSeconds": 4 * HEARTBEAT_SECONDS,
                "renewTime": timestamp("microseconds"),
            },
        }
        try:
            self._api.patch("lease", self.name, lease, "kube-node-lease")
        except NotFound:
            self._api.create("lease", lease, "kube-node-lease")


def _ready(resource):
    conditions = resource["status"].get("conditions", [])
    return next((each for each in conditions if each["type"] == "Ready"), {})

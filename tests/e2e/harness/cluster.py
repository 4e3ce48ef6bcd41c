"""Gives tests one interface to a cluster, whether its nodes are processes or real kubelets."""

import concurrent.futures
import contextlib
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.e2e.harness.api import Api, NotFound
from tests.support.control_plane import kubectl
from tests.support.wait import until


class Volume(NamedTuple):
    """A folder that all nodes share: `path` for the test, `entry` for a pod's `volumes`."""

    path: Path
    entry: dict


class Cluster:
    """A Kubernetes cluster that gives each test its own namespace and shared volume.

    `begin` creates both and `end` removes them. `namespace` is the default in every method.

    `image` names an image with Python, and `nodes` the schedulable nodes. Waits for a job end after
    `patience` seconds.
    """

    PATIENCE = 600  # Emulated nodes are slow.

    def __init__(self, kubeconfig, image, volume_on_nodes, volume_on_host):
        self.kubeconfig = kubeconfig
        self.image = image
        self.api = Api(kubeconfig)
        self.namespace = "default"
        self.volume = None
        self._volume_roots = Path(volume_on_nodes), Path(volume_on_host)
        self._fresh_nodes = {}

    @property
    def nodes(self):
        return sorted(self._fresh_nodes)

    def kubectl(self, *arguments, **options):
        """Runs kubectl in the test's namespace, and raises on failure unless `check=False`."""
        return kubectl(self.kubeconfig, f"--namespace={self.namespace}", *arguments, **options)

    def apply(self, *manifests):
        self.kubectl("apply", "--filename=-", input=yaml.safe_dump_all(manifests))

    def get(self, kind, name):
        """Returns an object, or raises a LookupError, which `until` treats as "not yet"."""
        return self.api.get(kind, name, self.namespace)

    def exists(self, kind, name):
        with contextlib.suppress(NotFound):
            return bool(self.get(kind, name))
        return False

    def list(self, kind, selector=None):
        return self.api.list(kind, self.namespace, labelSelector=selector)

    def patch(self, kind, name, body):
        return self.api.patch(kind, name, body, self.namespace)

    def logs(self, pod, container, previous=False):
        """Returns a container's log, which is empty until the container has started."""
        return self.kubectl("logs", pod, container, f"--previous={previous}", check=False).stdout

    def taint(self, node, key, value="", effect="NoSchedule"):
        self.kubectl("taint", "node", node, f"{key}={value}:{effect}", "--overwrite")

    def untaint(self, node, key):
        self.kubectl("taint", "node", node, f"{key}-")

    def annotate(self, node, notice):
        """Sets a node's preemption notice annotation, or removes it if `notice` is None."""
        self.patch("node", node, {"metadata": {"annotations": {"laststep.dev/notice": notice}}})

    def cordon(self, node, cordoned=True):
        self.patch("node", node, {"spec": {"unschedulable": cordoned}})

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.api.create("pod", eviction, self.namespace, under=f"{pod}/eviction")

    def delete(self, kind, name, **options):
        """Deletes an object without waiting for it to disappear."""
        self.api.delete(kind, name, self.namespace, **options)

    def drain(self, node, *flags):
        """Drains a node, and returns when its pods are gone."""
        self.kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data", *flags)

    @contextlib.contextmanager
    def draining(self, node):
        """Drains a node in the background during the block, and then waits for the drain."""
        pool = concurrent.futures.ThreadPoolExecutor(1)
        drain = pool.submit(self.drain, node)
        pool.shutdown(wait=False)
        yield
        drain.result()

    def claim(self, name="checkpoints", access="ReadWriteMany"):
        """Binds a PersistentVolumeClaim to `volume`, and returns its entry for a pod's spec."""
        common = {"accessModes": [access], "storageClassName": ""}
        size, volume_name = {"storage": "1Ti"}, f"{self.namespace}-{name}"
        volume = {"capacity": size, "hostPath": self.volume.entry["hostPath"]}
        claim = {"resources": {"requests": size}, "volumeName": volume_name}
        self.api.create(
            "persistentvolume", {"metadata": {"name": volume_name}, "spec": common | volume}
        )
        # A claim that comes before its volume is looked at again only after 15 s.
        until(lambda: self.get("persistentvolume", volume_name)["status"]["phase"] == "Available")
        body = {"metadata": {"name": name}, "spec": common | claim}
        self.api.create("persistentvolumeclaim", body, self.namespace)
        until(lambda: self.get("persistentvolumeclaim", name)["status"]["phase"] == "Bound")
        return {"name": name, "persistentVolumeClaim": {"claimName": name}}

    def begin(self):
        """Creates a fresh namespace and an empty shared volume for the next test."""
        self.patience = self.PATIENCE
        if not self._fresh_nodes:
            nodes = self.api.list("nodes")
            self._fresh_nodes = {n["metadata"]["name"]: n for n in nodes if _takes_pods(n)}
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.api.create("namespace", {"metadata": {"name": self.namespace}})
        on_nodes, on_host = (root / self.namespace for root in self._volume_roots)
        on_host.mkdir(parents=True)
        on_host.chmod(0o777)
        source = {"path": str(on_nodes), "type": "Directory"}
        self.volume = Volume(on_host, {"name": "shared", "hostPath": source})
        until(lambda: self.get("serviceaccount", "default"))

    def end(self):
        """Removes what the test created, and restores the nodes to their first state."""
        self.api.delete("namespace", self.namespace)
        self._remove_pods()
        for name, fresh in self._fresh_nodes.items():
            self._restore(name, fresh)
        self._await_nodes(self.nodes)
        shutil.rmtree(self.volume.path, ignore_errors=True)

    def describe(self):
        """Yields (title, text) pairs with the objects and logs that explain a failed test."""
        for title, arguments in {
            "jobs": ["trainingjobs", "--output=yaml"],
            "nodes and pods": ["nodes,pods", "--output=wide"],
            "events": ["events", "--sort-by=.metadata.creationTimestamp"],
        }.items():
            yield title, self.kubectl("get", *arguments, check=False).stdout
        for pod in self.list("pods"):
            keys = "initContainerStatuses", "containerStatuses"
            statuses = [each for key in keys for each in pod["status"].get(key, [])]
            states = {each["name"]: each["state"] for each in statuses}
            yield f"containers of {pod['metadata']['name']}", yaml.safe_dump(states)
        yield from self._describe_logs()

    def _describe_logs(self):
        flags = ["--all-containers", "--prefix", "--ignore-errors", "--tail=60"]
        flags += ["--request-timeout=30s"]
        ours = self.api.list("pods", labelSelector="app.kubernetes.io/name=laststep")
        for pod in self.list("pods") + ours:
            name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
            logs = self.kubectl("logs", name, f"--namespace={namespace}", *flags, check=False)
            yield f"logs of {name}", logs.stdout

    def _remove_pods(self, grace=1):
        def none_left():
            self.api.delete("pods", None, self.namespace, gracePeriodSeconds=grace)
            return not self.list("pods")

        until(none_left, 300, f"the pods in {self.namespace} to go")

    def _restore(self, name, fresh):
        """Resets a node's labels, annotations, taints and conditions to those of `fresh`."""
        node = self.api.get("node", name)
        metadata = {
            key: dict.fromkeys(node["metadata"].get(key, {})) | fresh["metadata"].get(key, {})
            for key in ("labels", "annotations")
        }
        spec = {key: fresh["spec"].get(key) for key in ("taints", "unschedulable")}
        self.api.patch("node", name, {"metadata": metadata, "spec": spec})
        added = _conditions(node).keys() - _conditions(fresh).keys()
        status = {"conditions": [{"type": each, "$patch": "delete"} for each in added]}
        if added:
            self.api.patch("node", f"{name}/status", {"status": status}, style="strategic-merge")

    def _await_nodes(self, names):
        for name in names:
            until(lambda n=name: _takes_pods(self.api.get("node", n)), 120, f"{name} to take pods")


def _conditions(node):
    return {each["type"]: each["status"] for each in node["status"].get("conditions", [])}


def _takes_pods(node):
    return _conditions(node).get("Ready") == "True" and not node["spec"].get("taints")

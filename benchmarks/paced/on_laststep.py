"""Runs the paced job as a TrainingJob, on a real control plane with process nodes."""

import contextlib
import tempfile
from pathlib import Path

from benchmarks.paced.journal import Journal
from tests.e2e.harness import links
from tests.e2e.harness.api import NotFound
from tests.e2e.harness.jobs import Job, spread, write_whole
from tests.e2e.harness.process_cluster import process_cluster
from tests.e2e.harness.sandbox import CHECKOUT

PRELOAD = ["torch", "torch._dynamo", "laststep.torch"]
SCRIPT = "benchmarks.paced.train_with_laststep"
FOR_JAX = {
    "script": "benchmarks.paced.train_jax_with_laststep",
    "preload": ["jax", "optax", "laststep.jax"],
}


@contextlib.contextmanager
def installed_cluster(parent, nodes=3):
    """Yields a process cluster with laststep installed, in a new folder under `parent`."""
    with (
        tempfile.TemporaryDirectory(dir=parent) as directory,
        process_cluster(Path(directory), nodes) as cluster,
    ):
        cluster.install(store_members=1)
        cluster.begin()
        yield cluster


class OnLaststep(Job):
    """The paced job under laststep. An init container simulates a new node's start-up time."""

    def __init__(
        self, cluster, name, mebibytes, replacement_seconds, script=SCRIPT, variables=None, **spec
    ):
        self.folder, inside = cluster.volume.path / name, f"/shared/{name}"
        self.folder.mkdir()
        self.journal = Journal(self.folder)
        self._replacement_seconds = replacement_seconds
        self._next_lost, self._cut = None, contextlib.ExitStack()
        common = {
            "image": cluster.image,
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        trainer = {
            "name": "trainer",
            "command": ["python", "-m", script, inside, str(mebibytes)],
            "workingDir": str(CHECKOUT),
            "env": [{"name": k, "value": v} for k, v in (variables or {}).items()],
        }
        delay = {"name": "delay", "command": ["sh", "-c", f"sleep `cat {inside}/delay`"]}
        pod = {
            "affinity": spread(name),
            "initContainers": [common | delay],
            "containers": [common | trainer],
            "volumes": [cluster.volume.entry],
        }
        spec = {
            "workers": 2,
            "preload": PRELOAD,
            "checkpoint": {"path": f"{inside}/checkpoints", "keep": 2, "every": "never"},
            "template": {"spec": pod},
        } | spec
        manifest = {"apiVersion": "laststep.dev/v1", "kind": "TrainingJob"}
        manifest |= {"metadata": {"name": name}, "spec": spec}
        super().__init__(cluster, manifest, self.folder / "checkpoints")

    @classmethod
    def shaped(cls, cluster, shape, mebibytes, replacement_seconds, spares):
        """Returns a job of the given `Shape`, with the default settings for saves."""
        spec = {"checkpoint": {"path": "/shared/job/checkpoints", "keep": 2}, "spares": spares}
        spec |= {"ranksPerWorker": shape.ranks_per_worker, "variables": shape.variables}
        if shape.layout == "jax":
            spec |= FOR_JAX
        elif shape.layout != "ddp":
            spec["preload"] = [*PRELOAD, "torch.distributed.fsdp"]
        return cls(cluster, "job", mebibytes, replacement_seconds, **spec)

    def __enter__(self):
        write_whole(self.folder / "delay", 0)
        self.apply().until(self.journal.steps)
        write_whole(self.folder / "delay", self._replacement_seconds)
        return self

    def __exit__(self, *_):
        self.cluster.delete("trainingjob", self.name)
        for pod in self.pods():
            with contextlib.suppress(NotFound):
                self.cluster.delete("pod", pod["metadata"]["name"], gracePeriodSeconds=0)

    def choose(self, worker):
        """Selects this worker's node as the next node to be lost."""
        self._next_lost = self.node(worker)

    def warn(self, seconds):
        """Gives the chosen node a preemption notice."""
        self.cluster.annotate(self._next_lost, f"{seconds}s")

    def lose(self):
        """Powers the chosen node off. In a network namespace, it then answers no packet."""
        node = self.cluster.node(self._next_lost)
        if links.has_own_network():
            self._cut.enter_context(node.disconnected())
        node.power_off()

    def recycle(self):
        """Powers the lost node on again, so that it can serve as a new node."""
        self._cut.close()
        self.cluster.annotate(self._next_lost, None)
        self.cluster.node(self._next_lost).power_on()

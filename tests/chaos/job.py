"""Defines the DDP job into which the chaos run injects faults."""

import shutil
from pathlib import Path

from tests.chaos.losses import read_attempts
from tests.e2e.harness.jobs import Job, spread

WORKERS = 3


class DdpJob(Job):
    """A TrainingJob that runs trainer.py.

    With `storage`, it saves there often and trains until `stop` is called. With `steps`, it trains
    that far as the reference run without faults.
    """

    def __init__(self, cluster, name, storage=None, steps=None):
        self.folder, self.storage = cluster.volume.path / name, storage
        (self.folder / "journal").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("trainer.py"), self.folder)
        inside = f"/shared/{name}"
        variables = storage.variables if storage else {}
        trainer = {
            "name": "trainer",
            "image": cluster.image,
            "command": ["python", f"{inside}/trainer.py", inside],
            "args": [] if steps is None else [str(steps)],
            "env": [{"name": key, "value": value} for key, value in variables.items()],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        pod = {"affinity": spread(name), "containers": [trainer], "volumes": [cluster.volume.entry]}
        saving = {"path": f"{inside}/checkpoints", "every": "never"}
        if storage:
            saving = {"path": storage.path, "every": "1s", "everySteps": 100}
        spec = {
            "workers": WORKERS,
            # The calm run starts cold, so equal weights also show that a fork changes nothing.
            "preload": ["torch", "torch._dynamo", "laststep.torch"] if steps is None else [],
            "maxFailures": 1000 if steps is None else 0,
            "checkpoint": {"keep": 2, **saving},
            "template": {"spec": pod},
        }
        manifest = {"apiVersion": "laststep.dev/v1", "kind": "TrainingJob"}
        manifest |= {"metadata": {"name": name}, "spec": spec}
        super().__init__(cluster, manifest, storage and storage.location)

    def progress(self):
        """Returns the attempt and the step that rank 0 last wrote to its progress file."""
        path = self.folder / "progress"
        return tuple(map(int, path.read_text().split())) if path.exists() else (0, 0)

    def attempts(self):
        """Returns the attempts that the ranks' journals record, oldest first."""
        return read_attempts(self.folder / "journal", WORKERS)

    def stop(self):
        """Asks the trainer to end its loop."""
        (self.folder / "stop").touch()

    def weights(self):
        """Returns the digest of each rank's final weights."""
        return [(self.folder / f"weights-{rank}").read_text() for rank in range(WORKERS)]

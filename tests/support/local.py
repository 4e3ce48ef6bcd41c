"""Writes a manifest for a script, and runs the `laststep` command on it."""

import json
import subprocess
import sys


def manifest(directory, command, **spec):
    """Writes a TrainingJob manifest that runs `command` with Python, and returns its path."""
    container = {
        "name": "trainer",
        "image": "example",
        "command": [sys.executable, *map(str, command)],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    job = {
        "apiVersion": "laststep.dev/v1",
        "kind": "TrainingJob",
        "metadata": {"name": "job"},
        "spec": {
            "checkpoint": {"path": "/data/job"},
            "template": {"spec": {"containers": [container], "volumes": [volume]}},
            **spec,
        },
    }
    path = directory / "job.json"
    path.write_text(json.dumps(job))
    return path


def laststep(*arguments, cwd):
    """Runs the `laststep` command, and returns the finished process whatever its exit code."""
    command = [sys.executable, "-m", "laststep_cli", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)

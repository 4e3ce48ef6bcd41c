"""A folder with a manifest, and the `laststep` command at work in it."""

import contextlib
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import psutil
import yaml

from tests.operator.api.jobs import TRAINER, manifest
from tests.support import children

PATIENCE = 120
SCRIPT = str(Path(__file__).with_name("trainer.py"))


def weights_after(steps):
    return zlib.crc32("".join(map(str, range(steps))).encode())


def summary(phase="Succeeded", step=10, attempts=1, preemptions=0, failures=0):
    return {**locals(), "edits": [], "differences": []}


class Project:
    def __init__(self, folder):
        self.folder, self.program = folder, "laststep"
        self.checkpoints = folder / ".laststep" / "gpt"
        self.environment = dict(os.environ)
        self._started = []
        folder.mkdir()

    def write(self, *arguments, changes=None):
        command = {f"{TRAINER}.command": [sys.executable, "-S", SCRIPT, *map(str, arguments)]}
        (self.folder / "job.yaml").write_text(yaml.safe_dump(manifest(command | (changes or {}))))

    def laststep(self, *arguments):
        return subprocess.run(
            [children.find(self.program), *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def run(self, *flags):
        """The summary, and everything else that it said."""
        done = self.laststep("run", "job.yaml", "-o", "json", *flags)
        print(done.stderr)
        result = json.loads(done.stdout)
        assert (done.returncode == 0) == (result["phase"] == "Succeeded")
        assert self.processes() == []
        return result, done.stderr

    def start(self, *flags):
        """`laststep run` in the background. `said` is its output."""
        command, log = [self.program, "run", "job.yaml", *flags], self.folder / "log"
        self._started.append(children.spawn(command, log, cwd=self.folder, env=self.environment))
        return self._started[-1]

    @property
    def said(self):
        return (self.folder / "log").read_text()

    def saved(self, path=None):
        """Newest first."""
        found = (path or self.checkpoints).glob("*/laststep.committed")
        manifests = [json.loads(f.with_name("laststep.manifest.json").read_text()) for f in found]
        manifests.sort(key=lambda each: -each["sequence"])
        return [(each["step"], each["reason"]) for each in manifests]

    def processes(self):
        """All that run in the folder, which nothing but this test knows."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.cwd() == str(self.folder))
        return found

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()

"""Runs an example's own manifest through `laststep run`, from the repository's root."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
LASTSTEP = [sys.executable, "-m", "laststep_cli"]
PATIENCE_SECONDS = 540
ONE_POD = {"workers": 1, "ranksPerWorker": 4}
"""The examples' four ranks with one round of imports, for a calm run to compare with."""


def manifest_of(example):
    """`example` is a folder of examples/, for its job.yaml, or a file, as in `torchrun/a.yaml`."""
    path = ROOT / "examples" / example
    return yaml.safe_load((path / "job.yaml" if path.is_dir() else path).read_text())


def merged(base, patch):
    """As a JSON merge patch: mappings merge, `None` removes, and all else replaces."""
    if not (isinstance(base, dict) and isinstance(patch, dict)):
        return patch
    changed = {key: merged(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in (base | changed).items() if value is not None}


class Run:
    """One `laststep run`, already started. `folder / "checkpoints"` is its `--dir`.

    `args` follow the trainer's own, `command` replaces its command and arguments, and `spec` is
    merged into the manifest's. `preempt_at` and `kill_at` hold values such as `7` or `"7:1"`.
    """

    def __init__(
        self,
        example,
        folder,
        *,
        args=(),
        command=(),
        spec=None,
        env=None,
        preempt_at=(),
        kill_at=(),
    ):
        manifest = merged(manifest_of(example), {"spec": spec or {}})
        if kill_at:  # whether `Auto` would rescue the step depends on the machine's speed
            manifest["spec"]["checkpoint"].setdefault("rescue", "Never")
        trainer = manifest["spec"]["template"]["spec"]["containers"][0]
        if command:
            trainer.update(command=[str(word) for word in command], args=[])
        trainer["args"] = [*trainer.get("args", []), *map(str, args)]
        folder.mkdir(parents=True, exist_ok=True)
        self.directory = folder / "checkpoints"
        files = Path(tempfile.mkdtemp(prefix="run-", dir=folder))
        (files / "job.yaml").write_text(yaml.safe_dump(manifest))
        self._log = files / "log"
        options = ["--dir", self.directory, "-o", "json"]
        options += [f"--preempt-at={drill}" for drill in preempt_at]
        options += [f"--kill-at={drill}" for drill in kill_at]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*LASTSTEP, "run", files / "job.yaml", *options],
                cwd=ROOT,
                env=os.environ | {name: str(value) for name, value in (env or {}).items()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.summary = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()  # its launchers then end their ranks
        self.process.wait()
        self.process.stdout.close()
        print(self.output)  # pytest shows it if the test fails

    def wait(self, phase="Succeeded"):
        printed, _ = self.process.communicate(timeout=PATIENCE_SECONDS)
        assert printed, f"laststep run exited with {self.process.returncode}"
        self.summary = json.loads(printed)
        assert self.summary["phase"] == phase
        is_exact = not self.summary["differences"]
        assert (self.process.returncode == 0) == (phase == "Succeeded" and is_exact)
        assert "Ranks start cold" not in self.output
        return self

    @property
    def output(self):
        """What the ranks and the command have printed so far."""
        return self._log.read_text(errors="replace")

    @property
    def step(self):
        return self.summary["step"]

    @property
    def counts(self):
        """Attempts, preemptions and failures."""
        return self.summary["attempts"], self.summary["preemptions"], self.summary["failures"]

    def printed(self, pattern):
        """Every match in the output, as `re.findall` gives them, with `^` and `$` at each line."""
        return re.findall(pattern, self.output, re.MULTILINE)

    def checkpoints(self):
        """As `laststep checkpoints --verify` lists them, oldest first. Damage fails the test."""
        command = [*LASTSTEP, "checkpoints", self.directory, "--verify", "-o", "json"]
        listed = subprocess.run(command, capture_output=True, text=True)
        assert listed.returncode == 0, listed.stderr
        return json.loads(listed.stdout)[::-1]


def run_example(example, folder, *, phase="Succeeded", **options):
    """A `Run` that has ended in `phase`. Another one in the same folder resumes it."""
    with Run(example, folder, **options) as run:
        return run.wait(phase)

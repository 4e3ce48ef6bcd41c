"""Checks that the wheel of the whole project works outside the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import typer

from tests.cli.project import SCRIPT, summary, weights_after
from tests.operator.api.jobs import TRAINER

ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_a_job_outside_the_checkout(project, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-compile", *tmp_path.glob("*.whl")], check=True)
    # Our packages, but not our .pth files, which lead to the checkout.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(typer.__file__).parents[1]))
    parts = ["laststep", "laststep_store", "laststep_sidecar", "laststep_operator", "laststep_cli"]
    where = f"for name in {parts}: print(__import__(name).__file__)"
    found = subprocess.check_output([python, "-I", "-c", where], text=True).splitlines()
    assert [Path(file).parents[1] for file in found] == [packages] * len(parts)

    project.program = str(home / "bin" / "kubectl-laststep")
    project.write(changes={f"{TRAINER}.command": [str(python), SCRIPT, "10"]})
    result, said = project.run("--preempt-at", "4:1")
    assert result == summary(attempts=2, preemptions=1)
    assert f"exports {weights_after(10)}" in said
    project.program = str(home / "bin" / "laststep")
    assert project.laststep("checkpoints", project.checkpoints, "--verify").returncode == 0

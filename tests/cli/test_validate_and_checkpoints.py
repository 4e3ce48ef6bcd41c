"""`laststep validate` and `laststep checkpoints`."""

import json
import os
import shutil
from datetime import datetime

import pytest
from typer.testing import CliRunner

from laststep_cli.main import app
from tests.operator.api.jobs import ABSENT, POD, TRAINER
from tests.operator.plan.test_protected_status import protected_at_100
from tests.sidecar.rig import Rig
from tests.sidecar.test_recovery import cut, flip_a_bit, garble, save_steps


def laststep(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_validate_accepts_a_good_manifest(project):
    project.write()
    done = laststep("validate", project.folder / "job.yaml")
    assert (done.exit_code, done.stdout) == (0, "gpt: valid\n")


@pytest.mark.parametrize(
    ("changes", "field", "cause"),
    [
        ({"spec.wrokers": 2}, "wrokers", "unknown"),
        ({"spec.workers": 0}, "spec.workers", "1"),
        ({f"{TRAINER}.command": ABSENT}, "containers[0].command", "required"),
        ({"spec.checkpoint.path": "/elsewhere"}, "checkpoint.path", "volume"),
        ({f"{POD}.volumes.0": {"name": "checkpoints", "emptyDir": {}}}, "path", "emptyDir"),
        ({"spec.checkpoint.every": "soon"}, "checkpoint.every", "duration"),
    ],
)
@pytest.mark.parametrize("command", ["validate", "run"])
def test_a_bad_manifest_is_refused_with_the_field_and_the_cause(
    project, command, changes, field, cause
):
    project.write(changes=changes)
    done = laststep(command, project.folder / "job.yaml")
    assert (done.exit_code, done.stdout) == (1, "")
    assert cause in done.stderr.partition(field)[2]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("original") / "checkpoints") as rig:
        save_steps(rig, 3)
    (next(rig.path.glob("step-000000001-*")) / "laststep.committed").unlink()
    return rig.path


@pytest.fixture
def path(original, tmp_path):
    """Steps 2 and 3, and a step 1 that is not committed."""
    return shutil.copytree(original, tmp_path.resolve() / "[my] checkpoints")


def test_checkpoints_lists_the_committed_ones_newest_first(path):
    rows = json.loads(laststep("checkpoints", path, "-o", "json").stdout)
    assert [list(row) for row in rows] == [
        ["uuid", "step", "reason", "timestamp", "directory", "bytes", "not_finite"]
    ] * 2
    for row, step in zip(rows, (3, 2), strict=True):
        assert (row["step"], row["reason"], row["bytes"]) == (step, "periodic", 16)
        assert row["directory"] == str(next(path.glob(f"*{row['uuid']}")))
        assert datetime.fromisoformat(row["timestamp"]).tzinfo
    table = laststep("checkpoints", path, "--verify")
    assert table.exit_code == 0
    for row, line in zip(rows, table.stdout.splitlines()[1:3], strict=True):
        assert line.startswith(str(row["step"]))
        assert row["directory"] in line


@pytest.mark.parametrize(
    ("harm", "file"),
    [
        (flip_a_bit, "weights-1"),
        (cut, "weights-0"),
        (os.unlink, "weights-1"),
        (garble, "laststep.manifest.json"),
        (garble, "laststep.checksums.json"),
    ],
)
def test_verify_names_the_damaged_file_fails_and_changes_nothing(path, harm, file):
    damaged = next(path.glob("step-000000002-*")) / file
    harm(damaged)
    before = sorted(path.rglob("*"))
    done = laststep("checkpoints", path, "--verify", "-o", "json")
    assert (done.exit_code, json.loads(done.stdout)[0]["step"]) == (1, 3)
    assert f"{damaged.parent.name}/{file}" in done.stderr
    assert sorted(path.rglob("*")) == before


def test_a_job_adds_its_protected_checkpoint_and_a_state(path, tmp_path, server, connect):
    status = protected_at_100().status.model_dump(mode="json", exclude_none=True)
    connect(*[(200, {"status": status})] * 3)
    job = "--job", "tj/gpt", "-n", "team", "--context", "c", "--kubeconfig", tmp_path / "config"

    def listed(*arguments):
        rows = json.loads(laststep("checkpoints", *arguments, *job, "-o", "json").stdout)
        return [(row["step"], row["state"], bool(row["directory"])) for row in rows]

    assert listed() == [(100, "protected", False), (10, "durable", True)]
    assert listed(path) == [(100, "protected", False), (3, "durable", True), (2, "durable", True)]
    lines = laststep("checkpoints", *job).stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["STATE", "protected", "durable"]
    assert server.requests[0][0].endswith("/namespaces/team/trainingjobs/gpt")


@pytest.mark.parametrize("arguments", [(), ("--job", "gpt", "--verify")])
def test_checkpoints_says_when_it_needs_a_path(arguments):
    done = laststep("checkpoints", *arguments)
    assert done.exit_code == 2
    assert "PATH" in done.stderr.splitlines()[-1]


def test_an_empty_path_is_an_empty_list_and_a_missing_one_an_error(tmp_path):
    assert json.loads(laststep("checkpoints", tmp_path, "-o", "json").stdout) == []
    done = laststep("checkpoints", tmp_path / "typo")
    assert done.exit_code == 1
    assert "typo: No such file" in done.stderr

"""`laststep run` with a worker that is lost without notice, so that steps are trained again."""

import json
from pathlib import Path

import pytest

from tests.support.local import laststep, manifest


@pytest.mark.parametrize(("habit", "expected"), [("careful", []), ("forgetful", [("batch", 5, 3)])])
def test_only_a_resume_that_is_not_exact_is_reported(tmp_path, habit, expected):
    command = [Path(__file__).with_name("counting_trainer.py"), habit]
    path = manifest(tmp_path, command, checkpoint={"path": "/data/job", "everySteps": 5})

    # The script is not seeded, so its first two attempts differ. Neither continues the other.
    result = laststep("run", path, "--kill-at", 3, "--kill-at", 8, "-o", "json", cwd=tmp_path)

    summary = json.loads(result.stdout)
    assert (summary["phase"], summary["attempts"]) == ("Succeeded", 3)
    assert [(d["item"], d["step"], d["attempt"]) for d in summary["differences"]] == expected

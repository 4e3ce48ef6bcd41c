"""Findings travel from any rank to the summary of `laststep run`."""

import json
from pathlib import Path

from laststep_common.protocol.messages import MAX_FINDING_LENGTH
from tests.support.local import laststep, manifest


def test_findings_arrive_even_if_the_rank_exits_right_after_them(tmp_path):
    path = manifest(tmp_path, [Path(__file__).with_name("noting_trainer.py")], workers=2)

    result = laststep("run", path, "-o", "json", cwd=tmp_path)

    summary, message = json.loads(result.stdout), "?".ljust(MAX_FINDING_LENGTH, "x")
    assert summary["edits"] == [{"item": "optimizer", "message": "lr is now 0.01", "attempt": 1}]
    assert summary["differences"] == [
        {"item": "model.count", "step": 8, "message": message, "attempt": 1, "rank": 1}
    ]
    assert "Edited: optimizer (attempt 1): lr is now 0.01\n" in result.stderr
    assert f"Not exact: model.count at step 8 (attempt 1, rank 1): {message}\n" in result.stderr
    assert result.stderr.endswith("no step lost, but a resume was NOT EXACT\n")
    assert (summary["phase"], result.returncode) == ("Succeeded", 1)

"""What a commit adds to the job's metrics of saves."""

import pytest

from laststep_common.protocol.messages import Committed, Measures, Save, SaveResult
from laststep_sidecar.coordinator.checkpoints.save_metrics import rescued_by, with_commit
from laststep_store.schema.records import CheckpointState, Commit, Outcome, Report, SaveMetrics


def commit(step, reason="preemption"):
    return Commit("uuid", "name", 1, step, reason, 0.0, 2, "", True, size=100)


def test_the_stages_of_a_save_add_up_to_its_duration():
    result = SaveResult(Save(0, 5, "preemption"), seconds=10.0, stall_seconds=2.0)
    save_metrics = SaveMetrics()
    for _ in range(2):
        save_metrics = with_commit(save_metrics, commit(5), result, 0.5, 30.0)
    stages = {stage: histogram.total for stage, histogram in save_metrics.stage_seconds.items()}
    assert stages == {"stall": 4, "write": 16, "commit": 1}
    assert save_metrics.save_seconds["preemption"].total == 21
    assert (save_metrics.saved_bytes, save_metrics.rescued_seconds) == (200, 60)


@pytest.mark.parametrize(
    ("saved", "resumed", "outcomes", "seconds"),
    [
        pytest.param(commit(130), 100, [(120, True)], 20, id="since the last commit"),
        pytest.param(commit(130), 100, [(120, False)], 60, id="a failed save held nothing"),
        pytest.param(commit(120), 100, [(120, True)], 0, id="all was saved already"),
        pytest.param(commit(5000), None, [], 70, id="a run that was begun elsewhere"),
        pytest.param(commit(130, "periodic"), 100, [], 0, id="no notice"),
    ],
)
def test_a_notices_save_counts_the_training_time_that_only_it_holds(
    saved, resumed, outcomes, seconds
):
    checkpoint_state = CheckpointState(
        "token",
        resume=resumed and Committed("uuid", "name", resumed, "periodic", 2),
        outcomes=tuple(Outcome(Save(0, step, "periodic"), 0, kept=kept) for step, kept in outcomes),
    )
    reports = [Report(step_seconds=2.0, measures=Measures(training_seconds=70.0))]
    assert rescued_by(saved, checkpoint_state, reports) == seconds

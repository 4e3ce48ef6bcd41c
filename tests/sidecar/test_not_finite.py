"""Checkpoints whose state holds NaN or infinity, and saves that a newer one has superseded."""

import json

import pytest

from laststep_sidecar.coordinator.checkpoints import retention
from laststep_store.schema.records import Best, Commit, Policy
from tests.sidecar.rig import until

NOT_FINITE = "lambda checkpoint: (write(checkpoint), checkpoint.mark_not_finite('model.bias'))"


@pytest.mark.parametrize(
    ("saves", "keep", "kept"),
    [
        # Oldest first. F is finite and N is not; in lower case, it has no checksums yet.
        ("FFFF", 3, ".FFF"),
        ("FFFNNNN", 3, "FFF...N"),
        ("FNNNN", 3, "F..NN"),
        ("NNNN", 3, ".NNN"),
        ("FNN", 1, "F.N"),
        ("FfNN", 1, "Ff.N"),
        ("FNn", 1, "FNn"),
        ("FFNF", 2, ".F.F"),
    ],
)
def test_a_checkpoint_that_is_not_finite_never_displaces_one_that_is(saves, keep, kept):
    commits = [
        Commit("", "", n, n, "periodic", 0, 1, "", kind.isupper(), not_finite=not_finite)
        for n, kind in enumerate(saves)
        for not_finite in ["w" if kind in "Nn" else None]
    ]
    gone = {commit.step for commit in retention.expired(commits[::-1], Policy(keep=keep))}
    assert "".join("." if n in gone else kind for n, kind in enumerate(saves)) == kept


def test_one_ranks_mark_reaches_the_manifest_the_records_and_the_next_attempt(rig):
    policy = {"keep": 1, "best": Best("loss", "min")}
    _, second = rig.start(**policy)
    rig.all("(train(1), job.save({'loss': 5}))")
    for step, only_if_best in [(2, False), (3, False), (4, True)]:
        second.next_save(NOT_FINITE)
        rig.all(f"(train({step}), job.save({{'loss': 1}}, only_if_best={only_if_best}))")
    checkpoint_state, mark = rig.tidied(4), "rank 1: model.bias"
    assert [outcome.not_finite for outcome in checkpoint_state.outcomes] == [None, mark, mark, mark]
    assert checkpoint_state.best.step == 1
    until(lambda: rig.steps_on_disk() == [1, 3])
    assert json.loads((rig.folder(3) / "laststep.manifest.json").read_text())["not_finite"] == mark

    rig.commit(rig.records.transaction().delete("", prefix=True))
    assert rig.restart(**policy) == [3, 3]
    assert rig.records.checkpoint_state.resume.not_finite == mark
    assert [commit.not_finite for commit in rig.records.history()] == [mark, None]


def test_a_superseded_result_is_neither_kept_nor_a_failure(rig):
    _, second = rig.start(every_steps=1)
    second.run("""
import dataclasses
deliver = job._session.deliver
job._session.deliver = lambda r: deliver(dataclasses.replace(r, superseded=True, error="given up"))
""")
    rig.all("train(1)")
    outcome = rig.settled(1).last
    assert (outcome.kept, outcome.error, rig.records.save_metrics.failed_saves) == (False, None, 0)
    until(lambda: rig.steps_on_disk() == [])

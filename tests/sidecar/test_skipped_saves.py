"""A save that a restarted sidecar skips is still committed if every worker had uploaded it."""

import asyncio
from dataclasses import replace

import pytest

from laststep_common.formats import done_files
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import File, Save, SaveResult
from laststep_sidecar.coordinator.checkpoints.commit import uploaded_after_all
from laststep_sidecar.storage.locations import open_repository
from laststep_sidecar.storage.origin import Origin

SAVE = Save(0, 4, "manual")
NAME = checkpoint_name("token", SAVE)
FILES = (File("weights-0", 8), File("weights-1", 8))
ORIGIN = Origin(
    token="token", job_uid="job", attempt=1, revision="", world_size=2, run="job", first_sequence=1
)
SKIPPED = SaveResult(SAVE, error="superseded", metrics={"loss": 1.0}, superseded=True)


@pytest.fixture
def done(tmp_path):
    """Return the done folder of a save that both workers have uploaded."""
    folder = tmp_path / done_files.folder(NAME)
    folder.mkdir()
    for rank, file in enumerate(FILES):
        part = SaveResult(SAVE, files=(file,))
        path, data = done_files.entry(
            NAME, ORIGIN.model_dump_json(), part, range(rank, rank + 1), 2
        )
        (tmp_path / path).write_bytes(data)
    return folder


def result_in(done):
    return asyncio.run(uploaded_after_all(open_repository(str(done.parent)), NAME, SKIPPED))


def test_a_skipped_save_that_all_workers_uploaded_has_succeeded(done):
    assert result_in(done) == replace(SKIPPED, files=FILES, error=None, superseded=False)


@pytest.mark.parametrize(
    "harm",
    [
        lambda done: max(done.iterdir()).unlink(),
        lambda done: max(done.iterdir()).write_text("{"),
        lambda done: (done / done_files.SUPERSEDED).touch(),
    ],
    ids=["incomplete", "garbled", "being deleted"],
)
def test_a_save_that_is_not_proven_whole_stays_skipped(done, harm):
    harm(done)
    assert result_in(done) == SKIPPED

"""`laststep checkpoints` and `laststep export`, and the run that every release must open."""

import asyncio
import json
import shutil
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from laststep_cli.export import export_model
from laststep_sidecar.storage.locations import open_repository
from laststep_sidecar.storage.manifest import Manifest
from tests.storage.runs import laststep, states
from tests.storage.trainer import names_in

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Never regenerate it: a new format gets a fixture of its own.
RUN_V1 = FIXTURES / "run-v1"


def test_a_run_of_format_1_is_listed_verified_and_resumed(runs, place):
    listed = place.fill(RUN_V1).checkpoints()

    assert [(each["step"], each["reason"], each["bytes"]) for each in listed] == [
        (2, "manual", 128),
        (4, "periodic", 128),
        (6, "final", 133),
    ]
    assert [each["directory"] for each in listed] == [
        f"{place.url}/step-{each['step']:09d}-{each['uuid']}" for each in listed
    ]

    saving = {"keep": 1, "best": {"metric": "loss"}, "rollback": {"step": 4}}
    run = runs(place, checkpoint=saving, steps=9, files={"notes/é.txt": "hello"})

    assert run.starts == [6]
    assert run.journal("joined")[0]["train_state"]["consumed_train_samples"] == 48
    assert run.states == states(range(9))
    assert run.journal("best")[0]["step"] == 2
    assert place.steps() == [2, 4, 9]


@pytest.mark.parametrize(
    ("harm", "name", "problem"),
    [
        ("flip", "state-1", "does not match its checksum"),
        ("flip", "notes/é.txt", "does not match its checksum"),
        ("empty", "state-0", "has 0 bytes instead of 64"),
        ("delete", "state-0", "is missing"),
        ("flip", "laststep.manifest.json", "does not match the checksum"),
        ("delete", "laststep.manifest.json", "is missing"),
        ("empty", "laststep.checksums.json", "is garbled"),
    ],
)
def test_verify_names_the_damaged_file(place, harm, name, problem):
    path = f"{place.fill(RUN_V1).folder(6)}/{name}"
    if harm == "empty":
        place.write(path, b"")
    else:
        getattr(place, harm)(path)
    before = place.snapshot()

    verified = laststep("checkpoints", f"{place.url}/", "--verify")

    assert verified.exit_code == 1
    assert f"{path} {problem}" in verified.stderr
    assert laststep("checkpoints", f"{place.url}/{place.folder(4)}", "--verify").exit_code == 0
    assert place.snapshot() == before


def test_a_checkpoint_without_its_marker_is_not_listed(place):
    place.delete(f"{place.fill(RUN_V1).folder(6)}/laststep.committed")

    assert place.steps() == [2, 4]


def test_an_empty_path_lists_nothing(place):
    assert json.loads(laststep("checkpoints", place.url, "-o", "json").stdout) == []


@pytest.fixture
def model(place):
    """The folder of a committed checkpoint of laststep.torch.State."""
    identity = str(uuid.uuid5(uuid.NAMESPACE_OID, "model"))
    name, source = f"step-000000003-{identity}", FIXTURES / "torch-v1"
    for file in names_in(source):
        place.write(f"{name}/{file}", (source / file).read_bytes())
    details = {"sequence": 1, "attempt": 1, "step": 3, "reason": "final", "world_size": 2}
    draft = Manifest(uuid=identity, timestamp=datetime.now(UTC), **details)

    async def commit():
        repository = open_repository(place.url)
        sealed = await repository.seal(name, draft)
        await repository.mark(sealed)
        files = await repository.listing(name, sealed.manifest_checksum)
        await repository.add_checksums(name, await repository.check_all(name, files))

    asyncio.run(commit())
    return name


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_verify_names_a_newer_checkpoint_that_has_lost_its_marker(place):
    place.fill(RUN_V1).delete(f"{place.folder(6)}/laststep.committed")

    said = laststep("checkpoints", place.url, "--verify").stderr

    assert f"{place.folder(6)} has no laststep.committed" in said


def test_export_takes_a_path_or_a_checkpoint_and_overwrites_nothing(place, model, out):
    export_model(FIXTURES / "torch-v1", out / "expected")

    assert "step 3" in laststep("export", place.url, out / "newest").stdout
    assert laststep("export", f"{place.url}/{model}/", out / "named").exit_code == 0
    refused = laststep("export", place.url, out / "expected")

    assert (refused.exit_code, "exists" in refused.stderr) == (1, True)
    assert sorted(path.name for path in out.iterdir()) == ["expected", "named", "newest"]
    assert len({path.read_bytes() for path in out.iterdir()}) == 1


def test_export_refuses_what_is_damaged(place, model, out):
    place.flip(path := f"{model}/rank-00001/tensors-00000.safetensors")

    refused = laststep("export", place.url, out / "model")

    assert refused.exit_code == 1
    assert f"{path} does not match its checksum" in refused.stderr
    assert list(out.iterdir()) == []


def test_export_names_the_checkpoint_and_the_modules_that_it_has(place, model, out):
    refused = laststep("export", place.url, out / "model", "--item", "ema")

    assert f"{place.url}/{model} holds no module called 'ema'" in refused.stderr
    assert "its modules are: model" in refused.stderr


@pytest.mark.parametrize("name", ["trainer_state.json", "lightning.ckpt"])
def test_export_says_how_to_load_a_trainers_checkpoint(tmp_path, out, name):
    checkpoint = shutil.copytree(FIXTURES / "torch-v1", tmp_path / "checkpoint")
    (checkpoint / name).touch()

    with pytest.raises(ValueError, match="is a Trainer's, and needs no export"):
        export_model(checkpoint, out / "model", item="absent")

    assert list(out.iterdir()) == []


def test_export_says_when_there_is_no_model(place, out):
    assert "no committed checkpoint" in laststep("export", place.url, out / "model").stderr

    refused = laststep("export", place.fill(RUN_V1).url, out / "model")

    assert refused.exit_code == 1
    assert f"{place.url}/{place.folder(6)}" in refused.stderr
    assert "laststep.torch.State" in refused.stderr
    assert list(out.iterdir()) == []

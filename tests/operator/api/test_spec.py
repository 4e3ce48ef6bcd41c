"""Checks a spec's defaults, and the values that are derived from its fields."""

import pytest

from laststep_operator.api.job import InvalidJob, parse_job, parse_spec
from tests.operator.api.jobs import ABSENT, TRAINER, manifest


def spec(changes=None):
    return parse_job(manifest(changes)).spec


def test_fields_that_are_left_out_get_their_defaults():
    job = spec()
    assert (job.ranks, job.per_worker, job.max_failures, job.python) == (1, False, 3, "python3")
    assert (job.suspend, job.notice_signal, job.exit_codes.fatal) == (False, "SIGTERM", [])
    assert (job.checkpoint.every, job.checkpoint.every_seconds) == ("auto", None)
    assert job.checkpoint.keep == 3
    assert job.timeouts.by_activity() == {}


@pytest.mark.parametrize(
    ("limits", "given", "ranks"),
    [
        ({"nvidia.com/gpu": 8}, None, 8),
        ({"amd.com/gpu": "4", "cpu": 32}, None, 4),
        ({"nvidia.com/gpu": 0}, None, 1),
        ({"nvidia.com/gpumem": 3000, "cpu": 4}, None, 1),
        ({"nvidia.com/gpu": 8}, 1, 1),
    ],
)
def test_ranks_per_worker_defaults_to_the_gpu_limit(limits, given, ranks):
    changes = {f"{TRAINER}.resources.limits": limits, "spec.ranksPerWorker": given}
    assert spec(changes).ranks == ranks


@pytest.mark.parametrize(
    "command",
    [
        ["torchrun", "train.py"],
        ["/opt/conda/bin/deepspeed", "train.py"],
        ["accelerate", "launch", "train.py"],
        ["python3.12", "-u", "-m", "torch.distributed.run", "train.py"],
        ["python3.13t", "-m", "torch.distributed.run", "train.py"],
        ["python", "-um", "torch.distributed.launch", "train.py"],
        ["env", "A=/usr/bin/python", "torchrun", "train.py"],
        ["uv", "run", "--frozen", "torchrun", "train.py"],
        ["bash", "-c", "cd /app&&OMP_NUM_THREADS=1 exec torchrun train.py 2>&1 | tee log"],
        ["bash", "-euo", "pipefail", "-c", "# don't wait\nNCCL_DEBUG=INFO \\\n torchrun train.py"],
        ["/bin/sh", "-lc", "if true; then torchrun --node-rank $(GROUP_RANK) train.py; fi"],
    ],
)
def test_a_launcher_runs_once_per_worker(command):
    split = {f"{TRAINER}.command": command[:1], f"{TRAINER}.args": command[1:]}
    assert spec(split).per_worker
    assert not spec({**split, "spec.launch": "PerRank"}).per_worker


@pytest.mark.parametrize(
    "command",
    [
        ["python", "train.py", "--strategy", "deepspeed"],
        ["python", "train.py", "-m", "torch.distributed.run"],
        ["python", "-m", "train", "--out", "/runs/torchrun"],
        ["uv", "run", "train.py", "--strategy", "deepspeed"],
        ["uv", "run", "train", "--strategy", "deepspeed"],
        ["uv", "run", "--with", "deepspeed", "python", "train.py"],
        ["bash", "-c", "uv pip install deepspeed && accelerate config default; python train.py"],
        ["bash", "-c", "# torchrun train.py\necho 'a; torchrun'; python train.py"],
        ["bash", "-c", "echo 'unclosed"],
        ["bash", "train.sh"],
        ["env"] * 5000,
    ],
    ids=lambda command: " ".join(command)[:40],
)
def test_a_command_that_only_mentions_a_launcher_runs_once_per_rank(command):
    assert not spec({f"{TRAINER}.command": command}).per_worker
    assert spec({f"{TRAINER}.command": command, "spec.launch": "PerWorker"}).per_worker


@pytest.mark.parametrize("wrapper", [[], ["uv", "run"]])
def test_trl_runs_once_per_worker_in_a_job_that_attaches(wrapper):
    changes = {f"{TRAINER}.command": [*wrapper, "trl", "sft", "--config", "sft.yaml"]}
    assert spec(changes | {"spec.attach": True}).per_worker
    assert not spec(changes).per_worker


def test_attach_replaces_the_pods():
    assert spec({"spec.attach": True}).revision != spec().revision


def test_durations_are_converted_to_seconds():
    timeouts = {"startup": "1h30m", "step": "500ms", "sections": {"eval": "1.5m"}}
    job = spec({"spec.timeouts": timeouts, "spec.checkpoint.every": "1m30s"})
    assert job.timeouts.by_activity() == {"startup": 5400, "step": 0.5, "section:eval": 90}
    assert job.checkpoint.every_seconds == 90


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/checkpoints//$(JOB_NAME)/", "/checkpoints/a.b"),
        ("s3://bucket/", "s3://bucket"),
        ("gs://bucket//runs/$(JOB_NAME)/", "gs://bucket/runs/a.b"),
    ],
)
def test_the_checkpoint_path_is_expanded_and_normalised(path, expected):
    assert spec({"spec.checkpoint.path": path}).checkpoint_path("a.b") == expected


def test_no_checkpoint_has_no_path():
    assert spec({"spec.checkpoint": ABSENT}).checkpoint_path("a") is None


def test_the_revision_is_the_same_in_every_release():
    assert spec().revision == "a6304db16b", "an upgrade would restart every running job"


@pytest.mark.parametrize(
    ("path", "value", "restarts"),
    [
        (f"{TRAINER}.image", "other", True),
        ("spec.gang.kind", "Volcano", True),
        ("spec.ranksPerWorker", 2, True),
        ("spec.launch", "PerWorker", True),
        ("spec.python", "/venv/bin/python", True),
        ("spec.sidecar.resources.limits.cpu", 1, True),
        ("spec.checkpoint.everySteps", 5, True),
        ("spec.workers", 3, False),
        ("spec.fallback.nodeSelector", {}, False),
        ("spec.ranksPerWorker", 1, False),
        ("spec.launch", "PerRank", False),
        ("spec.sidecar", {}, False),
        ("spec.template.metadata", None, False),
        ("spec.suspend", True, False),
        ("spec.maxFailures", 9, False),
        ("spec.timeouts.step", "1m", False),
        ("spec.checkpoint.every", "1m", False),
        ("spec.checkpoint.keep", 9, False),
        ("spec.checkpoint.peerCopies", "Never", False),
    ],
)
def test_only_fields_that_need_new_pods_change_the_revision(path, value, restarts):
    assert (spec({path: value}).revision != spec().revision) == restarts


def test_a_changed_copy_has_its_own_revision():
    original = spec()
    assert original.revision != original.model_copy(update={"python": "/venv/python"}).revision


def test_errors_come_one_to_a_line_with_the_misspelling_first():
    with pytest.raises(InvalidJob) as refusal:
        spec({"spec.checkpoint": {"paht": "/checkpoints"}})
    assert str(refusal.value).splitlines() == [
        "spec.checkpoint.paht: unknown field; did you mean path?",
        "spec.checkpoint.path: is required",
    ]


def test_the_defaults_of_a_newer_crd_leave_a_job_as_it_is():
    newer = {"spec.later": "15m", "spec.checkpoint.later": {"on": True}}
    assert parse_spec(manifest(newer)) == parse_spec(manifest())


@pytest.mark.parametrize(
    "resources",
    [
        {"claims": [{"name": "gpu"}]},
        {"limits": {"nvidia.com/mig-1g.10gb": 2}},
        {"limits": {"google.com/tpu": 4}},
    ],
)
def test_the_rules_for_devices_spare_a_job_that_an_earlier_release_has_started(resources):
    body = manifest({f"{TRAINER}.resources": resources})
    with pytest.raises(InvalidJob):
        parse_spec(body | {"status": {"attempts": 0}})
    assert parse_spec(body | {"status": {"attempts": 1}}).ranks == 1


@pytest.mark.parametrize(
    ("command", "attach", "per_worker"),
    [
        ("conda run -n trl torchrun train.py", False, True),
        ("uv run --project /src/trl accelerate launch train.py", False, True),
        ("conda run -n trl python train.py", True, False),
        ("conda run -n trl trl sft", True, True),
        ("uv run --frozen trl sft", True, True),
    ],
)
def test_an_environment_called_trl_is_not_taken_for_the_program(command, attach, per_worker):
    changes = {f"{TRAINER}.command": command.split(), "spec.attach": attach}
    assert spec(changes).per_worker == per_worker

import importlib
import shutil
import sys

import accelerate
import pytest
import torch
import transformers

import laststep.transformers
from laststep import UsageError
from laststep_common.protocol.messages import SOCKET_VARIABLE
from tests.frameworks import trainer_jobs, trainers
from tests.frameworks.every_step import digest
from tests.frameworks.trainers import TOKENS, Jobs, Stream, build, gpt2, outcome


@pytest.mark.slow
def test_the_example_on_four_ranks_ends_as_if_undisturbed(tmp_path):
    _, run = trainer_jobs.calm_and_preempted(
        "transformers", tmp_path, args=["--epochs", 2], preempt_at=["4:1", 9]
    )
    saved = run.checkpoints()
    assert [(each["step"], each["reason"]) for each in saved] == [
        (5, "preemption"),
        (10, "preemption"),  # the end of an epoch
        (20, "final"),
    ]
    assert folders(tmp_path / "preempted/output") == folders(tmp_path / "calm/output") == [16, 20]
    last = transformers.AutoModelForCausalLM.from_pretrained(saved[-1]["directory"])
    assert digest(last) == trainer_jobs.ending(run)[1]


@pytest.mark.slow
def test_a_kill_in_a_save_then_a_stop_then_a_run_after_the_end(tmp_path):
    reported = trainer_jobs.killed_stopped_and_resumed("transformers", tmp_path)
    assert {"loss", "eval_loss", "learning_rate"} <= reported


def folders(output):
    return sorted(int(path.name.split("-")[1]) for path in output.glob("checkpoint-*"))


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def neox():
    """By default its head is saved under another name."""
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**TOKENS, **SIZES))


def mixtral():
    """By default its experts are saved one by one, not stacked."""
    config = transformers.MixtralConfig(**TOKENS, **SIZES, num_key_value_heads=1)
    return transformers.MixtralForCausalLM(config)


@pytest.fixture
def train(tmp_path):
    return Jobs(tmp_path)


BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}
BY_STEP = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
SCRIPTS = {
    "stops early, by steps": (6, BEST | BY_STEP | {"patience": 2, "num_train_epochs": 4}),
    "stops early, by epochs": (6, BEST | BY_EPOCH | {"patience": 1, "num_train_epochs": 4}),
    "ends in mid-epoch": (4, BY_EPOCH | {"max_steps": 4, "eval_on_start": True}),
    "shuffles with torch's generator": (6, trainers.by_length()),
    "reads a stream twice": (5, {"data": Stream(), "max_steps": 5}),
    "saves only models": (6, BY_STEP | {"save_only_model": True}),
}


@pytest.mark.parametrize(("steps", "options"), SCRIPTS.values(), ids=SCRIPTS)
def test_every_step_resumes_to_what_a_plain_trainer_gives(tmp_path, train, steps, options):
    plain = build(tmp_path / "plain", **options)
    plain.train()
    output = tmp_path / "output"
    job = train(calm := build(output, **options))
    assert outcome(calm) == outcome(plain)
    assert folders(output) == folders(tmp_path / "plain")
    assert [save.step for save in job.saves] == [*range(1, steps + 1), steps]
    for save in job.saves:
        shutil.rmtree(output)  # it went with the pod
        resumed = train(trainer := build(output, **options), save)
        assert outcome(trainer) == outcome(plain), save
        assert resumed.step == steps and resumed.done


def test_a_larger_limit_continues_a_run_that_ended_but_not_one_that_was_stopped(tmp_path, train):
    constant = {"lr_scheduler_type": "constant"}
    train(whole := build(tmp_path, max_steps=5, **constant))
    ended = train(build(tmp_path, max_steps=2, **constant)).saves[-1]
    train(continued := build(tmp_path, max_steps=5, **constant), ended)
    assert outcome(continued)[:2] == outcome(whole)[:2]

    stopped = train(build(tmp_path), stop_at=2).saves[-1]
    assert train(build(tmp_path), stopped).step == 2


@pytest.mark.parametrize("model", [neox, mixtral])
def test_a_model_with_legacy_weight_names_resumes_and_loads_its_best(tmp_path, train, model):
    options = BEST | BY_STEP | {"model": model, "max_steps": 4}
    job = train(calm := build(tmp_path / "output", **options))
    load = transformers.AutoModelForCausalLM.from_pretrained
    best, last = (digest(load(job.saves[index].directory)) for index in (1, -1))
    assert digest(calm.model) == best != last
    shutil.rmtree(tmp_path / "output")
    resumed = train(trainer := build(tmp_path / "output", **options), job.saves[2])
    assert outcome(trainer) == outcome(calm)
    assert digest(load(resumed.saves[-1].directory)) == last


def test_a_plain_trainers_legacy_names_are_refused_until_converted(tmp_path, train):
    options = BY_STEP | {"model": neox, "max_steps": 4}
    (plain := build(tmp_path, **options)).train()
    folder = str(tmp_path / "checkpoint-2")
    with pytest.raises(UsageError, match=r"checkpoint-2 do not fit.*lm_head.*embed_out"):
        train(build(tmp_path, **options), resume_from_checkpoint=folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder, save_original_format=False)
    train(trainer := build(tmp_path, **options), resume_from_checkpoint=folder)
    assert digest(trainer.model) == digest(plain.model)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"n_layer": 2}, "12 missing .* 0 unexpected"),
        ({"n_layer": 2}, {}, " 0 missing .* 12 unexpected"),
        ({}, {"tie_word_embeddings": False}, r"1 missing \['lm_head.weight'\]"),
    ],
)
def test_a_changed_model_is_refused(tmp_path, train, before, after, message):
    save = train(build(tmp_path, model=lambda: gpt2(**before), max_steps=1)).saves[0]
    with pytest.raises(UsageError, match=message):
        train(build(tmp_path, model=lambda: gpt2(**after)), save)


def test_weights_that_are_ignored_on_save_may_be_missing(tmp_path, train):
    def model():
        built = gpt2()
        built.register_buffer("table", torch.ones(2))
        built._keys_to_ignore_on_save = ["table"]
        return built

    job = train(calm := build(tmp_path, model=model, max_steps=2))
    train(resumed := build(tmp_path, model=model, max_steps=2), job.saves[0])
    assert outcome(resumed) == outcome(calm)


def test_ranks_that_find_different_starts_are_refused(tmp_path, train, monkeypatch):
    save = train(build(tmp_path, max_steps=2, **BY_STEP)).saves[0]
    # A second rank, whose output_dir is empty.
    monkeypatch.setattr(accelerate.utils, "gather_object", lambda mine: [*mine, None])
    with pytest.raises(UsageError, match=r"different steps \(2 on rank 0, none on rank 1\)"):
        train(build(tmp_path), resume_from_checkpoint=True)
    assert train(build(tmp_path, max_steps=2), save, resume_from_checkpoint=True).step == 2


@pytest.mark.parametrize("name", ["output/checkpoint-2", "elsewhere", "absent"])
def test_a_named_start_that_is_not_whole_is_refused_while_it_matters(tmp_path, train, name):
    output, start = tmp_path / "output", {"resume_from_checkpoint": str(tmp_path / name)}
    (output / "checkpoint-2").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    with pytest.raises(UsageError, match=f"{name}, which is missing or only half written"):
        train(build(output), **start)
    save = train(build(output, max_steps=1), resume_from_checkpoint=True).saves[0]
    assert train(build(output, max_steps=2), save, **start).step == 2


def test_later_folders_are_renamed_if_complete_and_older_ones_stay(tmp_path, train):
    output = tmp_path / "output"
    (output / "checkpoint-900").mkdir(parents=True)
    job = train(build(output, **BY_STEP))
    assert folders(output) == [2, 4, 6, 900]
    weights = (output / "checkpoint-4/model.safetensors").read_bytes()
    (output / "checkpoint-6/trainer_state.json").unlink()
    train(build(output, **BY_STEP), job.saves[2])
    train(build(output), job.saves[2])
    assert folders(output) == [2, 900]
    aside = sorted(path.name for path in output.glob("_*"))
    assert aside == [f"_superseded-checkpoint-{each}" for each in ("4.1", "4.2", "6.1")]
    assert (output / aside[0] / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("requested", [True, "checkpoint-6"])
def test_a_job_begins_from_a_complete_folder_of_another_run(tmp_path, train, requested):
    output = tmp_path / "output"
    (plain := build(output, **BY_STEP)).train()
    (output / "checkpoint-6/trainer_state.json").write_text('{"global_st')
    requested = requested if requested is True else str(output / requested)
    job = train(trainer := build(output, **BY_STEP), resume_from_checkpoint=requested)
    assert [save.step for save in job.saves] == [5, 6, 6]
    assert digest(trainer.model) == digest(plain.model)


def test_outside_a_job_the_trainer_simply_trains(tmp_path):
    (plain := build(tmp_path)).train()
    attached = laststep.transformers.attach(trainer := build(tmp_path))
    trainer.train()
    assert outcome(trainer) == outcome(plain)
    assert attached.job.step == 6
    assert not list(tmp_path.iterdir())


def test_misuse_raises_a_usage_error_that_names_it(tmp_path, train, monkeypatch):
    monkeypatch.setenv(SOCKET_VARIABLE, "unused")
    attach = laststep.transformers.attach
    with pytest.raises(UsageError, match=r"needs a transformers\.Trainer, not dict"):
        attach({})
    train(trainer := build(tmp_path, max_steps=1))
    with pytest.raises(UsageError, match="already attached"):
        attach(trainer)
    with pytest.raises(UsageError, match="one call of train"):
        trainer.train()
    trainer = build(tmp_path)
    trainer.args.enable_jit_checkpoint = True
    with pytest.raises(UsageError, match="enable_jit_checkpoint"):
        attach(trainer)
    trainer = build(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="4 ranks, but the Trainer works with 1"):
        attach(trainer)


@pytest.mark.parametrize("size", ["tp_size", "cp_size", "sp_size"])
def test_ranks_that_share_a_batch_are_refused(tmp_path, train, size):
    trainer = build(tmp_path)
    # Afterwards, since Accelerate would want two devices.
    trainer.args.parallelism_config = accelerate.ParallelismConfig(**{size: 2})
    with pytest.raises(UsageError, match=f"{size} is 2.*data parallelism or fsdp"):
        train(trainer)
    assert trainer.state.global_step == 0


def test_a_run_starts_from_the_weights_alone_of_another(tmp_path, train):
    source = train(first := build(tmp_path, max_steps=2)).saves[-1]
    (plain := build(tmp_path, max_steps=2)).model.load_state_dict(first.model.state_dict())
    plain.train()
    train.weights = source
    train(tuned := build(tmp_path, max_steps=2))
    assert outcome(tuned) == outcome(plain)
    with pytest.raises(UsageError, match="2-final do not fit the model: 12 missing"):
        train(build(tmp_path, model=lambda: gpt2(n_layer=2)))


@pytest.mark.parametrize("version", ["4.56.2", "6.0.0.dev0"])
def test_an_unsupported_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    monkeypatch.delitem(sys.modules, "laststep.transformers")
    with pytest.raises(ImportError, match=f"support transformers {version}: .*transformers>="):
        importlib.import_module("laststep.transformers")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    monkeypatch.delitem(sys.modules, "laststep.transformers")
    with pytest.raises(ModuleNotFoundError, match="pip install 'accelerate"):
        importlib.import_module("laststep.transformers")

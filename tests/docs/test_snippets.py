"""Every Python snippet in the manual runs, given the names that it takes for granted."""

import inspect
import json
import types

import pytest
import safetensors.torch
import torch

import laststep
import laststep.torch
from tests.docs.manual import PAGES, block, blocks
from tests.support import local

BEST = "docs/how-to/scripts/keep-the-best.md"
JAX = "docs/how-to/scripts/resume-jax.md"
LOADING = "docs/how-to/scripts/resume-data-loading.md"
LOOP = "docs/how-to/scripts/write-the-loop.md"
PYTORCH = "docs/how-to/scripts/resume-pytorch.md"
TRANSFORMERS = "docs/how-to/scripts/resume-transformers.md"

_TAKEN = set()


def snippet(page, words):
    """Returns the page's Python snippet that contains `words`, and notes that it is tested."""
    _TAKEN.add(code := block(page, "python", words))
    return code


def given(page, words):
    """Returns a mark that gives a test that snippet as its argument `code`."""
    return pytest.mark.parametrize("code", [snippet(page, words)], ids=[page])


def test_no_snippet_is_left_out():
    assert [code for page in PAGES for code in blocks(page, "python") if code not in _TAKEN] == []


def run(code, **names):
    """Runs the code outside a job, and returns its variables afterwards."""
    names["laststep"] = laststep
    exec(code, names)
    return types.SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def parts():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}


@pytest.fixture
def job():
    return laststep.join(laststep.torch.State(progress={}))


@pytest.mark.parametrize(
    "code",
    [snippet(page, "Loader(dataset, batch_size=32") for page in ("README.md", PYTORCH)],
    ids=["README.md", PYTORCH],
)
def test_the_three_lines(code, parts):
    names = run(code, dataset=range(64), train_one_step=lambda: None, **parts)
    assert (names.job.step, names.job.done, len(names.loader)) == (10_000, True, 2)


@given(PYTORCH, "fully_shard")
def test_joining_after_sharding(code, parts):
    assert run(code, loader=laststep.torch.Loader(range(4), 2), **parts).job.step == 0


@given("docs/tutorial/first-job.md", "laststep.join")
def test_the_tutorials_script_also_trains_outside_a_job(code):
    names = run(code)
    assert (names.job.step, names.loss.item()) == (200, pytest.approx(0, abs=1e-4))


@given(LOADING, "**dataloader_kwargs")
def test_the_loaders_signature_shows_its_defaults(code):
    shown = run(f"def {code.strip()}: ...").Loader
    assert defaults_of(shown) == defaults_of(laststep.torch.Loader)


def defaults_of(function):
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


@given(LOADING, "for epoch in")
def test_a_loop_over_epochs(code):
    batches, epochs, loader = [], [], laststep.torch.Loader(range(6), 2)
    job = laststep.join(laststep.torch.State(data=loader))
    scheduler = types.SimpleNamespace(step=lambda: epochs.append(job.step))
    run(code, job=job, loader=loader, train=batches.append, scheduler=scheduler)
    assert (len(batches), epochs, job.done) == (30, list(range(3, 31, 3)), True)


@given(LOADING, "def endless")
def test_an_endless_loader(code):
    batches, code = [], code.replace("10_000", "7")
    loader = laststep.torch.Loader(range(3), 1)
    job = laststep.join(laststep.torch.State(data=loader))
    run(code, job=job, loader=loader, train=batches.append)
    assert torch.cat(batches).tolist() == [0, 1, 2, 0, 1, 2, 0]


@given(LOADING, "global_batch.accumulate")
def test_a_global_batch(code, parts):
    model, dataset = parts["model"], torch.arange(96.0).unsqueeze(1)
    job = run(code, dataset=dataset, mean_loss=lambda batch: model(batch).mean(), **parts).job
    # Each of the two steps takes off the mean of its own half of the samples.
    assert (job.step, model.weight.item()) == (2, pytest.approx(-2 * 47.5))


@given("docs/how-to/jobs/manage-checkpoints.md", "safetensors")
def test_loading_an_exported_model(code, parts):
    safetensors.torch.save_file({"weight": torch.tensor([[7.0]])}, "model.safetensors")
    assert run(code, safetensors=safetensors, **parts).model.weight.item() == 7


@given(LOOP, "job.section")
def test_counting_samples_and_operations(code, job):
    sizes = {"total": 5, "global_batch_size": 8, "flops_of_a_step": 1e9}
    run(code, job=job, batches=iter(range(5)), train=lambda batch: None, **sizes)
    counted = job.train_state
    assert (counted.consumed_train_samples, counted.floating_point_operations_so_far) == (40, 5e9)


@given(BEST, "PATIENCE")
def test_early_stopping(code, job):
    for step in job.steps(100):
        run(code, job=job, metrics={}, validate=float, progress={"bad_epochs": step}, PATIENCE=3)
    assert job.step == 3 + 2


@given(JAX, "laststep.jax.initialize")
def test_jax(code):
    import jax

    def train_step(tree, batch):
        return tree | {"params": tree["params"] + batch}

    tree = {"params": 0, "moments": jax.numpy.zeros(2), "key": jax.random.key(0)}
    names = run(code, train_step=train_step, batch_at=int, **tree)
    assert names.state.value["params"] == sum(range(10_000))


@given(JAX, "ManagedState")
def test_a_checkpoint_manager(code, tmp_path):
    import orbax.checkpoint as ocp

    import laststep.jax

    names = run(code, ocp=ocp, directory=tmp_path / "saved", tree={"params": 1})
    names.manager.close()
    assert isinstance(names.state, laststep.jax.ManagedState)
    assert (names.state.value, names.job.step) == ({"params": 1}, 0)


@given("docs/how-to/scripts/resume-lightning.md", "trainer.fit")
def test_lightning(code):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    model = BoringModel()
    loaders = {"train_loader": model.train_dataloader(), "val_loader": model.val_dataloader()}
    code = code.replace(", ...]", "], max_steps=3, logger=False, accelerator='cpu'")
    assert run(code, lightning=lightning, model=model, **loaders).trainer.global_step == 3


@pytest.fixture
def gpt():
    import transformers

    sizes = {"vocab_size": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


@given(TRANSFORMERS, "trainer.train")
def test_transformers(code, gpt):
    import transformers

    settings = {
        "model": gpt,
        "args": transformers.TrainingArguments("output", max_steps=3, use_cpu=True),
        "train_dataset": [{"input_ids": [1, 2], "labels": [1, 2]}] * 8,
    }
    names = run(code.replace("...", "**settings"), transformers=transformers, settings=settings)
    assert names.trainer.state.global_step == 3


@given(TRANSFORMERS, "save_original_format")
def test_converting_a_trainers_folder(code, gpt):
    from transformers import AutoModelForCausalLM

    gpt.save_pretrained("old")
    run(code, AutoModelForCausalLM=AutoModelForCausalLM, folder="old")
    saved = safetensors.torch.load_file("old/model.safetensors")
    assert torch.equal(saved["transformer.wte.weight"], gpt.transformer.wte.weight)


# The rest are about what is saved, so they run in a job, through a preemption.

OWN_STATE = snippet("docs/how-to/scripts/save-your-own-state.md", "class State")
PLAIN_SCRIPT = f"""
from json import dumps, loads
import laststep

everything = {{"updates": 0}}
restore, total = everything.update, 3500

def train_one_step():
    everything["updates"] += 1
    return 1 / everything["updates"]

{OWN_STATE}
state = State()
"""


def run_preempted(folder, code, **checkpoint):
    """Runs the code in a job that is preempted once, and returns the script's final state."""
    ending = "open('end.json', 'w').write(dumps(everything))"
    (folder / "train.py").write_text("\n".join([PLAIN_SCRIPT, code, ending]))
    job = local.manifest(folder, ["train.py"], checkpoint={"path": "/data/job", **checkpoint})
    done = local.laststep("run", job, "--preempt-at", 2500, "-o", "json", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["attempts"] == 2
    return json.loads((folder / "end.json").read_text())


@given(LOOP, "converged")
def test_the_loop(code, tmp_path):
    before = "model, converged = None, False\ndef export(model): everything['exports'] = 1\n"
    assert run_preempted(tmp_path, before + code) == {"updates": 10_000, "exports": 1}


@given(LOOP, "while not job.done")
def test_a_loop_of_your_own(code, tmp_path):
    assert run_preempted(tmp_path, code) == {"updates": 3500}


@given(BEST, "job.best")
def test_going_back_to_the_best(code, tmp_path):
    before = (
        "job = laststep.join(state)\ndef evaluate(): return abs(everything['updates'] - 2000)\n"
    )
    assert run_preempted(tmp_path, before + code, best={"metric": "val_loss"}) == {"updates": 2000}


LOGGING_SCRIPT = """
import threading
from laststep import loggers

opened = threading.Semaphore(0)
for kind in loggers.TensorBoard, loggers.WandB:
    kind.open = lambda *given, open=kind.open: (open(*given), opened.release())
job = laststep.join(state)
{}
opened.acquire(), opened.acquire()  # or the loop could be over before they are
for _ in job.steps(total):
    job.report(loss=train_one_step())
"""


@given(LOOP, "job.log_to")
def test_loggers(code, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_preempted(tmp_path, LOGGING_SCRIPT.format(code.replace("/checkpoints/", "")))
    assert EventAccumulator("logs").Reload().Scalars("loss")[0].value == 1
    first, second = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert first.name == second.name

"""The Trainer's batches after a resume: their samples, and whatever is drawn for them."""

import random

import datasets
import numpy
import pytest
import torch
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader

from laststep import UsageError
from laststep._resume_check import recorder
from tests.frameworks import trainers
from tests.frameworks.trainers import SEEN, Jobs, ShuffledStream, Small, Stream, masking, passages

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def build(output, **options):
    return trainers.build(output, model=Small, **options)


@pytest.fixture
def train(tmp_path):
    return Jobs(tmp_path)


class Augmented(torch.utils.data.Dataset):
    """Draws from the global generators and from one of its own, and counts what it loads."""

    def __init__(self, count=10):
        self.rows, self.generator = passages(count), numpy.random.default_rng(3)
        self.loaded = []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.loaded.append(index)
        shift = random.randrange(4) + numpy.random.randint(4) + int(self.generator.integers(4))
        return {name: (row + shift) % 16 for name, row in self.rows[index].items()}


class CountsItsEpochs(torch.utils.data.IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(passages(8), 8))


def shuffle_buffer():
    rows = [{name: row.tolist() for name, row in each.items()} for each in passages(12)]
    return datasets.Dataset.from_list(rows).to_iterable_dataset(2).shuffle(seed=1, buffer_size=5)


class MasksLess(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **_):
        train_dataloader.collate_fn.data_collator.mlm_probability *= 0.6


class EndsEpochsEarly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 2 == 0


class Resamples(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, train_dataloader, **_):
        train_dataloader.dataset.rows = random.sample(passages(30), 10)


class WithTorchdata(transformers.Trainer):
    def get_train_dataloader(self):
        return StatefulDataLoader(
            self.train_dataset, 2, shuffle=True, collate_fn=self.data_collator
        )


class Unprepared(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(
            self.train_dataset, 2, shuffle=True, collate_fn=self.data_collator
        )


EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}
IN_PROCESS = {
    "masks": {"collator": masking(), **EVALUATES},
    "masks from the collator's seed": {"collator": masking(seed=7), **EVALUATES},
    "masks at a rate that a callback lowers": {"collator": masking(), "callbacks": [MasksLess]},
    "augments": {"data": Augmented, "gradient_accumulation_steps": 3},
    "augments what a callback picks for the epoch": {"data": Augmented, "callbacks": [Resamples]},
    "ignores the data skip": {"collator": masking(), "ignore_data_skip": True},
    "a stream that draws": {"data": ShuffledStream, "collator": masking(), "max_steps": 5},
    "a stream, and the collator's seed": {
        "data": Stream,
        "collator": masking(seed=7),
        "max_steps": 5,
        **EVALUATES,
    },
    "a stream that counts its epochs": {"data": CountsItsEpochs, "max_steps": 6},
    "a shuffle buffer": {"data": shuffle_buffer, "max_steps": 5},
    "torchdata's loader": {"kind": WithTorchdata, "collator": masking()},
    "a loader that Accelerate has not prepared": {"kind": Unprepared, "collator": masking()},
}
IN_WORKERS = {
    "masks from the collator's seed": {"collator": masking(seed=7), "data": Augmented, **WORKERS},
    "persistent, also for evaluation": {"collator": masking(), **PERSISTENT, **EVALUATES},
    "persistent, in epochs cut short": {
        "data": lambda: Augmented(20),
        "callbacks": [EndsEpochsEarly],
        "num_train_epochs": 3,
        **PERSISTENT,
    },
    "a stream that draws": {"data": ShuffledStream, "max_steps": 7, **PERSISTENT},
}


@pytest.mark.parametrize("options", IN_PROCESS.values(), ids=IN_PROCESS)
def test_what_is_drawn_for_a_batch_is_the_same_after_a_resume(train, caplog, options):
    train.check_resumes([4], model=Small, **options)
    assert "not exact" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("options", IN_PROCESS.values(), ids=IN_PROCESS)
def test_what_is_drawn_for_a_batch_is_the_same_after_every_resume(train, caplog, options):
    train.check_resumes(model=Small, **options)
    assert "not exact" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("options", IN_WORKERS.values(), ids=IN_WORKERS)
def test_what_workers_draw_is_the_same_after_every_resume(train, caplog, options):
    train.check_resumes(model=Small, **options)
    assert "not exact" not in caplog.text


def test_masks_from_workers_are_the_same_after_a_resume(train):
    train.check_resumes([1], model=Small, collator=masking(seed=7), num_train_epochs=1, **WORKERS)


def test_a_resume_loads_again_only_the_last_batch_that_was_trained_on(tmp_path, train):
    options = {"data": lambda: Augmented(20), "gradient_accumulation_steps": 1}
    save = train(build(tmp_path, **options), stop_at=18).saves[-2]
    train(resumed := build(tmp_path, **options), save)
    assert len(resumed.train_dataset.loaded) == (3 + 1) * 2


def test_the_resume_check_sees_each_batch_that_is_trained_on(tmp_path, train, monkeypatch):
    save, seen = train(build(tmp_path)).saves[0], []
    monkeypatch.setattr(recorder, "saw_batch", lambda each: seen.append(each["input_ids"]))
    train(build(tmp_path), save)
    assert [each.tolist() for each in seen] == SEEN and len(SEEN) == 8


def test_a_stream_that_comes_back_in_another_order_is_reported(tmp_path, train, caplog):
    class Reversed(Stream):
        def __iter__(self):
            return reversed(passages(12))

    save = train(build(tmp_path, data=Stream, max_steps=3)).saves[1]
    train(build(tmp_path, data=Reversed, max_steps=3), save)
    assert "not exact: train_dataset at step 2" in caplog.text


def test_a_finished_run_with_more_steps_goes_on_in_its_stream(tmp_path, train):
    ended = train(build(tmp_path, data=Stream, max_steps=2)).saves[-1]
    train(build(tmp_path, data=Stream, max_steps=3), ended)
    assert samples() == [each["input_ids"].tolist() for each in passages(12)[8:]]


def samples():
    return [row for batch in SEEN for row in batch]


@pytest.mark.parametrize(
    ("data", "batch", "accumulation"),
    [(passages(20), 4, 1), (passages(20), 3, 1), (passages(20), 2, 3), (Stream, 2, 3)],
)
def test_regrouped_batches_go_on_with_the_next_sample(
    tmp_path, train, caplog, data, batch, accumulation
):
    save = train(build(tmp_path, data=data, max_steps=7)).saves[1]
    epoch = samples()[: 20 if isinstance(data, list) else 12]
    options = {
        "data": data,
        "max_steps": 7,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
    }
    job = train(regrouped := build(tmp_path, **options), save)
    assert samples()[: len(epoch) - 8] == epoch[8:] and job.step == 7
    assert "gradient_accumulation_steps: was 2 and is now" in caplog.text
    train(again := build(tmp_path, **options), job.saves[0])
    assert trainers.outcome(again) == trainers.outcome(regrouped)


def test_another_epoch_length_is_refused_unless_steps_set_the_end(tmp_path, train):
    save = train(build(tmp_path)).saves[3]
    with pytest.raises(UsageError, match=r"had 3 steps and now has 2.*gradient_accumulation_steps"):
        train(build(tmp_path, per_device_train_batch_size=4), save)
    assert train(build(tmp_path, per_device_train_batch_size=1, max_steps=10), save).step == 10


@pytest.mark.parametrize(
    ("both", "edit", "message"),
    [
        ({}, {"data_seed": 5}, "data_seed was None and is now 5"),
        ({}, {"data": passages(11)}, "length of train_dataset was 10 and is now 11"),
        ({}, {"train_sampling_strategy": "sequential"}, "the sampler was SeedableRandomSampler"),
        (
            trainers.by_length(),
            {"gradient_accumulation_steps": 1},
            "the sampler's batch size was 4 and is now 2",
        ),
        ({"data": Stream}, {"dataloader_num_workers": 1}, "dataloader_num_workers was 0"),
    ],
)
def test_an_edit_that_reorders_the_epoch_is_refused_unless_it_begins_again(
    tmp_path, train, caplog, both, edit, message
):
    save = train(build(tmp_path, max_steps=2, **both)).saves[0]
    with pytest.raises(UsageError, match=f"{message}.*ignore_data_skip=True"):
        train(build(tmp_path, max_steps=2, **both | edit), save)
    assert not SEEN
    assert train(build(tmp_path, max_steps=2, **both | edit, ignore_data_skip=True), save).step == 2
    assert "the epoch begins again" in caplog.text


def test_between_epochs_the_data_may_change(tmp_path, train):
    build(tmp_path, data_seed=5, data=passages(11)).train()
    second_epoch = samples()[11:]
    save = train(build(tmp_path)).saves[2]
    train(build(tmp_path, data_seed=5, data=passages(11)), save)
    assert samples() == second_epoch


def test_a_stream_that_the_script_may_skip_through_itself_is_refused(tmp_path, train):
    with pytest.raises(UsageError, match=r"ignore_data_skip.*remove it"):
        train(build(tmp_path, data=Stream, max_steps=2, ignore_data_skip=True))


def test_batches_in_no_fixed_order_are_refused(tmp_path, train):
    with pytest.raises(UsageError, match="in_order"):
        train(build(tmp_path, dataloader_in_order=False, **WORKERS))

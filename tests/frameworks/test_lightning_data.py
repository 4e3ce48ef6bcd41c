"""A resumed fit sees the batches that an undisturbed one does, whatever its loaders."""

import itertools
import random
from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from laststep import UsageError
from laststep.torch import Loader
from tests.frameworks.lightning_fits import Fits, Net, checkpoint_in, numbers, samples, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = {**WORKERS, "persistent_workers": True}


@pytest.fixture
def fits(tmp_path):
    return Fits(tmp_path)


class Augmented(Dataset):
    def __init__(self):
        self.own, self.strength, self.transform = random.Random(1), 1, abs

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + self.transform(self.strength * (torch.rand(()).item() + self.own.random()))


class Shuffling(IterableDataset):
    """Draws, for each sample, from the generator that dropout uses too."""

    def __iter__(self):
        left = list(range(6))
        while left:
            yield left.pop(torch.randint(len(left), ()))


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


class CountsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(torch.arange(6).reshape(3, 2) + self.epoch)


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches  # builds the loader before Lightning loads
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Curriculum(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def train_dataloader(self):
        self.calls += 1
        return DataLoader(torch.arange(4) + self.trainer.current_epoch + 10 * self.calls, 2)


class Strengthens(lightning.Callback):
    def on_train_epoch_start(self, trainer, _):
        trainer.train_dataloader.dataset.strength = trainer.current_epoch + 2
        trainer.train_dataloader.dataset.transform = float


class Validated(Net):
    def validation_step(self, batch):
        self.head.bias.data += batch.float().mean() / 100


def two_loaders():
    class Pairs(Net):
        def training_step(self, batch):
            return self.loss(torch.cat(batch))

    return {"model": Pairs(), "train": [DataLoader(Augmented(), 2, True), numbers(4)]}


SCRIPTS = {
    "asks for the number of steps": lambda: {"model": Scheduled()},
    "shuffles a stream as it goes": lambda: {"train": DataLoader(Shuffling(), 2)},
    "has an iterable that counts its epochs": lambda: {"train": CountsEpochs()},
    "has two loaders, of which one augments": two_loaders,
    "has torchdata's loader": lambda: {"train": StatefulDataLoader(range(6), 2, True)},
    "gives torchdata's loader a sampler": lambda: {
        "train": StatefulDataLoader(range(6), 2, sampler=WeightedRandomSampler([1] * 6, 6))
    },
    "reads the epoch for a loader that it keeps": lambda: {
        "train": None,
        "datamodule": Curriculum(),
    },
    "reads the epoch for each new loader": lambda: {
        "train": None,
        "datamodule": Curriculum(),
        "max_epochs": 4,
        "reload_dataloaders_every_n_epochs": 2,
    },
    "changes its dataset in a hook": lambda: {
        "train": DataLoader(Augmented(), 2),
        "callbacks": [Strengthens()],
    },
    "lets the sanity check change the module": lambda: {
        "model": Validated(),
        "val": DataLoader(Augmented(), 3),
    },
}
WITH_WORKERS = {
    "workers": lambda: {"train": DataLoader(Augmented(), 2, True, **WORKERS)},
    "persistent workers": lambda: {
        "model": Validated(),
        "train": DataLoader(Augmented(), 2, True, **PERSISTENT),
        "val": DataLoader(Augmented(), 3, **PERSISTENT),
    },
    "torchdata's workers": lambda: {"train": StatefulDataLoader(Augmented(), 2, True, **WORKERS)},
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_each_step_resumes_exactly_in_a_script_that(fits, script):
    fits.assert_exact(script)


@pytest.mark.parametrize("script", WITH_WORKERS.values(), ids=WITH_WORKERS)
def test_augmentation_resumes_exactly_in(fits, script):
    fits.assert_exact(script, slice(1, 4))


def test_each_capped_epoch_of_our_loader_is_a_new_one_resumed_or_not(fits):
    def script():
        return {"train": Loader(range(8), 2, shuffle=True), "limit_train_batches": 3}

    whole = script()["train"]
    expected = [batch.tolist() for _ in range(2) for batch in list(whole)[:3]]
    calm = fits.in_job(script)
    assert calm.seen == expected
    for save in calm.saves[1:4]:
        assert fits.in_job(script, save).seen == expected[save.step :]


def test_more_steps_go_on_within_the_epoch_that_the_run_ended_in(fits):
    def script(steps):
        return {"train": DataLoader(Endless(), 2), "max_steps": steps, "max_epochs": None}

    ended = fits.in_job(script, steps=2).saves[-1]
    continued = fits.in_job(script, ended, steps=4)
    assert samples(continued) == [4, 5, 6, 7]
    assert weights(continued) == weights(fits.plain(script, steps=4))
    assert fits.in_job(script, ended, steps=2).seen == []


def test_a_run_begun_from_a_checkpoint_in_mid_epoch_resumes_exactly(fits, tmp_path):
    begun = fits.in_job(dict).saves[3].directory / "lightning.ckpt"
    fits.assert_exact(lambda: {"ckpt_path": begun, "max_epochs": 3})


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_each_sample_is_used_once_when_the_batch_size_is_edited(fits, kind):
    def script(size):
        return {"train": kind(range(13), size, True), "max_epochs": 1}

    calm = fits.in_job(script, size=2)
    edited = fits.in_job(script, calm.saves[1], size=3)
    assert samples(edited) == samples(calm)[4:]
    assert fits.in_job(script, edited.saves[0], size=3).seen == edited.seen[1:]
    assert samples(fits.in_job(script, edited.saves[0], size=1)) == samples(calm)[7:]


def test_an_epoch_whose_rest_fills_no_larger_batch_is_still_validated(fits):
    class Counts(Net):
        def validation_step(self, batch):
            self.trainer.seen.append("validation")

    def script(size):
        train = numbers(8, size, drop_last=True)
        return {"model": Counts(), "train": train, "val": numbers(2), "max_epochs": 1}

    assert fits.in_job(script, fits.in_job(script, size=2).saves[2], size=4).seen == ["validation"]


def test_edited_accumulation_takes_whole_groups_from_the_next_batch(fits, caplog):
    def script(group):
        return {"train": numbers(14), "accumulate_grad_batches": group, "max_epochs": 1}

    edited = fits.in_job(script, fits.in_job(script, group=1).saves[0], group=3)
    assert (len(edited.seen), edited.global_step) == (6, 3)
    assert "accumulate_grad_batches from 1 to 3" in caplog.text
    again = fits.in_job(script, edited.saves[0], group=3)
    assert (again.seen, weights(again)) == (edited.seen[3:], weights(edited))


def test_a_checkpoint_of_the_first_release_goes_on_with_the_next_batch(fits):
    # Written by release 0.1.0 for this script, with one batch of the second epoch behind it.
    released = checkpoint_in(Path(__file__).parent / "released" / "lightning" / "4-periodic", 1)
    resumed = fits.in_job(dict, released)
    assert (resumed.seen, resumed.global_step) == (fits.plain(dict).seen[4:], 6)


def weighted(size):
    return DataLoader(range(6), size, sampler=WeightedRandomSampler([1] * 6, 6))


EDITS = {
    "samples from 6 to 8": (numbers, lambda: numbers(8)),
    "batch size from 2 to 3": (lambda: weighted(2), lambda: weighted(3)),
    "batch size from 2 to 1": (lambda: DataLoader(Shuffling(), 2), lambda: DataLoader(Shuffling())),
}


@pytest.mark.parametrize("change", EDITS)
def test_an_edit_that_loses_the_position_is_refused_until_the_epoch_has_ended(fits, change):
    def script(loader):
        return {"train": loader()}

    before, after = EDITS[change]
    saves = fits.in_job(script, loader=before).saves
    with pytest.raises(UsageError, match=f"{change}.* undo that until the epoch has ended"):
        fits.in_job(script, saves[0], loader=after)
    assert len(fits.in_job(script, saves[2], loader=after).seen) == len(list(after()))


def test_persistent_workers_that_cannot_be_followed_are_refused(fits):
    with pytest.raises(UsageError, match="set persistent_workers=False"):
        fits.in_job(lambda: {"train": StatefulDataLoader(Augmented(), **PERSISTENT)})


def test_torchdatas_state_is_used_where_its_workers_draw_nothing(fits):
    loaded = torch.zeros(6).share_memory_()

    class Counted(Augmented):
        def __getitem__(self, index):
            loaded[index] += 1
            return index

    def script():
        return {"train": StatefulDataLoader(Counted(), 2, **PERSISTENT), "max_epochs": 1}

    save = fits.in_job(script).saves[1]
    assert samples(fits.in_job(script, save)) == [4, 5]
    assert loaded.tolist() == [1, 1, 1, 1, 2, 2]


def test_the_resume_check_sees_each_training_batch_and_no_skipped_one(fits, monkeypatch):
    def script():
        return {"model": Validated(), "train": DataLoader(Shuffling(), 2), "val": numbers()}

    save, shown = fits.in_job(script).saves[1], []
    monkeypatch.setattr(
        "laststep._resume_check.recorder.saw_batch", lambda each: shown.append(each.tolist())
    )
    assert fits.in_job(script, save).seen == shown

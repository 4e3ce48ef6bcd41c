"""A loader that feeds the steps, and that the State lacks, is refused."""

import itertools

import pytest
from torch.utils.data import DataLoader

from laststep.errors import UsageError
from laststep.torch import Loader
from tests.pytorch.ranks import run_ranks
from tests.pytorch.resumes import Attempt
from tests.pytorch.test_loader_streams import Buffered

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
ROWS = range(8)


def stateful(dataset=ROWS, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 2, **options)


def with_workers(folder):
    def persistent():
        return DataLoader(ROWS, 2, num_workers=1, persistent_workers=True)

    assert Attempt(folder).run(one_step, persistent, lambda loader: next(iter(loader)))[0] == 1
    with pytest.raises(UsageError, match="not in the State"):
        Attempt(folder).run(one_step, persistent, keep_open)


def test_a_loader_with_persistent_workers_is_refused_only_if_it_feeds_the_steps(tmp_path):
    run_ranks(1, with_workers, tmp_path)


def one_step(join, make, use, saved=lambda loader: {}):
    loader = make()
    job = join(progress={}, **saved(loader))
    held = use(loader)
    job.advance()
    return job.step, held


def keep_open(loader):
    return next(batches := iter(loader)), batches


def run_through(loader):
    return list(batches := iter(loader)), batches


LOADERS = [lambda: Loader(ROWS, 2), lambda: DataLoader(ROWS, 2), stateful]


@pytest.mark.parametrize("make", LOADERS)
def test_a_loader_that_feeds_the_steps_must_be_in_the_state(tmp_path, make):
    with pytest.raises(UsageError, match=r"not in the State.*state\.exclude"):
        Attempt(tmp_path).run(one_step, make, keep_open)
    excluded = Attempt(tmp_path).run(one_step, make, keep_open, lambda it: {"exclude": [it]})
    assert excluded[0] == 1


@pytest.mark.parametrize("make", LOADERS)
@pytest.mark.parametrize("use", [run_through, lambda loader: list(itertools.islice(loader, 1))])
def test_a_loader_that_is_run_through_or_looked_at_may_stay_outside(tmp_path, make, use):
    assert Attempt(tmp_path).run(one_step, make, use)[0] == 1


def test_a_data_loader_whose_dataset_is_in_the_state_may_stay_outside(tmp_path):
    def make():
        return DataLoader(Buffered(), 2)

    assert Attempt(tmp_path).run(one_step, make, keep_open, lambda it: {"rows": it.dataset})[0] == 1

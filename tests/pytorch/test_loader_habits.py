"""Loops as people write them give with a Loader what they give with a DataLoader."""

import itertools
import queue
import threading
import types
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch import Loader
from tests.pytorch.ranks import run_ranks
from tests.pytorch.resumes import Attempt, calm_and_resumed


class Rows:
    """A dataset whose samples show the epoch that it was last given."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return 10 * self.epoch + index


class RowStream(IterableDataset):
    epoch, set_epoch = 0, Rows.set_epoch

    def __iter__(self):
        return iter(range(10 * self.epoch, 10 * self.epoch + 6))


def one_ahead(batches):
    batches = iter(batches)
    held = next(batches, None)
    for batch in batches:
        yield held
        held = batch
    if held is not None:
        yield held


def two_ahead(batches):
    held = deque()
    for batch in batches:
        held.append(batch)
        if len(held) > 2:
            yield held.popleft()
    yield from held


class Timm:
    """Like timm's PrefetchLoader, it yields its last batch even if there was none."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        first, held = True, None
        for batch in self.loader:
            if not first:
                yield held
            first, held = False, batch
        yield held


class Apex:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.preload()

    def preload(self):
        try:
            self.held = next(self.batches)
        except StopIteration:
            self.held = None

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self.held) is None:
            raise StopIteration
        self.preload()
        return batch


_prefetching = []


def end_prefetching_threads():
    """Ends the prefetching threads, which would otherwise seem to feed the next run's steps."""
    while _prefetching:
        thread, channel, stop = _prefetching.pop()
        stop.set()
        with channel.mutex:
            channel.queue.clear()
            channel.not_full.notify()
        thread.join()


def in_a_thread(batches):
    channel, stop = queue.Queue(3), threading.Event()

    def fill():
        for batch in batches:
            channel.put(batch)
            if stop.is_set():
                return
        channel.put(None)

    _prefetching.append((thread := threading.Thread(target=fill, daemon=True), channel, stop))
    thread.start()
    while (batch := channel.get()) is not None:
        yield batch


def pairs(batches):
    batches = iter(batches)
    while pair := list(itertools.islice(batches, 2)):
        yield torch.cat(pair)


def bar(batches):
    return tqdm(batches, disable=True)


LOOPS = {
    "enumerate": enumerate,
    "enumerate from 1 around a progress bar": lambda loader: enumerate(bar(loader), 1),
    "a progress bar around enumerate": lambda loader: bar(enumerate(loader)),
    "enumerate of pairs": lambda loader: enumerate(pairs(loader)),
    "islice": lambda loader: enumerate(itertools.islice(loader, 4)),
    "islice of it all": lambda loader: enumerate(itertools.islice(loader, 6)),
    "a range first": lambda loader: zip(range(4), loader, strict=False),
    "a range around a progress bar": lambda loader: zip(range(4), bar(loader), strict=False),
    "one ahead": lambda loader: enumerate(one_ahead(loader)),
    "two ahead": lambda loader: enumerate(two_ahead(loader)),
    "one ahead of islice": lambda loader: one_ahead(enumerate(itertools.islice(loader, 4))),
    "apex": lambda loader: enumerate(Apex(loader)),
}


def epochs(join, wrap, dataset=Rows, cap=None, look=None, accumulate=1):
    """With `join` of None, this is the script in plain PyTorch."""
    data, trace = dataset(), []
    loader = (Loader if join else DataLoader)(data, 1)
    looked = [int(next(iter(loader)))] if look == "before join" else []
    job = join(data=loader, trace=trace) if join else types.SimpleNamespace(advance=int)
    if look == "after join":
        looked.append(int(next(iter(loader))))
    for epoch in range(loader.epoch if join else 0, 2):
        if not join:
            data.set_epoch(epoch)
        for index, batch in wrap(loader):
            trace.append((index, batch.tolist(), torch.rand(()).item() if join else 0))
            if look == "in the epoch" and index in (0, 2):
                next(iter(loader))
            if (index + 1) % accumulate == 0:
                job.advance()
            if index + 1 == cap:
                break
        trace.append(("end", epoch, 0))
        if look == "between epochs":
            with torch.no_grad():
                assert len(list(loader)) == 6
    end_prefetching_threads()
    return trace, looked


def require_as_plain(folder, *arguments):
    plain, looked = epochs(None, *arguments)
    steps = (len(plain) - 2) // (arguments[4] if len(arguments) > 4 else 1)
    at = {1, 2, steps // 2 - 1, steps // 2, steps // 2 + 1, steps} - {0}
    calm, resumed = calm_and_resumed(folder, epochs, *arguments, at=at)
    assert ([each[:2] for each in calm[0]], calm[1]) == ([each[:2] for each in plain], looked)
    assert resumed == dict.fromkeys(at, calm)


@pytest.fixture
def no_difference(caplog):
    yield
    assert [each.message for each in caplog.get_records("call") if "exact" in each.message] == []


@pytest.mark.usefixtures("no_difference")
class TestAsWithADataLoader:
    @pytest.mark.parametrize("loop", LOOPS)
    def test_counters_and_prefetchers(self, tmp_path, loop):
        require_as_plain(tmp_path, LOOPS[loop])

    @pytest.mark.parametrize("loop", ["islice of it all", "one ahead"])
    def test_over_a_stream(self, tmp_path, loop):
        require_as_plain(tmp_path, LOOPS[loop], RowStream)

    @pytest.mark.parametrize("loop", ["enumerate", "one ahead", "apex"])
    def test_a_break_after_four_batches(self, tmp_path, loop):
        require_as_plain(tmp_path, LOOPS[loop], Rows, 4)

    @pytest.mark.parametrize(
        "look", ["before join", "after join", "in the epoch", "between epochs"]
    )
    def test_a_look_at_the_batches(self, tmp_path, look):
        require_as_plain(tmp_path, enumerate, Rows, None, look)

    @pytest.mark.parametrize("loop", ["enumerate", "one ahead"])
    def test_two_batches_in_a_step(self, tmp_path, loop):
        require_as_plain(tmp_path, LOOPS[loop], Rows, None, None, 2)


def numbered_in_a_thread(loader):
    return enumerate(in_a_thread(loader))


def habits_that_fork(folder):
    require_as_plain(folder / "thread", numbered_in_a_thread)
    require_as_plain(folder / "capped", numbered_in_a_thread, RowStream, 4)
    require_as_plain(folder / "look", enumerate, RowStream, None, "after join")


def test_a_prefetching_thread_and_a_peek_at_a_stream_resume_exactly(tmp_path):
    run_ranks(1, habits_that_fork, tmp_path)


def endless(loader):
    while True:
        yield from loader


def steps_over(join, wrap, per_step=1, early=False):
    loader, trace = Loader(Rows(), 1), []
    batches = wrap(loader) if early else None
    job = join(data=loader, trace=trace)
    batches = batches or wrap(loader)
    for _ in job.steps(8):
        trace.append([int(next(batches)) for _ in range(per_step)])
    return trace


@pytest.mark.parametrize("per_step", [1, 2])
@pytest.mark.parametrize("wrap", [endless, lambda loader: one_ahead(endless(loader))])
def test_a_prefetcher_that_runs_across_epochs_resumes_exactly(tmp_path, wrap, per_step):
    at = (2, 3, 5, 6)
    calm, resumed = calm_and_resumed(tmp_path, steps_over, wrap, per_step, True, at=at)
    expected = [10 * epoch + index for epoch in range(3) for index in range(6)]
    assert list(itertools.chain(*calm)) == expected[: 8 * per_step]
    assert resumed == dict.fromkeys(at, calm)


def test_an_iterator_that_is_made_before_join_starts_at_the_loaded_position(tmp_path):
    def wrap(loader):
        return itertools.chain(iter(loader), endless(loader))

    calm, resumed = calm_and_resumed(tmp_path, steps_over, wrap, 1, True, at=[3])
    assert resumed[3] == calm == [[0], [1], [2], [3], [4], [5], [10], [11]]


def test_a_new_iterator_in_each_step_gives_new_batches(tmp_path):
    def wrap(loader):
        return (next(iter(loader)) for _ in itertools.count())

    calm, resumed = calm_and_resumed(tmp_path, steps_over, wrap, at=[1, 3])
    assert resumed[1] == resumed[3] == calm == [[10 * step] for step in range(8)]


def one_epoch_after_an_unused_iterator(join):
    loader, trace = Loader(Rows(), 1), []
    job = join(data=loader, trace=trace)
    unused = iter(loader)
    for batch in loader:
        trace.append(int(batch))
        job.advance()
    del unused
    return trace


def renewed_by_count(join):
    loader, trace = Loader(Rows(), 1), []
    job = join(data=loader, trace=trace)
    batches = iter(loader)
    next(iter(loader))
    for step in job.steps(8):
        if step == len(loader):
            batches = iter(loader)
        trace.append(int(next(batches)))
    return trace


@pytest.mark.parametrize(
    ("script", "expected"),
    [(one_epoch_after_an_unused_iterator, [*range(6)]), (renewed_by_count, [*range(6), 10, 11])],
)
def test_an_iterator_that_a_resumed_script_never_asks_keeps_the_position(
    tmp_path, script, expected
):
    calm, resumed = calm_and_resumed(tmp_path, script, at=(5, 6))
    assert resumed[5] == resumed[6] == calm == expected


def test_without_a_job_a_capped_pass_is_an_epoch_and_one_batch_is_a_peek(monkeypatch):
    monkeypatch.setattr(current_job, "step", lambda: None)
    loader = Loader(Rows(), 1)
    assert int(next(iter(loader))) == 0
    first = [int(batch) for batch in itertools.islice(loader, 2)]
    second = [int(batch) for batch in itertools.islice(loader, 2)]
    assert (first, second) == ([0, 1], [10, 11])


class PassesOn:
    def __init__(self, loader):
        self.batches = iter(loader)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.batches)


def test_a_wrapper_that_holds_nothing_back_is_no_prefetcher(tmp_path):
    require_as_plain(tmp_path, lambda loader: enumerate(PassesOn(loader)), Rows, 4)


def bare_epochs(join, wrap):
    loader, trace = Loader(Rows(), 1), []
    job = join(data=loader, trace=trace)
    for _ in range(loader.epoch, 2):
        for batch in wrap(loader):
            trace.append(int(batch))
            job.advance()
    return trace


def test_a_prefetcher_that_needs_a_batch_is_exact_if_no_code_follows_its_loop(tmp_path):
    calm, resumed = calm_and_resumed(tmp_path, bare_epochs, Timm, at=(1, 5, 6, 7))
    assert calm == [*range(6), *range(10, 16)]
    assert resumed == dict.fromkeys((1, 5, 6, 7), calm)


def with_a_future(loader):
    batches = endless(loader)
    with ThreadPoolExecutor(1) as pool:
        while True:
            yield pool.submit(next, batches).result()


def whole_pass_first(join):
    loader = Loader(Rows(), 1)
    job = join(data=loader)
    assert sum(int(batch) for batch in loader) == 15
    for _ in loader:
        job.advance()


def scheduler_first(join):
    optimizer = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)])
    scheduler, loader = torch.optim.lr_scheduler.StepLR(optimizer, 1), Loader(Rows(), 1)
    optimizer.step()
    job = join(data=loader, weight=weight, optimizer=optimizer, scheduler=scheduler)
    scheduler.step()
    for _ in loader:
        job.advance()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((steps_over, itertools.cycle), "itertools.cycle .* yield from loader"),
        ((steps_over, Apex, 1, True), "drew batches before laststep.join"),
        ((epochs, lambda loader: enumerate(Timm(loader))), "fails if the Loader gives no batch"),
        ((whole_pass_first,), "reads the whole Loader .* before join"),
        ((scheduler_first,), "steps its StepLR before the loop"),
    ],
)
def test_what_a_resume_would_get_wrong_is_refused_in_the_first_step(tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        Attempt(tmp_path, saves=[1]).run(*arguments)
    assert not (tmp_path / "1").exists()


def refused_threads(folder):
    with pytest.raises(UsageError, match=r"other means than a queue\.Queue"):
        Attempt(folder).run(steps_over, with_a_future)

    def started(loader):
        next(batches := in_a_thread(loader))
        return batches

    with pytest.raises(UsageError, match=r"drew batches before laststep\.join"):
        Attempt(folder).run(steps_over, started, 1, True)


def test_a_thread_that_starts_before_join_or_hands_batches_over_unseen_is_refused(tmp_path):
    run_ranks(1, refused_threads, tmp_path)


def counted_by_hand(join):
    loader = Loader(Rows(), 1)
    job = join(data=loader)
    for _ in range(loader.epoch, 3):
        batches = iter(loader)
        for _ in range(3):
            next(batches)
            job.advance()


def test_a_cap_in_a_local_variable_is_reported(tmp_path, caplog):
    calm_and_resumed(tmp_path, counted_by_hand, at=[1])
    assert "resumed had 4 batches, and the script ends others after 3" in caplog.text


def seeded_epochs(join, draws):
    loader, trace = Loader(Rows(), 1), []
    job = join(data=loader, trace=trace)
    for epoch in range(loader.epoch, 2):
        torch.manual_seed(epoch)
        torch.rand(draws)
        for _ in loader:
            trace.append(torch.rand(()).item())
            job.advance()
    return trace


@pytest.mark.parametrize("draws", [0, 1])
def test_the_top_of_an_epoch_does_not_shift_the_draws_of_its_steps(tmp_path, caplog, draws):
    calm, resumed = calm_and_resumed(tmp_path, seeded_epochs, draws, at=[2])
    assert resumed[2] == calm
    assert ("used torch's random generator again" in caplog.text) == bool(draws)

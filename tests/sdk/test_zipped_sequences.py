"""A list or a range that is zipped with `job.steps()` goes on at the resumed step."""

import itertools

import pytest

from laststep import UsageError
from laststep._loop.sequences import Sequences
from laststep._resume_check import findings
from laststep.checkpoint import Checkpoint
from tests.sdk.loop_exits import Bar
from tests.sidecar.rig import interrupted

DATA = list(range(10, 20))


class Rows:
    def __init__(self):
        self.read = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.read.append(index)
        return DATA[index]


class Progress(Bar):
    def __len__(self):
        return len(self.iterable)


FORMS = {
    "list": lambda step: DATA,
    "range": lambda step: range(40, 10, -3),
    "dict": lambda step: dict.fromkeys(DATA).items(),
    "dataset": lambda step: Rows(),
    "enumerate of zip": lambda step: enumerate(zip(DATA, "abcdefghij", strict=True)),
    "map": lambda step: map(str, reversed(DATA)),
    "cycle": lambda step: itertools.cycle(DATA[:3]),
    "count": lambda step: itertools.count(0, 2),
    "expression": lambda step: (DATA[at : at + 2] for at in range(10)),
    "progress bar": lambda step: Progress(DATA),
    "cut by the script": lambda step: DATA[step:],
    "a range from the step": lambda step: range(step, 99),
    "a longer range at each start": lambda step: range(10 + step),
    "islice from the step": lambda step: itertools.islice(DATA, step, None),
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an attempt's loop at a step, from the record of the attempt before it."""
    monkeypatch.setattr(findings, "noted", findings.Findings())

    def attempt(step, iterable):
        sequences, iterator = Sequences(), iter(iterable)
        checkpoint = Checkpoint(tmp_path, str(tmp_path), step, "manual")
        if step:
            sequences.load(checkpoint)
        sequences.move_to(step, [iterator])
        sequences.save(checkpoint)
        return iterator

    return attempt


@pytest.mark.parametrize("form", FORMS)
def test_each_resume_gets_the_item_of_its_step(start, form):
    build = FORMS[form]
    expected = list(itertools.islice(build(0), 8))
    assert [next(start(step, build(step))) for step in (0, 2, 7)] == [
        expected[n] for n in (0, 2, 7)
    ]
    assert findings.noted.differences == ()


def test_the_skipped_samples_of_a_dataset_are_not_read(start):
    start(0, Rows())
    next(start(7, rows := Rows()))
    assert rows.read == [7]


@pytest.mark.parametrize(("step", "data"), [(2, DATA * 2), (11, DATA)], ids=["edited", "used up"])
def test_a_position_that_cannot_be_known_is_reported(start, step, data):
    start(0, DATA)
    assert next(start(step, data)) == DATA[0]
    assert [(each.item, each.step) for each in findings.noted.differences] == [("zip", step)]


def test_an_iterable_with_a_length_needs_indices_or_a_state(start):
    class Batches:
        __len__ = Rows.__len__

        def __iter__(self):
            yield from DATA

    with pytest.raises(UsageError, match=r"the Batches that is zipped .* state_dict"):
        start(0, Batches())
    Batches.load_state_dict = None
    assert next(start(3, Batches())) == DATA[0]


def test_a_preempted_job_goes_on_in_its_list(rig):
    loop = (
        "for n, (_, item) in enumerate(zip(job.steps(9), [1, 10, 100]), 1): state.value += n * item"
    )
    (rank,) = rig.start(workers=1)
    rig.notice()
    assert rig.decision().step == 1
    assert interrupted([rank.begin(loop, mode="exec")])
    assert rig.restart() == [1]
    rig.ranks[0].run(loop)
    assert rig.all("(job.step, state.value)") == [[3, 321]]

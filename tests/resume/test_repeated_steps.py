"""What counts as a difference between a step and its repeat, and what must raise no alarm."""

import concurrent.futures
import copy
import pickle
import random

import numpy
import pytest
import torch
from torch.optim import lr_scheduler

from laststep._adapters.base import Adapter
from laststep._resume_check import digests, findings
from laststep._resume_check.recorder import FREE_RECORDS, ResumeCheck, saw_batch
from laststep_common.protocol.messages import MAX_RECORDED_STEPS, RankOrders, Save, recording_ranks
from tests.resume.attempts import SAVED_AT, Recorder, attempt, differences, items


@pytest.fixture(autouse=True)
def _nothing_is_compiled():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def batch(index):
    return {"tokens": torch.arange(6).reshape(2, 3) + index, "path": f"/pod-{random.Random()}"}


def twice(first, again):
    return differences(attempt(first, resumed=False), attempt(again, resumed=True))


def test_the_first_steps_after_a_checkpoint_are_recorded_and_then_ever_fewer():
    series = attempt(lambda step: None, resumed=False, steps=70_000)

    offsets = [record.step - SAVED_AT + 1 for record in series.steps]
    assert offsets[:7] == [1, 2, 3, 4, 8, 16, 32]
    assert len(offsets) == MAX_RECORDED_STEPS


def test_a_job_that_saves_at_every_step_records_one_step_in_four():
    member, recorded = Recorder(0), set()
    member.rank.apply_orders(RankOrders(gate="open", directory="checkpoints"))
    check = ResumeCheck(None, member)
    check.joined(None)
    for count in range(1, 1001):
        check.stepped(count)
        check.saved(Save(count, count, "periodic", end="total" if count == 1000 else None))
        recorded |= {record.step for series in member.series for record in series.steps}

    assert recorded >= set(range(1, FREE_RECORDS))
    assert len(recorded) <= FREE_RECORDS + 1000 / 4 + 16


@pytest.mark.parametrize(
    ("world_size", "ranks"),
    [(1, [0]), (3, [0, 1, 2]), (8, list(range(8))), (64, [0, 9, 18, 27, 36, 45, 54, 63])],
)
def test_at_most_eight_ranks_record_among_them_the_first_and_the_last(world_size, ranks):
    assert recording_ranks(world_size) == ranks


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        pytest.param(lambda step: step, {}, id="the same"),
        pytest.param(lambda step: step - SAVED_AT, {"batch": 10}, id="from the beginning"),
        pytest.param(lambda step: step + 1, {"batch": 10}, id="one is skipped"),
        pytest.param(lambda step: step + (step > 14), {"batch": 17}, id="later"),
    ],
)
def test_another_batch_is_a_difference(index, expected):
    found = twice(lambda s: saw_batch(batch(s)), lambda s: saw_batch(batch(index(s))))

    assert found == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_prefetcher_that_runs_ahead_by_a_varying_number_raises_no_alarm(seed):
    def prefetching(fetched, chance):
        def step(number):
            nonlocal fetched
            wanted = number + 1 + chance.randrange(4)
            for index in range(fetched, wanted):
                saw_batch(batch(index))
            fetched = max(fetched, wanted)

        return step

    chance = random.Random(seed)
    assert twice(prefetching(0, chance), prefetching(SAVED_AT, chance)) == {}


def test_a_prefetcher_on_another_thread_raises_no_alarm():
    def fetch(index):
        numpy.random.rand()
        saw_batch(batch(index))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = twice(
            lambda s: pool.submit(fetch, s + 3).result(), lambda s: pool.submit(fetch, s).result()
        )

    assert found == {}


@pytest.mark.parametrize(("first", "again"), [({10}, set()), ({11}, {12}), ({10, 13}, {10, 17})])
def test_a_validation_that_runs_by_the_clock_raises_no_alarm(first, again):
    model = torch.nn.Embedding(2000, 2)
    torch.optim.SGD(model.parameters())

    def validating_at(steps):
        def step(number):
            if number == SAVED_AT:
                torch.manual_seed(0)  # as a resume restores it
            if number in steps:
                other = batch(1000 + int(torch.randint(900, ())))
                saw_batch(other)
                with torch.no_grad():
                    model(other["tokens"])
            saw_batch(batch(number))
            model(batch(number)["tokens"])

        return step

    assert twice(validating_at(first), validating_at(again)) == {}


@pytest.mark.parametrize(
    ("name", "seed", "draw"),
    [
        ("random", random.seed, random.random),
        ("numpy", numpy.random.seed, numpy.random.rand),
        ("torch", torch.manual_seed, lambda: torch.rand(1)),
    ],
)
def test_a_generator_counts_only_if_the_steps_draw_from_it(name, seed, draw):
    def run(resumed, start, step):
        seed(start)
        for _ in range(SAVED_AT * resumed * (start == 0)):
            step(None)
        return attempt(step, resumed=resumed)

    def drawing(_):
        draw()

    first = run(False, 0, drawing)
    assert differences(first, run(True, 0, drawing)) == {}
    assert differences(first, run(True, 1, drawing)) == {f"{name} generator": 10}
    assert differences(run(False, 0, id), run(True, 1, id)) == {}


class Optimizing(Adapter):
    def __init__(self):
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)

    def optimizers(self):
        return [self.optimizer]


def with_rates(rate, resumed, adapter):
    state = Optimizing()
    state.optimizer.param_groups[0]["lr"] = rate(SAVED_AT - 1)

    def step(number):
        state.optimizer.param_groups[0]["lr"] = rate(number)
        state.optimizer.step()

    return attempt(step, resumed=resumed, state=state if adapter else None)


@pytest.mark.parametrize("adapter", [True, False], ids=["adapter", "own state"])
@pytest.mark.parametrize(
    "rate",
    [
        pytest.param(lambda step: 1 / (step + 1), id="decay"),
        pytest.param(lambda step: min((step + 1) / 5, 1), id="warm-up"),
        pytest.param(lambda step: 0.1 ** (step // 9), id="stairs"),
    ],
)
def test_a_schedule_that_starts_again_is_a_difference(rate, adapter):
    first = with_rates(rate, False, adapter)

    assert differences(first, with_rates(rate, True, adapter)) == {}
    restarted = with_rates(lambda step: rate(max(step - SAVED_AT, 0)), True, adapter)
    assert differences(first, restarted) == {"learning rate": 10}


@pytest.mark.parametrize("adapter", [True, False], ids=["adapter", "own state"])
@pytest.mark.parametrize("flat_from", [8, 9])
def test_a_plateau_that_rounding_moves_raises_no_alarm(flat_from, adapter):
    def run(resumed, flat_from):
        state = Optimizing()
        plateau = lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=1)

        def step(number):
            state.optimizer.step()
            plateau.step(1 / (min(number, flat_from) + 1))

        for number in range(SAVED_AT * resumed):
            step(number)
        return attempt(step, resumed=resumed, state=state if adapter else None)

    first, again = run(False, flat_from + 1), run(True, flat_from + 2)

    assert [each.rates for each in first.steps] != [each.rates for each in again.steps]
    assert differences(first, again) == {}


def test_steps_after_an_edit_are_compared_only_with_steps_after_the_same_edit():
    first = with_rates(lambda step: 0.1, False, adapter=True)
    findings.note_edit("optimizer", "lr is now 0.2")
    edited = with_rates(lambda step: 0.2, True, adapter=True)

    assert differences(first, edited) == {}
    wrong = with_rates(lambda step: 0.3, True, adapter=True)
    assert differences(edited, wrong) == {"learning rate": 10}


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(100, 2)
        torch.optim.SGD(self.parameters())

    def forward(self, tokens):
        return self.embedding(tokens).sum()


@pytest.mark.parametrize("keywords", [False, True])
def test_a_script_that_makes_its_own_batches_is_known_by_its_models_input(keywords):
    model, transform = Tagger(), torch.nn.Identity()

    def feeding(offset):
        def step(number):
            transform(torch.tensor(offset))
            tokens = batch(number + offset)["tokens"]
            model(tokens=tokens) if keywords else model(tokens)

        return step

    assert twice(feeding(0), feeding(0)) == {}
    assert twice(feeding(0), feeding(1)) == {"model input": 10}


@pytest.mark.parametrize("announced", [True, False], ids=["job.steps", "a loop over a Loader"])
def test_a_trial_of_the_model_before_the_loop_raises_no_alarm(announced):
    model = Tagger()

    def step(number):
        if not announced:
            saw_batch(batch(number))
        model(batch(number)["tokens"])

    def trial():
        model(batch(50)["tokens"])

    first, again = (
        attempt(step, resumed=each, after_join=trial, announced=announced) for each in (False, True)
    )

    assert "model input" in items(again)
    assert differences(first, again) == {}


def test_an_input_that_the_weights_produced_raises_no_alarm():
    generator, critic = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    torch.optim.SGD(critic.parameters())

    def step(number):
        with torch.no_grad():
            generator.bias += 1e-3  # so the two attempts' weights differ, as by rounding
            fake = generator(torch.ones(1))
        critic(fake)

    assert twice(step, step) == {}


def test_a_model_can_be_copied_and_pickled_during_a_recorded_step():
    model, pickles = Tagger(), set()

    def step(number):
        pickles.add(b"laststep" in pickle.dumps(copy.deepcopy(model)))
        model(batch(number)["tokens"])

    assert "model input" in items(attempt(step, resumed=True))
    assert pickles == {False}
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("when", ["before join", "after join"])
@pytest.mark.parametrize("what", ["module", "function"])
def test_a_compiled_model_is_compiled_once_and_whole(what, when):
    model, graphs, compiled = Tagger(), [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def compile_model():
        target = model if what == "module" else lambda tokens: model(tokens)
        compiled.append(torch.compile(target, backend=backend, fullgraph=True))

    if when == "before join":
        compile_model()
        compiled[0](batch(0)["tokens"])
    attempt(
        lambda number: compiled[0](batch(number)["tokens"]),
        resumed=True,
        after_join=compile_model if when == "after join" else None,
    )

    assert len(graphs) == 1


def test_a_batch_that_cannot_be_read_ends_the_check_and_not_the_job(caplog):
    class Lazy(dict):
        def __getitem__(self, key):
            raise OSError("the file is gone")

    series = attempt(lambda s: saw_batch(Lazy(a=1) if s == 12 else batch(s)), resumed=True)

    assert [record.step for record in series.steps] == [10, 11]
    assert "no longer checked" in caplog.text


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, torch.Tensor.bfloat16])
@pytest.mark.parametrize("shape", [(), (5,), (64, 3, 40, 40), (10_000, 2)])
def test_a_digest_follows_the_content_of_a_tensor_of_any_size(shape, convert):
    def digest(tensor):
        return digests.Digest(digests.content([convert(tensor)])).value

    tensor = torch.rand(shape)
    strided = tensor.transpose(0, -1).contiguous().transpose(0, -1)

    assert digest(tensor) == digest(strided) != digest(tensor + 1)


def test_every_sample_of_a_large_batch_counts_in_its_digest():
    images, found = torch.zeros(64, 3, 40, 40), set()
    for image in images:
        image += 1
        found.add(digests.Digest([images]).value)

    assert len(found) == len(images)

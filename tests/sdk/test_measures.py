"""Where a rank's time and energy go: on a clock of the test's, and then in real ranks."""

import math
import statistics

import pytest

from laststep._telemetry.timing import TimeBreakdown
from laststep_common import nvml
from laststep_common.protocol import codec
from laststep_common.protocol import messages as protocol
from laststep_common.protocol.merging import merge_measures
from laststep_common.protocol.messages import Measures, RankStatus, Timer
from laststep_sidecar.worker import validation
from laststep_sidecar.worker.step_rate import StepRate
from tests.sidecar.rig import until
from tests.support.nvml import build


def times(measures):
    return measures.restore_seconds, measures.stall_seconds, measures.training_seconds


def test_every_second_is_booked_once_and_only_when_its_step_has_ended():
    now, step = 100, 0
    sheet = TimeBreakdown(lambda: step, lambda: now)
    now, step = 105, 40  # at the gate
    assert times(sheet.read()) == (0, 0, 0)
    sheet.start()
    with sheet.pause("restore"):
        now += 4
    now += 3
    sheet.book_as_restore()
    now += 3
    assert times(sheet.read()) == (7, 0, 0)
    with sheet.pause("stall"):  # `job.best`, in the middle of a step
        now += 2
    now, step = now + 1, 41
    with sheet.pause("stall"):
        now += 20
        assert times(sheet.read()) == (7, 2, 4)
    now, step = now + 10, 50
    assert times(sheet.read()) == (7, 22, 14)
    now += 3600  # a hang
    assert times(sheet.read()) == (7, 22, 14)


def test_waiting_for_a_slower_ranks_restore_or_save_is_not_training():
    quick = Measures(1, 2, 97, {"eval": Timer(2, 1.0)}, {"GPU-a": 50, "GPU-b": 10})
    slow = Measures(5, 15, 80, {"eval": Timer(2, 8.0)}, {"GPU-a": 49, "GPU-c": 30})
    joules = {"GPU-a": 50, "GPU-b": 10, "GPU-c": 30}
    assert merge_measures([quick, slow]) == Measures(5, 15, 80, {"eval": Timer(2, 8.0)}, joules)
    assert merge_measures([merge_measures([quick]), merge_measures([]), slow]) == merge_measures(
        [quick, slow]
    )


def test_restores_saves_rounds_steps_and_sections_reach_the_store(rig):
    rig.start(workers=1)
    rig.all("loop(1)")
    rig.kill()
    (rank,) = rig.launch(workers=1)
    rank.run("""
import time
began, load = time.monotonic(), state.load
state.load = lambda checkpoint: (time.sleep(0.1), load(checkpoint))
state.next_saves.append(lambda checkpoint: time.sleep(0.2) or write(checkpoint))
join()
for _ in job.steps(4):
    with job.section("data"):
        time.sleep(0.1)
wall = time.monotonic() - began
""")
    until(lambda: rig.report(0).measures.stall_seconds >= 0.2)
    measures = rig.report(0).measures
    assert measures.restore_seconds >= 0.1
    assert measures.training_seconds >= measures.sections["data"].seconds >= 0.3
    assert sum(times(measures)) <= rank.do("wall")
    assert (measures.sections["data"].count, measures.joules, measures.work) == (3, {}, ())


@pytest.mark.parametrize("seconds", [0.01, 0.7, 1.5, 30])
def test_the_step_time_is_right_although_the_count_is_seen_only_once_a_second(seconds):
    pace, seen = StepRate(), []
    for now in range(600):
        pace.observe(int(now / seconds), now)
        seen.append(pace.step_seconds)
    assert statistics.mean(seen[300:]) == pytest.approx(seconds, rel=0.03)


def test_waiting_at_a_fence_is_a_stall(rig):
    first, _ = rig.start()
    rig.pods[1].fall_behind()
    rig.request("hint")
    until(lambda: rig.report(0).vote)
    stepping = first.begin("train(1)")
    until(lambda: rig.report(0).waiting)
    first.aside("__import__('time').sleep(0.3)")
    rig.pods[1].catch_up()
    stepping.result(30)
    until(lambda: rig.report(0).measures.stall_seconds >= 0.3)


def test_energy_counts_each_of_the_pods_gpus_once_up_to_the_ranks_exit(rig, tmp_path):
    library, counter = build(tmp_path), tmp_path / "counter"
    counter.write_text(str(2**40))
    environments = [
        {"COUNTER": str(counter), "NVIDIA_VISIBLE_DEVICES": "GPU-0,GPU-1"},
        {"COUNTER": str(counter), "NVIDIA_VISIBLE_DEVICES": "GPU-0,GPU-1"},
        {},  # the library is there, and the driver is not
    ]
    for rank, environment in zip(rig.launch(workers=1, ranks=3), environments, strict=True):
        rank.run(
            f"import laststep_common.nvml as nvml; nvml.LIBRARY = {str(library)!r}; "
            f"os.environ.update({environment})"
        )
    rig.all("join()")
    until(lambda: rig.report(0).measures.joules == {"GPU-0": 0})
    counter.write_text(str(2**40 + 1500))
    rig.all("__import__('atexit')._run_exitfuncs()")
    until(lambda: rig.report(0).measures.joules == {"GPU-0": 1.5})


@pytest.mark.parametrize(
    ("environment", "own"),
    [
        ({}, "abc"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, "abc"),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-b1,GPU-c1"}, "bc"),
        ({"NVIDIA_VISIBLE_DEVICES": "MIG-d1"}, ""),
        ({"CUDA_VISIBLE_DEVICES": "2, 0"}, "ac"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-b"}, "b"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ""),
    ],
)
def test_the_environment_selects_a_ranks_own_gpus(environment, own):
    seen = ["GPU-a1", "GPU-b1", "GPU-c1"]
    assert nvml.own_gpus(seen, environment) == [f"GPU-{letter}1" for letter in own]


@pytest.mark.parametrize(
    "measures",
    [
        Measures(stall_seconds=-1),
        Measures(training_seconds=math.nan),
        Measures(joules={"GPU-0": math.inf}),
        Measures(joules={f"GPU-{n}": 1 for n in range(protocol.MAX_GPUS + 1)}),
        Measures(sections={str(n): Timer() for n in range(protocol.MAX_SECTIONS + 1)}),
        Measures(sections={"x" * 64: Timer()}),
        Measures(sections={"eval": Timer(count=10**400)}),
        Measures(work=(protocol.Work(0, 1, 1, 1),) * 2),
    ],
)
def test_the_sidecar_refuses_measures_that_are_out_of_bounds(measures):
    with pytest.raises(ValueError, match="measures"):
        validation.parse(RankStatus, codec.encode(RankStatus(measures=measures)))

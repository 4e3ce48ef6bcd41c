"""Tests that the guarantees hold in simulation, and that the seeds cover all faults and phases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from laststep_sidecar.coordinator import frequency
from tests.simulation.faults import FAULTS
from tests.simulation.injector import FREQUENT_PHASES, PHASES, RESCUE_STAGES, STEP_POINTS
from tests.simulation.probe_faults import ALL_FAULTS
from tests.simulation.rescue_faults import EVERY_FAULT, SINGLE_LOSSES
from tests.simulation.rules.jobs import FREQUENT, LAGGING, PROBED, RESCUED
from tests.simulation.world import simulate

ROOT = Path(__file__).parents[2]
EDITS = ("suspension", "command", "resize", "template_change")
"""These faults often come to nothing, as when a job finishes first."""


@pytest.fixture(scope="module")
def results():
    """Runs seeds that draw from all faults, and more for the faults that those seldom reach."""
    drawn = [simulate(seed) for seed in range(68)]
    drawn += [simulate(seed, frequent=True) for seed in range(68, 72)]
    injected = {name for result in drawn for name, _ in result.faults}
    rare = [name for name in FAULTS if name in EDITS or name not in injected]
    return drawn + [simulate(seed, [name], storage="quick") for name in rare for seed in range(4)]


def test_the_guarantees_hold(results):
    """`python -m tests.simulation --seed S --trace` replays a seed that fails here."""
    assert {result.seed: str(result.violation) for result in results if result.violation} == {}


def test_a_protected_save_outlasts_a_newer_one_that_a_frozen_worker_never_finishes():
    """Replays a rare run, in which the coordinator once deleted that save from the storage."""
    faults = "notice eviction shutdown sigterm rank_kill launcher_kill node_kill suspension resize "
    faults += "template_change sidecar_kill changed_byte memory_shortage firewall store_wipe "
    faults += "store_restore zombie partition failed_save operator_kill"
    job = LAGGING | {"storage": "quick", "steps": 10, "save_seconds": 0.1}
    result = simulate(2072, faults.split(), **job, manual_saves=(1, 4), only_if_best=True)
    assert result.violation is None


def test_every_kind_of_fault_is_injected_and_every_phase_gets_one(results):
    injected = {key for result in results for key in result.faults}
    assert {name for name, _ in injected} == set(FAULTS)
    assert {phase for _, phase in injected} >= set(PHASES)


def test_the_seeds_reach_every_situation_that_the_checkers_examine(results):
    causes = ("Completed", "Preempted", "WorkerLost", "RankFailed", "StoreReset", "Suspended")
    causes += ("SpecChanged", "Resized", "Restarted")
    reasons = ("preemption", "suspend", "stop", "final", "manual", "periodic")
    assert {what for result in results for what in result.seen} >= {
        "notices that left enough time",
        "attempts that ended with every rank alive and every step saved",
        "protections",
        "handovers in memory",
        "resumes of a save that only the pods held",
        *(f"jobs whose last save was stored when {how}" for how in ("Suspended", "Succeeded")),
        *(f"saves in a {place} that a later attempt adopted" for place in ("volume", "bucket")),
        *(f"attempts ended as {cause}" for cause in causes),
        *(f"commits for {reason}" for reason in reasons),
    }


@pytest.mark.parametrize("storage", ["throttled", "off"])
@pytest.mark.parametrize("bucket", [False, True], ids=["volume", "bucket"])
def test_a_notice_loses_no_step_while_the_storage_lags(storage, bucket):
    for seed in range(20):
        result = simulate(seed, ["eviction"], **LAGGING | {"storage": storage, "bucket": bucket})
        assert result.violation is None
        if result.seen[f"notices that lost no step with the storage {storage}"]:
            return
    pytest.fail("no seed gave a notice while the storage was lagging")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "workers", "saves_alone"),
    [("node_kill", 2, True), ("zombie", 2, False), ("two_node_kill", 4, False)],
)
def test_the_guarantees_hold_for_a_fault_at_every_point_of_a_frequent_save(
    monkeypatch, fault, workers, saves_alone
):
    """The ranks save at every step, and often wait for a copy that takes longer than a step."""
    monkeypatch.setattr(frequency, "interval", lambda *_: 1)
    job = FREQUENT | {"saves_alone": saves_alone, "save_seconds": 0.5, "step_seconds": 0.4}
    job |= {"steps": 24, "workers": workers, "ranks_per_worker": 1}
    missing = {*FREQUENT_PHASES, "training", "resumes of a frequent save"}
    missing.add("steps at an interval of 1 with 2 at risk")
    for seed in range(60):
        result = simulate(seed, [fault], **job)
        assert result.violation is None
        if not (missing := missing - {phase for _, phase in result.faults} - result.seen.keys()):
            return
    pytest.fail(f"no seed has reached {missing}")


@pytest.mark.slow
def test_the_guarantees_hold_with_probes_and_spares():
    results = [simulate(seed, ALL_FAULTS, probes=True) for seed in range(30)]
    assert {result.seed: str(result.violation) for result in results if result.violation} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "situation"),
    [
        ("node_kill", "ranks that ran on a promoted spare"),
        ("network_cut", "nodes that came back after the job had gone on without them"),
        ("worker_freeze", "frozen workers that were found"),
        ("trainer_freeze", "frozen workers that were found"),
    ],
)
def test_a_spare_takes_the_place_of_a_silent_worker(fault, situation):
    for seed in range(40):
        result = simulate(seed, [fault], **PROBED | {"storage": "quick"})
        assert result.violation is None
        if result.seen[situation]:
            return
    pytest.fail(f"no seed has reached {situation}")


def faults_until(missing, faults, seeds, **job):
    """Simulates seeds until each of the phases and situations in `missing` has been reached."""
    for seed in range(seeds):
        result = simulate(seed, faults, **RESCUED | job)
        assert result.violation is None
        if not (missing := missing - {phase for _, phase in result.faults} - result.seen.keys()):
            return
    pytest.fail(f"no seed has reached {missing}")


def test_a_lost_node_costs_no_step_with_a_rescue():
    faults_until({"faults that lost no step: node_kill"}, ["node_kill"], seeds=4)


@pytest.mark.slow
@pytest.mark.parametrize("fault", SINGLE_LOSSES)
def test_each_kind_of_loss_is_rescued(fault):
    faults_until({f"faults that lost no step: {fault}"}, [fault], seeds=30)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["rank_kill", "zombie", "two_node_kill"])
def test_the_guarantees_hold_for_a_fault_at_every_point_of_a_step(fault):
    faults_until({*STEP_POINTS, "ranks that resumed a rescue"}, [fault], seeds=60, workers=4)


@pytest.mark.slow
def test_the_guarantees_hold_with_rescues():
    results = [simulate(seed, EVERY_FAULT, rescue=True) for seed in range(30)]
    assert {result.seed: str(result.violation) for result in results if result.violation} == {}
    assert {phase for result in results for _, phase in result.faults} >= set(RESCUE_STAGES)


@pytest.mark.parametrize("seed", range(10))
def test_a_job_without_faults_needs_one_attempt(seed):
    result = simulate(seed, faults=())
    assert result.violation is None
    ends = {what: n for what, n in result.seen.items() if what.startswith("attempts ended as")}
    assert ends == {"attempts ended as Completed": 1}


def test_a_seed_replays_in_another_process_whatever_ran_before(results):
    """The command calls `speed_up`, so this also shows that `speed_up` changes no result."""
    seeds = range(40, 43)
    traced = [simulate(seed, traced=True) for seed in seeds]
    assert [run.seconds for run in traced] == [results[seed].seconds for seed in seeds]
    command = [sys.executable, "-m", "tests.simulation", "--seed", "40", "--seeds", "3", "--trace"]
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    )
    assert printed.stdout.splitlines()[:-1] == [line for run in traced for line in run.trace]

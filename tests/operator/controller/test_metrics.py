import asyncio
import contextlib
import subprocess
import time
from dataclasses import replace

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from laststep_common.protocol.messages import REASONS, Measures, MemoryBudget, Timer
from laststep_operator.api.status import Straggler
from laststep_operator.api.status.totals import Totals
from laststep_operator.metrics import server
from laststep_operator.metrics.figures import JobFigures
from laststep_operator.metrics.page import Page
from laststep_operator.metrics.table import OF_JOBS
from laststep_operator.plan.objects import NO_WORKER, Notice
from laststep_store.schema import keys
from laststep_store.schema.records import Histogram, SaveMetrics
from tests.operator.controller.helpers import eventually, running
from tests.operator.plan.test_cost import SPOT, trained
from tests.operator.plan.test_frequent_saves import saving_frequently
from tests.operator.plan.test_protected_status import protect
from tests.operator.plan.test_spares import lose, with_ready_spares
from tests.operator.plan.world import KEY, World
from tests.support.etcd import free_ports

SAVES = "laststep_checkpoint_save_duration_seconds"


def figures(world, uid="job"):
    return JobFigures.gather(KEY, uid, world.spec, world.status, world.records, world.now)


async def scrape(port, encoding="identity"):
    """The page's encoding and the page, or None until the server listens."""
    url, headers = f"http://127.0.0.1:{port}/metrics", {"Accept-Encoding": encoding}
    with contextlib.suppress(aiohttp.ClientConnectorError):
        async with aiohttp.request("GET", url, headers=headers) as response:
            return response.headers.get("Content-Encoding", "identity"), await response.read()


def samples(*jobs, page=None):
    """By name and the values of the metric's own labels, of the job `gpt`."""
    text = b"".join((page or Page()).render(jobs)).decode()
    return {
        (sample.name, *list(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if (sample.labels.pop("namespace"), sample.labels.pop("training_job")) == ("team", "gpt")
    }


@pytest.fixture
def eventful():
    """In its second attempt, with something to say for every metric."""
    world = World(handoverTimeout="0s").start()
    world.notify(1, Notice("taint spot", lead_seconds=120, kind="taint"))
    world.now += 5
    world.interrupt(11)
    world.start(step=20)
    saves = {"preemption": Histogram().observe(0.2).observe(0.25).observe(700)}
    world.put(
        keys.SAVE_METRICS,
        SaveMetrics(
            saves, failed_saves=2, last_save_seconds=4, last_stall_seconds=1, last_protect_seconds=2
        ),
    )
    world.save(20, not_finite="rank 0: model.weight")
    world.report(
        0,
        {"memory": MemoryBudget(limit=8000, budget=3000)},
        step_seconds=1.5,
        metrics={'a "loss"\\\n}': 0.25},
        train_state={"consumed_train_samples": 640, "floating_point_operations_so_far": 1e18},
        measures=Measures(sections={"evaluation": Timer(2, 7.0)}, joules={"gpu": 90.0}),
    )
    world.settle()
    world.settle(40)
    straggler = Straggler(rank=3, worker=1, node="n1", slower_percent=30)
    world.status = world.status.model_copy(update={"straggler": straggler})
    return world


def test_figures_come_from_the_status_and_the_records(eventful):
    expected = {
        (f"{SAVES}_bucket", "0.1", "preemption"): 0,
        (f"{SAVES}_bucket", "0.25", "preemption"): 2,
        (f"{SAVES}_bucket", "+Inf", "preemption"): 3,
        (f"{SAVES}_count", "preemption"): 3,
        (f"{SAVES}_sum", "preemption"): 700.45,
        ("laststep_checkpoint_save_failures_total",): 2,
        ("laststep_checkpoint_last_commit_timestamp_seconds",): eventful.now - 40,
        ("laststep_checkpoint_unsaved_seconds",): 40,
        ("laststep_notices_total", "saved", "taint"): 1,
        ("laststep_notice_margin_seconds",): 115,
        ("laststep_notice_given_seconds",): 30,
        ("laststep_notice_needed_seconds",): 8,
        ("laststep_not_finite",): 1,
        ("laststep_checkpoint_last_finite_step",): 11,
        ("laststep_preemptions_total",): 1,
        ("laststep_phase", "Running"): 1,
        ("laststep_goodput_seconds", "training"): 40,
        ("laststep_goodput_seconds", "save_stall"): 5,
        ("laststep_reported", 'a "loss"\\\n}'): 0.25,
        ("laststep_train_floating_point_operations",): 1e18,
        ("laststep_section_duration_seconds_sum", "evaluation"): 7,
        ("laststep_straggler_slowdown_ratio", "n1", "3"): 0.3,
        ("laststep_energy_joules_total",): 90,
    }
    found = samples(figures(eventful))
    assert {name: found.get(name) for name in expected} == expected


def test_a_protected_checkpoint_is_shown_beside_the_durable_one(eventful):
    protect(eventful, 30)
    eventful.settle(5)
    expected = {
        "checkpoint_last_commit_step": 20,
        "checkpoint_last_protected_step": 30,
        "checkpoint_last_protected_timestamp_seconds": eventful.now - 5,
        "checkpoint_unsaved_seconds": 45,
        "checkpoint_unprotected_seconds": 5,
        "checkpoint_protect_duration_seconds": 2,
        "checkpoint_memory_budget_bytes": 3000,
        "checkpoint_memory_limit_bytes": 8000,
        "notice_needed_seconds": 6,
    }
    found = samples(figures(eventful))
    assert {name: found[f"laststep_{name}",] for name in expected} == expected


def test_frequent_saves_and_spares_are_shown():
    found = samples(figures(saving_frequently()))
    assert found["laststep_checkpoint_at_risk_steps",] == 3
    assert found["laststep_checkpoint_frequent_interval_steps",] == 5

    world = with_ready_spares(spares=2)
    world.now += 100
    lose(world, 1)
    found = samples(figures(world.start(without=[NO_WORKER])))
    assert [found["laststep_spares", state] for state in ("wanted", "ready")] == [2, 1]
    assert found["laststep_spare_promotions_total",] == 1
    assert found["laststep_spare_seconds_total",] == 202
    assert found["laststep_checkpoint_frequent_interval_steps",] == 0


def test_the_counter_of_lost_steps_leaves_out_those_that_may_be_recovered(eventful):
    totals = Totals(steps_lost=30, steps_unconfirmed=20)
    eventful.status = eventful.status.model_copy(update={"totals": totals})
    assert samples(figures(eventful))["laststep_lost_steps_total",] == 10


def test_promtool_finds_no_fault_with_any_metric(eventful):
    waiting = World()
    waiting.settle()
    others = {"a": waiting, "b": trained(), "c": trained(replace(SPOT, price=None))}
    jobs = [replace(figures(world), key=keys.JobKey("a", name)) for name, world in others.items()]
    page = b"".join(Page().render([figures(eventful), *jobs]))
    families = text_string_to_metric_families(page.decode())
    assert sum(bool(family.samples) for family in families) == len(OF_JOBS)
    result = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


def test_a_waiting_job_has_three_series_and_its_counters_start_at_zero_with_its_pods():
    world = World()
    world.settle()
    world.settle(90)
    assert samples(figures(world)) == {
        ("laststep_phase", "Pending"): 1,
        ("laststep_goodput_seconds", "waiting"): 90,
        ("laststep_wait_seconds",): 90,
    }
    world.get_ready()
    world.status = world.plan().status
    found = samples(figures(world))
    assert world.status.attempts == 0
    assert [found[f"{SAVES}_count", reason] for reason in REASONS] == [0] * len(REASONS)
    counters = {metric.name for metric in OF_JOBS if metric.kind == "counter"}
    absent = counters - {name for (name, *_), value in found.items() if value == 0}
    assert absent == {"laststep_energy_joules_total"}


def test_save_metrics_that_are_unread_or_a_predecessors_are_absent_rather_than_zero(eventful):
    assert (f"{SAVES}_count", "preemption") not in samples(figures(eventful, uid="successor"))
    eventful.connected = False
    assert samples(figures(eventful))[f"{SAVES}_count", "preemption"] == 3
    eventful.store = {}
    assert (f"{SAVES}_count", "preemption") not in samples(figures(eventful))


def test_garbled_save_metrics_spoil_no_other_series(eventful):
    good = figures(eventful)
    bad = replace(good, key=keys.JobKey("team", "bad"))
    for counts in (1,), (10**400,) * 15:
        garbled = replace(
            bad, save_metrics=SaveMetrics({"final": Histogram(counts)}, failed_saves=10**400)
        )
        assert samples(garbled, good) == samples(good)


def test_a_page_follows_changes_and_forgets_a_job_that_is_gone(eventful):
    page = Page()
    before = samples(figures(eventful), page=page)
    eventful.put(keys.SAVE_METRICS, SaveMetrics({"final": Histogram().observe(1)}))
    eventful.settle(10)
    assert samples(figures(eventful), page=page) == samples(figures(eventful)) != before
    assert samples(page=page) == {}


@pytest.mark.parametrize("encoding", ["gzip", "identity"])
async def test_a_scrape_lets_the_loop_turn_between_jobs(eventful, monkeypatch, encoding):
    monkeypatch.setattr(server, "_SLICE_SECONDS", -1)
    jobs = [replace(figures(eventful), key=keys.JobKey("team", name)) for name in "ab"]
    order, [port] = [], free_ports(1)

    def gathered():
        for job in jobs:
            order.append(job.key.name)
            asyncio.get_running_loop().call_soon(order.append, "other work")
            yield job

    reading = server.OperatorState(True, True, gathered())
    async with running(server.serve("127.0.0.1", port, lambda: reading, list)):
        encoded, page = await eventually(lambda: scrape(port, encoding))

    assert order == ["a", "other work", "b", "other work"]
    assert encoded == encoding
    assert page.endswith(b"".join(Page().render(jobs)))


async def test_a_blocked_loop_shows_as_lag():
    [port] = free_ports(1)

    async def lag(part):
        if not (answer := await scrape(port)):
            return None
        families = text_string_to_metric_families(answer[1].decode())
        found = {sample.name: sample.value for each in families for sample in each.samples}
        return found[f"laststep_operator_loop_lag_seconds_{part}"]

    async def has_risen():
        return await lag("sum") >= before + 0.5

    reading = server.OperatorState(True, True, [])
    async with running(server.serve("127.0.0.1", port, lambda: reading, list)):
        await eventually(lambda: lag("count"))
        before = await lag("sum")
        time.sleep(server._LAG_TIMER_SECONDS + 0.5)
        await eventually(has_risen)

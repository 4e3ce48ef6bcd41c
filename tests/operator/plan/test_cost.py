"""Tests how a job's node time is counted and priced, from the Node to the report and metrics."""

import json
from dataclasses import replace

import pytest

from laststep_cli.report import page
from laststep_cli.report.costs import Prices, parse_prices
from laststep_cli.terminal import CommandError
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.api.status.cost import MAX_KINDS, Bill
from laststep_operator.controller.predicates import is_only_progress
from laststep_operator.kube import prices
from laststep_operator.kube.notice_sources import Rules
from laststep_operator.kube.views import node_view
from laststep_operator.metrics import table
from laststep_operator.metrics.figures import JobFigures
from laststep_operator.plan.objects import NodeKind
from tests.operator.plan.test_goodput import TAINT, launch, lose_a_worker, work
from tests.operator.plan.world import KEY, World

# A spot node costs 1 a second, and an on-demand node 3.
SPOT = NodeKind("big", "spot", 3600, 10_800)
ON_DEMAND = NodeKind("big", "on-demand", 10_800, 10_800)
UNPRICED = NodeKind("new", "spot")


class PricedWorld(World):
    """A world whose new nodes are of the kind `kind`, and have 8 GPUs and 64 CPUs."""

    kind, requests = SPOT, ()

    def bring_up(self, pod, **launcher):
        super().bring_up(pod, **launcher)
        if pod.node is None:
            self.change(self.pods[pod.uid], requests=self.requests)
            node = self.nodes[self.pods[pod.uid].node]
            resources = (("cpu", 64), ("gpu", 8))
            self.nodes[node.name] = replace(node, kind=self.kind, allocatable=resources)

    def set_kind(self, kind):
        self.nodes = {name: replace(node, kind=kind) for name, node in self.nodes.items()}
        self.settle()

    @property
    def bill(self):
        stored = TrainingJobStatus.model_validate_json(self.status.model_dump_json())
        return Bill.of(stored.cost.at(self.now))

    @property
    def spent(self):
        return {use: round(cost, 2) for use, cost in self.bill.by_use.items() if round(cost, 2)}


def trained(kind=SPOT, requests=(), **changes):
    """Returns a job of two workers that has waited 30 s, started in 20 s and trained for 100 s."""
    world = PricedWorld(**{"handoverTimeout": "0s"} | changes)
    world.kind, world.requests = kind, requests
    launch(world, wait=30, start=20).settle()
    work(world, 100, 100, training_seconds=100)
    world.settle()
    return world


def cost_metrics(world):
    job = JobFigures(KEY, world.status, world.now)
    return {metric.name.removeprefix("laststep_"): metric.read(job) for metric in table.COST}


def test_an_undisturbed_job_pays_from_its_pods_placement_until_its_end():
    world = trained()
    world.complete()
    world.settle(1000)
    assert world.spent == {"overhead": 40, "training": 200}
    assert (world.bill.total, world.bill.on_demand, world.bill.saved) == (240, 720, 480)
    assert not world.status.cost.incomplete


def test_a_lost_worker_wastes_the_wait_the_restart_and_the_repeated_steps():
    world = trained()
    world.save(60)
    work(world, 0, 100, training_seconds=100)
    lose_a_worker(world)
    world.kind = ON_DEMAND
    launch(world, wait=50, start=10, resume=60)
    work(world, 0, 60)
    world.settle()
    work(world, 70, 130, training_seconds=70)
    world.settle()
    # One spot node waits, and then a spot and an on-demand node cost 4 a second.
    wasted = 50 + 4 * (10 + 40)
    assert world.spent == {"overhead": 40, "training": 200 + 4 * 30, "preemptions": wasted}
    assert world.bill.on_demand == pytest.approx(6 * (20 + 130))


def test_the_restart_after_a_failure_would_cost_as_much_on_demand():
    world = trained()
    world.fail()
    world.start()
    assert world.spent.keys() == {"overhead", "training"}
    assert world.spent["overhead"] > 40
    assert world.bill.on_demand == pytest.approx(3 * world.bill.total)


def test_a_replacement_in_a_handover_is_paid_beside_the_worker_that_it_replaces():
    world = trained(handoverTimeout="5m")
    world.notify(1, TAINT)
    [replacement] = world.replacements
    world.bring_up(replacement)
    world.settle()
    world.now += 30
    assert world.spent == {"overhead": 40, "training": 260, "preemptions": 30}


def test_the_save_for_a_notice_is_charged_to_preemptions():
    world = trained()
    world.notify(1, TAINT)
    world.now += 5
    world.interrupt(100)
    assert world.spent == {"overhead": 40, "training": 200, "preemptions": 10}


def test_spares_are_paid_for_and_are_not_needed_on_demand():
    world = trained(spares=1)
    world.get_ready()
    world.settle()
    before = world.bill
    world.now += 100
    assert world.bill.by_use["spares"] - before.by_use["spares"] == pytest.approx(100)
    assert world.bill.on_demand - before.on_demand == pytest.approx(600)


@pytest.mark.parametrize(
    ("requests", "share"),
    [((("cpu", 4), ("gpu", 2)), 0.25), ((("cpu", 32), ("gpu", 1)), 0.5), ((("fpga", 1),), 1)],
)
def test_a_pod_pays_for_its_largest_share_of_any_resource(requests, share):
    assert trained(requests=requests).bill.total == pytest.approx(240 * share)


def test_pods_without_requests_pay_once_for_the_node_that_they_share():
    world = trained()
    world.change(world.pod(1), node=world.pod(0).node)
    world.settle()
    world.now += 10
    assert world.bill.total == pytest.approx(250)


def test_a_suspended_job_stops_paying_when_its_pods_are_gone():
    world = trained()
    world.spec = world.spec.model_copy(update={"suspend": True})
    world.interrupt(100, "suspend")
    world.settle()
    world.get_ready()
    world.settle(5)
    world.settle(86_400)
    assert (world.status.phase, world.bill.total) == ("Suspended", pytest.approx(250))


def test_time_alone_writes_nothing_and_a_change_of_nodes_waits_like_progress():
    world = trained()
    stored = world.status
    world.settle(3)
    assert world.status == stored
    world.set_kind(ON_DEMAND)
    assert world.status != stored
    assert is_only_progress(stored, world.status)


def test_a_changed_price_counts_from_then_on_and_a_first_price_for_the_past_too():
    world = trained(replace(SPOT, price=None, on_demand_price=None))
    assert world.bill == Bill(None, None)
    world.set_kind(SPOT)
    assert (world.bill.total, world.bill.on_demand) == (240, 720)
    world.set_kind(replace(SPOT, price=7200))
    world.now += 10
    assert world.bill.total == pytest.approx(280)


def test_the_status_grows_neither_with_the_workers_nor_with_the_kinds_of_node():
    world = PricedWorld(workers=40).start()
    assert [each.held for each in world.status.cost.nodes] == [{"workers": 40}]
    world.nodes = {
        name: replace(node, kind=replace(SPOT, type=name)) for name, node in world.nodes.items()
    }
    world.settle()
    assert len(world.status.cost.nodes) == MAX_KINDS + 1
    assert sum(each.held.get("workers", 0) for each in world.status.cost.nodes) == 40
    assert world.bill.total is None


def test_a_job_that_ran_before_the_counting_began_says_so():
    world = trained()
    assert "before its cost was counted" not in page.render("gpt", world.status, world.now)
    world.status = world.status.model_copy(update={"cost": None})
    world.settle()
    assert "before its cost was counted" in page.render("gpt", world.status, world.now)


def test_the_report_and_the_metrics_show_the_same_sums():
    world = trained()
    text = page.render("gpt", world.status, world.now)
    for name, amount in ("Cost", "240.00"), ("On demand", "720.00"), ("Saved", "480.00 (67%)"):
        assert f"<dt>{name}</dt><dd>{amount}</dd>" in text
    assert cost_metrics(world) == {
        "cost": {("training",): 200, ("overhead",): 40, ("preemptions",): 0, ("spares",): 0},
        "cost_on_demand": 720,
        "unpriced_node_seconds": {},
    }


def test_one_node_without_a_price_makes_the_sums_unknown_until_the_command_line_gives_it():
    world = trained()
    world.change_node(1, kind=UNPRICED)
    world.settle()
    world.now += 10
    assert cost_metrics(world) == {
        "cost": None,
        "cost_on_demand": None,
        "unpriced_node_seconds": {("new", "spot"): 10},
    }
    text = page.render("gpt", world.status, world.now)
    for name in "Cost", "On demand", "Saved", "Wasted by preemptions":
        assert f"<dt>{name}</dt><dd>unknown</dd>" in text
    text = page.render("gpt", world.status, world.now, Prices({"new": 7200, "big": 1800}))
    assert "<dt>Cost</dt><dd>145.00</dd>" in text
    assert "<dt>On demand</dt><dd>unknown</dd>" in text


@pytest.mark.parametrize("value", ["big", "=1", "big=", "big=$2", "big=-1", "big=nan", "big=inf"])
def test_a_bad_price_on_the_command_line_is_quoted(value):
    assert parse_prices("--spot-price", ["p5.48xlarge=21.5"]) == {"p5.48xlarge": 21.5}
    with pytest.raises(CommandError, match="--spot-price takes") as raised:
        parse_prices("--spot-price", [value])
    assert repr(value) in str(raised.value)


@pytest.mark.parametrize(
    ("labels", "provider", "kind"),
    [
        ({"size": "big", "karpenter.sh/capacity-type": "spot"}, "aws:", ("big", "spot", 1, 3)),
        ({"size": "big", "cloud.google.com/gke-spot": "true"}, "gce:", ("big", "spot", 1, 3)),
        ({"size": "big"}, "gce:", ("big", "on-demand", 3, 3)),
        ({"size": "big"}, "aws:", ("big", "unknown", None, 3)),
        ({}, "", ("unlabeled", "on-demand", None, None)),
    ],
)
def test_a_node_is_priced_by_its_labels(labels, provider, kind):
    values = {"nodeLabel": "size", "prices": {"big": {"spot": 1, "onDemand": 3}}}
    body = {
        "metadata": {"name": "a", "labels": labels},
        "spec": {"providerID": provider},
        "status": {"allocatable": {"cpu": "1500m", "memory": "1Ki", "hugepages-1Gi": "0"}},
    }
    node = node_view(body, Rules(), prices.PriceList.from_json(json.dumps(values)))
    assert node.kind == NodeKind(*kind)
    assert node.allocatable == (("cpu", 1500), ("memory", 1_024_000))


def test_a_pods_requests_are_those_that_the_scheduler_reserves():
    def asking(**requests):
        return {"resources": {"requests": requests}}

    spec = {
        "initContainers": [asking(cpu="500m") | {"restartPolicy": "Always"}, asking(cpu="4")],
        "containers": [asking(cpu="1", gpu="2"), asking(cpu="1", gpu="1"), {}],
        "overhead": {"cpu": "100m"},
    }
    assert prices.requests({"spec": spec}) == (("cpu", 4600), ("gpu", 3000))
    assert prices.requests({"spec": spec | asking(cpu="8")}) == (("cpu", 8100), ("gpu", 3000))

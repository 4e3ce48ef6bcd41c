import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from laststep_operator.kube.prices import Price, PriceList
from laststep_operator.metrics.table import OF_JOBS, OF_THE_OPERATOR
from monitoring.files import DASHBOARDS, generated
from tests.chart.helm import CHART, ROOT, helm, render
from tests.monitoring.queries import COST_FIGURES, dashboard_queries

CASES = Path(__file__).with_name("alerts.yaml")
[GROUP] = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
ALERTS = [rule["alert"] for rule in GROUP["rules"]]


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def operator_annotations(objects):
    return objects["Deployment", "laststep-operator"]["spec"]["template"]["metadata"].get(
        "annotations"
    )


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert stale == [], "run: python -m monitoring"


def test_the_alerts_fire_when_they_should_and_a_routine_preemption_pages_nobody():
    promtool("test", "rules", CASES)


def test_every_alert_has_a_case_in_which_it_fires_and_a_runbook_entry():
    cases = yaml.safe_load(CASES.read_text())["tests"]
    checks = (check for case in cases for check in case.get("alert_rule_test", ()))
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == set(ALERTS)
    runbook = (ROOT / "docs/how-to/cluster/respond-to-alerts.md").read_text()
    assert re.findall(r"^## (Laststep\w+)", runbook, re.M) == ALERTS


def test_queries_name_only_metrics_that_exist():
    suffixes = {"histogram": ("_bucket", "_count", "_sum"), "summary": ("_count", "_sum")}
    known = {
        metric.name + suffix
        for metric in (*OF_JOBS, *OF_THE_OPERATOR)
        for suffix in suffixes.get(metric.kind, ("",))
    }
    queries = [*dashboard_queries("ml", "gpt").values(), *(rule["expr"] for rule in GROUP["rules"])]
    assert set(re.findall(r"laststep_\w+", " ".join(queries))) - known == set()


def test_the_fleets_saving_leaves_out_jobs_that_lack_a_price(tmp_path):
    def rising(metric, job, per_minute, use=""):
        labels = f'namespace="ml", training_job="{job}", use="{use}"'
        return {"series": f"laststep_{metric}{{{labels}}}", "values": f"0+{per_minute}x60"}

    series = [
        rising("cost", "both", 4, "training"),
        rising("cost", "both", 1, "preemptions"),
        rising("cost", "both", 3, "spares"),
        rising("cost_on_demand", "both", 16),
        rising("cost", "only-spot", 2, "training"),
        rising("cost_on_demand", "only-on-demand", 4),
    ]
    queries = dashboard_queries("ml", "")
    checks = [
        {
            "expr": f"round({queries[f'fleet: {title}: {title}']}, 0.25)",
            "eval_time": "60m",
            "exp_samples": [{"labels": "{}", "value": value}],
        }
        for title, value in zip(COST_FIGURES, (300, 600, 240, 0.5, 30, 90), strict=True)
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "cost.yaml").write_text(json.dumps({"tests": [case]}))
    promtool("test", "rules", tmp_path / "cost.yaml")


def test_the_charts_prices_reach_the_operator_and_a_misspelt_one_is_refused():
    objects = render({"cost": {"prices": {"p5.48xlarge": {"spot": 21.5, "onDemand": 55}}}})
    [operator] = objects["Deployment", "laststep-operator"]["spec"]["template"]["spec"][
        "containers"
    ]
    [text] = (each["value"] for each in operator["env"] if each["name"] == "LASTSTEP_COST")
    prices = {"p5.48xlarge": Price(spot=21.5, on_demand=55)}
    assert PriceList.from_json(text) == PriceList(prices=prices)
    misspelt = {"cost": {"prices": {"big": {"ondemand": 55}}}}
    assert "ondemand" in helm("template", CHART, values=misspelt, check=False).stderr


@pytest.mark.parametrize("name", ["fleet", "job"])
def test_panels_fill_their_rows_and_do_not_overlap(name):
    panels = json.loads((DASHBOARDS / f"{name}.json").read_text())["panels"]
    cells = [
        (place["x"] + across, place["y"] + down)
        for place in (panel["gridPos"] for panel in panels)
        for across in range(place["w"])
        for down in range(place["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_by_default_there_are_only_annotations_and_ones_own_win():
    objects = render({"operator": {"podAnnotations": {"prometheus.io/scrape": "false"}}})
    assert not {"PodMonitor", "PrometheusRule"} & {kind for kind, _ in objects}
    assert operator_annotations(objects) == {
        "prometheus.io/scrape": "false",
        "prometheus.io/port": "8080",
    }
    assert operator_annotations(render())["prometheus.io/scrape"] == "true"


def test_the_chart_hands_everything_to_a_prometheus_operator_and_grafana(tmp_path):
    alerts = {
        "disabled": ALERTS[:1],
        "ruleLabels": {"team": "ml"},
        "runbookUrl": "https://a.test/r",
    }
    objects = render(
        {
            "monitoring": {
                "labels": {"release": "stack"},
                "podMonitor": {"enabled": True},
                "alerts": {"enabled": True, **alerts},
                "dashboards": {"enabled": True, "namespace": "grafana"},
            }
        }
    )
    assert operator_annotations(objects) is None, "it would be scraped twice"
    monitor, rule = (
        objects["PodMonitor", "laststep-operator"],
        objects["PrometheusRule", "laststep"],
    )
    pod = objects["Deployment", "laststep-operator"]["spec"]["template"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    assert [each["metadata"]["labels"]["release"] for each in (monitor, rule)] == ["stack"] * 2

    assert rule["spec"]["groups"][0]["rules"] == [
        {
            **given,
            "labels": given["labels"] | {"team": "ml"},
            "annotations": given["annotations"]
            | {"runbook_url": f"https://a.test/r#{given['alert'].lower()}"},
        }
        for given in GROUP["rules"][1:]
    ]
    (tmp_path / "rules.yaml").write_text(json.dumps(rule["spec"]))
    promtool("check", "rules", tmp_path / "rules.yaml")

    dashboards = objects["ConfigMap", "laststep-dashboards"]
    assert dashboards["metadata"]["namespace"] == "grafana"
    assert dashboards["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert {name: json.loads(text) for name, text in dashboards["data"].items()} == {
        f"laststep-{path.name}": json.loads(path.read_text()) for path in DASHBOARDS.iterdir()
    }


def test_disabling_an_alert_that_does_not_exist_is_refused():
    values = {"monitoring": {"alerts": {"enabled": True, "disabled": ["LaststepHung"]}}}
    result = helm("template", CHART, values=values, check=False)
    assert 'there is no alert "LaststepHung"' in result.stderr

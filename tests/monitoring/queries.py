"""Expands the dashboards' queries as Grafana would before it sends them."""

import json
from string import Template

from monitoring.files import DASHBOARDS

COST_FIGURES = (
    "Cost",
    "Cost on demand",
    "Saved by spot",
    "Share saved",
    "Wasted by preemptions",
    "Wasted by spares",
)


def dashboard_queries(namespace, training_job):
    """Returns each query for the given job, by its dashboard, panel and legend."""
    variables = {"namespace": namespace, "training_job": training_job}
    variables |= {"__rate_interval": "30m", "__range": "30m"}
    return {
        f"{path.stem}: {panel['title']}: {target['legendFormat']}": Template(
            target["expr"]
        ).substitute(variables)
        for path in sorted(DASHBOARDS.glob("*.json"))
        for panel in json.loads(path.read_text())["panels"]
        for target in panel.get("targets", ())
    }

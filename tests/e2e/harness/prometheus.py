"""Runs a real Prometheus that scrapes one target with the chart's PodMonitor settings."""

import contextlib
import json
import re
import urllib.parse
import urllib.request

from tests.chart.helm import render
from tests.support import children
from tests.support.ports import free_ports


def _monitored():
    """Returns the chart's PodMonitor settings as fields of a Prometheus scrape config."""
    objects = render({"monitoring": {"podMonitor": {"enabled": True}}})
    [endpoint] = objects["PodMonitor", "laststep-operator"]["spec"]["podMetricsEndpoints"]
    relabelings = [
        {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in each.items()}
        for each in endpoint["metricRelabelings"]
    ]
    return {"honor_labels": endpoint["honorLabels"], "metric_relabel_configs": relabelings}


@contextlib.contextmanager
def prometheus(directory, url):
    """Scrapes `url`, and yields a function that runs PromQL and returns (labels, value) pairs."""
    labels = {"namespace": "laststep", "pod": "operator"}
    targets = [{"targets": [urllib.parse.urlsplit(url).netloc], "labels": labels}]
    scrape = {
        "job_name": "laststep",
        "scrape_interval": "1s",
        "static_configs": targets,
    } | _monitored()
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"]
    process = children.spawn(command, directory / "prometheus.log", cwd=directory)

    def query(expression):
        question = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
        try:
            with urllib.request.urlopen(question, timeout=30) as response:
                result = json.load(response)["data"]["result"]
        except OSError as error:
            raise AssertionError(children.tail(directory / "prometheus.log")) from error
        return [(series["metric"], float(series["value"][1])) for series in result]

    try:
        yield query
    finally:
        process.kill()
        process.wait()

"""Renders the jobs' series in Prometheus' text format, and reuses the text of unchanged ones."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from laststep_common.protocol.messages import Timer
from laststep_operator.metrics.figures import JobFigures
from laststep_operator.metrics.table import OF_JOBS, JobMetric, Series, Value
from laststep_store.schema.keys import JobKey
from laststep_store.schema.records import Histogram

# Not `job`, which Prometheus keeps for the scrape.
JOB_LABELS = ("namespace", "training_job")


@dataclass(frozen=True)
class _Family(Collector):
    """A Prometheus collector of exactly one metric family, which `generate_latest` can render."""

    family: core.Metric

    def collect(self) -> Iterable[core.Metric]:
        """Returns the one metric family."""
        return [self.family]


class Page:
    """Renders the jobs' part of /metrics, and caches each job's text from the previous scrape."""

    def __init__(self) -> None:
        self._rendered: dict[str, dict[JobKey, tuple[object, bytes]]] = {}

    def render(self, jobs: Sequence[JobFigures]) -> Iterator[bytes]:
        """Yields all the jobs' series as text, in pieces too small to block the event loop."""
        begun = [job for job in jobs if job.begun]
        job_sets = {
            "every job": jobs,
            "begun jobs": begun,
            "begun jobs that save": [job for job in begun if job.saves],
        }
        for metric in OF_JOBS:
            yield from self._metric(metric, job_sets[metric.of])

    def _metric(self, metric: JobMetric, jobs: Sequence[JobFigures]) -> Iterator[bytes]:
        yield (header := _text(metric, ()))
        earlier, current = self._rendered.get(metric.name, {}), {}
        for job in jobs:
            # A tenant writes the records. A value that is not a number must not spoil the page.
            try:
                value = metric.read(job)
                if (known := earlier.get(job.key)) and known[0] == value:
                    current[job.key] = known
                elif value is not None:
                    series: Series = value if isinstance(value, Mapping) else {(): value}
                    own = job.key.namespace, job.key.name
                    text = _text(metric, [(own + labels, v) for labels, v in series.items()])
                    current[job.key] = value, text.removeprefix(header)
            except (ValueError, OverflowError):
                continue
            yield current[job.key][1] if job.key in current else b""
        self._rendered[metric.name] = current


def _text(metric: JobMetric, series: Iterable[tuple[tuple[str, ...], Value]]) -> bytes:
    """Returns a metric's header and these series in Prometheus' text format."""
    name = metric.name.removesuffix("_total")
    family = core.Metric(name, metric.help, metric.kind)
    for values, value in series:
        labels = dict(zip(JOB_LABELS + metric.labels, values, strict=True))
        match value:
            case Histogram(counts, total):
                bounds = [*map(floatToGoString, metric.buckets), "+Inf"]
                cumulative = list(itertools.accumulate(counts or [0] * len(bounds)))
                for bound, count in zip(bounds, cumulative, strict=True):
                    family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
                family.add_sample(f"{name}_count", labels, cumulative[-1])
                family.add_sample(f"{name}_sum", labels, total)
            case Timer(count, seconds):
                family.add_sample(f"{name}_count", labels, count)
                family.add_sample(f"{name}_sum", labels, seconds)
            case _:
                family.add_sample(metric.name, labels, value)
    return generate_latest(_Family(family))

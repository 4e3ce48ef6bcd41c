"""Defines the two Grafana dashboards: one for all jobs, and one for a single job.

Each shows the durations of saves first, then goodput, and then preemptions.

A job's series move to another operator replica when the leader changes. So a query takes the
greatest of a job's gauges, and sums the increases of its counters.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as models

from monitoring.panels import (
    JOB_UID,
    SOURCE,
    bars,
    figure,
    heat_map,
    lines,
    pie,
    points,
    ranking,
    stacked,
)

SAVES = "checkpoint_save_duration_seconds"
STAGES = "checkpoint_save_stage_duration_seconds"
RECENTLY, IN_RANGE = "$__rate_interval", "$__range"


class Scope:
    """Builds PromQL queries about the jobs that a dashboard's variables select.

    Its methods take a metric's name without the prefix `laststep_`.
    """

    def __init__(self, matchers: str) -> None:
        self._matchers = matchers

    def series(self, name: str, matcher: str = "") -> str:
        """Returns a selector for the selected jobs' series of a metric, narrowed by `matcher`."""
        return f"laststep_{name}{{{', '.join(filter(None, [self._matchers, matcher]))}}}"

    def per_job(self, name: str, by: str = "", matcher: str = "") -> str:
        """Returns a query for a gauge's value for each job, and for each of the labels in `by`."""
        labels = ", ".join(filter(None, ["namespace, training_job", by]))
        return f"max by ({labels}) ({self.series(name, matcher)})"

    def rise(self, name: str, window: str, by: str = "") -> str:
        """Returns a query for a counter's increase over `window`, summed by the labels in `by`."""
        return f"sum by ({by}) (increase({self.series(name)}[{window}]))"

    def quantile(self, quantile: float, name: str, by: str = "") -> str:
        """Returns a query for a quantile of a histogram's recent observations."""
        buckets = self.rise(f"{name}_bucket", RECENTLY, ", ".join(filter(None, ["le", by])))
        return f"histogram_quantile({quantile}, {buckets})"

    def mean(self, name: str, by: str) -> str:
        """Returns a query for the mean of a histogram's or a summary's recent observations."""
        return (
            f"{self.rise(f'{name}_sum', RECENTLY, by)} / {self.rise(f'{name}_count', RECENTLY, by)}"
        )

    def spent(self, window: str, by: str, matcher: str = "") -> str:
        """Returns a query for the seconds that went into each part of goodput during `window`."""
        # A part's seconds can fall, when time is later found to belong to another part.
        change = f"delta({self.series('goodput_seconds', matcher)}[{window}])"
        return f"sum by ({by}) (clamp_min({change}, 0))"

    def change(self, name: str, by: str = "", matcher: str = "") -> str:
        """Returns a query for a gauge's change in the time range, summed by the labels in `by`."""
        return f"sum by ({by}) (delta({self.series(name, matcher)}[{IN_RANGE}]))"

    def slope(self, name: str) -> str:
        """Returns a query for how fast a gauge rises per second, which is zero while it falls."""
        return f"max(clamp_min(deriv({self.series(name)}[{RECENTLY}]), 0))"


TRAINING = 'part="training"'


def fleet() -> models.Dashboard:
    """Returns the dashboard that shows all jobs of the chosen namespaces, and the operator."""
    jobs = Scope('namespace=~"$namespace"')
    each = "namespace, training_job"
    needed = f"{jobs.per_job('notice_needed_seconds')} / {jobs.per_job('notice_given_seconds')}"
    trained = f"{jobs.spent(IN_RANGE, each, TRAINING)} / ({jobs.spent(IN_RANGE, each)} > 0)"
    namespace = _variable("namespace", "laststep_phase").multi(True).include_all(True)
    rows = {
        "Saves": [
            *_save_durations(jobs),
            ranking(
                "Share of the notice needed",
                "Two steps and a save, against the notice. Above 100%, a notice may cost steps.",
                "percentunit",
                f"topk(8, {needed})",
            ),
            ranking(
                "Unsaved work",
                "The training since the last commit, which a loss of all pods would cost now.",
                "s",
                f"topk(8, {jobs.per_job('checkpoint_unsaved_seconds')})",
            ),
            ranking(
                "Unprotected work",
                "What the loss of one node without notice would cost a job with no frequent saves.",
                "s",
                f"topk(8, {jobs.per_job('checkpoint_unprotected_seconds')})",
            ),
            ranking(
                "Slowest to protect",
                "How long the last save took until its shards had copies in other pods.",
                "s",
                f"topk(8, {jobs.per_job('checkpoint_protect_duration_seconds')})",
            ),
            ranking(
                "Smallest memory budgets",
                "What copies of checkpoints may take. Saves that do not fit go only to storage.",
                "bytes",
                f"bottomk(8, {jobs.per_job('checkpoint_memory_budget_bytes')})",
            ),
            lines(
                "Bytes committed",
                "",
                "Bps",
                {"bytes": f"sum(rate({jobs.series('checkpoint_saved_bytes_total')}[{RECENTLY}]))"},
            ),
        ],
        "Goodput": [
            pie(
                "Where the time went",
                "Of all jobs in the time range, whatever their size.",
                {"{{part}}": jobs.spent(IN_RANGE, "part")},
            ),
            _goodput_over_time(jobs),
            ranking(
                "Lowest goodput",
                "Training, as a share of the job's time in the range.",
                "percentunit",
                f"bottomk(8, {trained})",
            ),
        ],
        "Preemptions": [
            *(
                figure(title, "In the time range.", unit, jobs.rise(name, IN_RANGE)).decimals(0)
                for title, (name, unit) in _TOTALS.items()
            ),
            _endings(jobs),
            bars(
                "Notices",
                "In the time range, by source and outcome.",
                "short",
                {_NOTICE: f"{jobs.rise('notices_total', IN_RANGE, 'source, outcome')} > 0"},
            ).decimals(0),
            ranking(
                "Narrowest margins",
                "What the last notice had left once its save was protected or committed.",
                "s",
                f"bottomk(8, {jobs.per_job('notice_margin_seconds')})",
            ),
            ranking(
                "Most steps at risk",
                "What the loss of one node without notice would cost now.",
                "short",
                f"topk(8, {jobs.per_job('checkpoint_at_risk_steps')})",
            ),
            lines(
                "Spares",
                "Of all jobs.",
                "short",
                {"{{state}}": f"sum by (state) ({jobs.per_job('spares', 'state')})"},
            ).min(0),
            ranking(
                "Time of spares",
                "For how long a job's spares have held nodes, added up over its life.",
                "s",
                f"topk(8, {jobs.per_job('spare_seconds_total')})",
            ),
        ],
        "Cost": _costs(jobs),
        "Jobs and the operator": [
            stacked(
                "Jobs by phase",
                "A finished job is counted for an hour.",
                "short",
                {"{{phase}}": f"sum by (phase) ({jobs.per_job('phase', 'phase')})"},
            ),
            ranking(
                "Stragglers",
                "How much longer the slowest rank works on a step than the others.",
                "percentunit",
                f"topk(8, {jobs.per_job('straggler_slowdown_ratio', 'node')})",
                detail=" {{node}}",
            ),
            _power(jobs),
            lines(
                "Replicas",
                "One should act, and all should reach the store.",
                "short",
                {
                    "acting": "sum(laststep_operator_leader)",
                    "reach the store": "sum(laststep_store_connected)",
                },
                span=12,
            ).min(0),
            lines(
                "Event loop lag",
                "It delays the operator's answer to a notice.",
                "s",
                {
                    "99th percentile": "histogram_quantile(0.99, sum by (le) "
                    f"(rate(laststep_operator_loop_lag_seconds_bucket[{RECENTLY}])))"
                },
                span=12,
            ),
        ],
    }
    return _dashboard("laststep / Fleet", "laststep-fleet", [namespace.all_value(".+")], rows)


def job() -> models.Dashboard:
    """Returns the dashboard that shows one job."""
    one = Scope('namespace="$namespace", training_job="$training_job"')
    life = one.per_job("goodput_seconds", "part")
    variables = [
        _variable("namespace", "laststep_phase"),
        _variable("training_job", 'laststep_phase{namespace="$namespace"}'),
    ]
    rows = {
        "Saves": [
            *_save_durations(one),
            lines(
                "Age of the last commit",
                "",
                "s",
                {
                    "age": f"time() - {one.per_job('checkpoint_last_commit_timestamp_seconds')}",
                    "unsaved work": one.per_job("checkpoint_unsaved_seconds"),
                },
            ).min(0),
            bars(
                "Saves by reason",
                "Over the job's life.",
                "short",
                {"{{reason}}": f"{one.per_job(f'{SAVES}_count', 'reason')} > 0"},
            ),
            lines("Checkpoint size", "", "bytes", {"size": one.per_job("checkpoint_size_bytes")}),
            lines(
                "Age of the last protected checkpoint",
                "It survives the loss of a node, by copies in other pods or in the storage.",
                "s",
                {
                    "age": f"time() - {one.per_job('checkpoint_last_protected_timestamp_seconds')}",
                    "unprotected work": one.per_job("checkpoint_unprotected_seconds"),
                },
            ).min(0),
            lines(
                "Protected and durable steps",
                "The durable step lags while a save is uploaded.",
                "short",
                {
                    "protected": one.per_job("checkpoint_last_protected_step"),
                    "durable": one.per_job("checkpoint_last_commit_step"),
                },
            ),
            lines(
                "Memory for checkpoints",
                "On the worker that has the least. Saves that do not fit go only to storage.",
                "bytes",
                {
                    "budget": one.per_job("checkpoint_memory_budget_bytes"),
                    "limit": one.per_job("checkpoint_memory_limit_bytes"),
                },
            ).min(0),
            lines(
                "Steps at risk",
                "What the loss of a node without a notice would cost.",
                "short",
                {"at risk": one.per_job("checkpoint_at_risk_steps")},
                span=12,
            ).min(0),
            lines(
                "Steps between frequent saves",
                "0 while only regular checkpoints protect the job. `laststep describe` says why.",
                "short",
                {"interval": one.per_job("checkpoint_frequent_interval_steps")},
                span=12,
            ).min(0),
        ],
        "Goodput": [
            pie("Where the time went", "Over the job's life.", {"{{part}}": life}),
            _goodput_over_time(one),
            lines(
                "Goodput so far",
                "Training, as a share of the job's life.",
                "percentunit",
                {
                    "goodput": f"sum({one.per_job('goodput_seconds', matcher=TRAINING)})"
                    f" / sum({life})"
                },
            )
            .min(0)
            .max(1),
        ],
        "Preemptions": [
            *(
                figure(title, "Over the job's life.", unit, one.per_job(name))
                for title, (name, unit) in _TOTALS.items()
            ),
            _endings(one, span=6),
            bars(
                "Notices",
                "Over the job's life, by source and outcome.",
                "short",
                {_NOTICE: f"{one.per_job('notices_total', 'source, outcome')} > 0"},
                span=6,
            ),
            lines(
                "Notice",
                "The margin is what the last notice had left once its save was safe.",
                "s",
                {
                    "given": one.per_job("notice_given_seconds"),
                    "needed": one.per_job("notice_needed_seconds"),
                    "margin": one.per_job("notice_margin_seconds"),
                },
                span=6,
            ),
            points(
                "Rounds and restores",
                "Agreeing on the step to save, and loading it again.",
                {
                    "round": one.mean("round_duration_seconds", ""),
                    "mean restore": f"{one.per_job('checkpoint_restore_duration_seconds_sum')} / "
                    f"({one.per_job('checkpoint_restore_duration_seconds_count')} > 0)",
                },
                span=6,
            ),
        ],
        "Spares": [
            lines(
                "Spares",
                "A ready spare takes the place of a lost or noticed worker at once.",
                "short",
                {"{{state}}": one.per_job("spares", "state")},
            ).min(0),
            lines(
                "Spares promoted",
                "Over the job's life.",
                "short",
                {"promoted": one.per_job("spare_promotions_total")},
            ).min(0),
            lines(
                "Time of spares",
                "For how long spares have held nodes, added up. Goodput does not include it.",
                "s",
                {"held": one.per_job("spare_seconds_total")},
            ).min(0),
        ],
        "Training": [
            lines(
                "Reported", "By job.report.", "short", {"{{name}}": one.per_job("reported", "name")}
            ),
            lines("Step", "", "short", {"step": one.per_job("step")}),
            lines("Step time", "", "s", {"step": one.per_job("step_duration_seconds")}).min(0),
            lines(
                "Samples per second",
                "By TrainState.",
                "short",
                {"samples": one.slope("train_samples")},
            ),
            lines(
                "FLOP rate",
                "By TrainState.",
                "flops",
                {"rate": one.slope("train_floating_point_operations")},
            ),
            _power(one),
            points(
                "Sections",
                "The mean time of each job.section.",
                {"{{section}}": one.mean("section_duration_seconds", "section")},
                span=12,
            ),
            lines(
                "Straggler",
                "How much longer this rank works on a step than the others. 0 while there is none.",
                "percentunit",
                {"{{rank}} {{node}}": one.per_job("straggler_slowdown_ratio", "rank, node")},
                span=12,
            ).min(0),
        ],
    }
    return _dashboard("laststep / Job", JOB_UID, variables, rows)


_NOTICE = "{{source}}: {{outcome}}"
_TOTALS = {
    "Preemptions": ("preemptions_total", "short"),
    "Work rescued": ("rescued_work_seconds_total", "s"),
    "Steps lost": ("lost_steps_total", "short"),
    "Failures": ("failures_total", "short"),
    "Hangs": ("hangs_total", "short"),
    "Failed saves": ("checkpoint_save_failures_total", "short"),
}


def _save_durations(scope: Scope) -> list[Any]:
    """Returns the panels about how long saves take, with which both dashboards begin."""
    dashes = models.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})
    no_points = models.DynamicConfigValue("custom.showPoints", "never")
    return [
        points(
            "Save duration against the notice",
            "A notice must leave time for two steps, and for a save to be protected or committed.",
            {
                "median": scope.quantile(0.5, SAVES),
                "99th percentile": scope.quantile(0.99, SAVES),
                "mean, {{reason}}": scope.mean(SAVES, "reason") + " > 0",
                "until protected": f"max({scope.series('checkpoint_protect_duration_seconds')})",
                "shortest notice": f"min({scope.series('notice_given_seconds')})",
            },
        ).override_by_name("shortest notice", [dashes, no_points]),
        heat_map("Save durations", "", scope.rise(f"{SAVES}_bucket", RECENTLY, "le")),
        points(
            "Save stages",
            "The mean time in state.save, in writing after that, and in the commit.",
            {"{{stage}}": scope.mean(STAGES, "stage")},
        ),
    ]


def _costs(scope: Scope) -> list[Any]:
    """Returns the panels about what the jobs cost in the time range, and what spot saved."""
    each = "namespace, training_job"
    on_demand = scope.change("cost_on_demand", each)
    # The subtraction drops every job that lacks either side.
    saved = f"{on_demand} - {scope.change('cost', each)}"
    wasted = scope.change("cost", each, 'use=~"preemptions|spares"')
    known = "In the time range, of the jobs whose prices are known."
    sums = [
        ("Cost", known, "locale", scope.change("cost")),
        ("Cost on demand", known, "locale", scope.change("cost_on_demand")),
        ("Saved by spot", known, "locale", f"sum({saved})"),
        (
            "Share saved",
            "The saving, against what the same jobs would have cost on demand.",
            "percentunit",
            f"sum({saved}) / (sum({on_demand} and ({saved})) > 0)",
        ),
        *(
            (f"Wasted by {use}", known, "locale", scope.change("cost", matcher=f'use="{use}"'))
            for use in ("preemptions", "spares")
        ),
    ]
    unpriced = scope.change("unpriced_node_seconds", "instance_type, capacity")
    return [
        *(figure(*panel).no_value("unknown") for panel in sums),
        ranking("Most wasted", "By preemptions and spares.", "locale", f"topk(8, {wasted})"),
        ranking(
            "Smallest savings",
            "A job below zero would have cost less on demand.",
            "locale",
            f"bottomk(8, {saved})",
        ),
        bars(
            "Nodes without a price",
            "The node time that keeps jobs out of this row. Add it to the chart's cost.prices.",
            "s",
            {"{{instance_type}}, {{capacity}}": f"{unpriced} > 0"},
        ).no_value("None"),
    ]


def _goodput_over_time(scope: Scope) -> Any:
    """Returns a panel of the share of time that went into each part of goodput."""
    share = f"{scope.spent(RECENTLY, 'part')} / scalar({scope.spent(RECENTLY, '')})"
    return stacked("Share of the time", "", "percentunit", {"{{part}}": share}).max(1)


def _endings(scope: Scope, span: int = 8) -> Any:
    """Returns a panel of the attempts that ended by preemption and by failure."""
    queries = {name: scope.rise(f"{name}_total", RECENTLY) for name in ("preemptions", "failures")}
    return stacked("Attempts ended", "", "short", queries, span)


def _power(scope: Scope) -> Any:
    """Returns a panel of the power that the jobs' GPUs draw."""
    watts = f"sum(rate({scope.series('energy_joules_total')}[{RECENTLY}]))"
    return lines("GPU power", "", "watt", {"power": watts}).no_value("No GPU reports its energy")


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    """Returns a dashboard variable that offers the values which `label` has in `series`."""
    return (
        dashboard.QueryVariable(label)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def _dashboard(
    title: str,
    uid: str,
    variables: Sequence[dashboard.QueryVariable],
    rows: Mapping[str, Sequence[Any]],
) -> models.Dashboard:
    """Returns a dashboard with the given rows of panels, and numbers the rows and panels."""
    others = dashboard.DashboardLink("laststep").type(models.DashboardLinkType.DASHBOARDS)
    builder = (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["laststep"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["laststep"]).keep_time(True))
        .variables([dashboard.DatasourceVariable("datasource").type("prometheus"), *variables])
    )
    number = 0
    for name, panels in rows.items():
        builder.with_row(dashboard.Row(name).id(number := number + 1))
        for panel in panels:
            builder.with_panel(panel.id(number := number + 1))
    return builder.build()

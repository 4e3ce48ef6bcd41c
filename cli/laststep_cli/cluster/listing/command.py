"""Prints the jobs as a table or as objects, once or as they change."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.text import Text

from laststep_cli.cluster.connection import Body, Change, Connection
from laststep_cli.cluster.listing.columns import Column, Sorting, Value
from laststep_cli.cluster.output import print_data, without_managed_fields
from laststep_cli.terminal import plain

_REDRAWS_PER_SECOND = 1


class Row(NamedTuple):
    """The values of one job's columns, and the value by which the job is sorted."""

    sort_value: Value
    values: tuple[Value, ...]


class Table:
    """The table of jobs, which keeps only one small row for each job."""

    def __init__(self, columns: Sequence[Column], order: Sorting) -> None:
        self._columns, self._order = columns, order
        self._rows: dict[tuple[str, str], Row] = {}
        self._widths = [0] * len(columns)

    def apply(self, change: Change) -> list[Row]:
        """Updates the table from a page or a watch event, and returns the rows that changed."""
        before = self._rows
        if change.starts_list:
            self._rows = {}
        changed = []
        for job in change.present:
            row = Row(self._order.column.read(job), tuple(c.read(job) for c in self._columns))
            if before.get(_key(job)) != row:
                changed.append(row)
            self._rows[_key(job)] = row
        for job in change.deleted:
            self._rows.pop(_key(job), None)
        return changed

    def rows(self) -> list[Row]:
        """Returns all rows in the chosen order. Ties are ordered by namespace and name."""
        by_name = [row for _, row in sorted(self._rows.items())]
        return self._order.sort(by_name, lambda row: row.sort_value)

    def lines(self, rows: Iterable[Row], headed: bool) -> list[str]:
        """Formats rows as aligned lines, with the titles first if `headed`.

        A column only ever widens from one call to the next. Rich's tables are not used because they
        are too slow for thousands of rows.
        """
        now, columns = time.time(), self._columns
        cells = [[column.title for column in columns]] if headed else []
        cells += [[c.show(v, now) for c, v in zip(columns, r.values, strict=True)] for r in rows]
        for line in cells:
            self._widths = list(map(max, self._widths, map(cell_len, line)))
        return [
            "   ".join(
                cell + " " * (width - cell_len(cell))
                for cell, width in zip(line, self._widths, strict=True)
            ).rstrip()
            for line in cells
        ]


def list_jobs(
    connection: Connection,
    everywhere: bool,
    selector: str | None,
    columns: Sequence[Column],
    order: Sorting,
    form: str,
    watch: bool,
    headed: bool,
) -> None:
    """Prints the jobs that match `selector` in the format `form`, and with `watch` each change."""
    summaries = form not in ("json", "yaml")
    changes = connection.watch_jobs(
        None if watch else 0, everywhere, summaries, label_selector=selector
    )
    if form in ("json", "yaml", "name"):
        _print_objects(changes, order, form, watch)
        return
    table = Table(columns, order)
    for change in changes:
        table.apply(change)
        if not change.has_more_pages:
            break
    if watch and Console().is_interactive:
        _redraw(table, changes)
        return
    if rows := table.rows():
        print("\n".join(table.lines(rows, headed)), flush=True)
        headed = False
    else:
        where = "" if everywhere else f" in the namespace {plain(connection.namespace)}"
        print(f"No TrainingJobs found{where}.", file=sys.stderr)
    for change in changes:
        if rows := table.apply(change):
            print("\n".join(table.lines(rows, headed)), flush=True)
            headed = False
        for job in change.deleted:
            print(f"{job['metadata']['name']} was deleted", flush=True)


def _print_objects(changes: Iterator[Change], order: Sorting, form: str, watch: bool) -> None:
    """Prints jobs as JSON, YAML or names: sorted, or with `watch` in the order of their changes."""
    jobs = (without_managed_fields(j) for each in changes for j in each.present + each.deleted)
    ordered = jobs if watch else order.sort(list(jobs), order.column.read)
    if form == "name":
        for job in ordered:
            print(f"trainingjob.laststep.dev/{job['metadata']['name']}", flush=watch)
    elif watch:
        for job in ordered:
            print_data(job, form)
    else:
        print_data({"apiVersion": "v1", "kind": "List", "items": ordered}, form)


def _redraw(table: Table, changes: Iterator[Change]) -> None:
    """Shows as much of the table as fits the terminal, and redraws it as the jobs change."""
    console, lock = Console(), threading.Lock()

    def screen() -> Text:
        with lock:
            rows = table.rows()
        room = max(console.height - 3, 1)
        lines = table.lines(rows[:room], headed=True)
        lines += [f"... and {len(rows) - room} more"] * (len(rows) > room)
        text = Text("\n".join(lines), no_wrap=True, overflow="ellipsis")
        text.stylize("bold", 0, len(lines[0]))
        return text

    with Live(console=console, get_renderable=screen, refresh_per_second=_REDRAWS_PER_SECOND):
        for change in changes:
            with lock:
                table.apply(change)


def _key(job: Body) -> tuple[str, str]:
    return job["metadata"]["namespace"], job["metadata"]["name"]

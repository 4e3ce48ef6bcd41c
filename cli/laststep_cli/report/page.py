"""Renders the report's HTML page, which has no script and loads nothing, so it can be mailed."""

import os
from datetime import UTC, datetime
from pathlib import Path

from laststep_cli.report import costs, figures
from laststep_cli.terminal import CommandError, log_line, plain
from laststep_operator.api.status import JobTimeline, TrainingJobStatus
from laststep_operator.api.status.cost import Bill
from laststep_operator.api.status.timeline import NoticeEntry, Point, Saved, Span, read

_BEGINNING = b"<!doctype html><!-- laststep report -->"


def check_destination(file: Path) -> None:
    """Raises `CommandError` if `file` cannot be written, or holds something that is no report.

    A typing mistake must not overwrite a manifest, or come to light only after a day's run.
    """
    try:
        if not os.access(file if file.exists() else file.parent, os.W_OK):
            raise CommandError(f"cannot write {file}: its folder is missing, or is not writable")
        if file.is_dir():
            raise CommandError(f"cannot write {file}: it is a folder")
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as old:
                if old.read(len(_BEGINNING)) != _BEGINNING:
                    raise CommandError(
                        f"{file} exists and is not a report: remove it, or choose another name"
                    )
    except OSError as error:
        raise CommandError(f"cannot write {file}: {error.strerror}") from None


def write_page(
    file: Path,
    name: str,
    status: TrainingJobStatus,
    now: float,
    prices: costs.Prices = costs.NO_PRICES,
) -> None:
    """Writes the report of the job called `name` to a file."""
    check_destination(file)
    try:
        file.write_text(render(name, status, now, prices), encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {file}: {error.strerror}") from None


def render(
    name: str, status: TrainingJobStatus, now: float, prices: costs.Prices = costs.NO_PRICES
) -> str:
    """Returns the HTML of the report of the job called `name`, as of the time `now`."""
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"duration": figures.duration, "plain": plain, "log_line": log_line}
    pages.filters["money"] = costs.money
    usages = [prices.applied_to(each) for each in status.cost.at(now)] if status.cost else []
    chronicle = status.chronicle or JobTimeline()
    spans = read(Span, chronicle.attempts)
    saves, notices = read(Saved, chronicle.saves), read(NoticeEntry, chronicle.notices)
    return pages.get_template("page.html").render(
        name=name,
        status=status,
        written=datetime.fromtimestamp(now, UTC),
        began=datetime.fromtimestamp(spans[0].start, UTC) if spans else None,
        timeline=figures.timeline(spans, saves, notices, now),
        metric=chronicle.metric,
        curve=figures.curve(read(Point, chronicle.curve)),
        goodput=status.goodput.at(now) if status.goodput else {},
        usages=usages,
        bill=Bill.of(usages),
    )

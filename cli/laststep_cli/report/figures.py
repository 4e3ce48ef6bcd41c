"""Computes the geometry of the report's figures, in percent of a figure's width or height."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from laststep_operator.api.status.timeline import NoticeEntry, Point, Saved, Span
from laststep_operator.plan import formatting
from laststep_operator.plan.attempt.failure_policy import FAILURES

_TIME_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_TICKS = 6
# A curve that spans more than this factor is drawn on a logarithmic scale.
_LOGARITHMIC_RANGE = 30


class Tick(NamedTuple):
    """A labelled position on an axis."""

    at: float
    label: str


class Mark(NamedTuple):
    """A bar on the timeline. `kind` is its CSS class, and `tip` is its tooltip."""

    at: float
    width: float
    kind: str
    tip: str
    label: str = ""


@dataclass(frozen=True)
class Scale:
    """A function that maps the values from `low` to `high` onto 0 to 100 percent."""

    low: float
    high: float

    def __call__(self, value: float) -> float:
        if self.high <= self.low:
            return 50.0
        # Halved, since the difference of two large floats may not be one.
        share = (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2 or 1)
        return round(100 * min(max(share, 0.0), 1.0), 2)

    def mark(self, start: float, end: float, kind: str, tip: str, label: str = "") -> Mark:
        """Returns a timeline bar that reaches from the time `start` to the time `end`."""
        return Mark(self(start), round(max(self(end) - self(start), 0.0), 2), kind, tip, label)


@dataclass(frozen=True)
class Timeline:
    """The figure of attempts, saves and notices over time, with one row of bars for each."""

    lanes: dict[str, list[Mark]]
    ticks: list[Tick]


@dataclass(frozen=True)
class Curve:
    """The chart of a metric over the steps. `across` and `up` are the ticks of its x and y axes."""

    lines: list[list[tuple[float, float]]]
    """The lines to draw. A new line begins wherever the job went back to an earlier step."""
    points: list[tuple[float, float, str]]
    across: list[Tick]
    up: list[Tick]
    logarithmic: bool


def duration(seconds: float) -> str:
    """Formats a number of seconds in a unit that suits its size, such as `2.5 h`."""
    for size, unit in _TIME_UNITS[:-1]:
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return formatting.span(max(seconds, 0.0))


def timeline(
    spans: Sequence[Span], saves: Sequence[Saved], notices: Sequence[NoticeEntry], now: float
) -> Timeline | None:
    """Lays out the timeline figure, or returns None if no attempt has started."""
    if not spans:
        return None
    scale = Scale(spans[0].start, spans[-1].end or now)
    length = scale.high - scale.low
    size, unit = next((each for each in _TIME_UNITS if length >= 3 * each[0]), _TIME_UNITS[-1])
    ticks = [
        Tick(scale(scale.low + value * size), f"{value:g} {unit}")
        for value in _round_values(0, length / size)
    ]
    lanes = {
        "Attempts": [mark for span in spans for mark in _attempt(scale, span, now)],
        "Saves": [_save(scale, save) for save in saves],
        "Notices": [_notice(scale, notice) for notice in notices],
    }
    return Timeline(lanes, ticks)


def curve(points: Sequence[Point]) -> Curve | None:
    """Lays out the metric's figure, or returns None if there is no finite value to draw."""
    if not (points := [point for point in points if math.isfinite(point.value)]):
        return None
    least, most = min(p.value for p in points), max(p.value for p in points)
    logarithmic = least > 0 and most > _LOGARITHMIC_RANGE * least
    height = math.log10 if logarithmic else float
    across = Scale(min(p.step for p in points), max(p.step for p in points))
    up = Scale(height(least), height(most))
    lines: list[list[tuple[float, float]]] = []
    dots = []
    for before, point in zip([None, *points], points, strict=False):
        if before is None or point.step < before.step:
            lines.append([])
        place = across(point.step), round(100 - up(height(point.value)), 2)
        lines[-1].append(place)
        dots.append((*place, f"step {point.step}: {point.value:g}"))
    levels = _round_values(up.low, up.high, least_gap=1 if logarithmic else 0)
    return Curve(
        lines,
        dots,
        [Tick(across(s), f"{s:,.0f}") for s in _round_values(across.low, across.high, least_gap=1)],
        [Tick(100 - up(v), f"{10**v if logarithmic else v:g}") for v in levels],
        logarithmic,
    )


def _attempt(scale: Scale, span: Span, now: float) -> Iterator[Mark]:
    """Yields an attempt's bars: start-up, training, and a mark if it failed or lost steps."""
    end, merged = span.end or now, span.first != span.last
    name = f"attempts {span.first} to {span.last}, the last" if merged else f"attempt {span.last}"
    lost = f", {formatting.count(span.steps_lost, 'step')} lost" if span.steps_lost else ""
    tip = f"{name}: {span.cause}; {duration(end - span.start)}{lost}"
    label = f"{span.first}-{span.last}" if merged else str(span.last)
    yield scale.mark(span.start, span.training or end, "starting", tip)
    if span.training:
        yield scale.mark(span.training, end, "training", tip, label)
    if span.cause in FAILURES or span.steps_lost:
        yield scale.mark(end, end, "failed", tip)


def _save(scale: Scale, save: Saved) -> Mark:
    kind = "failed" if save.outcome == "failed" else "routine"
    if kind == "routine" and save.reason == "preemption":
        kind = "rescue"
    tip = f"step {save.step} ({save.reason}): {save.outcome} after {duration(save.seconds)}"
    return scale.mark(save.time - save.seconds, save.time, kind, tip)


def _notice(scale: Scale, notice: NoticeEntry) -> Mark:
    if notice.kind == "hint":
        return scale.mark(notice.time, notice.time, "hint", f"hint: {notice.source}")
    tip = f"notice of {duration(notice.seconds)}: {notice.source}"
    return scale.mark(notice.time, notice.time, "notice", tip)


def _round_values(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Returns round tick values in a range, spaced by 1, 2 or 5 times a power of ten."""
    rough = high / _TICKS - low / _TICKS
    if rough < 1e-300:
        return [low]
    power = 10.0 ** math.floor(math.log10(rough))
    gap = max(next(power * m for m in (1, 2, 5, 10) if power * m >= rough), least_gap)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]

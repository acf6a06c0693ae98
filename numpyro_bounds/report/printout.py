"""The printout: the average slope beside two-stage least squares, the curve, the assumptions."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..assumptions import AdditiveConfounding, Assumption, OutcomeRange, RelativeCurvature
from ..classes.question import DEFAULT_CURVATURE
from ..infer.answer import Answer
from . import wording
from .estimates import Estimates
from .tables import as_html, as_text
from .yardsticks import average_slope, textbook

# An interval this many times as wide as two-stage least squares' is shown with what narrows it.
WIDE = 3.0
# That is shown only if it leaves less than this share of the bounds' width.
NARROWER = 0.8
LINE_WIDTH = 100


def _span(low: float, high: float) -> str:
    if np.isnan([low, high]).any():
        return "none"
    if np.isinf([low, high]).all():
        return "unbounded"
    digits = (
        int(np.clip(np.ceil(np.log10(max(abs(low), abs(high)) / (high - low))) + 2, 3, 6))
        if 0 < high - low < np.inf
        else 3
    )
    first, last = (f"{value + 0.0:.{digits}g}" for value in (low, high))
    return first if first == last else f"[{first}, {last}]"


def _next_assumption(answer: Answer, slope: Answer) -> Assumption | None:
    """The usual thing to assume next, where the slope is unbounded or wide."""
    question, y = answer.question, answer.question.graph.y
    if not question.structure.relevant or question.loss.stated(AdditiveConfounding):
        return None
    if question.two_valued_treatment:
        return (
            OutcomeRange(y.min(), y.max())
            if np.isinf(slope.bounds).any() and not question.shapes
            else None
        )
    unlimited = question.curvature is None and not question.loss.stated(RelativeCurvature)
    return DEFAULT_CURVATURE if unlimited and question.loss.nonparametric else AdditiveConfounding()


def headline(answer: Answer) -> list[tuple[str, str, str]]:
    """Rows of a name, bounds and an interval. Only a first stage of our own fitting gets them."""
    question, graph = answer.question, answer.question.graph
    if (
        not any(site.automatic for site in graph.sites.values())
        or answer.status[0, 0] == "rejected"
    ):
        return []
    names, slope = graph.labels(*question.target.sites), average_slope(answer)
    noun = (
        "effect"
        if question.two_valued_treatment and np.ptp(graph.matrix(graph.causes)) == 1
        else "slope"
    )

    def rows(name: str, bounds: Any, intervals: Any) -> Iterator[tuple[str, str, str]]:
        for j, treatment in enumerate(names):
            own = np.reshape(bounds, (2, -1))[:, j], np.reshape(intervals, (2, -1))[:, j]
            yield name + f", {treatment}" * (len(names) > 1), _span(*own[0]), _span(*own[1])

    found = list(
        rows(f"Average {noun}{wording.population(question)}", slope.bounds, slope.intervals)
    )
    if (line := textbook(question, answer.method.confidence.level)) is None:
        return found
    strength = np.min(line.first_stage_f)
    shown = (
        "is exact"
        if strength > 1e9
        else f"F = {strength:,.0f}"
        if strength >= 100
        else f"F = {strength:.3g}"
    )
    name = "Two-stage least squares" + (f" (first stage {shown})" if strength >= 0 else "")
    found += rows(name, [line.estimate] * 2, [line.ci_lower, line.ci_upper])
    ends = slope.bounds if answer.method.confidence.level is None else slope.intervals
    if np.any(ends[1] - ends[0] > WIDE * (line.ci_upper - line.ci_lower)):
        if len(names) == 1 and question.loss.estimand.among != "compliers":
            moved = average_slope(answer, "compliers")
            found += (
                rows(f"Compliers' {noun}", moved.bounds, moved.intervals)
                if np.isfinite(moved.bounds).all()
                else ()
            )
        if more := _next_assumption(answer, slope):
            narrowed = average_slope(answer, None, more)
            label = (
                f"OutcomeRange({more.low:.4g}, {more.high:.4g})"
                if isinstance(more, OutcomeRange)
                else repr(more)
            )
            if np.all(np.ptp(narrowed.bounds, axis=0) < NARROWER * np.ptp(slope.bounds, axis=0)):
                found += rows(f"Average {noun} if {label}", narrowed.bounds, narrowed.intervals)
    return found


def _interval(result: Estimates) -> str:
    return f"{100 * (result.ci_level or 0):g}% interval"


def _headline_columns(
    result: Estimates, rows: list[tuple[str, str, str]]
) -> dict[str, Sequence[str]]:
    names, bounds, intervals = zip(*rows, strict=True)
    return {"": names, "bounds": bounds} | (
        {_interval(result): intervals} if result.ci_level else {}
    )


def _sample(result: Estimates) -> str:
    dropped = f" ({result.num_dropped:,} with gaps dropped)" if result.num_dropped else ""
    return f"{result.num_rows:,} observations{dropped}"


def _title(result: Estimates, alone: bool) -> str:
    kind = "simultaneous " * result.simultaneous
    intervals = f", with {kind}{_interval(result)}s" if result.ci_level else ""
    return f"Bounds on {result.estimand}" + f" from {_sample(result)}" * alone + intervals


def _shown(result: Estimates) -> dict[str, Any]:
    return {
        k: v
        for k, v in result.columns().items()
        if result.ci_level or k not in ("ci_lower", "ci_upper")
    }


def _heading(result: Estimates) -> str:
    return (
        f"The effect of {', '.join(result.treatments)} on {result.outcome}, from {_sample(result)}"
    )


def as_printed(result: Estimates, rows: list[tuple[str, str, str]]) -> str:
    def bullets(title: str, lines: Sequence[str]) -> list[str]:
        wrap = textwrap.TextWrapper(
            LINE_WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False
        )
        return ["\n".join([title, *map(wrap.fill, lines)])] if lines else []

    parts = []
    if rows:
        columns = _headline_columns(result, rows)
        columns[""] = [name.ljust(max(map(len, columns[""])) + 1) for name in columns[""]]
        parts.append(f"{_heading(result)}\n{as_text(columns)}")
    if not (rows and result.is_slope):
        silent = np.isinf([result.lower, result.upper]).all() and len(result.at) > 2
        table = f"unbounded at all {len(result.at)} points" if silent else as_text(_shown(result))
        parts.append(f"{_title(result, not rows)}\n{table}")
    return "\n\n".join(
        parts + bullets("Assuming", result.assumptions) + bullets("Warnings", result.notes)
    )


def as_page(result: Estimates, rows: list[tuple[str, str, str]]) -> str:
    first = as_html(_heading(result), _headline_columns(result, rows)) if rows else ""
    return first + as_html(
        _title(result, not rows), _shown(result), result.assumptions + result.notes
    )

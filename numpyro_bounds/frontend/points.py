"""What a front end asks: the estimand, and the points if the user gave none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arrays import Array, few_levels, level_count, location_scale, quantiles
from ..estimands import Estimand, Mean, Shift, Slope, as_points
from .table import Table

POINTS = 20
SHIFTS = np.array([-1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1])


def default_points(x: Array, weights: Array | None) -> Array:
    """The levels, or else a grid along each central range, with the others at their medians."""
    low, middle, high = np.array([quantiles(c, [0.05, 0.5, 0.95], weights) for c in x.T]).T
    if (found := few_levels(x, POINTS)) is not None:
        levels = np.unique(x[found[0]], axis=0)
        central = ((levels >= low) & (levels <= high)).all(axis=1)
        # Of many levels, the outer ones are rare and their bounds would dwarf the rest.
        return levels[central] if len(levels) > POINTS // 2 and central.sum() > 2 else levels
    lines, count = [], max(POINTS // x.shape[1], 4)
    for j, column in enumerate(x.T):
        ends = (low[j], high[j]) if high[j] > low[j] else (column.min(), column.max())
        line = (
            np.unique(column)
            if level_count(column, count + 1) <= count
            else np.linspace(*ends, count)
        )
        lines.append(np.where(np.arange(x.shape[1]) == j, line[:, None], middle))
    return np.vstack(lines)


def default_shifts(x: Array, weights: Array | None) -> Array:
    """Up to a standard deviation either way, or one level for a treatment that has few."""
    lines = []
    for j, (column, scale) in enumerate(zip(x.T, location_scale(x, weights)[1], strict=True)):
        few = level_count(column, POINTS + 1) <= POINTS
        line = np.median(np.diff(np.unique(column))) * np.array([-1, 1]) if few else scale * SHIFTS
        lines.append(np.outer(line, np.arange(x.shape[1]) == j))
    return np.vstack(lines)


def _as_matrix(argument: str, values: Any, names: list[str]) -> Array:
    """Points in any form, with a frame's or a mapping's columns in the treatments' order."""
    if hasattr(values, "columns") or isinstance(values, Mapping):
        try:
            values = np.column_stack(
                np.broadcast_arrays(*(np.asarray(values[name]) for name in names))
            )
        except (KeyError, ValueError):
            raise ValueError(
                f"`{argument}` must have equally long columns named {names}."
            ) from None
    points = as_points(f"`{argument}`", values, (len(names),) if len(names) > 1 else ())
    return points.reshape(len(points), -1)


def make_estimand(
    kind: str, at: Any, baseline: Any, among: Any, table: Table
) -> tuple[Estimand, Array, Array]:
    """The estimand of the site "y" in the site "x", with ``at`` and ``baseline`` as matrices."""
    x, names = table.blocks["treatment"], table.names["treatment"]
    if (kind != "mean" and baseline is not None) or (kind == "slope" and at is not None):
        raise ValueError(
            f"`estimand={kind!r}` takes no `{'at' if baseline is None else 'baseline'}`."
        )
    if kind == "slope":
        return Slope("y", wrt="x", among=among), None, None
    baseline = None if baseline is None else _as_matrix("baseline", baseline, names)
    if at is None:
        at = (default_shifts if kind == "shift" else default_points)(x, table.weights)
        at = at[(at != baseline).any(axis=1)] if baseline is not None and len(baseline) == 1 else at
    at = _as_matrix("at", at, names)
    if kind == "shift":
        return Shift("y", by={"x": at}, among=among), at, None
    return (
        Mean(
            "y", do={"x": at}, baseline=None if baseline is None else {"x": baseline}, among=among
        ),
        at,
        baseline,
    )

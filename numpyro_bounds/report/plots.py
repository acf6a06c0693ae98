"""Plots, in the user's units and names. Their text is never read as mathematics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..classes.question import Question
from ..core.arrays import Array, floats
from ..core.checks import listed
from .drawing import (
    BOUNDS,
    DATA,
    NAIVE,
    POSTERIOR,
    TWO_STAGE,
    axes_or_new,
    draw_intervals,
    label_axes,
    new_panels,
    scatter,
    window_of,
    wrapped,
)
from .estimates import Estimates
from .yardsticks import naive_regression, textbook, textbook_line

MOST_SCATTERED = 1500
# A treatment with more levels than this is drawn as a curve.
MOST_BARS = 6


def _posterior_draws(posterior: Any, count: int) -> Array:
    if hasattr(posterior, "get_samples"):
        posterior = posterior.get_samples()
    posterior = getattr(posterior, "posterior", posterior)
    if isinstance(posterior, Mapping):
        fitting = [
            name
            for name in posterior
            if np.ndim(posterior[name]) > 1 and np.shape(posterior[name])[-1] == count
        ]
        if len(fitting) != 1:
            raise ValueError(
                f"`posterior` must have exactly one variable with a value for each of the {count} "
                f"points, but has {len(fitting)} among {listed(posterior)}. Pass its draws."
            )
        posterior = posterior[fitting[0]]
    draws = floats(posterior)
    if draws.shape[-1:] != (count,) and not (count == 1 == draws.ndim):
        raise ValueError(f"`posterior` must have shape (draws, {count}); got {draws.shape}.")
    return draws.reshape(-1, count)


def _slices(at: Array) -> list[Array]:
    """For each treatment, the most points that differ in it alone, in rising order."""
    found = []
    for column in range(at.shape[1]):
        codes = np.unique(np.delete(at, column, axis=1), axis=0, return_inverse=True)[1].ravel()
        members = np.flatnonzero(codes == np.bincount(codes).argmax())
        found.append(members[np.argsort(at[members, column])])
    return found


@dataclass(frozen=True)
class _Beside:
    """What is drawn beside the bounds, at each point. ``band`` is a posterior's three quantiles."""

    naive: Array
    two_stage: Array | None
    band: Array | None

    def values(self) -> list[Array]:
        return [part for part in (self.naive, self.two_stage, self.band) if part is not None]

    def estimates(self) -> list[tuple[Array, str, str, str, str]]:
        """Each point estimate's values, label, colour, line and marker."""
        found = [(self.naive, "naive regression", NAIVE, "--", "x")]
        return found + [(self.two_stage, "two-stage least squares", TWO_STAGE, ":", "D")] * (
            self.two_stage is not None
        )


def _say_if_empty(ax: Any, bounds: Estimates) -> None:
    if not np.isfinite([bounds.lower, bounds.upper]).any():
        text = "unbounded" if bounds.status[0] == "unbounded" else f"no bounds: {bounds.status[0]}"
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85}
        ax.text(0.5, 0.88, text, transform=ax.transAxes, ha="center", size="large", bbox=box)


def _forest(bounds: Estimates, beside: _Beside, ax: Any) -> Any:
    where, zero = np.arange(len(bounds.at))[::-1], [0.0] * bounds.is_effect
    ax = axes_or_new(ax, (6.8, min(2.0 + 0.4 * len(where), 14)))
    window = window_of(*bounds.ends(), *beside.values(), zero)
    draw_intervals(ax, where, bounds.ends(), window, "horizontal", "bounds")
    for values, label, colour, _, marker in beside.estimates():
        ax.plot(values, where + 0.22, marker, color=colour, ms=5, label=label)
    if (band := beside.band) is not None:
        errors = np.abs(band[[0, 2]] - band[1])
        ax.errorbar(
            band[1],
            where - 0.25,
            xerr=errors,
            fmt="o",
            color=POSTERIOR,
            ms=3,
            label="posterior, 95%",
        )
    for position in zero:
        ax.axvline(position, color=DATA, lw=0.8, zorder=0)
    shown = slice(None, None, -(-len(where) // 40))
    ax.set_yticks(
        where[shown],
        [wrapped(label, 30) for label in bounds.point_labels()[shown]],
        parse_math=False,
    )
    ax.set_ylim(-0.7, len(where) - 0.3)
    _say_if_empty(ax, bounds)
    label_axes(ax, bounds.estimand, "")
    return ax


def _panel(
    ax: Any,
    bounds: Estimates,
    beside: _Beside,
    where: Array,
    some: Array,
    window: Any,
    joined: bool,
) -> None:
    draw_intervals(ax, where, bounds.ends(some), window, "band" if joined else "vertical", "bounds")
    for values, label, colour, line, marker in beside.estimates():
        ax.plot(where, values[some], line if joined else marker, color=colour, ms=5, label=label)
    if (band := beside.band) is not None:
        draw = ax.fill_between if joined else ax.vlines
        draw(where, *band[[0, 2]][:, some], color=POSTERIOR, alpha=0.5, label="posterior, 95%")
        ax.plot(where, band[1, some], "-" if joined else "o", color=POSTERIOR)
    if bounds.is_effect:
        ax.axhline(0, color=DATA, lw=0.8, zorder=0)
    _say_if_empty(ax, bounds)


def plot_bounds(bounds: Estimates, question: Question, posterior: Any, ax: Any) -> Any:
    at = bounds.points
    graph = question.graph
    line = textbook(question, bounds.ci_level)
    band = (
        None
        if posterior is None
        else np.quantile(_posterior_draws(posterior, len(at)), [0.025, 0.5, 0.975], axis=0)
    )
    drawn = line is not None and np.isfinite(line.estimate).all()
    beside = _Beside(
        naive_regression(question),
        textbook_line(question, line)[0] if line and drawn else None,
        band,
    )
    slices = {
        column: some for column, some in enumerate(_slices(at)) if len(some) > 1 or at.shape[1] == 1
    }
    rows = np.random.default_rng(0).permutation(graph.working[0])[:MOST_SCATTERED]
    x, y = graph.matrix(question.target.sites, rows), graph.y[rows]
    continuous = [len(np.unique(column)) > MOST_BARS for column in x.T]
    along = len({i for some in slices.values() for i in some}) == len(at)
    if bounds.is_slope or not along or (bounds.is_effect and (len(at) <= 3 or not any(continuous))):
        return _forest(bounds, beside, ax)
    if ax is None:
        across = min(len(slices), 3)
        ax = new_panels(
            -(-len(slices) // across), across, *([(4.6, 3.8)] if across > 1 else []), sharey=True
        )
        for spare in ax.ravel()[len(slices) :]:
            spare.remove()
    axes = np.ravel(ax)[: len(slices)]
    if len(axes) < len(slices):
        raise ValueError(f"`ax` must hold {len(slices)} axes, one for each treatment that varies.")
    shown = [0.0] if bounds.is_effect else np.quantile(y, [0.02, 0.98] if len(y) > 200 else [0, 1])
    window = window_of(*bounds.ends(), *beside.values(), shown)
    for panel, (column, some) in zip(axes, slices.items(), strict=True):
        where, first = at[some, column], panel is axes[0]
        if not bounds.is_effect:
            scatter(panel, x[:, column], y, "data")
            panel.set_xlim(window_of(where, np.quantile(x[:, column], [0.01, 0.99])))
        _panel(panel, bounds, beside, where, some, window, len(some) > 2 and continuous[column])
        if not continuous[column]:
            panel.set_xticks(np.union1d(x[:, column], where))
        label_axes(panel, bounds.axes[column], bounds.estimand if first else "", first)
    return axes[0] if at.shape[1] == 1 else axes


def plot_traces(losses: Array, ax: Any) -> Any:
    if not len(losses):
        raise ValueError("The exact solver takes no steps. Use `solver='lagrangian'` or `run`.")
    ax = axes_or_new(ax)
    for side, (name, colour) in enumerate([("lower bounds", BOUNDS), ("upper bounds", POSTERIOR)]):
        ax.plot(losses[:, side], color=colour, lw=0.7, alpha=0.5)[0].set_label(name)
    label_axes(ax, "step", "augmented Lagrangian, whitened")
    return ax


def plot_curves(grid: Array, curves: Array, mean: Array, names: list[str], ax: Any) -> Any:
    ax = axes_or_new(ax)
    ax.plot(grid, curves.T, color=DATA, lw=0.7, alpha=0.7)[0].set_label("units' mean responses")
    ax.plot(grid, mean, color=BOUNDS, lw=2.2, label="their average")
    label_axes(ax, names[0], names[1])
    return ax

"""What the plots are made of: axes, labels that stay text, and intervals that may be open."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array

BOUNDS, POSTERIOR, NAIVE, DATA = "#1f6fb2", "#d1620a", "#444444", "#9a9a9a"
TWO_STAGE = "#b2221f"
# About this many characters of a label fit in an inch.
CHARACTERS_AN_INCH = 11


def new_panels(
    rows: int, columns: int, size: tuple[float, float] = (6.8, 4.4), **options: Any
) -> Array:
    import matplotlib.pyplot as plt  # takes half a second, so only on first use

    figsize = (size[0] * columns, size[1] * rows)
    return plt.subplots(
        rows, columns, figsize=figsize, layout="constrained", squeeze=False, **options
    )[1]


def axes_or_new(ax: Any, size: tuple[float, float] = (6.8, 4.4)) -> Any:
    return new_panels(1, 1, size)[0, 0] if ax is None else ax


def wrapped(text: str, width: float) -> str:
    """The text, broken into lines only if it is too long for one."""
    return text if len(text) <= width else textwrap.fill(text, max(int(width), 12))


def scatter(ax: Any, x: Array, y: Array, label: str | None = None) -> None:
    """Points that are larger and darker the fewer they are."""
    size = np.interp(np.log(len(x)), np.log([50, 1500]), [22, 5])
    alpha = np.interp(len(x), [50, 1500], [0.9, 0.4])
    ax.scatter(x, y, s=size, color=DATA, alpha=alpha, lw=0, label=label, rasterized=True)


def label_axes(ax: Any, x: str, y: str, legend: bool = True) -> None:
    width, height = ax.get_position().size * ax.figure.get_size_inches() * CHARACTERS_AN_INCH
    ax.set_xlabel(wrapped(x, width), parse_math=False)
    ax.set_ylabel(wrapped(y, height), parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    if legend and ax.get_legend_handles_labels()[0]:
        box = ax.legend(
            fontsize="small",
            frameon=False,
            ncols=3 if width > 50 else 2,
            loc="lower left",
            bbox_to_anchor=(0, 1),
        )
        for text in box.get_texts():
            text.set_parse_math(False)


def window_of(*values: Any) -> tuple[float, float]:
    """Axis limits that show every finite value."""
    flat = np.concatenate([np.ravel(v) for v in values])
    flat = flat[np.isfinite(flat)]
    low, high = (flat.min(), flat.max()) if len(flat) else (-1.0, 1.0)
    margin = 0.08 * ((high - low) or abs(high) or 1.0)
    return low - margin, high + margin


def draw_intervals(
    ax: Any,
    where: Array,
    ends: Sequence[Array],
    window: Any,
    style: str,
    name: str | None,
    colour: Any = BOUNDS,
) -> None:
    """Bounds with their intervals, as a ``"band"``, or as ``"vertical"`` or ``"horizontal"`` bars.

    Where a side is unbounded they run off the axes, hatched or dotted, with an arrow and no edge.
    """
    lower, upper, ci_lower, ci_upper = (np.clip(end, *window) for end in ends)
    flip = slice(None, None, -1 if style == "horizontal" else 1)
    interval = "confidence interval" if name == "bounds" else None
    layers = [
        (ci_lower, ci_upper, np.isfinite(ends[2:]).all(axis=0), 0.15, interval),
        (lower, upper, np.isfinite(ends[:2]).all(axis=0), 0.35, name),
    ]
    if style == "band":
        for low, high, closed, alpha, label in layers:
            if closed.any():
                ax.fill_between(
                    where, low, high, closed, color=colour, alpha=alpha, lw=0, label=label
                )
            # The hatching reaches to the last closed point, so that no gap is left.
            near = np.convolve(~closed & ~np.isnan(low), [1, 1, 1], "full")[1:-1] > 0
            if near.any():
                ax.fill_between(
                    where,
                    low,
                    high,
                    near,
                    facecolor="none",
                    edgecolor=(colour, 0.2),
                    hatch="//",
                    lw=0,
                )
    else:
        bars = ax.hlines if style == "horizontal" else ax.vlines
        for (low, high, closed, _, label), thickness in zip(layers, (1.2, 7), strict=True):
            if closed.any():
                bars(
                    where[closed],
                    low[closed],
                    high[closed],
                    color=colour,
                    lw=thickness,
                    alpha=0.7,
                    label=label,
                )
            bars(where[~closed], low[~closed], high[~closed], color=colour, lw=1.2, ls=":")
    for end, edge, arrow in zip(
        ends[:2], window, "<>" if style == "horizontal" else "v^", strict=True
    ):
        line = (
            {"lw": 1.3}
            if style == "band"
            else {"ls": "", "marker": "|" if style == "horizontal" else "_", "ms": 11}
        )
        ax.plot(*(where, np.where(np.isfinite(end), end, np.nan))[flip], color=colour, **line)
        if (is_open := np.isinf(end)).any():
            label = None if "unbounded" in ax.get_legend_handles_labels()[1] else "unbounded"
            tips = (where[is_open], np.full(is_open.sum(), edge))[flip]
            ax.plot(*tips, ls="", marker=arrow, color=colour, clip_on=False, label=label)
    (ax.set_xlim if style == "horizontal" else ax.set_ylim)(window)

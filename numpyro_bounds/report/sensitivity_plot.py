"""The plot of a sensitivity analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array
from .drawing import (
    DATA,
    POSTERIOR,
    axes_or_new,
    draw_intervals,
    label_axes,
    new_panels,
    window_of,
    wrapped,
)
from .estimates import Estimates


def plot_sensitivity(
    parameter: str,
    values: Sequence[Any],
    results: Sequence[Estimates],
    breakdown: Array | None,
    ax: Any,
) -> Any:
    import matplotlib

    first, count = results[0], len(results)
    zero = [0.0] * first.is_effect
    stacked = np.array([result.ends() for result in results]).transpose(1, 0, 2)
    if first.at.ndim == 1 and len(first.at) > 4:
        ax = axes_or_new(ax)
        order = np.argsort(first.at)
        window = window_of(*stacked[:2])
        colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, count))
        for i in range(count)[:: 1 if parameter == "assume" else -1]:
            name = values[i] if parameter == "assume" else f"{parameter} = {values[i]:.3g}"
            ends = [*results[i].ends(order)[:2], np.nan * first.at, np.nan * first.at]
            draw_intervals(ax, first.at[order], ends, window, "band", name, colours[i])
        label_axes(ax, first.axes[0], first.estimand)
        return ax
    points = range(min(len(first.at), 6))
    size = (
        (6.8, 1.6 + 0.4 * count)
        if parameter == "assume"
        else (6.8, 4.4 if len(points) == 1 else 2.8)
    )
    axes = np.ravel(new_panels(len(points), 1, size) if ax is None else ax)
    for i, panel in zip(points, axes, strict=False):
        ends = list(stacked[:, :, i])
        window = window_of(*ends, zero)
        label = first.estimand + f", at {first.point_labels()[i]}" * (
            not first.is_slope or len(first.at) > 1
        )
        if parameter == "assume":
            draw_intervals(panel, np.arange(count)[::-1], ends, window, "horizontal", "bounds")
            names = [
                n + " (rejected)" * (s == "rejected")
                for n, s in zip(values, [r.status[i] for r in results], strict=True)
            ]
            panel.set_yticks(
                np.arange(count)[::-1], [wrapped(n, 30) for n in names], parse_math=False
            )
            panel.set_ylim(-0.7, count - 0.3)
        else:
            finite = np.isfinite(values)
            draw_intervals(
                panel,
                np.array(values)[finite],
                [end[finite] for end in ends],
                window,
                "band",
                "bounds",
            )
            if breakdown is not None and np.isfinite(breakdown[i]):
                panel.axvline(breakdown[i], color=POSTERIOR, ls=":", label="sign lost")
        for position in zero:
            (panel.axvline if parameter == "assume" else panel.axhline)(
                position, color=DATA, lw=0.8, zorder=0
            )
        label_axes(
            panel,
            *((label, "") if parameter == "assume" else (parameter, label)),
            i == 0,
        )
    return axes[0] if len(axes) == 1 else axes

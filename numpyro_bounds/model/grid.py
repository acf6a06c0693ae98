"""The values of the outcome's causes at which shape assumptions are imposed."""

import numpy as np

from ..assumptions import Grid
from ..core.arrays import Array, few_levels, fingerprint, quantile_sample, quantiles
from .graph import Graph
from .target import Target


def _line(column: Array, weights: Array, count: int, wanted: Array) -> Array:
    """Values over a column's range, dense where the data are, that include the ``wanted`` ones."""
    low, high = column.min(), column.max()
    if (levels := few_levels(column[:, None], count)) is not None:
        base = column[levels[0]]
    else:
        steps = np.linspace(0, 1, 201)
        path = np.maximum.accumulate(quantiles(column, steps, weights))
        base = np.interp(np.linspace(0, 2, count), steps + (path - low) / (high - low), path)
    wanted = np.unique(wanted[(wanted >= low) & (wanted <= high)])
    wanted = wanted if len(wanted) <= 48 else wanted[:0]
    line = np.unique(np.concatenate([base, wanted]))
    # Nearly equal points would make slopes out of rounding error.
    close = np.diff(line) < 1e-5 * (high - low)
    return line[~np.concatenate([[False], close])]


def response_grid(graph: Graph, target: Target, functions: int) -> Grid:
    """Where shape assumptions are imposed: over the observed range, and at the target.

    There are about two points for each of the curve's ``functions``.
    """
    rows, sample = graph.working
    causes = graph.matrix(graph.causes, rows)
    width, wanted = causes.shape[1], causes[:0]
    if set(graph.causes) <= set(target.sites) and target.fixed:
        wanted = target.settings(graph.causes)
        wanted = wanted[
            ((wanted >= causes.min(axis=0)) & (wanted <= causes.max(axis=0))).all(axis=1)
        ]
    if width == 1:
        line = _line(causes[:, 0], sample.weights, max(20, 2 * functions), wanted[:, 0])
        return Grid(line[:, None], [np.arange(len(line))])
    loose = causes[quantile_sample(fingerprint(causes), sample.weights, 2 * width + 12)]
    anchors = [wanted[-1] if len(wanted) else sample.weights @ causes]
    anchors += list(loose[[1, -2]]) if width <= 5 else []
    points, lines = [loose, wanted], []
    for position, anchor in enumerate(anchors):
        for column in range(width):
            line = _line(
                causes[:, column], sample.weights, 6, wanted[: 0 if position else None, column]
            )
            lines.append(sum(map(len, points)) + np.arange(len(line)))
            points.append(np.where(np.arange(width) == column, line[:, None], anchor))
    return Grid(np.vstack(points), lines)

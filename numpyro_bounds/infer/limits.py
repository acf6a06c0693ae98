"""What the shape assumptions say of each objective on their own, whatever the data."""

import numpy as np
import scipy.sparse

from ..classes.question import Question
from ..core.arrays import Array, side_by_side
from ..core.sample import PILOT_ROWS
from ..model.grid import response_grid
from ..model.sites import Points
from ..solve.conic import Maximiser
from ..solve.program import SIDES, Limit

# With more objectives than this, only the outcome's range is used.
MOST_PROGRAMS = 200


def _by_range(question: Question) -> Array:
    target, (low, high) = question.target, question.outcome_range
    if not target.fixed:
        # A derivative has no limit, and a shift's effect is at most the range.
        factors = target.moved(question.graph, Points(np.zeros(1, int)))[1]
        return SIDES[:, None] * np.full(len(target), high - low if np.all(factors == 1) else np.inf)
    # A setting against itself is zero, so equal settings are merged first.
    codes = np.unique(target.settings(target.sites), axis=0, return_inverse=True)[1].ravel()
    merge = scipy.sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    weights = target.weights @ merge
    up, down = (weights.maximum(0).sum(axis=1), weights.minimum(0).sum(axis=1))
    with np.errstate(invalid="ignore"):
        parts = [
            np.where(part == 0, 0.0, part * end)
            for part, end in [(up, low), (down, high), (up, high), (down, low)]
        ]
    return np.array([parts[0] + parts[1], parts[2] + parts[3]])


def _by_shapes(question: Question) -> Array:
    """The least and greatest values over all curves on the grid that obey the shapes."""
    graph, target = question.graph, question.target
    grid = response_grid(graph, target, 10)

    def on_grid(points: Points) -> Array:
        at = side_by_side([points.values[name] for name in graph.causes], len(points))
        if at.shape[1] > 1:
            found = np.isclose(at[:, None], grid.points, 1e-9, 0).all(axis=2)
            found &= found.cumsum(axis=1) == 1
            return np.where(found.any(axis=1, keepdims=True), found, np.nan)
        line = grid.points[:, 0]
        outside = np.nan if target.fixed else None
        return np.array(
            [np.interp(at[:, 0], line, v, outside, outside) for v in np.eye(len(line))]
        ).T

    rows, sample = graph.sample.thinned(most=PILOT_ROWS // 10)
    weights = np.ones(1) if target.uniform else sample.weights * target.shares(graph, Points(rows))
    objectives = np.einsum(
        "mik,i->mk", target.combine(graph, Points(rows), on_grid), weights / weights.sum()
    )
    limits = []
    for shape in question.shapes:
        matrix, bound = shape.inequalities(grid)
        limits.append(Limit("below", matrix, np.broadcast_to(bound, len(matrix))))
    maximise = Maximiser(limits, len(grid.points))
    found = SIDES[:, None] * np.full(len(target), np.inf)
    for point in np.flatnonzero(np.isfinite(objectives).all(axis=1) & (target.levels == 0)):
        for side, sign in enumerate(SIDES):
            if (curve := maximise(sign * objectives[point]).point) is not None:
                found[side, point] = objectives[point] @ curve
    return found


def limits(question: Question) -> Array:
    """In the outcome's units, shaped (2, m)."""
    found, graph, target = _by_range(question), question.graph, question.target
    shaped = any(not question.obeys(shape) for shape in question.shapes)
    exact = target.fixed or not np.any(target.moved(graph, Points(np.zeros(1, int)))[1] == 1)
    if (
        shaped
        and exact
        and target.sites == graph.causes
        and len(target) <= MOST_PROGRAMS
        and not target.levels.all()
    ):
        low, high = _by_shapes(question)
        found = np.array([np.maximum(found[0], low), np.minimum(found[1], high)])
    return found

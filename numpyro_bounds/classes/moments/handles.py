"""Where assumptions take hold of a fit's coefficients."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...assumptions import Grid, Handles, Shape
from ...core.arrays import Array
from ...model.grid import response_grid
from ...model.sites import Points
from ...solve.program import Program
from ..question import Question
from .equations import products
from .fit import Fit


def rows_on_means(
    fit: Fit, grid: Grid, units: Points, matrix: Array, bound: Array
) -> tuple[Array, Array]:
    """Inequalities on a curve at the grid as distinct rows on each unit's μ: (units, rows, K)."""
    graph, count = fit.graph, len(units)
    units = units.take(slice(1)) if graph.parents <= set(graph.causes) else units
    psi = fit.equations.psi(units.under(graph.split(graph.causes, grid.points)))
    rows = matrix @ psi.reshape(len(grid.points), len(units), -1).transpose(1, 0, 2)
    lengths = np.linalg.norm(rows, axis=(0, 2))
    kept = np.flatnonzero(lengths > 1e-9 * np.abs(psi).max())
    # A straight line has the same slope everywhere: one row says it all.
    marks = np.column_stack([rows[0], bound])[kept] / lengths[kept, None]
    kept = kept[np.sort(np.unique(marks.round(9) + 0.0, axis=0, return_index=True)[1])]
    return np.broadcast_to(rows[:, kept], (count, len(kept), psi.shape[1])), bound[kept]


@dataclass(eq=False)
class CoefficientHandles(Handles):
    """For a program whose variables v give the coefficients ``origin + coordinates @ v``.

    ``pulls`` has the slopes of its objectives in the moments, as columns. With ``few``, shapes are
    imposed at only a few nodes. Where the data identify the curve, a ``trusted`` fit that leaves a
    range which every outcome obeys shows only that the basis is approximate. Bending it there
    would bias it elsewhere, so those rows are dropped.
    """

    question: Question
    fit: Fit
    coordinates: Array
    origin: Array
    pulls: Array
    trusted: Array | None
    few: bool = False

    def __post_init__(self) -> None:
        self.center, self.scale = self.fit.center, self.fit.scale

    @cached_property
    def grid(self) -> Grid:
        return response_grid(
            self.fit.graph, self.question.target, len(self.fit.equations.transform)
        )

    @cached_property
    def _typical(self) -> tuple[Points, Array]:
        return self.fit.equations.units.typical(self.few)

    def on_curves(self, shape: Shape, matrix: Array, bound: Array) -> tuple[Array, Array]:
        fit = self.fit
        equations = self.fit.equations
        units, phi = self._typical
        partialled = (
            equations.controls.width or equations.controls.effects or equations.further(slice(0, 1))
        )
        if partialled and np.abs(matrix.sum(axis=1)).max() > 1e-9:
            # A unit's level is then not all in φ, so only the mean curve's is known.
            units, phi = units.take(slice(1)), fit.mean_phi[None]
        on_means, bound = rows_on_means(fit, self.grid, units, matrix, bound)
        flat = on_means.reshape(-1, on_means.shape[2])
        rows = products(equations.pairs, flat, np.repeat(phi, len(bound), axis=0))
        bound = np.tile(bound, len(phi))
        if self.trusted is not None and self.question.obeys(shape):
            kept = rows @ self.trusted <= bound
            rows, bound = rows[kept], bound[kept]
        return rows @ self.coordinates, bound - rows @ self.origin

    def with_direct_effect(self, program: Program, size: float) -> Program:
        instruments = self.question.structure.instruments
        if instruments is None or not instruments.raw.size:
            raise ValueError("DirectEffect needs an instrument.")
        shifts = self.pulls.T @ self.fit.direct_shifts(instruments.direct)
        return program.widened(size * np.abs(shifts).sum(axis=1))

"""Taking controls and fixed effects out of any columns, in one pass over the rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array, chunks, gram, side_by_side, solve_gram
from ..core.devices import sum_rows
from ..core.sample import Sample
from .fixed_effects import FixedEffects

Rows = slice | Array
# A column with less than this share of its variance left is taken to have none.
ABSORBED = 1e-9


@dataclass(frozen=True, eq=False)
class Controls:
    """``columns`` gives ``width`` controls at any rows. The constant is implied."""

    sample: Sample
    columns: Callable[[Rows], Array]
    width: int
    effects: FixedEffects | None = None

    @classmethod
    def of(
        cls, sample: Sample, matrix: Array = None, effects: FixedEffects | None = None
    ) -> "Controls":
        matrix = np.empty((len(sample), 0)) if matrix is None else matrix
        return cls(sample, matrix.__getitem__, matrix.shape[1], effects)

    def partial(self, load: Callable[[slice], Array], width: int) -> "Partialled":
        """Regress the ``width`` columns that ``load`` gives on the controls."""
        weights, effects, count = self.sample.weights, self.effects, self.width
        totals: list[Array] = []

        def joined(rows: slice) -> tuple[Array, Array]:
            own = load(rows)
            columns = side_by_side([self.columns(rows), own], len(own)) if count else own
            if effects is not None:
                totals[:] = [sum(totals, effects.totals(rows, columns))]
            return weights[rows], columns

        # Every chunk makes a total for every level, so with fixed effects the chunks are longer.
        stride = (count + width) // (1 if effects is None else 8) + 1
        whole, means = sum_rows(_moments, (), joined, len(weights), stride)
        levels = None if effects is None else effects.solve(totals[0])
        within = whole - (np.outer(means, means) if levels is None else totals[0].T @ levels)
        varies = np.diag(within) > ABSORBED * np.diag(whole)
        within = (within + within.T) / 2 * varies * varies[:, None]
        slopes = solve_gram(within[:count, :count], within[:count, count:], ABSORBED)
        rest = within[count:, count:] - within[count:, :count] @ slopes
        varies = np.diag(rest) > ABSORBED * np.diag(whole)[count:]
        net = np.vstack([-slopes, np.eye(width)])
        constants = means @ net if levels is None else levels @ net
        return Partialled(self, rest * varies * varies[:, None], means[count:], slopes, constants)

    def residuals(self, columns: Array) -> Array:
        """What the controls leave of columns that are all in memory."""
        partialled = self.partial(columns.__getitem__, columns.shape[1])
        rest = np.empty(columns.shape, order="F")
        for rows in chunks(len(columns), self.width + columns.shape[1]):
            rest[rows] = partialled.residuals(rows, columns[rows])
        return rest


def _moments(_: None, weights: Array, columns: Array) -> tuple[Array, Array]:
    return gram(columns, weights), weights @ columns


@dataclass(frozen=True, eq=False)
class Partialled:
    """Columns' ``means``, and the ``gram`` matrix of what the controls leave of them.

    ``slopes`` and ``constants`` are their regression, with a constant for each level if there are
    fixed effects.
    """

    controls: Controls
    gram: Array
    means: Array
    slopes: Array
    constants: Array

    def residuals(self, rows: Rows, columns: Array) -> Array:
        """What the controls leave of the columns at some rows."""
        effects = self.controls.effects
        rest = columns - (
            self.constants if effects is None else effects.fitted(self.constants, rows)
        )
        if self.controls.width:
            rest -= (self.slopes.T @ self.controls.columns(rows).T).T
        rest[:, np.diag(self.gram) == 0] = 0
        return rest

"""The units of the model that has given coefficients."""

from collections.abc import Mapping

import numpy as np

from ...core.arrays import Array, regress, row_sums
from ...first_stage.instruments import Instruments
from ...model.sites import Points
from ..base import Population
from .fit import Fit


class RowPopulation(Population):
    """The rows of the data, each with its own curve.

    A row keeps the part of its outcome that the controls and the first stage's residual explain at
    the ``best`` coefficients.
    """

    def __init__(
        self, fit: Fit, best: Array, coefficients: Array, instruments: Instruments | None
    ) -> None:
        self._fit, (self._rows, sample) = fit, fit.graph.working
        self._batch, self.weights = fit.batch(self._rows), sample.weights
        columns, self._errors = self._batch.columns, fit.errors(self._batch, best)
        if instruments is not None and fit.equations.units.stage is None:
            residual = instruments.residual[self._rows]
            self._errors -= residual @ regress(residual, self._errors, self.weights)
        levels = columns[:, : fit.size + 1] @ np.append(-best, 1) - self._errors
        self._levels = levels - self.weights @ levels
        self._means = self._batch.phi @ fit.equations.table(coefficients)

    def _outcomes(self, chosen: Array, psi: Array) -> Array:
        values = row_sums(psi, self._means[chosen]) + self._levels[chosen]
        return self._fit.center + self._fit.scale * values

    def curves(self, chosen: Array, settings: Mapping[str, Array]) -> Array:
        graph, rows = self._fit.graph, self._rows[chosen]
        units = graph.units(rows) if graph.descendants(list(settings)) else Points(rows)
        psi = self._fit.equations.psi(units.under(settings))
        return self._outcomes(np.tile(chosen, len(psi) // len(rows)), psi).reshape(-1, len(rows)).T

    def observe(
        self, chosen: Array, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Array], Array]:
        return self._rows[chosen], {}, self._outcomes(chosen, self._batch.psi[chosen])

    def coefficients(self, chosen: Array) -> tuple[Array, Array]:
        fit, transform = self._fit, self._fit.equations.transform
        inner = fit.equations.units.covariance(
            Points(self._rows[chosen]), self._errors, self._batch.psi
        )
        means = self._means[chosen] + self._levels[chosen, None] * (
            np.arange(transform.shape[1]) == 0
        )
        return fit.theta(means), fit.scale**2 * transform @ inner @ transform.T

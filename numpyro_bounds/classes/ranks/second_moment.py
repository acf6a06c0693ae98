"""Σ(n), the covariance of θ given the node, fitted after μ so that ψᵀΣψ matches Var[Y | x, z]."""

from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, quantiles
from ...model.graph import Graph
from ...model.inputs import Inputs
from ...model.sites import Points
from ..base import Check
from ..moments.equations import LEAST_VARIANCE

RANK, MOST_ROWS = 3, 10_000
# The variance is flagged when it is off by more than this share, beyond chance.
TOLERATED = 0.25


def _regressors(inputs: Inputs) -> Array:
    means = [np.clip(weights @ points, -4, 4) for points, weights in inputs.quadrature]
    return np.column_stack(
        [np.ones(len(inputs.low)), *means, np.clip(inputs.covariates[:, :6], -4, 4)]
    )


def _products(graph: Graph, rows: Array, psi: Array) -> Array:
    return (_regressors(graph.inputs(Points(rows)))[:, :, None] * psi[:, None]).reshape(
        len(psi), -1
    )


@dataclass(frozen=True)
class SecondMoment:
    """Σ(n) = A(n)A(n)ᵀ + a small multiple of the identity, with A linear in the node.

    ``ratios`` has each of ``rows``' squared error over its variance.
    """

    graph: Graph
    factors: Array
    rows: Array
    ratios: Array

    @classmethod
    def fit(cls, graph: Graph, errors: Array, psi: Array) -> "SecondMoment":
        """From the working rows, by the normal likelihood, which is consistent for any law."""
        from scipy.optimize import minimize  # 0.1 s that `import numpyro_bounds` is spared

        some, sample = graph.working[1].thinned(most=MOST_ROWS)
        rows = graph.working[0][some]
        psi = psi[some]
        squares = errors[some] ** 2
        products = _products(graph, rows, psi)
        floor = LEAST_VARIANCE * (psi**2).sum(axis=1)
        start = 0.02 * np.random.default_rng(0).normal(size=(products.shape[1], RANK))
        start[0, 0] = 1
        start *= np.sqrt(sample.weights @ squares)
        ridge = 2 / sample.draws / (sample.weights @ squares + LEAST_VARIANCE)

        def loss(flat: Array) -> tuple[float, Array]:
            parts, gap = products @ flat.reshape(start.shape), flat - start.ravel()
            variance = (parts**2).sum(axis=1) + floor
            slope = sample.weights * (1 - squares / variance) / variance
            value = sample.weights @ (np.log(variance) + squares / variance) + ridge * gap @ gap
            return value, 2 * (products.T @ (parts * slope[:, None])).ravel() + 2 * ridge * gap

        best = minimize(
            loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 150}
        ).x
        variance = ((products @ best.reshape(start.shape)) ** 2).sum(axis=1) + floor
        return cls(graph, best.reshape(-1, psi.shape[1], RANK), rows, squares / variance)

    def covariance(self, units: Points) -> Array:
        factor = np.tensordot(_regressors(self.graph.inputs(units)), self.factors, 1)
        return factor @ factor.transpose(0, 2, 1) + LEAST_VARIANCE * np.eye(factor.shape[1])

    def check(self) -> Check:
        """The worst relative error of the variance across eighths of a cause or a noise."""
        graph = self.graph
        sample = self.graph.sample.take(self.rows)
        gaps = [0.0]
        weighted = sample.weights * (self.ratios - 1)
        noises = graph.inputs(Points(self.rows)).low
        for column in np.hstack([graph.matrix(graph.causes, self.rows), noises]).T:
            bins = np.searchsorted(quantiles(column, np.arange(1, 8) / 8, sample.weights), column)
            mass = np.maximum(np.bincount(bins, sample.weights), 1e-300)
            chance = np.bincount(bins, weighted**2 / sample.counts)
            gaps.append(((np.bincount(bins, weighted) ** 2 - chance) / mass).sum())
        gap = np.sqrt(max(gaps))
        return Check.of(
            gap, gap < TOLERATED,
            f"Beyond chance, the model's conditional variance is off the data's by {gap:.0%}.",
            f"The model's conditional variance is off by {gap:.0%}. The bounds of a `Response` "
            "outcome do not depend on it.",
        )  # fmt: skip

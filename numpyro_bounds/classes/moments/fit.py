"""Equations summed over all the rows: the Gram matrix and the moments."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array, chunks, inverse_root, side_by_side
from ...core.sample import PILOT_ROWS
from ...first_stage.partialling import ABSORBED, Partialled
from ...model.graph import Graph
from ...model.sites import Points
from ...model.target import Target
from .equations import Equations, Maps, products


class Batch(NamedTuple):
    """Some rows' ψ and φ, and their columns: the features, the outcome and any further ones."""

    points: Points
    psi: Array
    phi: Array
    columns: Array


@dataclass(frozen=True, eq=False)
class Fit:
    """The equations for the outcome less ``center`` and over ``scale``."""

    equations: Equations
    partialled: Partialled
    mean_phi: Array

    @classmethod
    def of(cls, equations: Equations) -> "Fit":
        weights, phis = equations.graph.sample.weights, []

        def load(rows: slice) -> Array:
            batch = _batch(equations, Points.of(rows))
            phis.append(weights[rows] @ batch.phi)
            return batch.columns

        width = equations.size + 1 + side_by_side(equations.further(slice(0, 1)), 1).size
        partialled = equations.controls.partial(load, width)
        return cls(equations, partialled, np.sum(phis, axis=0))

    @property
    def center(self) -> float:
        return self.graph.outcome_scale[0] * self.equations.has_constant

    @property
    def scale(self) -> float:
        return self.graph.outcome_scale[1]

    @property
    def graph(self) -> Graph:
        return self.equations.graph

    @property
    def size(self) -> int:
        return self.equations.size

    def batch(self, rows: Array) -> Batch:
        return _batch(self.equations, Points(rows))

    @cached_property
    def maps(self) -> Maps:
        found, within = self.equations.maps(self.partialled.gram), self.partialled.gram
        left = np.einsum("ij,ij->j", found.regressors, within @ found.regressors)
        # What is left of a feature that the controls explain is rounding error.
        alive = left > ABSORBED * np.diag(within)[: self.size]
        return found._replace(
            regressors=found.regressors * alive, instruments=found.instruments * alive
        )

    @property
    def means(self) -> Array:
        """The features' means. They are added back after partialling, so the constant stays."""
        return self.partialled.means[: self.size]

    @cached_property
    def gram(self) -> Array:
        within = self.maps.instruments.T @ self.partialled.gram @ self.maps.regressors
        return (within + within.T) / 2 + np.outer(self.means, self.means)

    @cached_property
    def moment(self) -> Array:
        within = self.maps.instruments.T @ self.partialled.gram @ self.maps.outcome
        return within + self.means * self.partialled.means[self.size]

    @cached_property
    def distinct(self) -> Array:
        """The features that the controls have not reduced to copies of the constant."""
        constant = (np.arange(self.size) == 0) | (not self.equations.has_constant)
        return self.maps.regressors.any(axis=0) | constant

    @cached_property
    def root(self) -> Array:
        return inverse_root(self.gram * self.distinct * self.distinct[:, None])

    @cached_property
    def coefficients(self) -> Array:
        return self.root @ (self.moment @ self.root)

    def error_variance(self, coefficients: Array) -> float:
        errors = self.maps.outcome - self.maps.regressors @ coefficients
        return max(float(errors @ self.partialled.gram @ errors), 1e-12)

    def errors(self, batch: Batch, coefficients: Array) -> Array:
        """Some rows' residuals, after the controls."""
        rest = self.partialled.residuals(batch.points.index, batch.columns)
        return rest @ (self.maps.outcome - self.maps.regressors @ coefficients)

    def regressors(self, points: Points) -> Array:
        """The features at any points, before partialling."""
        equations = self.equations
        return products(equations.pairs, equations.psi(points), equations.units(points))

    def theta(self, means: Array) -> Array:
        """θ in the model's own terms, from μ in the equations'."""
        transform = self.equations.transform
        return self.scale * means @ transform.T + self.center * transform[:, 0]

    def aimed(self, target: Target, batch: Batch) -> tuple[Points, Array, Array]:
        """The rows as units, ψ for each objective at them, and their φ."""
        units, drawn = target.units(self.graph, batch.points.rows)
        psi = target.combine(self.graph, units, self.equations.psi)
        return units, psi, batch.phi if drawn is None else self.equations.units.at(drawn)

    def objective(self, target: Target) -> tuple[Array, Array]:
        """The target as offsets plus linear functions of the coefficients.

        A group's mean keeps the part of its outcome that the features do not explain.
        """
        graph, (first, second) = self.graph, self.equations.pairs
        offset, everyone = np.zeros(len(target)), target.functional.among is None
        if target.uniform and everyone:
            psi = target.combine(graph, Points(np.zeros(1, int)), self.equations.psi)[:, 0]
            return offset, psi[:, first] * self.mean_phi[second]
        total = 0.0
        gaps = np.zeros(self.size + 1)
        repeats = target.repeats(graph)
        width = target.count * self.equations.transform.shape[0] * repeats + self.size
        for rows in chunks(len(graph.y), width // 4):
            batch = self.batch(np.arange(rows.start, rows.stop))
            weights = graph.sample.weights[rows]
            shares = weights * target.shares(graph, batch.points)
            _, psi, phi = self.aimed(target, batch)
            phi = phi * np.repeat(shares / repeats, repeats)[:, None]
            total = total + psi.transpose(0, 2, 1) @ (phi.sum(0)[None] if target.uniform else phi)
            gaps += (shares - weights) @ batch.columns[:, : self.size + 1]
        linear = np.asarray(total)[:, first, second] - np.outer(target.levels, gaps[:-1])
        return target.levels * gaps[-1], linear

    def direct_shifts(self, direct: Array) -> Array:
        """How the moments change as a unit of each raw instrument is added to the outcome."""
        weights = self.graph.sample.weights
        total = np.zeros((len(self.partialled.gram), direct.shape[1]))
        for rows in chunks(len(weights), len(total)):
            columns = self.batch(np.arange(rows.start, rows.stop)).columns
            total += (columns.T * weights[rows]) @ direct[rows]
        return self.maps.instruments.T @ total


def _made(equations: Equations, points: Points) -> Batch:
    psi, phi = equations.psi(points), equations.units(points)
    center, scale = equations.graph.outcome_scale
    y = (equations.graph.y[points.index] - center * equations.has_constant) / scale
    blocks = [products(equations.pairs, psi, phi), y, *equations.further(points.index)]
    return Batch(points, psi, phi, side_by_side(blocks, len(points)))


@lru_cache(maxsize=3)
def _whole(equations: Equations) -> Batch:
    """A small table's rows, kept while its few classes are at work but not by their result."""
    return _made(equations, Points(np.arange(len(equations.graph.y))))


def _batch(equations: Equations, points: Points) -> Batch:
    if len(equations.graph.y) > PILOT_ROWS:
        return _made(equations, points)
    return Batch(points, *(part[points.index] for part in _whole(equations)[1:]))

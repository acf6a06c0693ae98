"""The outcome's mean as products of features ψ of the treatment and φ of the unit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array, inverse_root, namespace, solve_gram
from ...first_stage.instruments import Instruments
from ...first_stage.partialling import Controls, Rows
from ...model.graph import Graph
from ...model.sites import Points
from ...model.stage_error import Stage

# Keeps Σ positive definite, in units of the outcome's variance.
LEAST_VARIANCE = 1e-5


def products(pairs: tuple[Array, Array], psi: Array, phi: Array) -> Array:
    """The chosen products of the columns of ``psi`` and ``phi``."""
    xp = namespace(psi, phi, pairs)
    if xp is not np:
        return psi[:, pairs[0]] * phi[:, pairs[1]]
    found = np.empty((len(pairs[0]), len(psi)))
    psi, phi = np.ascontiguousarray(psi.T), np.ascontiguousarray(phi.T)
    for row, first, second in zip(found, *pairs, strict=True):
        np.multiply(psi[first], phi[second], out=row)
    return found.T


class Nudge(NamedTuple):
    """φ's slope in something of each row, and that thing's slopes in a ``block`` of parameters."""

    change: Array
    block: slice
    jacobian: Array


class UnitFeatures:
    """φ: how units' curves may differ. The first is the constant, and here there is no other."""

    @property
    def stage(self) -> Stage | None:
        """The first stage that they are computed from, if there is one."""
        return None

    def __call__(self, points: Points) -> Array:
        """φ at some rows of the data."""
        return np.ones((len(points), 1))

    def at(self, units: Points) -> Array:
        """φ at units whose noises are given."""
        return self(units)

    def nudges(self, points: Points, phi: Array) -> Iterator[Nudge]:
        """The ways in which the first stage's parameters move φ."""
        return iter(())

    def typical(self, few: bool) -> tuple[Points, Array]:
        """Units on which to impose assumptions about every unit, and their φ."""
        return Points(np.zeros(1, int)), np.ones((1, 1))

    def covariance(self, units: Points, errors: Array, psi: Array) -> Array:
        """The covariance of ψ's coefficients at the units, to match the rows' squared errors."""
        # Here units differ in their level alone.
        level = np.diag(LEAST_VARIANCE + np.mean(errors**2) * (np.arange(psi.shape[1]) == 0))
        return np.tile(level, (len(units), 1, 1))


class Maps(NamedTuple):
    """Combinations of the partialled columns: features, the outcome, and further columns.

    The coefficients make ``outcome − regressors @ β`` orthogonal to the ``instruments``.
    """

    regressors: Array
    outcome: Array
    instruments: Array


@dataclass(frozen=True, eq=False)
class Equations:
    """Least squares, with a coefficient for each of ``pairs``, after taking out the ``controls``.

    ψ is the model's features times ``transform``. With ``has_constant``, its first is one.
    """

    graph: Graph
    controls: Controls
    transform: Array
    units: UnitFeatures
    pairs: tuple[Array, Array]
    has_constant: bool

    @property
    def size(self) -> int:
        return len(self.pairs[0])

    def psi(self, points: Points) -> Array:
        return (self.transform.T @ self.graph.features(points).T).T

    def table(self, coefficients: Array) -> Array:
        """Coefficients, shaped (..., size), laid out as (..., φ, ψ), so that μ = φ @ table."""
        shape = (*coefficients.shape[:-1], self.pairs[1].max() + 1, self.transform.shape[1])
        table = np.zeros(shape)
        table[..., self.pairs[1], self.pairs[0]] = coefficients
        return table

    def further(self, rows: Rows) -> list[Array]:
        """The columns that :meth:`maps` needs beyond the features and the outcome."""
        return []

    def maps(self, gram: Array) -> Maps:
        identity = np.eye(len(gram))
        return Maps(identity[:, : self.size], identity[:, self.size], identity[:, : self.size])

    def anchoring(self, gram: Array, maps: Maps) -> "Anchoring | None":
        return None


class Anchoring(NamedTuple):
    """What the first stage's error does through :class:`Anchored` equations.

    ``index_columns`` has the instruments' index, and ``on_index`` regresses the
    instruments on it. ``level`` marks the coefficients of the units' levels. The part of the
    outcome that those and the residual explain is ``confounding[0] + confounding[1] @ β``.
    """

    index_columns: slice
    on_index: Array
    level: Array
    confounding: tuple[Array, Array]


@dataclass(frozen=True, eq=False)
class Anchored(Equations):
    """Least squares in which only the instruments can identify a line.

    The units' levels are made orthogonal to the instruments' index, as they are in the population.
    If ``controlled``, the linear first stage's residual is a control as well. Without those, the
    bends of a flow would stand in for the instrument.
    """

    instruments: Instruments
    controlled: bool = True

    def further(self, rows: Rows) -> list[Array]:
        return [self.instruments.residual[rows], self.instruments.index[rows]]

    def _parts(self, gram: Array) -> tuple[slice, Array, Array]:
        width, size = self.instruments.x.shape[1], self.size
        residual = slice(size + 1, size + 1 + width)
        index = slice(size + 1 + width, None)
        level = (self.pairs[0] == 0) & (self.pairs[1] > 0)
        columns = np.eye(len(gram))[:, : size + 1]
        columns[index, :size] -= solve_gram(gram[index, index], gram[index, :size]) * level
        root = inverse_root(gram[residual, residual])
        controlled = columns.copy()
        controlled[residual] -= root @ (root.T @ gram[residual] @ columns) * self.controlled
        return index, level, controlled

    def maps(self, gram: Array) -> Maps:
        controlled = self._parts(gram)[2]
        return Maps(controlled[:, :-1], controlled[:, -1], controlled[:, :-1])

    def anchoring(self, gram: Array, maps: Maps) -> Anchoring:
        index, level, _ = self._parts(gram)
        on_index = solve_gram(gram[index, index], gram[index] @ maps.instruments)
        # The residual's coefficient is what the maps took out, and the levels' are their own.
        outcome = np.eye(len(gram))[:, self.size] - maps.outcome
        features = maps.regressors - np.eye(len(gram))[:, : self.size] * ~level
        return Anchoring(index, on_index, level, (outcome, features))

"""How the misfit and the objectives depend on the parameters, away from the best fit."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...core.arrays import Array, gram, row_sums
from ...model.sites import Points
from ...model.target import Target
from .outcome import MEAN, Outcome, View

# Σ's parameters may move this far in all, which is a factor of 1.6 for a log scale.
SPREAD_RADIUS = 0.5
# What is nonlinear is evaluated on this many points, which stand for all as in the linear part.
SOME_POINTS = 384
# A direction that does not move the mean at first is tried this far out.
FARTHEST_STEP = 30.0


def at_lanes(outcome: Outcome, view: View, lanes: Array) -> tuple[Array, Array]:
    """The mean at each point for each row of parameters, and its slopes in the points' vectors."""
    every = view.take(np.tile(np.arange(len(view)), len(lanes)))
    values = outcome(np.repeat(lanes, len(view), axis=0), every)
    shape = len(lanes), len(view)
    return values.outputs[:, MEAN].reshape(shape), values.slopes[:, MEAN].reshape(*shape, -1)


def pulled_back(view: View, weights: Array, slopes: Array) -> Array:
    """Each lane's weighted sum of the mean's slopes in the parameters."""
    totals = (weights[:, :, None] * slopes).transpose(0, 2, 1) @ view.features
    return totals[:, view.slots, np.arange(len(view.slots))]


@dataclass(frozen=True, eq=False)
class Geometry:
    """The mean at the weighted points of ``view``, as the parameters depart from ``origin``.

    ``spread`` marks Σ's parameters, with the weight that each has in their length.
    """

    outcome: Outcome
    view: View
    weights: Array
    origin: Array
    spread: Array
    thinned: bool

    @cached_property
    def jacobian(self) -> Array:
        return np.nan_to_num(self.outcome(self.origin, self.view).jacobian())

    @cached_property
    def gram(self) -> Array:
        return gram(self.jacobian, self.weights)

    def some(self, count: int) -> Array:
        return np.arange(0, count, -(-count // SOME_POINTS) if self.thinned else 1)

    @cached_property
    def _few(self) -> tuple[View, Array, Array, Array]:
        some = self.some(len(self.view))
        view = self.view.take(some)
        weights = self.weights[some] / self.weights[some].sum()
        return (
            view,
            weights,
            self.outcome(self.origin, view).outputs[:, MEAN],
            gram(self.jacobian[some], weights),
        )

    def misfit(self, moves: Array, slack: float) -> tuple[Array, Array]:
        """The square of each move's misfit, with Σ's share of the slack; and half its gradient."""
        view, weights, center, matrix = self._few
        means, slopes = at_lanes(self.outcome, view, self.origin + moves)
        gaps = means - center
        whole, part = moves @ self.gram, moves @ matrix
        floor = 1e-3 * slack**2
        ratio = (row_sums(whole, moves) + floor) / (row_sums(part, moves) + floor)
        squares = ratio * (gaps**2 @ weights)
        gradient = ratio[:, None] * pulled_back(view, gaps * weights, slopes)
        gradient += (whole - ratio[:, None] * part) * (
            (gaps**2 @ weights) / (row_sums(part, moves) + floor)
        )[:, None]
        capped = moves * self.spread * (slack / SPREAD_RADIUS) ** 2
        return np.nan_to_num(squares, nan=np.inf) + row_sums(capped, moves), np.nan_to_num(
            gradient
        ) + capped

    @cached_property
    def linear(self) -> bool:
        """Whether the mean is linear in the parameters."""
        view, _, center, _ = self._few
        move = np.cos(np.arange(len(self.origin)) + 1.0) * (self.spread == 0)
        gaps = self.outcome(self.origin + move, view).outputs[:, MEAN] - center
        return bool(np.allclose(gaps, self.jacobian[self.some(len(self.view))] @ move, 1e-7, 1e-7))

    def secant(self, slack: float) -> Array:
        """The Gram matrix, stiffened along any direction in which the mean soon bends away.

        Without that, a direction that hardly matters at first would be followed far too far.
        """
        if self.linear or not self.thinned:
            return self.gram
        sizes = np.sqrt(np.diag(self.gram))
        sizes = np.where(sizes > 1e-6 * sizes.max(), sizes, sizes.max())
        free = np.flatnonzero(self.spread == 0)
        values, turn = np.linalg.eigh((self.gram / sizes / sizes[:, None])[np.ix_(free, free)])
        vectors = np.eye(len(sizes))[:, free] @ turn
        directions, values = (vectors / sizes[:, None]).T, np.maximum(values, 0)
        steps = np.minimum(
            slack / np.sqrt(values + 1e-300), FARTHEST_STEP / np.abs(directions).max(axis=1)
        )
        pending, stiffness = np.arange(len(values)), values.copy()
        for _ in range(12):
            moves = directions[pending] * steps[pending, None]
            reached = self.misfit(np.vstack([moves, -moves]), slack)[0].reshape(2, -1).min(axis=0)
            steep = reached > (2 * slack) ** 2
            pending = pending[steep]
            if not len(pending):
                break
            steps[pending] *= np.maximum((slack**2 / reached[steep]) ** 0.25, 0.1)
            stiffness[pending] = (slack / steps[pending]) ** 2
        turned = vectors * sizes[:, None]
        return self.gram + turned * (stiffness - values) @ turned.T


@dataclass(frozen=True, eq=False)
class Averages:
    """The target's mean over weighted ``units``, whose own ``view`` gives their vectors."""

    outcome: Outcome
    target: Target
    units: Points
    view: View
    weights: Array

    def take(self, some: Array) -> "Averages":
        weights = self.weights[some] * self.weights.sum() / self.weights[some].sum()
        return Averages(
            self.outcome, self.target, self.units.take(some), self.view.take(some), weights
        )

    def under(self, target: Target) -> tuple[View, Array]:
        """The units under each of the target's settings in turn, and the factors on its weights."""
        points, factors = target.moved(self.outcome.graph, self.units)
        tiled = self.view.take(np.tile(np.arange(len(self.units)), target.count))
        return replace(tiled, unit=self.outcome.units(points)), factors

    def linearise(self, v: Array, points: slice) -> tuple[Array, Array]:
        """Some objectives' values for each unit, (m, units), and their means' slopes."""
        target = self.target.take(points)
        view, factors = self.under(target)
        values = self.outcome(v, view)
        each = (target.weights @ values.outputs[:, MEAN].reshape(target.count, -1)) * factors
        slopes = (target.weights @ values.slopes[:, MEAN].reshape(target.count, -1)).reshape(
            *each.shape, -1
        )
        return each, pulled_back(
            self.view, np.broadcast_to(factors * self.weights, each.shape), slopes
        )

    @cached_property
    def _by_objective(self) -> tuple[View, Array]:
        """Each objective's own points in turn, and their weights."""
        view, factors = self.under(self.target)
        weights, count = self.target.weights, len(self.units)
        terms = np.diff(weights.indptr).max()
        places = np.minimum(weights.indptr[:-1, None] + np.arange(terms), weights.nnz - 1)
        used = weights.data[places] * (np.arange(terms) < np.diff(weights.indptr)[:, None])
        index = weights.indices[places][:, :, None] * count + np.arange(count)
        shares = used[:, :, None] * (factors * self.weights)[:, None]
        return view.take(index.ravel()), np.broadcast_to(shares, index.shape).reshape(
            len(index), -1
        )

    def at_lanes(self, lanes: Array, objectives: Array) -> tuple[Array, Array]:
        """One objective for each row of parameters, and its gradient."""
        view, weights = self._by_objective
        count = weights.shape[1]
        view = view.take((objectives[:, None] * count + np.arange(count)).ravel())
        values = self.outcome(np.repeat(lanes, count, axis=0), view)
        flat = weights[objectives].ravel()
        gradient = (
            (flat[:, None] * np.nan_to_num(values.jacobian()))
            .reshape(len(lanes), count, -1)
            .sum(axis=1)
        )
        return (flat * values.outputs[:, MEAN]).reshape(len(lanes), -1).sum(axis=1), gradient

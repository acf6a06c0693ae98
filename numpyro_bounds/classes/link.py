"""A probit, logit or exponential mean, in an index of the treatment and its first-stage residual.

These are the control functions of Rivers and Vuong (1988) and of Wooldridge (1997).
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, ndtr

from ..core.arrays import (
    Array,
    gram,
    location_scale,
    regress,
    side_by_side,
    solve_gram,
    standardise,
)
from ..core.chance import beyond_chance
from ..core.sample import PILOT_ROWS, Sample
from ..first_stage.instruments import Instruments
from ..first_stage.score_tests import legendre, whitened
from ..model.graph import Graph
from ..model.sites import Points
from ..model.target import Target
from .base import ModelClass
from .estimate import Estimator, Linearised
from .question import Question

Link = Callable[[Array], tuple[Array, Array]]
"""From an index to the mean and its slope."""

# An outcome piles up against one end if that is within this many standard deviations of its mean,
# and the other end is this many times as far.
PILED_WITHIN, PILED_RATIO = 2.5, 1.5
# With more controls than this, the index has only their fits of the outcome and the treatment.
MOST_CONTROLS = 40
MOST_STEPS = 40
# The class is for outcomes that such a curve describes. A hump is not one: there the curves that
# it leaves out explain, beyond chance, over this share of what it does itself.
MOST_LEFT_OUT = 0.05


def _probit(index: Array) -> tuple[Array, Array]:
    return ndtr(index), np.exp(-(index**2) / 2) / np.sqrt(2 * np.pi)


def _logit(index: Array) -> tuple[Array, Array]:
    mean = expit(index)
    return mean, mean * (1 - mean)


def _exponential(index: Array) -> tuple[Array, Array]:
    mean = np.exp(np.minimum(index, 30))
    return mean, mean


def _origin_and_unit(graph: Graph, two_valued: bool) -> tuple[float, float] | None:
    """The end from which the outcome is measured and the signed unit, if it has such an end."""
    center, scale = graph.outcome_scale
    low = graph.y.min()
    high = graph.y.max()
    if two_valued:
        return low, high - low
    near, far = sorted((low, high), key=lambda end: abs(end - center))
    piled = abs(near - center) < min(PILED_WITHIN * scale, abs(far - center) / PILED_RATIO)
    return (near, center - near) if piled else None


@dataclass(frozen=True, repr=False)
class LinkClass(ModelClass):
    """``binary`` says that the link is for a two-valued outcome."""

    name: str
    assumes: str
    link: Link
    binary: bool = False

    def applies(self, question: Question) -> bool:
        graph, instruments = question.graph, question.structure.instruments
        if not (question.loss.nonparametric and graph.instrumented and question.curvature):
            return False
        moved = instruments is not None and not instruments.relevance.mean_unmoved.size
        suits = question.evidence.two_valued == self.binary and not graph.effects
        if not (moved and suits and _origin_and_unit(graph, self.binary)):
            return False
        return self.fit(question).describes_the_data

    def fit(self, question: Question) -> "_Index":
        graph, instruments = question.graph, question.structure.instruments
        assert instruments is not None
        return question.evidence.once(self, lambda: _Index(self, graph, instruments))


class _Index(Estimator):
    """The quasi-likelihood fit, which is consistent whenever the mean is right."""

    def __init__(self, kind: LinkClass, graph: Graph, instruments: Instruments) -> None:
        self.kind = kind
        adjustment = instruments.adjustment
        x = graph.matrix(graph.causes)
        origin, unit = _origin_and_unit(graph, kind.binary) or (0, 1)
        center, scale = graph.outcome_scale
        self.origin, self.unit = (origin - center) / scale, unit / scale
        self.y, self.instruments = (graph.y - origin) / unit, instruments
        self.x_center, self.x_scale = location_scale(x, graph.sample.weights)
        controls = [(graph.y - center) / scale - instruments.y, instruments.location]
        if adjustment.controls.width <= MOST_CONTROLS:
            controls = [adjustment.columns(slice(None))]
        blocks = [(x - self.x_center) / self.x_scale, instruments.residual, np.ones(len(x))]
        self.features = side_by_side([*blocks, *controls], len(x))
        self.coefficients = np.zeros(self.features.shape[1])
        rows, few = graph.sample.thinned(most=PILOT_ROWS)
        if few is not graph.sample:
            self._climb(rows, few)
        self._climb(slice(None), graph.sample)

    def _scores(self, rows: slice | Array) -> tuple[Array, Array, Array]:
        """Each row's residual, the slope of its mean, and that slope over its variance."""
        mean, slope = self.kind.link(self.features[rows] @ self.coefficients)
        variance = np.maximum(mean * (1 - mean) if self.kind.binary else mean, 1e-10)
        return self.y[rows] - mean, slope, slope / variance

    def _climb(self, rows: slice | Array, sample: Sample) -> None:
        """Fisher scoring. A ridge worth a hundredth of a row keeps a separated dummy finite."""
        features, ridge = self.features[rows], 0.01 / sample.draws
        for _ in range(MOST_STEPS):
            errors, slope, precision = self._scores(rows)
            self.information = gram(features, sample.weights * slope * precision)
            self.information += ridge * np.eye(len(self.information))
            gradient = (sample.weights * precision * errors) @ features - ridge * self.coefficients
            step = solve_gram(self.information, gradient)
            length = np.sqrt(sample.weights @ (features @ step) ** 2)
            self.coefficients = self.coefficients + step / max(length, 1.0)
            if gradient @ step < 1e-4 / sample.draws:
                break

    @cached_property
    def describes_the_data(self) -> bool:
        rows, sample = self.instruments.sample.thinned(most=PILOT_ROWS)
        errors = self._scores(rows)[0]
        width = len(self.x_center)
        weights = sample.weights
        lines = standardise(self.features[rows, : 2 * width], weights)
        curves = [legendre(line, 3) for line in lines.T]
        curves += [a[:, 0] * b[:, 0] for a, b in itertools.combinations(curves[:12], 2)]
        curves = whitened(side_by_side(curves, len(rows)), np.ones((len(rows), 1)), weights)
        chance = (sample.unit_totals(curves * errors[:, None]) ** 2).sum()
        left = beyond_chance(
            np.sum(((weights * errors) @ curves) ** 2), chance, curves.shape[1] / 3
        )
        fitted = self.y[rows] - errors
        return bool(left**2 <= MOST_LEFT_OUT * (weights @ (fitted - weights @ fitted) ** 2))

    def estimate(self, question: Question, target: Target, rows: Array) -> Linearised:
        graph, width = question.graph, len(self.x_center)
        weights, features = graph.sample.weights[rows], self.features[rows]
        weights = weights / weights.sum()
        on_x, on_residual = self.coefficients[: 2 * width].reshape(2, -1)
        rest = features[:, width:] @ self.coefficients[width:]
        points, factors = target.moved(graph, Points(rows))
        x = side_by_side([points.values[name] for name in graph.causes], len(points))
        x = ((x - self.x_center) / self.x_scale).T.reshape(width, target.count, len(rows))
        mean, slope = self.kind.link(np.tensordot(on_x, x, 1) + rest)
        shares = target.shares(graph, Points(rows))
        each, change = ((target.weights @ part) * factors * shares for part in (mean, slope))
        along = [((target.weights @ (slope * own)) * factors * shares) @ weights for own in x]
        gradient = np.vstack([*along, ((change * weights) @ features[:, width:]).T])

        errors, slope, precision = self._scores(rows)
        pull = features @ solve_gram(self.information, gradient) * precision[:, None]
        # The first stage's error moves every residual along the instruments' index.
        index, values = self.instruments.index[rows], each @ weights
        through = index @ regress(index, pull * slope[:, None] - change.T, weights)
        stage = through * (self.instruments.residual[rows] @ on_residual)[:, None]
        # Averaging over only these rows adds the error of a mean of so many.
        averaging = (each - np.outer(values, shares)).T * np.sqrt(len(graph.y) / len(rows))
        influence = self.unit * (pull * errors[:, None] + stage + averaging)
        return Linearised(self.origin * target.levels + self.unit * values, influence, pull)


_CONTROLLED = "given the first stage's residual, the mean is"
PROBIT = LinkClass("probit", f"{_CONTROLLED} a probit curve", _probit, binary=True)
LOGIT = LinkClass("logit", f"{_CONTROLLED} a logistic curve", _logit, binary=True)
EXPONENTIAL = LinkClass("exponential", f"{_CONTROLLED} exponential", _exponential)

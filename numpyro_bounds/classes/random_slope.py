"""A first stage with a random slope, as in Garen (1984) and Card (2001).

If x = a + b·z, and (a, b) are jointly normal with the outcome's intercept and slope, then those
shift with r/s² and r·z/s², for the first stage's residual r and its variance s²(z).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.arrays import Array, gram, regress, residuals, side_by_side, solve_gram, standardise
from ..core.sample import PILOT_ROWS, Sample
from ..first_stage.instruments import Instruments
from ..first_stage.score_tests import normal_scores, score_test, whitened
from ..model.sites import Points
from ..model.stage_error import Stage
from .base import Fitted, ModelClass
from .moments.equations import Anchored, Nudge, UnitFeatures
from .moments.fit import Fit
from .moments.visible import visible_curvature
from .moments.within_curvature import Limited
from .question import Question

# The class applies once a test at this level finds that the spread changes.
SPREAD_LEVEL = 0.001
# Over this share of the change must be left once the treatment is put on a normal scale.
LEAST_CHANGE_LEFT = 0.3
# A fitted variance is kept above this share of its mean, as a parabola can dip below zero.
LEAST_VARIANCE = 0.1
# With less of its variance left than this, the treatment is a function of the instruments.
LEAST_RESIDUAL = 1e-3
STEP = 1e-5


def _size(residual: Array) -> Array:
    """How far out a standardised residual is, capped so that outliers decide no test."""
    return np.minimum(np.abs(residual), 3)


@dataclass(frozen=True, eq=False)
class _Spread(UnitFeatures, Stage):
    """The residual's variance as a parabola in the standardised index, and the features it gives.

    Its parameters are the first stage's slope, and then the parabola's three coefficients.
    """

    instruments: Instruments

    @property
    def stage(self) -> Stage:
        return self

    @property
    def size(self) -> int:
        return 4

    @cached_property
    def _scales(self) -> list[float]:
        found, weights = self.instruments, self.instruments.sample.weights
        return [
            np.sqrt(weights * v[:, 0] @ v[:, 0] + 1e-300) for v in (found.index, found.residual)
        ]

    def _parts(self, rows: slice | Array) -> tuple[Array, Array, Array]:
        index = self.instruments.index[rows, 0] / self._scales[0]
        residual = self.instruments.residual[rows, 0] / self._scales[1]
        return index, residual, side_by_side([np.ones(len(index)), index, index**2], len(index))

    @cached_property
    def _variance(self) -> Array:
        _, residual, powers = self._parts(slice(None))
        return regress(powers, residual**2, self.instruments.sample.weights)

    @cached_property
    def changes(self) -> bool:
        rows, sample = self.instruments.sample.thinned(most=PILOT_ROWS)
        if sample.weights @ self.instruments.residual[rows, 0] ** 2 < LEAST_RESIDUAL:
            return False
        _, residual, powers = self._parts(rows)
        # The parabola's coefficient is the slopes' variance. A negative one comes from something
        # else, such as a treatment's floor and ceiling.
        curves = powers[:, 1 : 2 + (self._variance[2] > 0)]
        tail = score_test(_size(residual)[:, None], curves, powers[:, :1], sample)
        return tail < SPREAD_LEVEL and not self._merely_skewed(rows, sample)

    def _merely_skewed(self, rows: Array, sample: Sample) -> bool:
        """Whether the noise is skewed, and the spread is steady on the treatment's normal scale.

        A wage or a price spreads out as it rises, though every unit responds alike.
        """
        _, residual, powers = self._parts(rows)
        weights, usual = sample.weights, self.instruments.location[rows]
        noise = residual / np.sqrt(np.maximum(powers @ self._variance, LEAST_VARIANCE))
        if score_test(_size(noise)[:, None], noise[:, None], powers[:, :1], sample) >= SPREAD_LEVEL:
            return False
        scores = normal_scores(self.instruments.x[rows, 0] + usual[:, 0], weights)
        rest = residuals(scores, side_by_side([powers, usual, usual**2], len(rows)), weights)
        curves = whitened(powers[:, 1:], powers[:, :1], weights).T * weights
        before, after = (
            np.linalg.norm(curves @ _size(standardise(r, weights))) for r in (residual, rest)
        )
        return bool(after < LEAST_CHANGE_LEFT * before)

    @staticmethod
    def _features(index: Array, residual: Array, variance: Array) -> Array:
        weighted = residual / np.maximum(variance, LEAST_VARIANCE)
        return side_by_side([np.ones(len(index)), weighted, weighted * index], len(index))

    def __call__(self, points: Points) -> Array:
        index, residual, powers = self._parts(points.index)
        return self._features(index, residual, powers @ self._variance)

    def nudges(self, points: Points, phi: Array) -> Iterator[Nudge]:
        index, residual, powers = self._parts(points.index)
        variance = powers @ self._variance
        yield Nudge(
            (self._features(index, residual + STEP, variance) - phi) / STEP,
            slice(1),
            -index[:, None],
        )
        yield Nudge(
            (self._features(index, residual, variance + STEP) - phi) / STEP, slice(1, 4), powers
        )

    def scores(self, rows: Array) -> Array:
        index, residual, powers = self._parts(rows)
        excess = residual**2 - powers @ self._variance
        return side_by_side([index * residual, powers * excess[:, None]], len(rows))

    def loadings(self, slopes: Array) -> Array:
        rows, sample = self.instruments.sample.thinned(most=PILOT_ROWS)
        return np.vstack(
            [slopes[:1], solve_gram(gram(self._parts(rows)[2], sample.weights), slopes[1:])]
        )

    def typical(self, few: bool) -> tuple[Points, Array]:
        return Points(np.zeros(1, int)), np.eye(1, 3)


class RandomSlope(ModelClass):
    name = "random slope"
    assumes = (
        "units respond to the instrument, and to the treatment, with slopes that are jointly normal"
    )
    keeps_ranks = False

    def _spread(self, question: Question) -> _Spread:
        instruments = question.structure.instruments
        assert instruments is not None
        return question.evidence.once(_Spread, lambda: _Spread(instruments))

    def applies(self, question: Question) -> bool:
        graph, structure = question.graph, question.structure
        if not (
            graph.instrumented and graph.response and structure.width == 1 and question.curvature
        ):
            return False
        moved = structure.instruments and not structure.instruments.relevance.mean_unmoved.size
        return bool(moved) and self._spread(question).changes

    def fit(self, question: Question) -> Fitted:
        def fit() -> Fitted:
            visible = visible_curvature(question.structure)
            spread = self._spread(question)
            first, second = np.nonzero((visible.degrees[:, None] <= 1) | (np.arange(3) == 0))
            controls = question.evidence.adjustment.controls
            equations = Anchored(
                question.graph,
                controls,
                visible.transform,
                spread,
                (first, second),
                True,
                spread.instruments,
            )
            return Limited(Fit.of(equations), visible.limit.take(first), question)

        return question.evidence.once(self.name, fit)

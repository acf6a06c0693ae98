"""Bounds under a limit on curvature, with bias-aware intervals.

This follows Donoho (1994) and Armstrong and Kolesár (2018). Each ridge gives an estimate, a
worst-case bias over the curves within the limit, and a standard error. Each objective takes the
ridge whose 95% interval is shortest. The program finds its bias: the most that a departure from
the fit, within the limit, can move it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtri

from ...assumptions import Leak, Shape
from ...core.arrays import Array, inverse_root
from ...core.chance import by_chance, folded_normal_quantile
from ...core.sample import PILOT_ROWS
from ...solve.exact import feasible_region, least_misfit
from ...solve.program import Limit, Program, Solution
from ...solve.solvers import Task
from ..base import Fitted, Population, Posed
from ..estimate import blocks
from ..influence import Influence, variance_rows
from ..question import Question
from ..regions import closest_fit, direct_misfit
from .fit import Fit
from .handles import CoefficientHandles
from .linearise import Linearisation
from .population import RowPopulation
from .ridge import Ridges
from .visible import Ellipsoid

LOG_RIDGES = np.linspace(-19, 9, 41)
# The ridge is chosen by a covariance from this many rows, as a rough one chooses nearly as well.
CHOOSING_ROWS = 2500
# A spline of this basis's size can miss a curve that obeys a shape by about this much.
APPROXIMATION = 0.03
# Shapes narrow the bias only if they leave room: the least curvature that obeys them must be under
# this share of the limit. The line is then taken to lie in a confidence set of this level.
ROOM, LINE_LEVEL = 0.5, 0.001


@dataclass(frozen=True, eq=False)
class Limited(Fitted):
    """A fit whose coefficients lie within a multiple of the ``limit``.

    With ``widens``, the limit is a multiple of what the fit itself needs if that is more. ``leaks``
    has the Gram matrix of each leak, on coefficients that are left out of the fit.
    """

    fit: Fit
    limit: Ellipsoid
    question: Question
    widens: bool = False
    leaks: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def ridges(self) -> Ridges:
        fit = self.fit
        limit = self.limit._replace(amplitudes=np.where(fit.distinct, self.limit.amplitudes, 0.0))
        return Ridges.of(fit.gram, fit.moment, np.isinf(limit.amplitudes), limit.axes())

    def _likeliest(self, most_rows: float) -> float:
        size = min(self.fit.graph.sample.counting_copies.effective, most_rows)
        first = self.ridges.coefficients(self.ridges.likeliest(1 / size))
        return self.ridges.likeliest(self.fit.error_variance(first) / size)

    @cached_property
    def pilot(self) -> float:
        """The ridge that fits the whole curve best."""
        return self._likeliest(np.inf)

    @cached_property
    def linearisation(self) -> Linearisation:
        ridges, adjustment = self.ridges, self.question.evidence.adjustment
        root = ridges.turn * np.sqrt(ridges.gains(self.pilot))
        return Linearisation(self.fit, ridges.coefficients(self.pilot), root, adjustment)

    @cached_property
    def covariance(self) -> Array:
        """The covariance of the moments along the ridges' directions, from both stages."""
        tally = self.linearisation.tally(self.ridges.turn, None, most=CHOOSING_ROWS)
        return tally.totals().covariance()

    @cached_property
    def needed(self) -> float:
        """How much the fit itself bends, if that is more than the limit allows.

        It is judged as if from a limited sample. A huge one would count the basis's own small
        errors as bends.
        """
        return max(self.ridges.size(self._likeliest(PILOT_ROWS)), 1.0) if self.widens else 1.0

    def shortest(self, aims: Array, radius: float) -> Array:
        """For each objective, given along the directions, the ridge of the shortest interval."""
        ridges, grid = self.ridges, np.exp(LOG_RIDGES)
        weights = aims * ridges.gains(grid)[:, None]
        error = np.sqrt(np.maximum(np.sum(weights @ self.covariance * weights, axis=2), 1e-30))
        bias = radius * grid[:, None] * np.linalg.norm(weights[..., ridges.free :], axis=2)
        half = error * folded_normal_quantile(bias / error, 0.95)
        # A parabola through the best three keeps the choice from jumping between neighbours.
        best = np.clip(half.argmin(axis=0), 1, len(grid) - 2)
        before, at, after = (half[best + k, np.arange(len(aims))] for k in (-1, 0, 1))
        step = (before - after) / np.maximum(2 * (before - 2 * at + after), 1e-9 * at)
        return np.exp(LOG_RIDGES[best] + np.clip(step, -1, 1) * (LOG_RIDGES[1] - LOG_RIDGES[0]))

    def pose(self, question: Question) -> Posed:
        return WithinCurvature(question, self)


@dataclass(eq=False)
class _Handles(CoefficientHandles):
    """``gaps`` has each objective's slope in the coefficients, less that of its estimate."""

    gaps: Array = None
    leaks: Mapping[str, Array] = field(default_factory=dict)

    def with_leak(self, program: Program, leak: Leak) -> Program:
        reach = np.linalg.norm(self.gaps @ inverse_root(self.leaks[leak.site]), axis=1)
        return program.widened(leak.size * reach)


class WithinCurvature(Posed):
    """The variables are a departure from the fit along the ridges' directions."""

    estimated = True

    def __init__(self, question: Question, limited: Limited) -> None:
        assert question.curvature is not None
        self._question = question
        self._limited = limited
        fit = limited.fit
        ridges = limited.ridges
        self.center = fit.center
        self.scale = fit.scale
        self.slack = question.stated_slack or 0.0
        radius, free = question.curvature.ratio * limited.needed, ridges.free
        offset, self._linear = fit.objective(question.target)
        aims = self._linear @ ridges.turn
        self._ridges = np.concatenate(
            [limited.shortest(aims[some], radius) for some in blocks(len(aims))]
        )
        weights = aims * ridges.gains(self._ridges)
        self._pulls, self._offset = ridges.turn @ weights.T, offset
        departures = self._ridges[:, None] * weights * (np.arange(aims.shape[1]) >= free)
        ball = np.eye(aims.shape[1])[free:]
        program = Program(departures, offset + weights @ ridges.moment, ball, np.zeros(len(ball)))
        # Harmonics beyond the basis share the limit with the rest, and no fit can remove them.
        within = radius * np.linalg.norm(departures, axis=1)
        beyond = np.linalg.norm(self._linear * limited.limit.unresolved, axis=1)
        self._unresolved = np.hypot(within, question.curvature.ratio * beyond) - within
        program = program.widened(self._unresolved + self.slack * self._reach_of_slack())

        gaps = self._linear - self._pulls.T @ fit.gram
        origin = ridges.turn[:, :free] @ ridges.moment[:free]
        handles = _Handles(
            question, fit, ridges.turn, origin, self._pulls, None, True, gaps, limited.leaks
        )
        for assumption in question.assumptions:
            if not isinstance(assumption, Shape):
                program = assumption.extend(program, handles)
        shapes = [shape for shape in question.shapes if not question.obeys(shape)]
        region = feasible_region(program, radius, 0.0, np.zeros(program.size))
        if shapes:
            self._test(shapes, handles)
            shaped = self._with_line(program)
            for shape in shapes:
                shaped = shape.extend(shaped, handles)
            distance, anchor = least_misfit(shaped)
            # An assumption that the limit barely allows must not squeeze the bounds.
            if anchor is not None and distance < ROOM * radius:
                program, region = shaped, feasible_region(shaped, radius, 0.0, anchor)
        # The free coefficients must be identified, or the estimate is of something else.
        lost = np.linalg.norm(gaps[:, np.isinf(limited.limit.amplitudes)], axis=1)
        self.task = Task(
            program,
            region,
            question.wanted & (lost < 1e-4 * (1 + np.linalg.norm(self._linear, axis=1))),
        )

    def _reach_of_slack(self) -> Array:
        """How far a misfit of one, in the loss's norm, can move each estimate."""
        fit, pulls = self._limited.fit, self._pulls
        if self._question.loss.norm == "rms" or not self.slack:
            return np.sqrt(np.maximum(np.einsum("ij,ij->j", pulls, fit.gram @ pulls), 0))
        rows, sample = fit.graph.sample.thinned(pulls.shape[1], PILOT_ROWS)
        rest = fit.partialled.residuals(rows, fit.batch(rows).columns)
        return sample.weights @ np.abs(rest @ (fit.maps.instruments @ pulls) + fit.means @ pulls)

    def _tolerance(self) -> float:
        """The misfit that the stated slack, leaks and direct effects could explain."""
        question = self._question
        leaks = sum(leak.size for leak in question.loss.leaks)
        return self.slack + leaks + direct_misfit(question, self.scale)

    def _test(self, shapes: list[Shape], handles: _Handles) -> None:
        """Reject shapes that no curve near the data obeys, however much it bends."""
        limited = self._limited
        ridges = self._limited.ridges
        fit = self._limited.fit
        sizes = np.sqrt(np.concatenate([np.ones(ridges.free), ridges.seen]))
        visible = sizes > 1e-4
        lengths = np.where(visible, sizes, 1.0)
        rows = np.eye(len(sizes))[visible]
        program = Program(
            np.zeros((1, len(sizes))), np.zeros(1), rows, (ridges.moment / lengths)[visible]
        )
        handles = replace(handles, coordinates=ridges.turn / lengths, origin=np.zeros(fit.size))
        for shape in shapes:
            program = shape.extend(program, handles)
        variance = (np.diag(limited.covariance) / lengths**2)[visible].sum()
        chance = by_chance(variance, visible.sum() / 3, 0.01)
        closest_fit(self._question, program, self._tolerance() + APPROXIMATION + chance)

    def _with_line(self, program: Program) -> Program:
        """Keep the free coefficients in a wide confidence set, so that a shape can limit bends."""
        free, instruments = self._limited.ridges.free, self._question.structure.instruments
        spread = np.linalg.eigvalsh(self._limited.covariance[:free, :free])[-1]
        radius = np.sqrt(chdtri(free, LINE_LEVEL))
        weakness = radius / np.sqrt(instruments.linear.strength.min()) if instruments else 0.0
        if weakness > 0.9:
            return program
        radius = radius * np.sqrt(spread) / (1 - weakness) + self._tolerance()
        return program.with_limit(
            Limit("ball", np.eye(program.size)[:free], np.zeros(free), radius)
        )

    def influence(self, solution: Solution, points: slice) -> Influence:
        target = self._question.target.take(points)
        most = variance_rows(len(self._ridges))
        tally = self._limited.linearisation.tally(self._pulls[:, points], target, most=most)
        with np.errstate(invalid="ignore"):
            stated = self.task.program.allowance - self._unresolved
            half = np.diff(solution.values, axis=0)[0] / 2 - stated
        return tally.influence(bias=np.nan_to_num(half[points], posinf=0.0))

    def population(self, solution: Solution, side: int, point: int) -> Population:
        """The ridge estimate, plus the part of the departure that the data do not reveal."""
        ridges = self._limited.ridges
        fit = self._limited.fit
        ridge = self._ridges[point]
        hidden = ridge * ridges.gains(ridge) * (np.arange(len(ridges.moment)) >= ridges.free)
        coefficients = ridges.coefficients(ridge) + ridges.turn @ (
            hidden * solution.points[side, point]
        )
        linear, pull = self._linear[point], self._pulls[:, point]
        short = solution.values[side, point] - self._offset[point] - linear @ coefficients
        coefficients = coefficients + short * pull / (linear @ pull + 1e-300)
        best, instruments = self._limited.linearisation.best, self._question.structure.instruments
        return RowPopulation(fit, best, coefficients, instruments)

    def why_unwanted(self) -> str | None:
        if (self._question.wanted & ~self.task.wanted).any():
            return (
                "Not every treatment's slope can be found: two move together, or the controls or a "
                "few far-out rows leave one too little variation. Drop a treatment, or check them."
            )
        return None

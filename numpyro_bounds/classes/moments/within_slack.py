"""The paper's program for a guide that is linear in a few coefficients: all fits within a slack.

Every row is a draw of a node with an instrument, so the root mean square misfit is taken over the
rows themselves. That is the crossed average without its simulation error.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ...assumptions import Leak
from ...core.arrays import NULL_EIGENVALUE, Array, gram
from ...core.chance import by_chance
from ...solve.exact import feasible_region
from ...solve.program import Limit, Program, Solution
from ...solve.solvers import Task
from ..base import Check, Population, Posed
from ..influence import Influence, variance_rows
from ..question import Question
from ..regions import closest_fit, direct_misfit, with_assumptions
from .fit import Fit
from .handles import CoefficientHandles
from .linearise import Linearisation
from .population import RowPopulation


@dataclass(frozen=True)
class Misfit:
    """A fit's errors, in standard deviations of the outcome.

    ``excess`` is how much better a richer model fits, beyond chance. ``variance`` is the mean
    square of the fit's own sampling error, which has ``freedom`` degrees of freedom.
    """

    excess: float
    variance: float
    freedom: float

    @property
    def by_chance(self) -> float:
        """A misfit that the true curve exceeds in under 5% of samples."""
        # Uneven errors leave the misfit with fewer degrees of freedom than there are coefficients.
        return by_chance(self.variance, self.freedom / 3, 0.05)

    def slack(self, question: Question, identified: bool) -> float:
        """The stated slack, or else the excess.

        Where shapes or a leak supply the bounds they press on the fit in many directions at once,
        and its noise would push them all inwards. So that is allowed for too.
        """
        pressed = not identified or any(leak.size for leak in question.loss.leaks)
        automatic = float(np.hypot(self.excess, pressed * self.variance**0.5))
        return automatic if question.stated_slack is None else question.stated_slack

    def check(self, question: Question, identified: bool) -> Check:
        excess, slack = self.excess, self.slack(question, identified)
        return Check.of(
            excess, slack >= excess,
            f"Beyond chance, a far richer model fits the mean better by {excess:.3g}, within the "
            f"slack of {slack:.3g}.",
            f"The curve does not fit: beyond chance, a far richer one does better by {excess:.3g} "
            f"standard deviations, and the slack is {slack:.3g}. The bounds may be too narrow. Use "
            "a richer basis or model, or `slack='auto'`.",
        )  # fmt: skip


def _root_rows(matrix: Array) -> Array:
    """R with R'R = matrix, which is whitened to have eigenvalues of 1 or less."""
    if np.abs(matrix - np.diag(np.diag(matrix))).max() < 1e-7:
        values, vectors = np.diag(matrix), np.eye(len(matrix))
    else:
        values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.sqrt(np.abs(values)))[:, values > 1e-9].T


def whitening(misfit: Array, leaks: list[Array]) -> tuple[Array, Array, Array]:
    """Coordinates that make the misfit and a leak diagonal, their inverse, and the misfit rows."""
    total = misfit + sum(leaks)
    sizes = np.sqrt(np.maximum(np.diag(total), 1e-6))[:, None]
    values, vectors = np.linalg.eigh(total / sizes / sizes.T)
    seen = values > NULL_EIGENVALUE * values[-1]
    lengths = np.sqrt(np.where(seen, values, 1.0))
    coordinates, inverse = vectors / lengths / sizes, (vectors * lengths * sizes).T
    shares = 1.0 * seen
    if leaks:
        whitened = (coordinates.T @ misfit @ coordinates)[np.ix_(seen, seen)]
        shares[seen], turn = np.linalg.eigh(whitened)
        coordinates[:, seen], inverse[seen] = coordinates[:, seen] @ turn, turn.T @ inverse[seen]
    return coordinates, inverse, _root_rows(np.diag(shares))


@dataclass(eq=False)
class _Handles(CoefficientHandles):
    leaks: Mapping[str, Array] = field(default_factory=dict)

    def with_leak(self, program: Program, leak: Leak) -> Program:
        root = _root_rows(self.coordinates.T @ self.leaks[leak.site] @ self.coordinates)
        return program.with_limit(Limit("ball", root, np.zeros(len(root)), leak.size, leak))


class WithinSlack(Posed):
    """The variables v give the coefficients as ``coordinates @ v``.

    :param constrained: the features at the paper's random points, if only those count.
    :param pointwise: gives the features at the points where the max norm applies.
    :param leaks: the Gram matrix of each leak.
    """

    def __init__(
        self,
        question: Question,
        fit: Fit,
        misfit: Misfit,
        identified: bool,
        reason: str,
        pointwise: Callable[[], Array],
        constrained: Array = None,
        leaks: Mapping[str, Array] | None = None,
    ) -> None:
        self._question = question
        self._fit = fit
        self._reason = reason
        leaks = leaks or {}
        self.center = fit.center
        self.scale = fit.scale
        self.slack = misfit.slack(question, identified)
        matrix = fit.gram
        if constrained is not None:
            matrix = gram(constrained, np.full(len(constrained), 1 / len(constrained)))
        self._coordinates, inverse, rows = whitening(matrix, list(leaks.values()))
        offset, linear = fit.objective(question.target)
        self._pulls = fit.root @ (fit.root.T @ linear.T)
        program = Program(
            linear @ self._coordinates, offset, rows, rows @ inverse @ fit.coefficients
        )
        if question.loss.norm == "max":
            points = pointwise() if constrained is None else constrained
            program = replace(
                program, pointwise=(points @ self._coordinates, points @ fit.coefficients)
            )
        trusted = fit.coefficients if identified else None
        handles = _Handles(
            question, fit, self._coordinates, 0 * fit.moment, self._pulls, trusted, leaks=leaks
        )
        program = with_assumptions(question, program, handles)
        direct = direct_misfit(question, fit.scale)
        if not identified:
            # No single fit is there for a direct effect to shift, so it counts as misfit.
            program = replace(program, allowance=0.0)
            self.slack = self.slack + direct
            direct = 0.0
        closest = closest_fit(question, program, self.slack + direct + misfit.by_chance)
        self.task = Task(program, feasible_region(program, self.slack, *closest), question.wanted)
        self._unconstrained = identified and not leaks and self.slack == 0
        self.wald = identified

    def _linearisation(self) -> Linearisation:
        fit = self._fit
        return Linearisation(fit, fit.coefficients, fit.root, self._question.evidence.adjustment)

    def influence(self, solution: Solution, points: slice) -> Influence:
        target, fit = self._question.target.take(points), self._fit
        most = variance_rows(len(self._question.target))
        if self._unconstrained:
            # With no slack the duals are not unique, and the fit's own error is the safe one.
            return (
                self._linearisation().tally(self._pulls[:, points], target, most=most).influence()
            )
        constraints = [limit for limit in self.task.region.constraints if limit.name]
        pull = sum(solution.duals[str(k.name)][:, points] @ k.matrix for k in constraints)
        pull = np.linalg.solve(self._coordinates.T, np.reshape(pull, (-1, fit.size)).T)
        reached = solution.points[:, points].reshape(-1, fit.size) @ self._coordinates.T
        pulls = fit.root @ (fit.root.T @ pull)
        return self._linearisation().tally(pulls, target, reached, most).influence()

    def population(self, solution: Solution, side: int, point: int) -> Population:
        fit, program, pull = self._fit, self.task.program, self._pulls[:, point]
        coefficients = self._coordinates @ solution.points[side, point]
        if allowance := np.broadcast_to(program.allowance, len(program.offset))[point]:
            coefficients = coefficients + (2 * side - 1) * allowance * pull / (
                pull @ fit.gram @ pull
            )
        instruments = self._question.structure.instruments
        return RowPopulation(fit, fit.coefficients, coefficients, instruments)

    def why_unbounded(self) -> str:
        return self._reason

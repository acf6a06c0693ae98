"""One model class's answer to a question."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..classes.base import Fitted, ModelClass, NoBounds, Posed
from ..classes.question import Question
from ..core.arrays import Array
from ..solve.program import SIDES, Solution, SolverFailure
from ..solve.solvers import Climb, Run, Solver
from .intervals import Confidence, margins
from .posterior import draw_bounds, robust_interval

# Below the solvers' tolerance, in standard deviations, the sign of a contrast means nothing.
NEGLIGIBLE = 1e-6


@dataclass(frozen=True, eq=False)
class Part:
    """Arrays are in the outcome's units, shaped (2, m): the lower bounds, then the upper ones.

    ``reached`` has the values that the solver reached, converged or not, and ``draws`` those of a
    posterior. A class that had nothing to solve has a ``refusal`` and no ``posed``.
    """

    model_class: ModelClass
    fitted: Fitted | None
    posed: Posed | None
    run: Run
    reached: Array
    status: Array
    intervals: Array
    refusal: NoBounds | None = None
    draws: Array | None = field(default=None, kw_only=True)

    @property
    def bounds(self) -> Array:
        return np.where(self.status == "not_converged", np.nan, self.reached)

    @property
    def rejected(self) -> bool:
        return bool(self.status[0, 0] == "rejected")


def _unsolved(
    kind: ModelClass, fitted: Fitted | None, status: str, limits: Array, solver: Solver
) -> Part:
    solution = Solution.without_values(status, limits.shape[1])
    values = np.clip(solution.values, *limits)
    statuses = np.where(np.isfinite(values), solver.solved, solution.status)
    return Part(kind, fitted, None, Run.without_steps(solution), values, statuses, values)


def refused(part: Part, refusal: NoBounds, solver: Solver) -> Part:
    """The part with its bounds withdrawn."""
    anything = SIDES[:, None] * np.full(part.status.shape, np.inf)
    empty = _unsolved(part.model_class, part.fitted, refusal.status, anything, solver)
    return replace(empty, refusal=refusal)


def solve_part(
    kind: ModelClass,
    question: Question,
    solver: Solver,
    confidence: Confidence,
    limits: Array,
    start: Climb | None = None,
    num_draws: int = 0,
) -> Part:
    """``limits`` is what the assumptions say alone. With ``num_draws``, intervals are credible."""
    fitted = None
    try:
        fitted = kind.fit(question)
        if (obstacle := fitted.obstacle()) and not solver.takes_steps:
            raise ValueError(
                f"The exact solver needs a convex program, but {obstacle}. Use the Lagrangian: "
                "`run`, or `solver='lagrangian'`."
            )
        posed = fitted.pose(question)
        run = solver(posed.task, start)
        run = run._replace(solution=posed.refine(run.solution))
        return _solved(kind, fitted, posed, run, question, solver, confidence, limits, num_draws)
    except NoBounds as refusal:
        return replace(
            _unsolved(kind, fitted, refusal.status, limits, solver),
            refusal=refusal.with_traceback(None),
        )
    except SolverFailure:
        return _unsolved(kind, fitted, "not_converged", limits, solver)


def _solved(
    kind: ModelClass,
    fitted: Fitted,
    posed: Posed,
    run: Run,
    question: Question,
    solver: Solver,
    confidence: Confidence,
    limits: Array,
    num_draws: int,
) -> Part:
    solution, origin = run.solution, posed.center * question.target.levels

    def in_units(values: Array) -> Array:
        return origin + posed.scale * np.where(np.abs(values) < NEGLIGIBLE, 0.0, values)

    # An estimate beyond the limits is moved to them, so that they cannot squeeze its interval.
    with np.errstate(invalid="ignore"):
        middle = in_units(solution.values.mean(axis=0))
        shift = (
            np.nan_to_num(np.clip(middle, *limits) - middle, posinf=0, neginf=0) * posed.estimated
        )

    def within_limits(values: Array) -> Array:
        return np.clip(in_units(values) + shift, *limits)

    reached, status = within_limits(solution.values), solution.status.astype("U13")
    status[(status == "unbounded") & np.isfinite(reached)] = solver.solved
    # Bounds that have closed to a point may cross by the solver's tolerance, and by no more.
    crossed = reached[0] - reached[1] > 100 * NEGLIGIBLE * posed.scale
    status[np.isnan(reached) | crossed] = "not_converged"
    reached = np.where(crossed, reached, np.sort(reached, axis=0))
    intervals, draws = np.full_like(reached, np.nan), None
    if num_draws:
        moves = (
            draw_bounds(question, posed, solution, num_draws)
            if np.isfinite(solution.values).any()
            else np.zeros((num_draws, 2, 1))
        )
        draws = np.sort(within_limits(solution.values + moves), axis=1)
        if confidence.level is not None:
            intervals = robust_interval(draws, confidence.level, confidence.simultaneous)
    elif confidence.level is not None:
        finite = np.isfinite(solution.values)
        widths = margins(question, posed, solution, confidence) if finite.any() else 0.0
        intervals = within_limits(solution.values + SIDES[:, None] * np.where(finite, widths, 0.0))
    intervals = np.where(status == "not_converged", np.nan, intervals)
    return Part(kind, fitted, posed, run, reached, status, intervals, draws=draws)

"""The exact solver: a closed form where there is one, and a cone program otherwise."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from ..core.arrays import Array, largest
from .conic import Answer, Maximiser, cone_solver, read_answer
from .program import (
    SIDES,
    Limit,
    Program,
    Region,
    Solution,
    SolverFailure,
    block_grams,
    block_inverse_roots,
    by_block,
    row_norms,
    scale_rows,
)

# Ten times the cone solver's own, in standard deviations of the outcome.
TOLERANCE = 1e-6
# The null space of a larger block is left to a linear program, as factorising it would be slower.
LARGEST_DENSE_BLOCK = 1500


def _fit_limits(program: Program, rms: float, each: float) -> list[Limit]:
    limits = [Limit("ball", program.misfit, program.target, rms, name="misfit")]
    if program.pointwise is not None:
        matrix, target = program.pointwise
        limits.append(Limit("below", matrix, target + each, name="above"))
        limits.append(Limit("below", -matrix, each - target, name="below"))
    return limits


def _has_closed_form(program: Program) -> bool:
    """Whether the misfit alone can be solved by factorising its blocks."""
    return all(limit.kind != "equal" for limit in program.limits)


class _Lazily:
    """Solves with only the inequalities that have been found to matter.

    A smooth guide has few coefficients and thousands of inequalities, of which a handful bind.
    """

    def __init__(self, limits: list[Limit], solve: Callable[[list[Limit], Array], Answer]) -> None:
        self.limits, self.solve = limits, solve
        self.active = {i: np.zeros(0, int) for i, k in enumerate(limits) if k.kind == "below"}

    def _add_broken(self, point: Array) -> bool:
        found = False
        for i, rows in self.active.items():
            gap = (
                self.limits[i].matrix @ point[: self.limits[i].matrix.shape[1]]
                - self.limits[i].bound
            )
            gap[rows] = 0
            broken = np.flatnonzero(gap > TOLERANCE / 10)
            if len(broken):
                # Neighbouring rows say nearly the same, so take some from all over as well.
                some = broken[:: -(-len(broken) // (2 + len(point) // 5))]
                self.active[i] = np.unique([*rows, *some, *broken[largest(gap[broken], 4)]])
                found = True
        return found

    def __call__(self, objective: Array, guess: Array | None = None) -> Answer:
        if guess is not None:
            self._add_broken(guess)
        while True:
            chosen = list(self.limits)
            for i, rows in self.active.items():
                chosen[i] = replace(
                    chosen[i], matrix=chosen[i].matrix[rows], bound=chosen[i].bound[rows]
                )
            point, duals, status = self.solve(chosen, objective)
            if point is None:
                return Answer(None, [], status)
            if not self._add_broken(point):
                break
        for i, rows in self.active.items():
            # The next objective is usually a neighbour, and stopped by nearly the same rows.
            room = chosen[i].bound - chosen[i].matrix @ point[: chosen[i].matrix.shape[1]]
            self.active[i] = rows[room < 1e-4]
            duals[i] = np.bincount(rows, duals[i], len(self.limits[i].bound))
        return Answer(point, duals)


def _is_dense(program: Program) -> bool:
    return not scipy.sparse.issparse(program.misfit)


def least_misfit(program: Program, pointwise: bool = False) -> tuple[float, Array | None]:
    """The least misfit that obeys the limits, and a point that has it, if any obeys them."""
    if _has_closed_form(program):
        if all(limit.excess(program.best_fit) <= TOLERANCE / 10 for limit in program.limits):
            return 0.0, program.best_fit
    else:
        fits = [Limit("equal", program.misfit, program.target), *program.limits]
        if (point := Maximiser(fits, program.size)(np.zeros(program.size)).point) is not None:
            return 0.0, point
    fit = _fit_limits(program, 0.0, 0.0)[: 3 if pointwise else 1]

    def solve(limits: list[Limit], objective: Array) -> Answer:
        limits, growth = fit + limits, dict.fromkeys(range(len(fit)), 1.0)
        # Clarabel's own rescaling now and then stalls it on a program that is already whitened.
        for rescale in (True, False):
            result = cone_solver(limits, objective, growth, rescale=rescale).solve()
            if (answer := read_answer(result, limits, frozenset([0]))).status != "failed":
                break
        return answer._replace(duals=answer.duals[len(fit) :])

    objective = -np.eye(1, program.size + 1, program.size)[0]
    if _is_dense(program):
        point, _, status = _Lazily(program.limits, solve)(objective, program.best_fit)
    else:
        point, _, status = solve(program.limits, objective)
    if point is None and status != "infeasible":
        raise SolverFailure("The cone solver stopped before it found the least misfit.")
    return (np.inf, None) if point is None else (max(float(point[-1]), 0.0), point[:-1])


def feasible_region(program: Program, slack: float, distance: float, anchor: Array) -> Region:
    """Add the slack to the least misfit, so that a doubtful assumption cannot shrink the bounds."""
    rms, each = float(np.hypot(distance, slack)), slack
    if program.pointwise is not None and distance > 0:
        farthest, point = least_misfit(program, pointwise=True)
        if point is not None:
            anchor, rms, each = point, farthest + slack, farthest + slack
    limits = _fit_limits(program, rms, each)
    if slack < TOLERANCE:
        # The set has no interior, so state it as an equality: the closest fit is unique.
        limits[0] = replace(limits[0], bound=program.misfit @ anchor, radius=0.0)
    return Region(limits + program.limits, anchor, distance)


def _grows(program: Program, aims: Array, wanted: Array, blocks: int) -> Array:
    """Which ``wanted`` aims grow without limit along a ray within the first ``blocks`` blocks."""
    lengths = np.linalg.norm(aims, axis=1)
    undecided = wanted & (lengths > 0) & (not program.capped)
    flat = [program.misfit, *(k.matrix for k in program.limits if k.kind != "below")]
    width = program.size // program.blocks
    if undecided.any() and (_has_closed_form(program) or width <= LARGEST_DENSE_BLOCK):
        null = program.whitening[1] if len(flat) == 1 else None
        if null is None:
            null = block_inverse_roots(sum(block_grams(m, program.blocks) for m in flat))[1]
        undecided &= np.linalg.norm(by_block(null, aims), axis=1) > TOLERANCE * lengths
    inequalities = [k.matrix for k in program.limits if k.kind == "below"]
    if not inequalities or not undecided.any():
        return undecided
    columns, limits = blocks * width, []
    for is_flat, matrices in ((True, flat), (False, inequalities)):
        for matrix in matrices:
            norms = row_norms(matrix[:, :columns])
            rows = np.flatnonzero(norms > 1e-9 * norms.max(initial=0.0))
            part = scale_rows(matrix[rows][:, :columns], 1 / norms[rows])
            limits.append(Limit("equal" if is_flat else "below", part, np.zeros(len(rows))))
    maximise, found = Maximiser(limits, columns, box=1.0), np.zeros(len(aims), bool)
    for i in np.flatnonzero(undecided):
        # One ray serves many aims. Where the linear solver fails, the cone solver will decide.
        if not found[i] and (ray := maximise(aims[i, :columns]).point) is not None:
            found |= undecided & (aims[:, :columns] @ ray > 10 * TOLERANCE * lengths)
    return found


def _in_ball(program: Program, region: Region, aims: Array) -> tuple[Array, Array]:
    """The maximisers under the misfit's limit alone, and its duals."""
    ball, direction = region.constraints[0], program.solve_normal(aims)
    length = np.sqrt(np.maximum(np.einsum("ij,ij->i", direction, aims), 1e-300))
    center = program.solve_normal(ball.bound @ ball.matrix)
    return center + direction * (ball.radius / length)[:, None], (ball.matrix @ direction.T).T


def _centered(region: Region, step: float) -> list[Limit]:
    """The constraints on u = (v − anchor) / step, with inequalities of unit length."""
    limits = []
    for limit in region.constraints:
        bound = (limit.bound - limit.matrix @ region.anchor) / step
        if limit.kind == "below":
            bound = np.maximum(bound, 0.0)
        elif limit.radius == 0:
            bound = 0 * bound
        limits.append(replace(limit, bound=bound, radius=limit.radius / step))
    return limits


def solve_exactly(
    program: Program,
    region: Region,
    wanted: Array,
    progress: Callable[[Array], Iterable[int]] = iter,
) -> Solution:
    """Both bounds on each objective that is ``wanted``; the others are left unbounded.

    ``wanted`` may also have a row for each side.
    """
    wanted = np.broadcast_to(wanted, (2, len(program.objective))).ravel()
    count, size = program.objective.shape
    aims = (SIDES[:, None, None] * program.objective).reshape(-1, size)
    # One open block is enough, so the others are searched only if a solve fails.
    is_open = _grows(program, aims, wanted, 1) | ~wanted
    points = np.tile(region.anchor, (2 * count, 1))
    duals = {k.name: np.zeros((2 * count, len(k.bound))) for k in region.constraints if k.name}
    pending, solved = ~is_open & aims.any(axis=1), ~is_open
    guesses: Array = [None] * len(aims)
    if _has_closed_form(program):
        guesses, ball_duals = _in_ball(program, region, aims)
        inside = np.linalg.norm(by_block(program.whitening[1], aims), axis=1)
        easy = pending & (inside <= TOLERANCE * np.linalg.norm(aims, axis=1))
        for limit in region.constraints[1:]:
            easy[easy] = limit.excess(guesses[easy]) <= TOLERANCE / 10
        points[easy], duals["misfit"][easy] = guesses[easy], ball_duals[easy]
        pending &= ~easy

    if pending.any():
        step = min(region.constraints[0].radius, 1.0) if _is_dense(program) else 1.0
        step = step or 1.0
        limits = _centered(region, step)
        flat = sum(row_norms(k.matrix.T) for k in limits if k.kind == "ball")
        lazily = _Lazily(limits, lambda some, aim: Maximiser(some, size)(aim))
        maximise, searched = Maximiser(limits, size), False
        for i in progress(np.flatnonzero(pending)):
            if is_open[i]:
                continue
            if _is_dense(program) and np.all(flat > 0):
                found, slopes, ending = lazily(aims[i], (guesses[i] - region.anchor) / step)
            else:
                found, slopes, ending = maximise(aims[i])
            is_open[i] = ending == "unbounded"
            if found is not None:
                points[i] += step * found
                for limit, slope in zip(limits, slopes, strict=True):
                    if limit.name:
                        duals[limit.name][i] = slope
            reach = 1 + min(np.abs(points[i]).max(), 100)
            solved[i] = found is not None and region.excess(points[i]) < 10 * TOLERANCE * reach
            pending[i] = not solved[i] and not is_open[i]
            if not solved[i] and not searched:
                is_open |= _grows(program, aims, pending, program.blocks)
                searched = True

    excess = region.excess(points[solved & ~is_open])
    points, is_open = points.reshape(2, count, size), is_open.reshape(2, count)
    values = np.where(is_open, SIDES[:, None] * np.inf, program.values(points))
    solved = solved.reshape(2, count) & np.isfinite(values)
    status = np.where(is_open, "unbounded", np.where(solved, "optimal", "not_converged"))
    signed = {name: SIDES[:, None, None] * d.reshape(2, count, -1) for name, d in duals.items()}
    return Solution(values, status, points, signed, excess)


def nearest_point(region: Region, curvature: Any, v: Array) -> Array | None:
    """The feasible point nearest to v, in the norm that ``curvature`` gives."""

    def solve(limits: list[Limit], objective: Array) -> Answer:
        return read_answer(cone_solver(limits, objective, curvature=curvature).solve(), limits)

    move = v - region.anchor
    found = _Lazily(_centered(region, 1.0), solve)(curvature @ move, move).point
    return None if found is None else region.anchor + found

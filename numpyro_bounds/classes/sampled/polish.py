"""From the solution of the linearised program to that of the nonlinear one.

Each round takes the gradients of the objective and of the misfit where a bound stands, and solves
the linearised program again with an objective that allows for both.
"""

from dataclasses import replace

import numpy as np

from ...core.arrays import Array, row_sums
from ...solve.exact import solve_exactly
from ...solve.program import SIDES, Solution
from ...solve.solvers import Task
from .geometry import Averages, Geometry

MOST_ROUNDS = 25
# A bound has settled when a round adds less than this share of its distance from the best fit.
SETTLED = 0.003
# A bound is feasible if its misfit is within this share of the slack.
FEASIBLE = 0.03


def polish(task: Task, solution: Solution, geometry: Geometry, averages: Averages) -> Solution:
    program, region, _ = task
    slack, alone = region.constraints[0].radius, len(region.constraints) == 1
    side, point = np.nonzero(np.isin(solution.status, ["optimal", "converged"]))
    if not len(side) or not slack:
        return solution
    signs, few = SIDES[side], averages.take(geometry.some(len(averages.units)))
    at_origin, slopes = few.at_lanes(np.tile(geometry.origin, (len(side), 1)), point)
    matrix = program.misfit.T @ program.misfit

    def assess(moves: Array, lanes: Array) -> tuple[Array, ...]:
        """The moves taken to the edge of the slack, their gains there, and the next objectives."""
        for _ in range(8):
            squares, pull = geometry.misfit(moves, slack)
            # The misfit is taken to be a power of the distance from the best fit.
            power = np.clip(row_sums(pull, moves) / np.maximum(squares, 1e-300), 0.3, 4)
            factor = np.clip(
                (slack**2 / np.maximum(squares, 1e-300)) ** (0.5 / power), 0.2, 2 if alone else 1
            )
            if np.all(np.abs(factor - 1) < FEASIBLE / 3):
                break
            moves = region.anchor + (moves - region.anchor) * factor[:, None]
        values, gradient = few.at_lanes(geometry.origin + moves, point[lanes])
        correction = program.objective[point[lanes]] - slopes[lanes]
        gradient = signs[lanes, None] * (gradient + correction)
        gain = signs[lanes] * (values - at_origin[lanes] + row_sums(correction, moves))
        gain += row_sums(gradient, moves) * (factor - 1) * (np.abs(factor - 1) < FEASIBLE)
        multiplier = np.maximum(row_sums(gradient, moves), 0) / np.maximum(
            row_sums(pull, moves), 1e-300
        )
        straight = moves @ matrix
        straight *= (row_sums(pull, moves) / np.maximum(row_sums(straight, moves), 1e-300))[:, None]
        aims = gradient - multiplier[:, None] * (pull - straight)
        excess = np.sqrt(squares) / slack - 1
        return (
            moves,
            np.where(excess < FEASIBLE, np.nan_to_num(gain, nan=-np.inf), -np.inf),
            aims,
            excess,
        )

    pending = np.arange(len(side))
    moves, gains, aims, excess = (
        np.array(part) for part in assess(solution.points[side, point], pending)
    )
    lengths = np.ones(len(side))
    for _ in range(MOST_ROUNDS):
        seen = program.solve_normal(aims[pending]) @ matrix if alone else aims[pending]
        facing = replace(program, objective=seen, offset=np.zeros(len(pending)), allowance=0.0)
        towards = solve_exactly(facing, region, np.array([0 * pending, 1 + pending]) > 0).points[1]
        trial = assess(
            moves[pending] + lengths[pending, None] * (towards - moves[pending]), pending
        )
        with np.errstate(invalid="ignore"):
            added = trial[1] - gains[pending]
        better = added > 0
        for store, found in zip((moves, gains, aims, excess), trial, strict=True):
            store[pending[better]] = found[better]
        lengths[pending[~better]] /= 3
        small = np.abs(added) < SETTLED * np.abs(gains[pending]) * lengths[pending] + 1e-9
        pending = pending[~(small | (lengths[pending] < 0.02))]
        if not len(pending):
            break
    values = solution.values.copy()
    status = solution.status.astype("U13")
    points = solution.points.copy()
    allowance = np.broadcast_to(program.allowance, program.offset.shape)[point]
    values[side, point] = program.offset[point] + signs * (gains + allowance)
    points[side, point] = moves
    failed = np.isin(np.arange(len(side)), pending) | ~np.isfinite(gains)
    status[side[failed], point[failed]] = "not_converged"
    values[side[~np.isfinite(gains)], point[~np.isfinite(gains)]] = np.nan
    return Solution(
        values, status, points, solution.duals, float(slack * excess[~failed].max(initial=0.0))
    )

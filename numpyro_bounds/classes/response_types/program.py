"""The program over response types (Balke and Pearl, 1997).

The noise is the unit's response type: the map from the instrument's arms to the treatment's levels.
In each stratum the variables are each type's share p, then p times its mean outcome at each level.
The constraints match the shares of the levels and the mean outcome in every cell of the table.
"""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import chdtri

from ...assumptions import DirectEffect, Grid, Handles, NoDefiers, RankInvariance, Shape
from ...core.arrays import Array, chunks, fingerprint, floats, side_by_side
from ...core.checks import listed
from ...core.sample import group_totals
from ...model.sites import Points
from ...solve.exact import feasible_region, least_misfit, solve_exactly
from ...solve.program import Limit, Program, Solution, scale_rows
from ...solve.solvers import Task
from ..base import NoBounds, Population, Posed
from ..influence import Influence
from ..question import Question
from ..reasons import remedies, why_unidentified
from ..regions import rejection, with_assumptions
from .table import Table

# A table is rejected by a test at this level, which a true assumption on its boundary fails half
# as often.
REJECTION_LEVEL = 0.005
# With fewer of an outcome than this in a cell, its standard error cannot be trusted.
RARE_EVENTS = 10


def keeps_ranks(question: Question) -> bool:
    return bool(question.loss.stated(NoDefiers) or question.loss.stated(RankInvariance))


def _possible_types(shares: Array, ranked: bool, observed: bool) -> Array:
    """The types, as rows of levels, that pass through no empty cell."""
    shares = np.where(shares.any(axis=1, keepdims=True), shares, np.eye(1, shares.shape[1]))
    if not ranked:
        return np.array(list(itertools.product(*map(np.flatnonzero, shares))))
    steps = shares[: len(shares) - observed].cumsum(axis=1)
    cuts = np.unique(np.concatenate([[0.0], steps.ravel()]).round(12))
    types = np.array([np.searchsorted(row, (cuts[:-1] + cuts[1:]) / 2) for row in steps]).T
    return (
        np.array([[*t, x] for t in types for x in np.flatnonzero(shares[-1])])
        if observed
        else types
    )


class Types(Posed, Handles):
    """``types`` is shaped (strata, types, arms). The misfit's rows are the occupied ``cells``."""

    wald = False

    def __init__(self, question: Question, table: Table) -> None:
        self._question = question
        self._table = table
        ranked = keeps_ranks(question)
        self.center, self.scale = question.graph.outcome_scale
        if ranked and table.levels.shape[1] > 1:
            raise ValueError("NoDefiers() needs a single treatment, as several have no order.")
        found = [_possible_types(shares, ranked, table.observed) for shares in table.shares]
        # A repeated type changes nothing, and it makes the strata's blocks equal in size.
        self._types = np.array([own[np.arange(max(map(len, found))) % len(own)] for own in found])
        self._cells = np.nonzero(table.shares)
        self._lengths = np.sqrt(table.mass[self._cells]) / table.shares[self._cells]
        objective = self._objective()
        self._off_levels = np.isnan(objective).any(axis=1)
        program = self._fitting(np.nan_to_num(objective))
        self._direct = 0.0
        program = with_assumptions(question, program, self)
        program = replace(program, capped=bool(np.isfinite(question.outcome_range).all()))

        self._distance, anchor = least_misfit(program)
        self.slack = question.stated_slack or 0.0
        if anchor is None:
            raise rejection(program, np.inf, self.slack)
        if self._distance > self.slack + self._direct:
            self._test(program, anchor)
        if self._distance > 0 and question.stated_slack is None:
            # The nearest table that obeys the assumptions is on their boundary, where the bounds
            # close up. The true one may be anywhere within the noise.
            self.slack = table.noise
        region = feasible_region(program, self.slack + self._direct, self._distance, anchor)
        self.task = Task(program, region, ~self._off_levels)

    def _objective(self) -> Array:
        """The target in each stratum and observed level, spread over the types with that level."""
        table = self._table
        target = self._question.target
        graph = self._question.graph
        strata, _, width = table.shape

        def levels(points: Points) -> Array:
            return table.matches(
                side_by_side([points.values[n] for n in graph.causes], len(points))
            )

        if target.uniform and target.functional.among is None:
            each = np.broadcast_to(
                target.combine(graph, Points(np.zeros(1, int)), levels)[:, 0],
                (strata, width, len(target), width),
            )
        else:
            cells, totals = table.strata.codes * width + table.layers[0][0] % width, 0.0
            for rows in chunks(len(cells), target.count * width):
                units, weights = Points.of(rows), graph.sample.weights[rows]
                found = np.broadcast_to(
                    target.combine(graph, units, levels), (len(target), len(units), width)
                )
                shares = weights * target.shares(graph, units)
                found = (
                    np.where(shares[:, None] > 0, found, 0.0)
                    .transpose(1, 0, 2)
                    .reshape(len(units), -1)
                )
                totals = totals + group_totals(cells[rows], shares, found, strata * width)
            mass = np.bincount(cells, graph.sample.weights, strata * width)
            each = (totals / np.maximum(mass, 1e-300)[:, None]).reshape(
                strata, width, len(target), width
            )
        by_type = (
            each[np.arange(strata)[:, None], self._types[:, :, -1]]
            * table.sizes[:, None, None, None]
        )
        on_means = by_type.transpose(2, 0, 1, 3).reshape(len(target), strata, -1)
        on_shares = np.zeros((len(target), strata, self._types.shape[1]))
        return np.concatenate([on_shares, on_means], axis=2).reshape(len(target), -1)

    def _fitting(self, objective: Array) -> Program:
        table = self._table
        types = self._types
        stratum, arm, level = self._cells
        count, width = types.shape[1], table.shape[2]
        row, member = np.nonzero(types[stratum, :, arm] == level[:, None])
        start, shape = stratum[row] * count * (1 + width), (len(stratum), objective.shape[1])
        of_shares = scipy.sparse.csr_array((np.ones(len(row)), (row, start + member)), shape=shape)
        columns = start + count + member * width + level[row]
        misfit = scipy.sparse.csr_array((self._lengths[row], (row, columns)), shape=shape)
        positive = self._everywhere(-np.ones(1), np.zeros((1, width)))
        limits = [
            Limit("equal", of_shares, table.shares[self._cells], name="shares"),
            Limit("below", positive, np.zeros(positive.shape[0])),
        ]
        fitted = self._lengths * table.moments[self._cells]
        program = Program(
            objective, np.zeros(len(objective)), misfit, fitted, len(types), None, limits
        )
        return self._with_max_norm(program) if self._question.loss.norm == "max" else program

    def _with_max_norm(self, program: Program) -> Program:
        scale = 1 / np.sqrt(self._table.mass[self._cells])
        return replace(
            program, pointwise=(scale_rows(program.misfit, scale), program.target * scale)
        )

    def _everywhere(self, on_shares: Array, on_means: Array) -> Any:
        """The same rows for every type in every stratum."""
        strata, count, _ = self._types.shape
        parts = [
            scipy.sparse.kron(scipy.sparse.eye_array(count), k)
            for k in (on_shares[:, None], on_means)
        ]
        return scipy.sparse.csr_array(
            scipy.sparse.kron(scipy.sparse.eye_array(strata), scipy.sparse.hstack(parts))
        )

    @cached_property
    def grid(self) -> Grid:
        levels, lines = self._table.levels, []
        for column in range(levels.shape[1]):
            rest = fingerprint(np.delete(levels, column, axis=1))
            for members in (np.flatnonzero(rest == code) for code in np.unique(rest)):
                lines.append(members[np.argsort(levels[members, column])])
        return Grid(levels, lines)

    def on_curves(self, shape: Shape, matrix: Array, bound: Array) -> tuple[Any, Array]:
        rows = self._everywhere(-bound, matrix)
        return rows, np.zeros(rows.shape[0])

    def with_direct_effect(self, program: Program, size: float) -> Program:
        """Each cell's mean may be off by as much as the instruments there are from their mean."""
        table, instruments = self._table, self._question.structure.instruments
        assert instruments is not None
        arms, weights = table.layers[0][0] // table.shape[2], table.graph.sample.weights
        sums = group_totals(arms, weights, floats(instruments.direct), arms.max() + 1)
        gaps = np.abs(sums).sum(axis=1) / np.maximum(np.bincount(arms, weights), 1e-300)
        self._direct = size * gaps.max()
        return program if self._question.stated_slack else self._with_max_norm(program)

    def _slopes(self, program: Program, solution: Solution, points: slice) -> tuple[Array, Array]:
        """Each bound's slopes in the table's moments, and in its shares."""
        duals = {name: d[:, points].reshape(-1, d.shape[2]).T for name, d in solution.duals.items()}
        on_moments, on_shares = np.zeros((2, *self._table.shape, duals["shares"].shape[1]))
        on_moments[self._cells] = duals["misfit"] * self._lengths[:, None]
        on_shares[self._cells] = duals["shares"]
        if program.pointwise is not None:
            on_moments[self._cells] += (duals["above"] - duals["below"]) / self._table.shares[
                self._cells
            ][:, None]
        return on_moments, on_shares

    def _test(self, program: Program, anchor: Array) -> None:
        """Reject a table that is many standard errors from all that obey the assumptions."""
        table = self._table
        question = self._question
        gap = program.misfit @ anchor - program.target
        direction = gap / np.linalg.norm(gap)
        # The distance is the least value of this objective, so its duals give its standard error.
        facing = replace(
            program,
            objective=(direction @ program.misfit)[None],
            offset=np.zeros(1),
            pointwise=None,
        )
        nearest = solve_exactly(
            facing, feasible_region(facing, 2 * self._distance + 1, 0.0, anchor), np.ones(1, bool)
        )
        on_moments, on_shares = (
            part[..., :1] for part in self._slopes(facing, nearest, slice(None))
        )
        on_moments[self._cells] = -(direction * self._lengths)[:, None]
        error = np.sqrt(table.tally(on_moments, on_shares).totals().variances()[0])
        broken = np.unique(self._cells[0][np.abs(direction) > 1e-3]).size * max(
            table.shape[1] - 1, 1
        )
        tolerated = self.slack + self._direct + error * np.sqrt(chdtri(broken, REJECTION_LEVEL))
        if self._distance <= tolerated:
            return
        stated = [k for k in program.limits if k.source is None or question.obeys(k.source)]
        if least_misfit(replace(program, limits=stated))[0] <= tolerated:
            raise rejection(program, self._distance, tolerated)
        ranks = " with NoDefiers()" if keeps_ranks(question) else ""
        raise NoBounds(
            "rejected",
            f"The table breaks the instrument inequality{ranks}, given the outcome's range. The "
            f"least misfit is {self._distance:.3g}, and slack and sampling error allow "
            f"{tolerated:.3g}. Check whether the instrument affects the outcome directly, or needs "
            "covariates.",
            self._distance,
        )

    def refine(self, solution: Solution) -> Solution:
        """The slack that a doubtful assumption brings must not widen the bounds.

        So they are cut to those without it, unless that would squeeze them towards a point.
        """
        question, values = self._question, solution.values
        doubted = [
            a
            for a in question.loss.assume
            if not isinstance(a, DirectEffect) and not question.obeys(a)
        ]
        for dropped in doubted if self._distance > 0 else ():
            fewer = Types(
                question.asking(assume=[a for a in question.loss.assume if a != dropped]),
                self._table,
            )
            without = fewer.refine(solve_exactly(*fewer.task)).values
            cut = np.clip(values, *without)
            with np.errstate(invalid="ignore"):
                least = np.minimum(np.ptp(values, axis=0), np.ptp(without, axis=0))
                values = np.where(np.ptp(cut, axis=0) < least / 2, values, cut)
        return replace(solution, values=values)

    @cached_property
    def _without_slack(self) -> tuple["Types", Solution]:
        other = Types(self._question.asking(slack="auto"), self._table)
        return other, solve_exactly(*other.task)

    def influence(self, solution: Solution, points: slice) -> Influence:
        posed, table, question = self, self._table, self._question
        if question.stated_slack:
            # One margin for every slack keeps more of it from narrowing the interval.
            with suppress(NoBounds):
                posed, solution = self._without_slack
        on_moments, on_shares = posed._slopes(posed.task.program, solution, points)
        shares = question.target.shares(question.graph, Points(np.arange(len(table.y))))
        event = table.one_event(on_moments, RARE_EVENTS) if question.evidence.two_valued else 0.0
        # A sharp bound is the best of one expression from each arm, unless it needs only one.
        lower, upper = solution.values[:, points]
        contenders = 1 if np.allclose(lower, upper) else table.shape[1] - table.observed
        return Influence(
            table.tally(on_moments, on_shares, shares).totals(), 0.0, contenders, event
        )

    def population(self, solution: Solution, side: int, point: int) -> Population:
        return _TypePopulation(self._table, self._types, solution.points[side, point])

    def why_unbounded(self) -> str:
        question, table = self._question, self._table
        if question.evidence.adjustment.determined:
            return why_unidentified(question)
        lacking = ""
        if table.strata.lacking:
            lacking = (
                f" For {table.strata.lacking:.0%} of the rows the covariates all but determine the "
                "instrument, so it tells nothing of them."
            )
        if len(table.levels) > 2:
            options = ["assume a straight line with `basis=PolynomialBasis(1)`"]
        else:
            options = ["ask for `among='compliers'`"]
            options += ["extrapolate with `guide=AutoLinear`"] * table.pooled
        causes = listed(question.graph.labels(*question.graph.causes))
        return (
            f"Some units are never seen at that level of {causes}, whatever the instrument, and "
            f"nothing limits their outcome there.{lacking}" + remedies(question, *options)
        )

    def why_unwanted(self) -> str | None:
        causes = listed(self._question.graph.labels(*self._question.graph.causes))
        return f"A point, or `baseline`, is not a level of {causes}." + remedies(
            self._question, "move it"
        )


class _TypePopulation(Population):
    """Each type in each stratum."""

    def __init__(self, table: Table, types: Array, v: Array) -> None:
        self._table, self._types, (strata, count, _) = table, types, types.shape
        v, (center, scale) = v.reshape(strata, -1), table.graph.outcome_scale
        shares = np.maximum(v[:, :count], 0.0)
        means = v[:, count:].reshape(strata, count, -1) / np.maximum(shares, 1e-9)[:, :, None]
        self._means = center + scale * means.reshape(strata * count, -1)
        self.weights = (shares * (shares > 1e-9) * table.sizes[:, None]).ravel()
        self.weights /= self.weights.sum()

    def curves(self, chosen: Array, settings: Mapping[str, Array]) -> Array:
        at = [settings[name] for name in self._table.graph.causes]
        return self._means[chosen] @ self._table.matches(side_by_side(at, len(at[0]))).T

    def observe(
        self, chosen: Array, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Array], Array]:
        table, graph = self._table, self._table.graph
        stratum, member = np.divmod(chosen, self._types.shape[1])
        rows = np.empty(len(chosen), int)
        for own in np.unique(stratum):
            weights = graph.sample.weights * (table.strata.codes == own)
            rows[stratum == own] = rng.choice(
                len(weights), (stratum == own).sum(), p=weights / weights.sum()
            )
        arm = np.unravel_index(table.layers[0][0][rows], table.shape)[1]
        level = self._types[stratum, member, arm]
        return rows, graph.split(graph.causes, table.levels[level]), self._means[chosen, level]

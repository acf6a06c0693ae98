"""The program for a guide that has its own μ at every node."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from ...assumptions import Grid, Handles, Leak, Shape
from ...core.arrays import NULL_EIGENVALUE, Array, chunks, regress, row_sums
from ...core.checks import within_limit
from ...core.sample import Totals
from ...model.crossing import cell_averages, crossing_for
from ...model.grid import response_grid
from ...model.nodes import Crossing, leak_deviations
from ...model.sites import Points
from ...solve.exact import feasible_region, solve_exactly
from ...solve.program import (
    Layout,
    Limit,
    Program,
    Solution,
    block_diagonal,
    block_grams,
    scale_rows,
)
from ...solve.solvers import Task
from ..base import Population, Posed
from ..influence import Influence, Tally
from ..moments.fit import Fit
from ..moments.handles import rows_on_means
from ..moments.linearise import WIDE_STEP, Linearisation, nudged
from ..moments.within_slack import Misfit
from ..question import Question
from ..regions import closest_fit, direct_misfit, with_assumptions
from .noise import NodeUnits


def _compressed(matrix: Any, blocks: int) -> Any:
    """A matrix with the same Gram matrix, and no more rows than its rank."""
    values, vectors = np.linalg.eigh(block_grams(matrix, blocks))
    kept = values > NULL_EIGENVALUE * values[:, -1:]
    roots = vectors.transpose(0, 2, 1) * np.sqrt(np.abs(values))[:, :, None]
    return block_diagonal(roots)[np.flatnonzero(kept)]


class Nodewise(Posed, Handles):
    """A program whose variables are μ at each node in turn.

    A cell is what the data can tell apart: a constraint point, or with a tied treatment all the
    points of one profile and instrument value that round to the same level. ``smooth`` poses the
    smooth guide's program, if the data identify the curve.
    """

    def __init__(
        self,
        question: Question,
        fit: Fit,
        units: NodeUnits,
        misfit: Misfit,
        rows: Array | None,
        reason: str,
        smooth: Callable[[], Posed] | None,
    ) -> None:
        self._question = question
        self._fit = fit
        self._units = units
        self._reason = reason
        self._smooth, self.wald = smooth, smooth is not None
        self.center, self.scale, graph = fit.center, fit.scale, fit.graph
        self.slack = misfit.slack(question, smooth is not None)
        leaks, heavy = [leak.site for leak in question.loss.leaks], bool(question.shapes)
        self._crossing = crossing_for(
            graph, units.terms, question.structure, question.target, leaks, rows, heavy
        )
        program = self._fitting()
        self._best = program.best_fit
        program = with_assumptions(question, program, self)
        if smooth is None and np.isfinite(question.outcome_range).all():
            # A range limits every coefficient if the grid tells all the functions apart.
            settings = graph.split(graph.causes, self.grid.points)
            psi = fit.equations.psi(self._crossing.units.take(slice(1)).under(settings))
            program = replace(program, capped=bool(np.linalg.matrix_rank(psi) == psi.shape[1]))
        radius = self.slack + direct_misfit(question, fit.scale)
        closest = closest_fit(question, program, radius + misfit.by_chance)
        self.task = Task(program, feasible_region(program, radius, *closest), question.wanted)

    def _objective(self) -> Array:
        """The mean over the crossing's units, as a function of each node's μ."""
        target = self._question.target
        crossing = self._crossing
        graph = self._fit.graph
        (count, draws), parts = crossing.shares.shape, []
        for some in chunks(count, 1 if target.uniform else draws * target.count * self._fit.size):
            points = slice(some.start * draws, some.stop * draws)
            units = crossing.units.take(points)
            weights = (crossing.weights[points] * target.shares(graph, units)).reshape(-1, draws)
            psi = target.combine(graph, units, self._fit.equations.psi)
            if target.uniform:
                parts.append(psi * weights.sum(axis=1)[:, None])
            else:
                parts.append(
                    np.einsum("mndk,nd->mnk", psi.reshape(len(target), *weights.shape, -1), weights)
                )
        total = (
            1.0
            if target.functional.among is None
            else crossing.weights @ target.shares(graph, crossing.units)
        )
        return np.concatenate(parts, axis=1).reshape(len(target), -1) / total

    def _fitting(self) -> Program:
        """The program before any assumption."""
        question = self._question
        fit = self._fit
        crossing = self._crossing
        graph = self._fit.graph
        nodes, (count, draws) = crossing.nodes, crossing.shares.shape
        psi = fit.equations.psi(crossing.points)
        size, blocks = psi.shape[1], count // nodes.inner
        numbers = count * size * max(len(question.target) * 4, nodes.inner * size)
        within_limit(
            "numbers in the program", numbers, "Use fewer points in `at`, or a smaller basis."
        )
        self._averages, self._mass = cell_averages(graph, crossing)
        self._values = self._averages @ block_diagonal(psi.reshape(count, draws, size))
        fitted = self._averages @ (fit.regressors(crossing.points) @ fit.coefficients)
        if self._smooth is None and fit.equations.has_constant:
            # Giving the nodes the rows' mean outcome takes out most of their simulation error.
            fitted = fitted - self._mass @ fitted
        objective, root = self._objective(), np.sqrt(self._mass)
        inputs = graph.node_inputs(nodes.units)
        layout = Layout(nodes.weights, np.hstack([inputs.low, inputs.covariates]), size)
        misfit = scale_rows(self._values, root)
        program = Program(
            objective, np.zeros(len(objective)), misfit, root * fitted, blocks, layout=layout
        )
        best = program.best_fit
        if not graph.tied or misfit.shape[0] > misfit.shape[1]:
            misfit = _compressed(misfit, blocks)
        program = replace(program, misfit=misfit, target=misfit @ best)
        if self._smooth is not None and not question.loss.leaks:
            # Only the departure from the smooth fit is averaged on the nodes.
            offset, linear = fit.objective(question.target)
            program = replace(program, offset=offset + linear @ fit.coefficients - objective @ best)
        if question.loss.norm == "max":
            program = replace(program, pointwise=(self._values, self._values @ best))
        return program

    @cached_property
    def grid(self) -> Grid:
        return response_grid(
            self._fit.graph, self._question.target, len(self._fit.equations.transform)
        )

    def on_curves(self, shape: Shape, matrix: Array, bound: Array) -> tuple[Any, Array]:
        nodes = self._crossing.nodes
        on_means, bound = rows_on_means(self._fit, self.grid, nodes.units, matrix, bound)
        rows, bound = block_diagonal(on_means), np.tile(bound, len(nodes))
        if self._smooth is not None and self._question.obeys(shape):
            kept = np.flatnonzero(rows @ self._best <= bound)
            return rows[kept], bound[kept]
        return rows, bound

    def with_leak(self, program: Program, leak: Leak) -> Program:
        nodes = self._crossing.nodes
        centering = leak_deviations(nodes, np.tile(np.eye(nodes.inner), (program.blocks, 1)))
        runs = block_diagonal(centering.reshape(program.blocks, nodes.inner, nodes.inner))
        each = scipy.sparse.eye_array(program.size // len(nodes))
        matrix = scipy.sparse.csr_array(scipy.sparse.kron(runs, each))
        return program.with_limit(Limit("ball", matrix, np.zeros(program.size), leak.size, leak))

    def with_direct_effect(self, program: Program, size: float) -> Program:
        """It counts as misfit, and is added to the slack."""
        return program

    @cached_property
    def _smooth_solution(self) -> tuple[Posed, Solution]:
        assert self._smooth is not None
        posed = self._smooth()
        return posed, solve_exactly(*posed.task)

    def influence(self, solution: Solution, points: slice) -> Influence:
        """The flows move the constraint points along each node's curve, away from the fit.

        If the data identify the curve, that is counted for the departure from the smooth fit, and
        added to the smooth fit's own error.
        """
        fit = self._fit
        crossing = self._crossing
        program = self.task.program
        graph = self._fit.graph
        constraints = [limit for limit in self.task.region.constraints if limit.name]
        duals = [solution.duals[str(k.name)][:, points] for k in constraints]
        pull = sum(
            d.reshape(-1, d.shape[2]) @ k.matrix for d, k in zip(duals, constraints, strict=True)
        )
        direction, identified = program.solve_normal(pull), self._smooth is not None
        on_points = self._averages.T @ (self._mass[:, None] * (self._values @ direction.T))
        means = solution.points[:, points].reshape(len(direction), -1) - identified * self._best
        means = means.reshape(len(means), len(crossing.nodes), -1)

        stage, adjustment = self._units.stage, self._question.evidence.adjustment
        if identified:
            tally = Tally(graph.sample, len(direction), stage)
            for some in tally.chunks(stage.size):
                nothing = np.zeros((some.stop - some.start, len(direction)))
                tally.add(some, nothing, nothing)
        else:
            pulls = fit.root @ (fit.root.T @ (fit.regressors(crossing.points).T @ on_points))
            tally = Linearisation(fit, fit.coefficients, fit.root, adjustment).tally(pulls, None)
            tally.slopes[:] = 0
        for site, column in stage.noises():
            low, high = (nudged(crossing.units, site, column, k * WIDE_STEP) for k in (-1, 1))
            change = (fit.equations.psi(high) - fit.equations.psi(low)).reshape(
                *crossing.shares.shape, -1
            )
            effect = (change @ means.transpose(1, 2, 0)).reshape(on_points.shape)
            if not identified:
                effect -= ((fit.regressors(high) - fit.regressors(low)) @ fit.coefficients)[:, None]
            block, jacobian = stage.jacobian(
                site, column, crossing.units.noises[site][:, column], crossing.units
            )
            tally.slopes[block] += jacobian.T @ (on_points * effect) / (2 * WIDE_STEP)
        own = tally.influence()
        other = self._smooth_influence(points) if identified else self._covariates_influence(points)
        ways = [
            np.vstack([a, np.tile(b, a.shape[1] // b.shape[1])])
            for a, b in zip(own.totals.ways, other.totals.ways, strict=True)
        ]
        shared = own.on_shared
        if shared is not None and other.on_shared is not None:
            shared = shared + np.tile(other.on_shared, shared.shape[1] // other.on_shared.shape[1])
        return Influence(Totals(ways), on_shared=shared)

    def _smooth_influence(self, points: slice) -> Influence:
        posed, solution = self._smooth_solution
        return posed.influence(solution, points)

    def _covariates_influence(self, points: slice) -> Influence:
        """The error of averaging over the rows' covariates."""
        graph, levels = self._fit.graph, self._question.target.levels[points]
        tally = Tally(graph.sample, len(levels))
        controls = self._units.terms(graph.covariates(tally.rows))
        fitted = controls @ regress(
            controls, graph.y[tally.rows] / self.scale, tally.sample.weights
        )
        influence = np.outer(fitted - tally.sample.weights @ fitted, levels)
        tally.add(slice(None), influence, np.ones_like(influence))
        return tally.influence()

    def population(self, solution: Solution, side: int, point: int) -> Population:
        means = solution.points[side, point].reshape(len(self._crossing.nodes), -1)
        # The nodes take their level from all the rows, and so must their units.
        shift = self.task.program.offset[point] * (self._question.target.levels[point] != 0)
        return _NodePopulation(self._fit, self._units, self._crossing, means, shift)

    def why_unbounded(self) -> str:
        return self._reason


class _NodePopulation(Population):
    """Each node under each draw of the instruments."""

    def __init__(
        self, fit: Fit, units: NodeUnits, crossing: Crossing, means: Array, shift: float
    ) -> None:
        self._fit = fit
        self._features = units
        self._units = crossing.units
        self._shift = shift
        self._means = np.repeat(means, crossing.shares.shape[1], axis=0)
        self.weights = crossing.weights / crossing.weights.sum()

    def _outcomes(self, points: Points, chosen: Array) -> Array:
        values = row_sums(self._fit.equations.psi(points), self._means[chosen]) + self._shift
        return self._fit.center + self._fit.scale * values

    def curves(self, chosen: Array, settings: Mapping[str, Array]) -> Array:
        points = self._units.take(chosen).under(settings)
        return (
            self._outcomes(points, np.tile(chosen, len(points) // len(chosen)))
            .reshape(-1, len(chosen))
            .T
        )

    def observe(
        self, chosen: Array, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Array], Array]:
        points = self._fit.graph.settle(self._units.take(chosen))
        return points.rows, points.values, self._outcomes(points, chosen)

    def coefficients(self, chosen: Array) -> tuple[Array, Array]:
        fit, transform = self._fit, self._fit.equations.transform
        batch = fit.batch(fit.graph.working[0])
        inner = self._features.covariance(
            self._units.take(chosen), fit.errors(batch, fit.coefficients), batch.psi
        )
        return fit.theta(self._means[chosen]), fit.scale**2 * transform @ inner @ transform.T

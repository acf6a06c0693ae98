"""The program of any outcome, in departures from the best fit and linearised there."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ...assumptions import Grid, Handles, Leak, Shape
from ...core.arrays import Array, chunks, floats
from ...distributions.terms import Terms
from ...model.crossing import crossing_for
from ...model.grid import response_grid
from ...model.nodes import leak_deviations, place_nodes, separate_nodes
from ...model.sites import Points
from ...model.stage_error import StageError
from ...model.target import Target
from ...solve.exact import feasible_region
from ...solve.program import Layout, Limit, Program, Solution
from ...solve.solvers import Task
from ..base import Population, Posed
from ..influence import Influence, Tally
from ..moments.linearise import WIDE_STEP, nudged
from ..moments.within_slack import Misfit, whitening
from ..question import Question
from ..regions import closest_fit, direct_misfit
from .fitting import BestFit
from .geometry import SPREAD_RADIUS, Averages, Geometry
from .outcome import MEAN, View
from .polish import polish

STEP = 1e-4
SHAPED_NODES, LEAK_POINTS = 24, 24


class AtBestFit(Posed, Handles):
    """``rows`` are those of the fit, and ``geometry`` is its own."""

    def __init__(
        self, question: Question, fit: BestFit, rows: Array, geometry: Geometry, misfit: Misfit
    ) -> None:
        self._question = question
        self._fit = fit
        self._rows = rows
        self._outcome = fit.outcome
        graph = question.graph
        target = question.target
        guide = question.auto_guide
        self.center = 0.0
        self.scale = fit.outcome.scale
        self.slack = misfit.slack(question, True)
        self._terms = Terms(tuple(range(graph.covariates(slice(1)).size)))
        self._stage = StageError(graph, question.written)
        units = graph.units(rows) if target.following else Points(rows)
        units = replace(units, noises={name: units.noises[name] for name in target.following})
        weights = fit.sample.weights * target.shares(graph, units)
        self._smooth = self._averages = Averages(
            fit.outcome, target, units, fit.view, weights / weights.sum()
        )
        self._each, self._gradient = self._linearised(self._smooth, fit.best)
        self._reach = max(self.slack, misfit.variance**0.5)
        self._stiffening = geometry.secant(self._reach) - geometry.gram

        self._geometry, layout, objective = geometry, None, self._gradient
        if question.loss.points != "crossed":
            some = np.random.default_rng(question.seed).permutation(len(rows))[
                : question.loss.points
            ]
            self._geometry = replace(
                geometry, view=fit.view.take(some), weights=np.full(len(some), 1 / len(some))
            )
        elif guide is not None and guide.nodewise:
            layout = self._at_nodes()
            objective = self._linearised(self._averages, self._geometry.origin)[1]
        matrix = self._geometry.gram + (self._stiffening if layout is None else 0)
        matrix = matrix + np.diag(self._geometry.spread * (self._reach / SPREAD_RADIUS) ** 2)
        _, inverse, kept = whitening(matrix, [])
        program = Program(
            objective,
            self._each @ self._smooth.weights,
            kept @ inverse,
            np.zeros(len(kept)),
            layout=layout,
        )
        if question.loss.norm == "max":
            jacobian = self._geometry.jacobian[:: -(-len(self._geometry.view) // 4096)]
            program = replace(program, pointwise=(jacobian, np.zeros(len(jacobian))))
        # An outcome's distribution keeps to its own range.
        for assumption in (item for item in question.loss.assume if not question.obeys(item)):
            program = assumption.extend(program, self)
        closest = closest_fit(
            question, program, self.slack + direct_misfit(question, self.scale) + misfit.by_chance
        )
        self.task = Task(program, feasible_region(program, self.slack, *closest), question.wanted)

    def _linearised(self, averages: Averages, v: Array) -> tuple[Array, Array]:
        width = len(averages.units) * averages.view.features.shape[1] // 16
        parts = [averages.linearise(v, points) for points in chunks(len(averages.target), width)]
        return np.vstack([each for each, _ in parts]), np.vstack([slopes for _, slopes in parts])

    def _at_nodes(self) -> Layout:
        """Let μ and Σ depart from the smooth fit at each node."""
        question, graph = self._question, self._question.graph
        if graph.tied or question.loss.leaks:
            raise ValueError(
                "With a tied treatment or a Leak, a guide that is free at each node needs a "
                "`Response` outcome. Use AutoSmooth, or `Response`."
            )
        crossing = crossing_for(graph, self._terms, question.structure, question.target, [])
        self._nodes, (count, draws) = crossing.nodes, crossing.shares.shape
        view = self._view(crossing.units, np.repeat(np.arange(count), draws))
        guide = self._outcome.guide
        each = guide.slots.max() + 1
        of_spread = np.isin(np.arange(each), guide.slots[guide.spread])
        spread = np.append(
            np.outer(crossing.nodes.weights, of_spread), np.zeros(len(self._outcome.shared))
        )
        self._geometry = Geometry(self._outcome, view, crossing.weights, 0 * spread, spread, False)
        weights = crossing.weights * question.target.shares(graph, crossing.units)
        self._averages = Averages(
            self._outcome, question.target, crossing.units, view, weights / weights.sum()
        )
        inputs = graph.node_inputs(crossing.nodes.units)
        return Layout(crossing.nodes.weights, np.hstack([inputs.low, inputs.covariates]), each)

    def _view(self, units: Points, nodes: Array = None) -> View:
        """Units whose noises are given. With ``nodes``, the parameters are the departures there."""
        view = self._outcome.view(units, self._question.graph.node_inputs(units))
        if nodes is None:
            return view
        shared = len(self._outcome.shared)
        each, count = view.base.shape[1] - shared, len(self._nodes)
        features = np.hstack(
            [np.repeat(np.eye(count), each, axis=1)[nodes], np.ones((len(nodes), shared))]
        )
        slots = np.append(np.tile(np.arange(each), count), each + np.arange(shared))
        return View(view.unit, view.seen, features, slots, view.own(self._fit.best))

    def _curves(
        self, units: Points, nodes: Array, settings: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        """The units' means under each setting, (settings, units), and their slopes."""
        points = units.under(settings)
        view = self._view(units, nodes).take(
            np.tile(np.arange(len(units)), len(points) // len(units))
        )
        values = self._outcome(
            self._geometry.origin, replace(view, unit=self._outcome.units(points))
        )
        shape = -1, len(units)
        return values.outputs[:, MEAN].reshape(shape), values.jacobian().reshape(
            *shape, view.features.shape[1]
        )

    @cached_property
    def grid(self) -> Grid:
        return response_grid(self._question.graph, self._question.target, 10)

    def on_curves(self, shape: Shape, matrix: Array, bound: Array) -> tuple[Array, Array]:
        graph, free = self._question.graph, self._averages is not self._smooth
        units = (
            self._nodes.units if free else separate_nodes(graph, self._terms, SHAPED_NODES).units
        )
        nodes = np.arange(len(units)) if free else None
        means, slopes = self._curves(units, nodes, graph.split(graph.causes, self.grid.points))
        return np.tensordot(matrix, slopes, 1).reshape(-1, slopes.shape[2]), (
            bound[:, None] - matrix @ means
        ).ravel()

    def with_leak(self, program: Program, leak: Leak) -> Program:
        graph = self._question.graph
        nodes = place_nodes(
            graph, self._terms, [leak.site], profiles=48, inner=4, exact=32, crossed=False
        )
        some = graph.sample.thinned(most=LEAK_POINTS)[0]
        means, slopes = self._curves(
            nodes.units, None, {n: graph.sites[n].value[some] for n in graph.causes}
        )
        both = np.concatenate([slopes, -means[:, :, None]], axis=2).transpose(1, 0, 2)
        rows = leak_deviations(nodes, both).reshape(-1, both.shape[2]) / np.sqrt(len(some))
        rows = floats(np.linalg.qr(rows, mode="r"))
        return program.with_limit(Limit("ball", rows[:, :-1], rows[:, -1], leak.size, leak))

    def with_direct_effect(self, program: Program, size: float) -> Program:
        instruments = self._question.structure.instruments
        if instruments is None:
            raise ValueError("DirectEffect needs an instrument.")
        pulls = (self._outcome_slopes @ self._loadings(self._gradient)).T * self._fit.sample.weights
        return program.widened(size * np.abs(pulls @ instruments.direct[self._rows]).sum(axis=1))

    def refine(self, solution: Solution) -> Solution:
        if self._geometry.linear:
            return solution
        return polish(self.task, solution, self._geometry, self._averages)

    def _loadings(self, gradient: Array) -> Array:
        """From objectives' slopes in the parameters to their slopes in the mean scores."""
        fit = self._fit
        mean = ~fit.second[:, None] * np.trace(fit.slopes * ~fit.second) / np.trace(self._fit_gram)
        slopes = fit.slopes + mean * self._stiffening
        sizes = np.sqrt(np.abs(np.diag(slopes)))
        sizes = np.where(sizes > 1e-9 * sizes.max(), sizes, np.inf)
        return (
            np.linalg.lstsq(slopes.T / sizes / sizes[:, None], gradient.T / sizes[:, None], 1e-11)[
                0
            ]
            / sizes[:, None]
        )

    @cached_property
    def _fit_gram(self) -> Array:
        return np.diag(self._fit.sample.weights @ self._fit.values.jacobian() ** 2)

    @cached_property
    def _scores(self) -> Array:
        return self._fit.scores(self._fit.view)

    @cached_property
    def _outcome_slopes(self) -> Array:
        """The scores' slopes in the standardised outcome."""
        fit, y = self._fit, self._question.graph.y[self._rows]
        moved = fit.scores(self._outcome.with_outcomes(fit.view, y + STEP * self.scale))
        return np.nan_to_num(moved - self._scores) / STEP * ~fit.second

    def influence(self, solution: Solution, points: slice) -> Influence:
        """That of the best fit, with each bound's own gradient if that is the steeper."""
        fit, graph, smooth = self._fit, self._question.graph, self._smooth
        target = smooth.target.take(points)
        each = self._each[points]
        gradient = self._gradient[points]
        loadings, shares = self._loadings(gradient), smooth.weights / fit.sample.weights
        averaged = (each - (each @ smooth.weights)[:, None]).T * shares[:, None]
        influence = self._scores @ loadings + averaged
        tally = Tally(fit.sample, 2 * len(each), self._stage, len(self._rows), self._rows)
        slopes = np.zeros((self._stage.size, len(each)))
        inputs = graph.inputs(Points(self._rows)) if self._stage.size else None
        for site, column in self._stage.noises():
            if site in graph.confounded:
                self._through_nodes(slopes, site, column, inputs, loadings, points)
            if site in target.following:
                self._through_settings(slopes, site, column, points)
        steeper = self._steepening(solution, points, loadings)
        tally.slopes = np.hstack([slopes] * 2) * steeper
        tally.add(
            slice(None),
            np.hstack([influence] * 2) * steeper,
            np.hstack([self._outcome_slopes @ loadings] * 2),
        )
        return tally.influence()

    def _steepening(self, solution: Solution, points: slice, loadings: Array) -> Array:
        """How much further than a straight line each bound goes over two standard errors."""
        count = loadings.shape[1]
        if self._geometry.linear:
            return np.ones(2 * count)
        fit = self._fit
        few = self._smooth.take(np.arange(0, len(self._rows), -(-len(self._rows) // 256)))
        totals = fit.sample.unit_totals(self._scores)
        errors = np.linalg.norm(totals @ loadings, axis=0) + 1e-300
        paths = (
            2
            * (
                self._loadings(np.eye(len(fit.best))).T @ (totals.T @ (totals @ loadings)) / errors
            ).T
        )
        objectives = np.tile(np.arange(len(self._each))[points], 2)
        starts = np.tile(fit.best, (2 * count, 1))
        if self._averages is self._smooth:
            starts += solution.points[:, points].reshape(2 * count, -1)
        paths = np.vstack([-paths, paths])
        gone = few.at_lanes(starts + paths, objectives)[0] - few.at_lanes(starts, objectives)[0]
        straight = np.einsum(
            "ij,ij->i", few.at_lanes(np.tile(fit.best, (2 * count, 1)), objectives)[1], paths
        )
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num(gone / straight, nan=1.0), 1, 3)

    def _through_nodes(
        self, slopes: Array, site: str, column: int, inputs: Any, loadings: Array, points: slice
    ) -> None:
        """Add how the first stage moves each row's node: its score, and its part in the mean."""
        fit, graph, smooth = self._fit, self._question.graph, self._smooth
        position, rows = graph.columns(site)[column], Points(self._rows)
        tied = (inputs.low[:, position] < inputs.high[:, position]).any()
        for noise, low, high in (
            [(inputs.low, -1, 0), (inputs.high, 0, 1)] if tied else [(inputs.high, 1, 1)]
        ):
            view = self._outcome.view(rows, inputs.shifted(position, low * STEP, high * STEP))
            moved = replace(smooth, view=view).linearise(fit.best, points)[0] - self._each[points]
            effect = (fit.scores(view) - self._scores) @ loadings * fit.sample.weights[:, None] + (
                moved * smooth.weights
            ).T
            block, jacobian = self._stage.jacobian(site, column, noise[:, position], rows)
            slopes[block] += jacobian.T @ effect / (STEP * (high or low))

    def _through_settings(self, slopes: Array, site: str, column: int, points: slice) -> None:
        """Add how it moves a site that follows the treatment."""
        graph = self._question.graph
        smooth = self._smooth.take(np.arange(0, len(self._rows), -(-len(self._rows) // 1000)))
        target: Target = smooth.target.take(points)
        moved, factors = target.moved(graph, smooth.units)
        view = smooth.under(target)[0]
        ends = [
            replace(view, unit=self._outcome.units(nudged(moved, site, column, k * WIDE_STEP)))
            for k in (-1, 1)
        ]
        low, high = (self._outcome(self._fit.best, end).outputs[:, MEAN] for end in ends)
        block, own = self._stage.jacobian(
            site, column, smooth.units.noises[site][:, column], smooth.units
        )
        there = self._stage.jacobian(site, column, moved.noises[site][:, column], moved)[1]
        change = (np.tile(own, (target.count, 1)) - there) * ((high - low) / (2 * WIDE_STEP))[
            :, None
        ]
        each = (target.weights @ change.reshape(target.count, -1)).reshape(
            len(target), len(own), -1
        )
        slopes[block] += np.einsum(
            "mik,mi->km", each, np.broadcast_to(factors * smooth.weights, each.shape[:2])
        )

    def population(self, solution: Solution, side: int, point: int) -> Population:
        v = self._geometry.origin + solution.points[side, point]
        return _Units(self._averages, v)

    def why_unbounded(self) -> str:
        return (
            "Some latents move the estimand without moving the fit. Let fewer of them be "
            "confounded, or use `AutoLinear`."
        )

    def parameters(self, solution: Solution, trained: Any) -> Any:
        outcome = self._outcome
        written = self._question.written
        count = len(self._outcome.shared)
        v = self._geometry.origin + solution.points
        if self._averages is self._smooth:
            found = outcome.guide.named(v[..., : v.shape[2] - count])
            shared = v[..., v.shape[2] - count :]
        else:
            nodes = v[..., : v.shape[2] - count].reshape(*v.shape[:2], len(self._nodes), -1)
            size = outcome.guide.points.shape[1]
            found = {**(trained or {}), "mean": nodes[..., :size], "log_scale": nodes[..., size:]}
            shared = self._fit.best[len(self._fit.best) - count :] + v[..., v.shape[2] - count :]
        first = (
            {}
            if written is None
            else written.packing.values(
                np.broadcast_to(written.best, (*v.shape[:2], len(written.best)))
            )
        )
        return jax.tree.map(floats, found | outcome.shared.values(shared) | first)


class _Units(Population):
    def __init__(self, averages: Averages, v: Array) -> None:
        self._averages, self._v, self.weights = averages, v, averages.weights

    def curves(self, chosen: Array, settings: Mapping[str, Array]) -> Array:
        outcome, points = self._averages.outcome, self._averages.units.take(chosen).under(settings)
        view = self._averages.view.take(np.tile(chosen, len(points) // len(chosen)))
        means = outcome(self._v, replace(view, unit=outcome.units(points))).outputs[:, MEAN]
        return outcome.scale * means.reshape(-1, len(chosen)).T

    def observe(
        self, chosen: Array, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Array], Array]:
        outcome, view = self._averages.outcome, self._averages.view.take(chosen)
        points = outcome.graph.settle(self._averages.units.take(chosen))
        return points.rows, points.values, outcome.scale * outcome(self._v, view).outputs[:, MEAN]

    def outcomes(self, chosen: Array, rng: np.random.Generator) -> Array:
        return self._averages.outcome.sample(self._v, self._averages.view.take(chosen), 1, rng)[0]

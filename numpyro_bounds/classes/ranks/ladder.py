"""The ladder: for a named basis, choose how flexible the guide is, and measure the misfit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ...bases import Basis, PolynomialBasis, SplineBasis
from ...core.arrays import Array, chunks, few_levels, inverse_root, row_sums, standardise
from ...core.chance import beyond_chance
from ...core.checks import within_limit
from ...core.sample import leave_out
from ...distributions.terms import Terms
from ...first_stage.growth import ROWS_A_COEFFICIENT, Candidates, grow, spline_sizes
from ...first_stage.partialling import Controls
from ...model.graph import Graph
from ...model.sites import Points
from ..moments.equations import products
from ..moments.features import ALL, CONSTANT, LINEAR, TreatmentFeatures
from ..moments.within_slack import Misfit
from .design import Design, NodeFeatures

# At most this many covariates may change the response's shape.
MOST_MODIFIERS = 24
# Above this many coefficients a rung is screened by its score before it is fitted.
LARGE_DESIGN = 100


class Rung(NamedTuple):
    noise: int
    curve_tier: int
    covariate_tier: int


class _Block(NamedTuple):
    """A design on the rows."""

    design: Design
    psi: Array
    phi: Array


class _Fit(NamedTuple):
    mse: float
    root: Array
    coefficients: Array


class Ladder:
    """Scores rungs on the graph's working rows.

    The noises in ``leaking`` are functions of the other regressors, so the data cannot choose
    their terms: they are left out of the search, and given a fixed share afterwards.
    """

    def __init__(self, graph: Graph, curved: bool, leaking: Sequence[int]) -> None:
        (rows, self.sample), self.flows = graph.working, graph.flows
        self.weights = self.sample.weights
        self.curved = curved
        self.leaking = leaking
        self.causes = graph.matrix(graph.causes, rows)
        self.inputs = graph.inputs(Points(rows), frames=True)
        skipped = {*leaking, *(j for j, margin in self.flows.items() if margin.deterministic)}
        self.noises = [j for j in range(self.inputs.low.shape[1]) if j not in skipped]
        self.plain = len(self.noises) <= 1 == self.causes.shape[1]
        self.budget = self.sample.draws / ROWS_A_COEFFICIENT
        self.treatment, self.psi = self._orthonormal(graph.features(Points(rows)))
        self._node, self._score = cache(self._make_node), cache(self._make_score)
        self._solved = cache(lambda rung: self._fit(self._block(rung)))
        self.noise_rungs: list[Basis | None] = [None]
        if curved and self.noises:
            top = round(self.sample.draws ** (1 / 5))
            self.noise_rungs = [PolynomialBasis(degree) for degree in (2, 3, 4)]
            self.noise_rungs += [SplineBasis(size) for size in spline_sizes(top) if 5 < size <= top]

        covariates = self.inputs.covariates
        instruments = graph.matrix(graph.named("instrument"), rows)
        # A rare dummy has too few rows to tell how it changes the curve.
        rare = np.minimum((covariates > 0).sum(0), (covariates < 0).sum(0)) < 50
        modifiers = tuple(np.flatnonzero(~rare)[:MOST_MODIFIERS].tolist())
        # A small table has no cells to spare, and a plain normal's usual value is its noise.
        small = few_levels(instruments, 8) is not None
        margins = {
            column: margin
            for column, margin in self.flows.items()
            if (margin.shape or margin.ties or covariates.size) and not (margin.discrete and small)
        }
        self.template = NodeFeatures({}, margins, Terms(), modifiers)
        self.start = Rung(0, ALL if self.plain else CONSTANT, CONSTANT)
        center, scale = graph.outcome_scale
        self.y = (graph.y[rows] - center * self.treatment.has_constant) / scale
        for tier in (ALL, LINEAR, CONSTANT):
            self.template = replace(self.template, linear_tier=tier)
            if (self.treatment.tiers <= tier).sum() * (
                len(self.noises) + 1
            ) <= self.sample.draws / 3:
                break
        self.candidates = Candidates(covariates, self.sample)
        if covariates.size:
            self.template = replace(self.template, covariates=self._covariate_terms(instruments))
            self._node.cache_clear()

    def _covariate_terms(self, instruments: Array) -> Terms:
        """Terms in the covariates that predict the outcome, a treatment or an instrument."""
        first = self._block(self.start)
        terms = Terms(tuple(range(self.inputs.covariates.shape[1])))
        for target in [*instruments.T[:3], *self.causes.T[:3]]:
            terms = grow(terms, self.candidates, standardise(target, self.weights))
        beside = [products(first.design.pairs, first.psi, first.phi)]
        return grow(terms, self.candidates, standardise(self.y, self.weights), beside=beside)

    def _orthonormal(self, features: Array) -> tuple[TreatmentFeatures, Array]:
        treatment = TreatmentFeatures.of(features, self.causes, self.weights)
        return treatment, features @ treatment.transform

    def _curves(self, basis: Basis | None, columns: Sequence[int]) -> dict[int, Basis | None]:
        rules = self.inputs.quadrature
        middles = {j: rules[j][0][len(rules[j][1]) // 2] for j in columns}
        if basis is None:
            return dict.fromkeys(columns)
        # Tied rows have few distinct middles, though their noise is continuous.
        spread = np.linspace(-2.5, 2.5, 101), np.exp(-(np.linspace(-2.5, 2.5, 101) ** 2) / 2)
        points = {j: spread if j in self.flows else (v, self.weights) for j, v in middles.items()}
        return {j: basis.fit(values, weights=weights) for j, (values, weights) in points.items()}

    def _make_node(
        self, noise: int, curve_tier: int, covariate_tier: int
    ) -> tuple[NodeFeatures, Array]:
        curves = self._curves(self.noise_rungs[noise], self.noises)
        curve_tier = min(curve_tier, self.template.linear_tier)
        node = replace(
            self.template, curves=curves, curve_tier=curve_tier, covariate_tier=covariate_tier
        )
        return node.fitted(self.inputs, self.weights)

    def _block(self, rung: Rung) -> _Block:
        node, phi = self._node(*rung)
        return _Block(Design(self.treatment, node), self.psi, phi)

    def _fit(self, *blocks: _Block) -> _Fit:
        """Least squares on all the blocks together."""
        psi = np.hstack([b.psi for b in blocks])
        phi = np.hstack([b.phi for b in blocks])
        offsets = np.cumsum([(0, 0)] + [(b.psi.shape[1], b.phi.shape[1]) for b in blocks], axis=0)
        joined = [np.array(b.design.pairs) + offsets[i][:, None] for i, b in enumerate(blocks)]
        pairs = np.hstack(joined)[0], np.hstack(joined)[1]

        def load(rows: slice) -> Array:
            return np.column_stack([products(pairs, psi[rows], phi[rows]), self.y[rows]])

        found = Controls.of(self.sample).partial(load, len(pairs[0]) + 1)
        whole = found.gram + np.outer(found.means, found.means)
        root = inverse_root(whole[:-1, :-1])
        coefficients = whole[-1, :-1] @ root
        return _Fit(self.weights @ self.y**2 - coefficients @ coefficients, root, coefficients)

    def _variance(self, block: _Block, fit: _Fit) -> float:
        """mean(h e² / (1 − h)²), for leverages h and residuals e, or its like for clusters."""
        sample, alone, totals = self.sample, 0.0, 0.0
        for rows in chunks(len(self.y), block.design.size):
            features = products(block.design.pairs, block.psi[rows], block.phi[rows]) @ fit.root
            share = self.weights[rows] / sample.counts[rows]
            leverage = share * row_sums(features, features)
            errors = leave_out(self.y[rows] - features @ fit.coefficients, leverage)
            alone += self.weights[rows] @ (leverage * errors**2)
            if sample.clusters is not None:
                totals = totals + sample.unit_totals(features * errors[:, None], rows)
        return max(alone, float(np.sum(totals**2)))

    def _make_score(self, rung: Rung) -> tuple[float, float, _Fit]:
        fit = self._solved(rung)
        variance = self._variance(self._block(rung), fit)
        return fit.mse + np.log(self.sample.draws) * variance, variance, fit

    def _top(self, chosen: _Block) -> list[_Block]:
        """The most flexible design that the sample can afford beside ``chosen``."""
        causes, node = self.causes, chosen.design.node
        terms, residual = node.covariates, self.weights * self.y
        for column in self.candidates.promising(residual).tolist():
            terms = terms.with_curve(column, self.candidates.curves(column)[-1][0])
        sizes = round(self.sample.draws ** (1 / 4)), round(self.sample.draws ** (1 / 5))
        few_modifiers = len(node.modifiers) * causes.shape[1] <= 12
        for shrink in (1.0, 0.8, 0.6, 0.4):
            in_x, in_noise = (SplineBasis(max(round(size * shrink), 3)) for size in sizes)
            treatment, psi = self._orthonormal(in_x.fit(causes, weights=self.weights)(causes))
            top, phi = replace(
                self.template,
                curves=self._curves(in_noise, self.noises),
                covariates=terms if shrink > 0.6 else node.covariates,
                linear_tier=ALL if causes.shape[1] <= 2 else CONSTANT,
                curve_tier=ALL if self.plain else LINEAR if causes.shape[1] <= 3 else CONSTANT,
                covariate_tier=LINEAR if few_modifiers and shrink > 0.6 else CONSTANT,
            ).fitted(self.inputs, self.weights)
            if Design(treatment, top).size <= self.budget:
                return [_Block(Design(treatment, top), psi, phi)]
        return []

    def _beats(self, rung: Rung, best: Rung, floor: float) -> bool:
        """Whether ``rung`` scores better, by way of cheap signs that it cannot."""
        block = self._block(rung)
        held = self._block(best)
        score, variance, fit = self._score(best)
        growth = block.design.size / held.design.size
        if block.design.size > self.budget:
            return False
        # Variance grows about as the size does; allow that it grows half as fast.
        price = (
            np.log(self.sample.draws)
            * variance
            * ((1 + growth) / 2 if growth > 1.5 else 0.5 * growth)
        )
        if floor + price > score:
            return False
        if growth > 1.2 and block.design.size > LARGE_DESIGN:
            table = held.design.table(fit.root @ fit.coefficients)
            residual = self.weights * (self.y - row_sums(held.phi @ table, held.psi))
            signal = (((block.psi.T * residual) @ block.phi)[block.design.pairs] ** 2).sum()
            if 4 * signal < np.log(self.sample.draws) * variance * (growth - 1):
                return False
        return self._solved(rung).mse + price < score and self._score(rung)[0] < score - 1e-12

    def _climb(self, floor: float) -> Rung:
        """Scan every rung of each axis in turn, until no axis improves."""
        axes = {
            "noise": range(len(self.noise_rungs)),
            "curve_tier": [ALL] if self.plain or not self.curved else [CONSTANT, LINEAR, ALL],
            "covariate_tier": [CONSTANT, LINEAR, ALL] if self.template.modifiers else [CONSTANT],
        }
        best, before = self.start, None
        while best != before:
            before = best
            for axis, options in axes.items():
                for rung in [best._replace(**{axis: option}) for option in options]:
                    if rung != best and self._beats(rung, best, floor):
                        best = rung
        return best

    def choose(self) -> tuple[Design, Misfit]:
        """The best rung, and how it compares with the most flexible design."""
        start = self._block(self.start)
        within_limit("coefficients", start.design.size, "Use a smaller basis or fewer covariates.")
        if start.design.size + 3 > self.sample.draws:
            raise ValueError(
                f"Too few rows: {self.sample.draws:.0f} cannot fit {start.design.size} "
                "coefficients. Use more rows, a smaller `basis`, or fewer covariates."
            )
        top = self._top(start)
        ceiling = self._fit(start, *top)
        # Rungs are not all inside the top, so allow that one fits better than it does.
        gap = self._score(self.start)[2].mse - ceiling.mse
        rung = self._climb(ceiling.mse - gap if self.plain else 0.0)
        block, (_, variance, fit) = self._block(rung), self._score(rung)
        first_stage = self._first_stage_variance(block, fit)
        if self.leaking:
            block = self._with_leak(block)
            fit = self._fit(block)
            variance = self._variance(block, fit)
        if self.leaking or rung != self.start:
            ceiling = self._fit(block, *top)
        size, more = fit.root.shape[1], ceiling.root.shape[1] - fit.root.shape[1]
        # The added coefficients are taken to be as noisy as the chosen ones, and as uneven.
        chance = more * max(variance / size, ceiling.mse / self.sample.effective)
        excess = beyond_chance(fit.mse - ceiling.mse, chance, more / 3)
        return block.design, Misfit(excess, variance + first_stage, block.design.size)

    def _with_leak(self, block: _Block) -> _Block:
        node = block.design.node
        curves = self._curves(PolynomialBasis(2) if self.curved else None, self.leaking)
        node, phi = replace(node, curves={**node.curves, **curves}).fitted(
            self.inputs, self.weights
        )
        return _Block(Design(block.design.treatment, node), block.psi, phi)

    def _first_stage_variance(self, block: _Block, fit: _Fit) -> float:
        """The fit's variance through the noises: k parameters leave each with k/n."""
        table, total = block.design.table(fit.root @ fit.coefficients), 0.0
        for column, margin in self.flows.items():
            if column in self.noises:
                moved = block.design.node(self.inputs.shifted(column, 0.01, 0.01)) - block.phi
                slope = row_sums(moved @ table, block.psi) / 0.01
                count = sum(terms.size - 1 for terms in margin.terms)
                total += count * (self.weights @ slope**2) / self.sample.effective
        return total

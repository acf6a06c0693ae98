"""Each row's influence on bounds that are linear in a fit's moments."""

from dataclasses import dataclass, replace

import numpy as np

from ...core.arrays import Array, row_sums
from ...core.sample import VARIANCE_ROWS, leave_out
from ...first_stage.adjustment import Adjustment
from ...model.sites import Points
from ...model.stage_error import StageError
from ...model.target import Target
from ..influence import Tally
from .equations import products
from .fit import Batch, Fit

# A tied site is a staircase in its noise, so its slope is measured over several steps.
WIDE_STEP = 0.25
# The first stage's pull on the sites that follow the treatment is averaged over this many rows.
FOLLOWING_ROWS = 1000


def nudged(units: Points, site: str, column: int, step: float) -> Points:
    """The units with one of their noises moved."""
    shift = step * (np.arange(units.noises[site].shape[1]) == column)
    return replace(units, noises={**units.noises, site: units.noises[site] + shift})


@dataclass(frozen=True, eq=False)
class Linearisation:
    """A fit with the coefficients ``best``, whose precision is ``root @ root.T``.

    By the envelope theorem a bound responds to the data as its Lagrangian does at the solution.
    """

    fit: Fit
    best: Array
    root: Array
    adjustment: Adjustment

    def tally(
        self, pulls: Array, target: Target | None, reached: Array = None, most: int = VARIANCE_ROWS
    ) -> Tally:
        """For bounds whose slopes in the moments are the columns of ``pulls``.

        ``reached`` has the coefficients at each, if they are not ``best``. Without a ``target``,
        only the moments' own error is counted.
        """
        fit, graph = self.fit, self.fit.graph
        tally = Tally(graph.sample, pulls.shape[1], fit.equations.units.stage, most)
        reached = self.best[None] if reached is None else reached
        width = len(fit.partialled.gram) + fit.equations.controls.width
        if target is not None and not target.uniform:
            width += target.count * len(fit.equations.transform) * target.repeats(graph) // 2
        for some in tally.chunks(width):
            self._add(tally, some, fit.batch(tally.rows[some]), pulls, target, reached)
        if target is not None and target.following:
            self._through_settings(tally, target, fit.equations.table(reached))
        return tally

    def _errors(self, batch: Batch, rest: Array) -> tuple[Array, Array]:
        """Residuals after the controls and before them, as if their own row had been left out."""
        fit, sample, rows = self.fit, self.fit.graph.sample, batch.points.index
        maps, size = fit.maps, fit.size
        whitened = ((maps.instruments @ self.root).T @ rest.T).T
        whitened += fit.means @ self.root
        leverage = sample.weights[rows] / sample.counts[rows] * row_sums(whitened, whitened)
        errors = leave_out(rest @ (maps.outcome - maps.regressors @ self.best), leverage)
        if fit.equations.controls.width or fit.equations.controls.effects:
            errors *= np.sqrt(leave_out(1.0, self.adjustment.leverage(batch.points.rows)))
        return errors, leave_out(batch.columns[:, : size + 1] @ np.append(-self.best, 1), leverage)

    def _add(
        self,
        tally: Tally,
        some: slice,
        batch: Batch,
        pulls: Array,
        target: Target | None,
        reached: Array,
    ) -> None:
        fit, equations, maps = self.fit, self.fit.equations, self.fit.maps
        rest = fit.partialled.residuals(batch.points.index, batch.columns)
        errors, raw = self._errors(batch, rest)

        def combined(matrix: Array) -> Array:
            return (matrix.T @ rest.T).T

        within, on_mean = combined(maps.instruments @ pulls), fit.means @ pulls
        direct = _Direct(fit, target, batch, equations.table(reached), pulls.shape[1])
        on_mean = on_mean + direct.on_mean
        influence = within * errors[:, None]
        influence += (np.atleast_2d(on_mean).T * raw).T
        influence += direct.values()
        pulled = np.add(within, on_mean, out=within)
        if len(reached) > 1:
            # Away from the best fit, the Gram matrix has its own error.
            moves = (reached - self.best).T
            shift = (
                combined((maps.instruments / 2 - maps.regressors) @ moves) - fit.means @ moves / 2
            )
            influence += pulled * shift
        anchoring, on_levels = equations.anchoring(fit.partialled.gram, maps), pulled
        if anchoring is not None:
            along = ((anchoring.on_index @ pulls).T @ rest[:, anchoring.index_columns].T).T
            outcome, features = anchoring.confounding
            influence += along * combined(outcome[:, None] + features @ reached.T)
            on_levels = pulled - along
        tally.add(some, influence, pulled)

        weights, level = tally.sample.weights[some], equations.pairs[0] == 0
        for change, block, jacobian in equations.units.nudges(batch.points, batch.phi):
            # A noise moves few of the features.
            used = np.flatnonzero(change.any(axis=0)[equations.pairs[1]])
            pairs = equations.pairs[0][used], equations.pairs[1][used]
            shift, weighted = products(pairs, batch.psi, change), jacobian.T * weights
            parts = [shift @ (reached[:, used] * part).T for part in (level[used], ~level[used])]
            if target is not None:
                tally.slopes[block] += weighted @ direct.of(change)
            for pull, part in zip((on_levels, pulled), parts, strict=True):
                few = part.shape[1] == 1
                tally.slopes[block] -= weighted * part.T @ pull if few else weighted @ (pull * part)

    def _through_settings(self, tally: Tally, target: Target, tables: Array) -> None:
        """Add how the flows move the sites that follow the treatment, such as a mediator."""
        fit = self.fit
        graph = self.fit.graph
        stage = self.fit.equations.units.stage
        if not isinstance(stage, StageError):
            return
        rows, sample = graph.sample.thinned(most=FOLLOWING_ROWS)
        units, _, phi = fit.aimed(target, batch := fit.batch(rows))
        repeats, count = len(units) // len(rows), tally.slopes.shape[1]
        weights = np.repeat(sample.weights * target.shares(graph, batch.points) / repeats, repeats)
        moved, factors = target.moved(graph, units)
        means = np.broadcast_to(phi @ tables, (count, len(units), tables.shape[2]))
        factors = np.broadcast_to(factors, (len(target), len(units)))
        terms = target.weights.tocoo()
        for site, column in (noise for noise in stage.noises() if noise[0] in target.following):
            low, high = (
                fit.equations.psi(nudged(moved, site, column, k * WIDE_STEP)) for k in (-1, 1)
            )
            change = ((high - low) / (2 * WIDE_STEP)).reshape(target.count, len(units), -1)
            block, own = stage.jacobian(site, column, units.noises[site][:, column], units)
            there = stage.jacobian(site, column, moved.noises[site][:, column], moved)[1]
            gap = own - there.reshape(target.count, len(units), -1)
            for point, setting, weight in zip(terms.row, terms.col, terms.data, strict=True):
                for bound in range(point, count, len(target)):
                    effect = row_sums(change[setting], means[bound]) * weights * factors[point]
                    tally.slopes[block, bound] += weight * effect @ gap[setting]


class _Direct:
    """Each row's part in the average over units that an objective is."""

    def __init__(self, fit: Fit, target: Target | None, batch: Batch, tables: Array, count: int):
        self._target, self._tables, self._count = target, tables, count
        self.on_mean: Array = 0.0
        if target is None:
            return
        _, psi, self._phi = fit.aimed(target, batch)
        self._psi = np.tile(psi, (count // len(target), 1, 1))
        self._repeats = len(self._phi) // len(batch.points)
        self._shares = np.reshape(target.shares(fit.graph, batch.points), (-1, 1))
        if target.functional.among is not None:
            self.on_mean = (self._shares - 1) * np.tile(target.levels, count // len(target))
            offset, linear = fit.objective(target)
            coefficients = tables[:, fit.equations.pairs[1], fit.equations.pairs[0]]
            self._value = np.tile(offset, count // len(target)) + np.sum(
                np.tile(linear, (count // len(target), 1)) * coefficients, axis=1
            )

    def _each(self, phi: Array) -> Array:
        if self._psi.shape[1] == 1:
            each = ((self._tables @ self._psi.transpose(0, 2, 1))[..., 0] @ phi.T).T
        else:
            each = np.einsum(
                "bik,bik->ib", self._psi, np.broadcast_to(phi @ self._tables, self._psi.shape)
            )
        if self._repeats > 1:
            each = each.reshape(-1, self._repeats, self._count).mean(axis=1)
        return each if len(self._shares) == 1 else each * self._shares

    def values(self) -> Array:
        if self._target is None:
            return 0.0
        each = self._each(self._phi)
        return each if len(self._shares) == 1 else each - self._value * self._shares

    def of(self, change: Array) -> Array:
        """The change in each row's part, as its φ changes."""
        return self._each(np.repeat(change, self._repeats, axis=0) if self._repeats > 1 else change)

"""Rows sorted into cells of stratum, arm and level, with each cell's share and outcome moment."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...core.arrays import Array, find_levels, residuals
from ...first_stage.instruments import Instruments
from ...first_stage.strata import Strata, pooled_arms, stratify
from ...model.graph import Graph
from ..influence import Tally

# The strata are kept few enough that the program has at most this many variables.
MOST_VARIABLES = 20_000
# The observed arm is added only as a check on pooling up to this many levels, as it multiplies
# the types.
MOST_LEVELS_OBSERVED = 3
# An arm of a pooled stratum with fewer rows than this is mostly noise, and is left out.
FEWEST_DRAWS = 5


@dataclass(frozen=True, eq=False)
class Table:
    """``shares`` is P(x | arm, stratum), and ``moments`` E[Y 1{X = x} | arm, stratum].

    The outcome ``y`` is standardised. With ``observed``, a last arm holds all the rows as they
    were seen. It says what can be said with no instrument, and who is treated. Each of ``layers``
    is a set of arms: every row's cell in it, and the row's weight there over its weight in the
    stratum.
    """

    graph: Graph
    levels: Array
    y: Array
    strata: Strata
    layers: list[tuple[Array, Array]]
    shape: tuple[int, int, int]
    observed: bool
    pooled: bool

    @classmethod
    def of(cls, graph: Graph, instruments: Instruments, pooled: bool, observed: bool) -> "Table":
        sample, causes = graph.sample, graph.matrix(graph.causes)
        first, x = find_levels(causes)
        arms = pooled_arms(instruments) if pooled else find_levels(instruments.coded)[1]
        y = (graph.y - graph.outcome_scale[0]) / graph.outcome_scale[1]
        count, width = arms.max() + 1, len(first)
        most = MOST_VARIABLES // (
            width ** (count + (observed or width <= MOST_LEVELS_OBSERVED)) * (width + 1)
        )
        strata = stratify(instruments.adjustment, arms, np.column_stack([y, x]), max(most, 1))
        exact = strata.scores is None
        observed |= pooled or strata.lacking > 0 or (not exact and width <= MOST_LEVELS_OBSERVED)
        shape = (strata.codes.max() + 1, count + observed, width)
        sizes, layers = np.bincount(strata.codes, sample.weights), []
        for arm, inverse in [(arms, strata.inverse), *[(0 * arms + count, 1.0)] * observed]:
            group = strata.codes * shape[1] + arm
            if arm is arms and not exact:
                inverse = inverse * (np.bincount(group, sample.counts) >= FEWEST_DRAWS)[group]
                # An arm that is its whole stratum has nothing to be weighted up to.
                whole = np.bincount(group)[group] == np.bincount(strata.codes)[strata.codes]
                inverse = np.where(whole & (inverse > 0), 1.0, inverse)
            totals = np.bincount(group, sample.weights * inverse)[group]
            layers.append(
                (group * width + x, inverse * sizes[strata.codes] / np.maximum(totals, 1e-300))
            )
        return cls(graph, causes[first], y, strata, layers, shape, observed, pooled)

    @cached_property
    def sizes(self) -> Array:
        """Each stratum's share of the rows."""
        return np.bincount(self.strata.codes, self.graph.sample.weights)

    def _sums(self, values: Array, power: int = 1) -> Array:
        sums = [
            np.bincount(cells, values * k**power, np.prod(self.shape)) for cells, k in self.layers
        ]
        return np.sum(sums, axis=0).reshape(self.shape)

    @cached_property
    def shares(self) -> Array:
        return self._sums(self.graph.sample.weights) / self.sizes[:, None, None]

    @cached_property
    def moments(self) -> Array:
        return self._sums(self.graph.sample.weights * self.y) / self.sizes[:, None, None]

    @cached_property
    def mass(self) -> Array:
        """Each cell's share of the rows. The observed arm counts them a second time."""
        return self._sums(self.graph.sample.weights, 0) * (self.shares > 0) / len(self.layers)

    def matches(self, at: Array) -> Array:
        """Which level each row of ``at`` is; NaN if it is none."""
        found = (np.abs(at[:, None] - self.levels) <= 1e-6 * np.ptp(self.levels, axis=0)).all(
            axis=2
        )
        return np.where(found.any(axis=1, keepdims=True), found, np.nan)

    @cached_property
    def noise(self) -> float:
        """The root mean square error of the cells' means, as a misfit."""
        sample, shares = self.graph.sample, np.maximum(self.shares, 1e-300)
        squares = sample.weights**2 / sample.counts
        raw = [self._sums(squares * self.y**power, 2) for power in (0, 1, 2)]
        means = self.moments / shares
        # Sampling error in the shares moves the limits, which scale with the outcome's range.
        reach = min(np.abs(self.y).max(), 2.0) ** 2 * (1 - shares)
        spread = raw[2] - 2 * means * raw[1] + (means**2 + reach) * raw[0]
        cells = self.shares > 0
        return float(
            np.sqrt(
                (self.mass * spread)[cells] @ (self.sizes[:, None, None] * shares)[cells] ** -2.0
            )
        )

    def tally(self, on_moments: Array, on_shares: Array, shares: Array | float = 1.0) -> Tally:
        """Each row's influence on linear functions of the table, whose slopes end in their axis.

        ``shares`` are the rows' weights in a mean that those functions have been divided by.
        """
        tally = Tally(self.graph.sample, on_moments.shape[-1])
        arms = (on_moments * self.moments[..., None] + on_shares * self.shares[..., None]).sum(
            axis=2
        )
        rows, strata = tally.rows, self.strata.codes[tally.rows]
        influence, pull = arms.sum(axis=1)[strata], 0.0
        for cells, weights in self.layers:
            stratum, arm, _ = own = np.unravel_index(cells[rows], self.shape)
            pull = pull + weights[rows, None] * on_moments[own]
            influence += weights[rows, None] * (
                on_moments[own] * self.y[rows, None] + on_shares[own] - arms[stratum, arm]
            )
        influence = influence / self.sizes[strata, None]
        influence -= np.outer(np.broadcast_to(shares, len(self.y))[rows], arms.sum(axis=(0, 1)))
        if self.strata.scores is not None:
            # A propensity that was fitted to these rows has balanced out part of their noise.
            influence = residuals(influence, self.strata.scores[rows], tally.sample.weights)
        tally.add(slice(None), influence, pull / self.sizes[strata, None])
        return tally

    def one_event(self, on_moments: Array, most_events: int) -> Array:
        """The most that one row could change each function, in a cell where an outcome is rare."""
        sample = self.graph.sample.counting_copies
        events = [
            self._sums(sample.counts * (self.y == end), 0) for end in (self.y.min(), self.y.max())
        ]
        rare = (np.minimum(*events) < most_events) & (self.shares > 0)
        each = self.shares / np.maximum(self._sums(sample.counts, 0), 1) * np.ptp(self.y)
        return np.abs(on_moments * (each * rare)[..., None]).max(axis=(0, 1, 2))

"""An estimand on a graph: rerun each unit with the treatment set, and average the outcome."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from ..core.arrays import Array, evenly, gram, location_scale, row_sums, side_by_side, solve_gram
from ..estimands import Estimand, Functional
from .graph import Graph
from .sites import Points

# A short table of tied rows is repeated up to this many units, with their noises spread evenly.
FEWEST_UNITS = 8192


@dataclass(frozen=True, eq=False)
class Target:
    """Each of m objectives is a row of ``weights`` times the means under the settings.

    ``following`` names the sites that respond to the settings. ``uniform`` says that the outcome's
    features are then the same for every unit. ``mass`` is the mean of the units' weights.
    """

    functional: Functional
    weights: Any
    following: list[str]
    uniform: bool
    mass: float

    @classmethod
    def of(cls, estimand: Estimand, graph: Graph) -> "Target":
        data = {name: site.value for name, site in graph.sites.items()}
        functional = estimand.within_population(data)
        for name in functional.settings:
            if graph.sites[name].role == "covariate":
                raise ValueError(f"The estimand sets {name!r}, which is a covariate.")
        sites = list(functional.settings)
        uniform = graph.parents <= set(sites) and functional.move is None
        mass = 1.0 if functional.among is None else graph.sample.weights @ functional.among(data)
        weights = scipy.sparse.csr_array(functional.weights)
        return cls(functional, weights, graph.descendants(sites), uniform, float(mass))

    def __len__(self) -> int:
        return self.weights.shape[0]

    @property
    def sites(self) -> list[str]:
        return list(self.functional.settings)

    @property
    def count(self) -> int:
        """The number of settings."""
        return self.weights.shape[1]

    @property
    def fixed(self) -> bool:
        """Whether the settings are the same for every unit."""
        return self.functional.move is None

    @cached_property
    def levels(self) -> Array:
        """How much of the outcome's level each objective holds: none, for a contrast."""
        sums = self.weights @ np.ones(self.count)
        return np.where(np.abs(sums) < 1e-12, 0.0, sums)

    def take(self, points: slice) -> "Target":
        """Some of the objectives, with only the settings that they use."""
        if len(range(len(self))[points]) == len(self):
            return self
        weights, old = self.weights[points], self.functional
        used = np.unique(weights.indices)
        functional = replace(old, settings={name: v[used] for name, v in old.settings.items()})

        if (whole := old.move) is None:
            return replace(self, functional=functional, weights=weights[:, used])

        def move(own: Any) -> tuple[Any, Array]:
            values, factors = whole(own)
            factors = factors[points] if len(factors) > 1 else factors
            return {name: v[used] for name, v in values.items()}, factors

        return replace(self, functional=replace(functional, move=move), weights=weights[:, used])

    def settings(self, sites: list[str]) -> Array:
        """The fixed settings of some sites, as rows."""
        return side_by_side([self.functional.settings[name] for name in sites], self.count)

    def involving(self, marked: Array) -> Array:
        """The objectives that use any of the marked settings."""
        return abs(self.weights) @ (1.0 * marked) > 0

    def outside(self, graph: Graph) -> Array:
        """The objectives with a fixed setting beyond the observed values."""
        if not self.fixed:
            return np.zeros(len(self), bool)
        seen, at = graph.matrix(self.sites), self.settings(self.sites)
        low, high = seen.min(axis=0), seen.max(axis=0)
        margin = 1e-6 * (high - low)
        beyond = ((at < low - margin) | (at > high + margin)).any(axis=1)
        if seen.shape[1] > 1:
            # Related treatments leave the corners of their ranges unobserved.
            rows, sample = graph.working
            center, scale = location_scale(seen[rows], sample.weights)
            seen, at = (seen[rows] - center) / scale, (at - center) / scale
            spread = gram(seen, sample.weights) + 1e-9 * np.eye(seen.shape[1])
            distances = [row_sums(v, solve_gram(spread, v.T).T) for v in (seen, at)]
            beyond |= distances[1] > 1.5 * distances[0].max()
        return self.involving(beyond)

    def shares(self, graph: Graph, units: Points) -> Array | float:
        """Each unit's weight in the mean, on a scale where everyone's would be one."""
        among = self.functional.among
        return 1.0 if among is None else among(graph.settle(units).values) / self.mass

    def moved(self, graph: Graph, units: Points) -> tuple[Points, Array]:
        """The units under each setting in turn, and the factors on each objective's weights."""
        if self.functional.move is None:
            return units.under(self.functional.settings), np.ones((1, 1))
        values, factors = self.functional.move(graph.settle(units).values)
        return units.under(values, each=True), factors

    def combine(self, graph: Graph, units: Points, evaluate: Callable[[Points], Array]) -> Array:
        """Each objective's sum of what ``evaluate`` gives: (m, units, K), one unit if uniform."""
        units = units.take(slice(1)) if self.uniform else units
        points, factors = self.moved(graph, units)
        values = evaluate(points).reshape(self.count, -1)
        return (self.weights @ values).reshape(len(self), len(units), -1) * factors[:, :, None]

    def repeats(self, graph: Graph) -> int:
        """How often each row stands as a unit. A tied site that follows needs many noises."""
        tied = any(graph.sites[name].tied for name in self.following)
        return -(-FEWEST_UNITS // len(graph.y)) if tied else 1

    def units(self, graph: Graph, rows: Array) -> tuple[Points, Points | None]:
        """Rows as units, each repeated in turn; and with all their noises, if those were drawn."""
        repeats = self.repeats(graph)
        own = np.repeat(rows, repeats)
        if not self.following:
            return Points(own), None
        offset = evenly(own) if repeats < 8 else 0.5
        every = graph.units(own, (np.arange(len(own)) % repeats + offset) / repeats)
        drawn = any(graph.sites[name].tied for name in self.following)
        return Points(
            own, {}, {n: every.noises[n] for n in self.following}
        ), every if drawn else None

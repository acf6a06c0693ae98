"""What the model classes learn from a graph's data in common, each part once and when asked."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..core.arrays import Array, floats, level_count, regress, side_by_side, standardise
from ..core.sample import PILOT_ROWS
from ..first_stage.adjustment import Adjustment, adjust
from ..first_stage.coding import code_instruments
from ..first_stage.instruments import Instruments
from ..first_stage.overlap import Overlap, find_overlap
from .graph import Graph

Found = TypeVar("Found")

# The controls are chosen to predict this many instruments, and as many treatments.
MOST_TARGETS = 3


def exogenous_values(graph: Graph, rows: Array) -> Array:
    """What varies at a fixed node: instruments, and the noises that are not confounded."""
    flows = [name for name in graph.exogenous if graph.sites[name].role == "flow"]
    noises = graph.units(rows).noises if flows else {}
    blocks = [noises[n] if n in flows else graph.sites[n].value[rows] for n in graph.exogenous]
    return side_by_side(blocks, len(rows))


@dataclass(frozen=True, eq=False)
class Evidence:
    """Follow-up questions share one of these, so that they fit nothing again."""

    graph: Graph
    _found: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def once(self, key: Hashable, find: Callable[[], Found]) -> Found:
        """What ``find`` returned the first time that ``key`` was asked for."""
        if key not in self._found:
            self._found[key] = find()
        return self._found[key]

    @cached_property
    def two_valued(self) -> bool:
        """Whether the outcome has two values."""
        return level_count(self.graph.y, 3) <= 2

    @cached_property
    def raw(self) -> Array:
        """The instruments' columns as the user gave them."""
        graph = self.graph
        blocks = [graph.sites[name].value for name in graph.named("instrument")]
        if len(blocks) == 1:
            return blocks[0].reshape(len(graph.y), -1)
        return side_by_side(blocks, len(graph.y))

    @cached_property
    def coded(self) -> Array:
        treatment = self.graph.matrix(self.graph.named("root", "flow")[:1])[:, 0]
        return code_instruments(self.raw, treatment) if self.raw.size else self.raw

    @cached_property
    def adjustment(self) -> Adjustment:
        graph, weights = self.graph, self.graph.sample.weights
        covariates, codes = graph.covariates(slice(None)), list(graph.effects.values())
        if not covariates.size:
            return adjust(covariates, codes, covariates, covariates, graph.sample)
        causes = standardise(graph.matrix(graph.causes)[:, :MOST_TARGETS], weights)
        # With no instrument, it is the causes themselves that must be free of the covariates.
        instruments = self.coded if self.coded.size else causes
        if instruments.shape[1] > MOST_TARGETS:
            rows, sample = graph.sample.thinned(instruments.shape[1], PILOT_ROWS)
            some = floats(instruments[rows])
            slopes = regress(some - sample.weights @ some, causes[rows], sample.weights)
            instruments = np.einsum("ij,jk->ik", instruments, slopes)
        others = side_by_side([causes, standardise(graph.y, weights)], len(weights))
        return adjust(covariates, codes, standardise(instruments, weights), others, graph.sample)

    def instruments(self, sites: tuple[str, ...]) -> Instruments:
        """What everything exogenous does to these causes."""
        graph = self.graph

        def find() -> Instruments:
            raw, coded = self.raw, self.coded
            if graph.exogenous != graph.named("instrument"):
                coded = exogenous_values(graph, np.arange(len(graph.y)))
            return Instruments.of(self.adjustment, raw, coded, graph.matrix(sites), graph.y)

        return self.once(("instruments", sites), find)

    def overlap(self, sites: tuple[str, ...]) -> Overlap:
        covariates = self.graph.named("covariate")
        return self.once(
            ("overlap", sites),
            lambda: find_overlap(self.instruments(sites), self.graph.matrix(covariates)),
        )

"""Whether the outcome's causes vary enough, at a fixed node, to pin a curve down.

This is decided from the structure, as a smooth guide would turn a program that has no finite
optimum into one that is merely ill-conditioned.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.arrays import Array, gram, inverse_root, level_count, location_scale
from ..first_stage.instruments import Instruments
from ..first_stage.overlap import Overlap
from .evidence import Evidence
from .sites import Points


@dataclass(frozen=True, eq=False)
class Structure:
    """``sites`` are the causes that need an instrument: those that no limited leak moves."""

    evidence: Evidence
    sites: tuple[str, ...]

    @classmethod
    def of(cls, evidence: Evidence, leaking: Sequence[str]) -> "Structure":
        graph = evidence.graph
        moved = [*leaking, *graph.descendants(leaking)]
        sites = tuple(name for name in graph.causes if name not in moved)
        return evidence.once(("structure", sites), lambda: cls(evidence, sites))

    @property
    def width(self) -> int:
        return sum(self.evidence.graph.sites[name].width for name in self.sites)

    @property
    def instruments(self) -> Instruments | None:
        graph = self.evidence.graph
        return self.evidence.instruments(self.sites) if self.sites and graph.exogenous else None

    @property
    def overlap(self) -> Overlap:
        if self.instruments is not None and self.evidence.graph.instrumented:
            return self.evidence.overlap(self.sites)
        return Overlap(None, np.empty((len(self.evidence.graph.y), 0)))

    @property
    def values(self) -> float:
        """How many values the exogenous sites take together."""
        return self.instruments.levels if self.instruments else 1 if self.sites else np.inf

    @cached_property
    def unmoved(self) -> Array:
        """The combinations of the standardised sites that nothing moves, as columns."""
        return self.instruments.relevance.unmoved if self.instruments else np.eye(self.width)

    @property
    def relevant(self) -> bool:
        return not self.unmoved.size

    @property
    def projector(self) -> Array:
        """Takes the unmoved combinations out of a change in the sites, in their own units."""
        graph = self.evidence.graph
        scale = location_scale(graph.matrix(self.sites), graph.sample.weights)[1]
        return (np.eye(self.width) - self.unmoved @ self.unmoved.T) * scale / scale[:, None]

    def count_functions(self, features: Callable[[Points], Array]) -> int:
        """How many independent functions of the sites the features hold, for one unit."""
        graph = self.evidence.graph
        some = graph.sample.thinned(most=2000)[0]
        if not self.sites:
            return 0
        values = {name: graph.sites[name].value[some] for name in self.sites}
        varied = features(Points(np.full(len(some), some[0]), values))
        return inverse_root(gram(varied, np.ones(len(some)))).shape[1]

    def identifies(self, functions: int) -> bool:
        """Whether the data alone fix a curve of that many functions at each node."""
        if self.instruments is None or not self.relevant or self.values < functions:
            return not self.sites
        continuous = sum(level_count(column, 3) > 2 for column in self.instruments.coded.T[:64])
        return np.isfinite(self.values) or not 0 < continuous < self.width < functions - 1

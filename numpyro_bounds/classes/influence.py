"""How the rows move a bound, by linearising both stages at the solution."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array, chunks, side_by_side
from ..core.sample import VARIANCE_ROWS, Sample, Totals
from ..model.stage_error import Stage

MOST_INFLUENCES = 20_000_000


@dataclass(frozen=True)
class Influence:
    """``totals`` has a column for each lower bound and then each upper one, or one for both.

    :ivar bias: how much of each half-width is a worst-case bias, which can pass on one side only.
    :ivar contenders: how many expressions the bound is the best of. Any may have been lucky.
    :ivar one_event: how far a single event, of a kind too rare to have been seen, would move it.
    :ivar on_shared: its slopes in a hand-written first stage's latents.
    """

    totals: Totals
    bias: Array | float = 0.0
    contenders: int = 1
    one_event: Array | float = 0.0
    on_shared: Array | None = None


def variance_rows(objectives: int) -> int:
    """Thousands of objectives take their variances from fewer rows."""
    return int(np.clip(MOST_INFLUENCES / objectives, VARIANCE_ROWS / 10, VARIANCE_ROWS))


class Tally:
    """Collects each row's direct influence on some estimates, and their slopes in a first stage.

    The variance of a mean can be estimated from some of its terms, so only ``rows`` are needed.
    If the sample is itself a part of the data, ``among`` has its rows there.
    """

    def __init__(
        self,
        sample: Sample,
        columns: int,
        stage: Stage | None = None,
        most: int = VARIANCE_ROWS,
        among: Array = None,
    ) -> None:
        self.rows, self.sample = sample.for_variance(most)
        self.rows = self.rows if among is None else among[self.rows]
        self._share = len(self.rows) / len(sample)
        self._stage = stage if stage is not None and stage.size else None
        self.slopes = np.zeros((stage.size if stage else 0, columns))
        self._mean = np.zeros(columns)
        self._own: list[Totals] = []
        self._shared: list[Totals] = []
        self._reliance: list[Totals] = []

    def chunks(self, width: int) -> Iterator[slice]:
        # Every chunk makes a total for every cluster, so with clusters the chunks are longer.
        stride = (width + len(self._mean)) // (4 if self.sample.groupings else 1)
        return chunks(len(self.rows), stride)

    def add(self, some: slice, influence: Array, pull: Array) -> None:
        """``pull`` is the slope of each estimate in each of these rows' outcomes."""
        scores = [self._stage.scores(self.rows[some])] if self._stage else []
        shared = side_by_side([np.ones(len(influence)), *scores], len(influence))
        self._mean += self.sample.weights[some] @ influence
        self._own.append(Totals.of(self.sample, influence, some))
        self._shared.append(Totals.of(self.sample, shared, some))
        if self.sample.groupings:
            self._reliance.append(Totals.of(self.sample, pull**2, some))
            for parts in (self._own, self._shared, self._reliance):
                parts[:] = [Totals.summed(parts)]

    def totals(self) -> Totals:
        loadings = [-self._mean, *([self._stage.loadings(self.slopes)] if self._stage else [])]
        parts = [shared.times(np.vstack(loadings)) for shared in self._shared]
        for part, own in zip(parts, self._own, strict=True):
            for way, direct in zip(part.ways, own.ways, strict=True):
                way += direct
                way *= np.sqrt(self._share)
        if self.sample.groupings:
            return parts[0].left_out(self._reliance[0])
        return parts[0] if len(parts) == 1 else Totals([np.vstack([p.ways[0] for p in parts])])

    def influence(self, bias: Array | float = 0.0) -> Influence:
        shared = self.slopes[self._stage.shared] if self._stage else None
        return Influence(self.totals(), bias, on_shared=shared)

"""How rows were sampled, and what that means for a variance."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse

from .arrays import Array

# Models are chosen on at most this many rows and numbers, but never on fewer than the third.
SELECTION_ROWS = 200_000
SELECTION_CELLS = 4_000_000
FEWEST_SELECTION_ROWS = 20_000
# Tests and pilot fits whose precision hardly matters stop at this many rows.
PILOT_ROWS = 20_000
# A variance from this many rows is within about 2% of that from all of them. In place of so many
# rows it takes a tenth as many clusters, and never fewer than the last of these.
VARIANCE_ROWS, ROWS_A_CLUSTER, FEWEST_CLUSTERS = 100_000, 10, 1000
# A row or a cluster that a fit passes through has no residual left to inflate.
MOST_LEVERAGE = 0.99


def leave_out(residuals: Array, leverage: Array) -> Array:
    """Residuals as they would be with their own row, or cluster, left out of the fit."""
    return residuals / (1 - np.minimum(leverage, MOST_LEVERAGE))


def group_totals(groups: Array, weights: Array, values: Array, count: int) -> Array:
    """The weighted sum of the rows of ``values`` in each of ``count`` groups."""
    members = (weights, groups, np.arange(len(weights) + 1))
    return scipy.sparse.csc_array(members, shape=(count, len(weights))) @ values


def renumbered(codes: Array) -> Array:
    """Whole numbers from zero, without gaps."""
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows' weights, summing to one, with what is needed to turn them into a variance.

    ``counts`` is the number of independent draws behind each row: more than one in a table of
    counts. ``copies`` is the same for rows that were merged because they were identical. Only
    confidence intervals treat copies as independent, so that copying a row chooses the same model
    as weighting it does. ``groupings`` has each row's cluster in one or two ways, coarsest first.
    ``total`` is what the weights summed to as they were given, and ``tabulated`` says that they
    were counts.
    """

    weights: Array
    counts: Array
    copies: Array | float = 1.0
    groupings: tuple[Array, ...] = ()
    total: float = 1.0
    tabulated: bool = False

    @classmethod
    def of(
        cls, size: int, weights: Array | None = None, groupings: tuple[Array, ...] = ()
    ) -> "Sample":
        weights = np.ones(size) if weights is None else weights
        total = float(weights.sum())
        return cls(weights / total, np.broadcast_to(1.0, size), 1.0, groupings, total)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def clusters(self) -> Array | None:
        return self.groupings[0] if self.groupings else None

    @cached_property
    def draws(self) -> float:
        return float(self.counts.sum())

    @cached_property
    def effective(self) -> float:
        """Kish's effective sample size."""
        return float(1 / (self.weights**2 / self.counts).sum())

    @cached_property
    def units(self) -> float:
        """The number of independent units: clusters if there are any, and draws otherwise."""
        return self.draws if self.clusters is None else float(self.clusters.max() + 1)

    @cached_property
    def freedom(self) -> float:
        """A variance's degrees of freedom. Unequal clusters count for fewer than they are."""
        sizes = [1 / (np.bincount(codes, self.weights) ** 2).sum() for codes in self.groupings]
        return max(min(sizes, default=self.counting_copies.draws), 2.0) - 1

    @cached_property
    def counting_copies(self) -> "Sample":
        if np.ndim(self.copies) == 0:
            return self
        return replace(self, counts=self.counts * self.copies, copies=1.0)

    def thinned(self, width: int = 1, most: int = SELECTION_ROWS) -> tuple[Array, "Sample"]:
        """Evenly spaced rows, few enough for trying many models of ``width`` columns."""
        most = min(most, max(SELECTION_CELLS // width, FEWEST_SELECTION_ROWS))
        if len(self) <= most:
            return np.arange(len(self)), self
        rows = ((np.arange(most) + 0.5) * (len(self) / most)).astype(int)
        return rows, self.take(rows)

    def unmerged(self, most: int) -> tuple[Array, "Sample"]:
        """:meth:`thinned`, with a row that stands for many draws repeated, so each can differ."""
        if self.counts.max() <= 1:
            return self.thinned(most=most)
        count = int(min(self.effective, most))
        rows = np.searchsorted(np.cumsum(self.weights), (np.arange(count) + 0.5) / count)
        return rows, Sample.of(count, None, tuple(renumbered(c[rows]) for c in self.groupings))

    def for_variance(self, most: int = VARIANCE_ROWS) -> tuple[Array, "Sample"]:
        """Rows, in whole clusters, that are enough to estimate a variance. Copies count."""
        sample = self.counting_copies
        if self.clusters is None:
            return sample.thinned(most=most)
        step = int(
            min(self.freedom / max(most / ROWS_A_CLUSTER, FEWEST_CLUSTERS), len(self) / most)
        )
        if step < 2 or len(self.groupings) > 1:
            return np.arange(len(self)), sample
        rows = np.flatnonzero(self.clusters % step == 0)
        return rows, sample.take(rows)

    def take(self, rows: Array) -> "Sample":
        weights = self.weights[rows]
        copies = self.copies[rows] if isinstance(self.copies, np.ndarray) else self.copies
        groupings = tuple(renumbered(codes[rows]) for codes in self.groupings)
        kept = weights.sum()
        return Sample(weights / kept, self.counts[rows], copies, groupings, self.total * kept)

    @cached_property
    def partitions(self) -> list[tuple[Array, int]]:
        """The clusterings that a variance needs, with their sizes.

        With two ways, the third is their intersection, which the first two count twice (Cameron,
        Gelbach and Miller, 2011).
        """
        ways = list(self.groupings)
        if len(ways) == 2:
            ways.append(np.unique(ways[0] * (ways[1].max() + 1) + ways[1], return_inverse=True)[1])
        return [(codes, int(codes.max()) + 1) for codes in ways]

    def unit_totals(self, influence: Array, rows: slice = slice(None), way: int = 0) -> Array:
        """T such that T'T estimates the covariance of the weighted mean of ``influence``.

        With clusters T has a row for every cluster, so the totals of several chunks add up.
        """
        weights = self.weights[rows]
        if not self.groupings:
            return influence * (weights / np.sqrt(self.counts[rows]))[:, None]
        codes, count = self.partitions[way]
        return group_totals(codes[rows], weights, influence, count)


@dataclass(frozen=True)
class Totals:
    """:meth:`Sample.unit_totals` of some estimates' influence, in each way of clustering."""

    ways: list[Array]

    @classmethod
    def of(cls, sample: Sample, influence: Array, rows: slice = slice(None)) -> "Totals":
        count = max(len(sample.partitions), 1)
        return cls([sample.unit_totals(influence, rows, way) for way in range(count)])

    @classmethod
    def corrected(cls, sample: Sample, influence: Array, pulls: Array) -> "Totals":
        """With any clusters :meth:`left_out`, for estimates with these slopes in the outcomes."""
        totals = cls.of(sample, influence)
        return totals.left_out(cls.of(sample, pulls**2)) if sample.groupings else totals

    @classmethod
    def summed(cls, parts: list["Totals"]) -> "Totals":
        """The clusters' totals over several chunks of rows."""
        return cls([sum(ways[1:], ways[0]) for ways in zip(*(p.ways for p in parts), strict=True)])

    def times(self, loadings: Array) -> "Totals":
        return Totals([(loadings.T @ way.T).T for way in self.ways])

    def left_out(self, reliance: "Totals") -> "Totals":
        """Correct clusters for their leverage: their share of each estimate's ``reliance``.

        That is the totals of the estimates' squared slopes in the rows' outcomes. A cluster that
        an estimate relies on hides part of its own error, as a row does.
        """
        shares = [way / (way.sum(axis=0) + 1e-300) for way in reliance.ways]
        return Totals([leave_out(*pair) for pair in zip(self.ways, shares, strict=True)])

    def variances(self) -> Array:
        first, *rest = (np.einsum("ij,ij->j", way, way) for way in self.ways)
        # The sum of two ways less their intersection can fall below either, or below zero.
        return np.maximum.reduce([first, rest[0], first + rest[0] - rest[1]]) if rest else first

    def covariance(self) -> Array:
        first, *rest = (way.T @ way for way in self.ways)
        if not rest:
            return first
        values, vectors = np.linalg.eigh(rest[0] - rest[1])
        return first + vectors * np.maximum(values, 0) @ vectors.T

"""A quick look for structure in the covariates that a regression has left in its residuals."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from ..core.arrays import Array, largest, quantiles
from ..core.sample import Sample

# As many as boosted trees have, so that any step which they could find is seen.
MOST_BINS = 255
# Pairs of covariates are tried with this many cosines of their ranks in all, and six at most each.
COSINES = 60
# Triples are tried among this many covariates.
MOST_TRIPLED = 16
# More are crossed at their medians, for as long as a cell has this many rows.
ROWS_A_CELL = 12


class Structure(NamedTuple):
    """Tests of residuals against functions of a few covariates.

    ``scores`` is shaped (targets, tests), and is a standard normal's size where there is no
    structure. ``members`` has the covariates of each test, with one repeated if there are fewer.
    """

    scores: Array
    members: Array

    def beyond(self, level: float) -> Array:
        """Which scores are significant at ``level``, allowing for how many there are."""
        return self.scores > -ndtri(level / 2 / self.scores.shape[1])


def _binned(column: Array, sample: Sample) -> tuple[Array, Array]:
    """Each row's bin, and each bin's middle rank."""
    count = int(np.clip(sample.draws / 8, 4, MOST_BINS))
    edges = np.unique(quantiles(column, np.arange(1, count) / count))
    bins = np.searchsorted(edges, column)
    mass = np.bincount(bins, sample.weights)
    return bins, np.cumsum(mass) - mass / 2


def screen(covariates: Array, errors: Array, sample: Sample) -> Structure:
    """Test each column of ``errors`` against steps, waves and cells of the covariates."""
    width, spread = covariates.shape[1], np.sqrt(sample.weights @ errors**2) + 1e-150
    # One wild residual would otherwise make any bin that holds it look like structure.
    errors = np.clip(errors / spread, -4, 4)
    errors = errors - sample.weights @ errors
    scaled = (errors * sample.weights[:, None]).T
    squares = scaled**2 / sample.counts
    squares *= np.maximum((sample.unit_totals(errors) ** 2).sum(0) / (squares.sum(1) + 1e-300), 1)[
        :, None
    ]

    def by_bins(bins: Array) -> Array:
        sums, variances = ([np.bincount(bins, v) for v in part] for part in (scaled, squares))
        statistics = (np.square(sums) / (np.array(variances) + 1e-300)).sum(axis=1)
        return -ndtri(
            np.maximum(chdtrc(np.count_nonzero(variances[0]) or 1, statistics), 1e-300) / 2
        )

    order, steps, waves, halves = int(np.clip(COSINES // width, 1, 6)), [], [], []
    for column in covariates.T:
        bins, ranks = _binned(column, sample)
        steps.append(by_bins(bins))
        halves.append((ranks > 0.5)[bins])
        cosines = np.cos(np.pi * np.arange(1, order + 1)[:, None] * ranks)
        cosines -= cosines @ np.bincount(bins, sample.weights)[:, None]
        waves.append(np.take(cosines.astype(np.float32), bins, axis=1))
    single = [
        (part * len(sample) ** k).astype(np.float32) for k, part in [(1, scaled), (2, squares)]
    ]

    def scores(left: Array, right: Array) -> Array:
        left_squared, right_squared = left**2, right**2
        return np.array([
            np.abs(left * own @ right.T) / np.sqrt(left_squared * variance @ right_squared.T + 1e-9)
            for own, variance in zip(*single, strict=True)
        ])  # fmt: skip

    stacked, owners = np.vstack(waves), np.repeat(np.arange(width), order)
    first, second = np.triu_indices(len(stacked))
    found = [np.array(steps).T, scores(stacked, stacked)[:, first, second]]
    members = [np.tile(np.arange(width), (3, 1)), owners[np.array([first, second, second])]]
    chosen = np.sort(largest(ndtr(found[0]).max(axis=0), MOST_TRIPLED))
    if len(chosen) > 2:
        lines, (a, b) = stacked[chosen * order], np.triu_indices(len(chosen), 1)
        pair, third = np.nonzero(b[:, None] < np.arange(len(chosen)))
        found.append(scores(lines[a] * lines[b], lines)[:, pair, third])
        members.append(chosen[np.array([a[pair], b[pair], third])])
    crossed = chosen[: int(np.log2(max(sample.draws / ROWS_A_CELL, 1)))]
    if len(crossed) > 3:
        # One test serves them all, so it is listed under each.
        cells = sum(halves[column] << k for k, column in enumerate(crossed))
        found.append(np.tile(by_bins(cells)[:, None], len(crossed)))
        members.append(np.tile(crossed, (3, 1)))
    return Structure(np.hstack(found), np.hstack(members).T)

"""Finding the values at which a column is rounded or heaped."""

import numpy as np

from ..core.arrays import Array
from ..core.sample import Sample
from ..distributions.margin import MOST_DISCRETE_LEVELS, Ties


def find_ties(x: Array, sample: Sample) -> Ties | None:
    """Every level of a rounded column, or the heaps in a continuous one."""
    levels, codes = np.unique(x, return_inverse=True)
    shares = np.bincount(codes, sample.weights)
    counts = np.bincount(codes, sample.counts)
    heaps = (shares > 0.02) & (counts > max(4, 5 * np.median(counts)))
    discrete = len(levels) <= MOST_DISCRETE_LEVELS
    # Rounding that is finer than this changes no noise by enough to matter.
    rounded = discrete or (len(levels) <= sample.draws / 3 and shares.max() > 0.02)
    if not rounded and not heaps.any():
        return None
    edges = np.concatenate([[-np.inf], (levels[:-1] + levels[1:]) / 2, [np.inf]])
    if rounded and not discrete and shares[0] < 0.01:
        edges[0] = 2 * levels[0] - edges[1]
    if rounded and not discrete and shares[-1] < 0.01:
        edges[-1] = 2 * levels[-1] - edges[-2]
    kept = heaps | rounded
    return Ties(levels[kept], edges[:-1][kept], edges[1:][kept], discrete)

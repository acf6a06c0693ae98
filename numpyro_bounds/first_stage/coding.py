"""Instruments with few values as dummies, so that how they were coded makes no difference."""

import numpy as np

from ..core.arrays import Array, few_levels, floats, level_count

# A column of numbers with at most this many values is taken to name categories.
MOST_CODED_LEVELS = 8
# Several columns with at most this many combinations are one categorical instrument.
MOST_CELLS = 16
# More few-valued columns than this, such as genotypes, are taken as amounts.
MOST_CODED_COLUMNS = 5


def level_order(codes: Array, treatment: Array) -> Array:
    """The levels, commonest first, in an order that ignores their labels."""
    counts = np.bincount(codes)
    return np.lexsort((np.bincount(codes, treatment - treatment[0]) / counts, -counts))


def code_instruments(values: Array, treatment: Array) -> Array:
    """The columns through which the instruments enter a first stage."""

    def dummies(codes: Array) -> Array:
        return codes[:, None] == level_order(codes, treatment)[1:]

    size, width = values.shape
    most = int(min(MOST_CODED_LEVELS, max(size / 4, 3)))
    cells = few_levels(values, int(min(MOST_CELLS, max(size / 10, 4)))) if width > 1 else None
    if cells is not None:
        return dummies(cells[1])
    if values.dtype == bool:
        return values
    coded = [2 < level_count(column, most + 1) <= most for column in values.T]
    if not 0 < sum(coded) <= MOST_CODED_COLUMNS:
        return values
    blocks = [
        dummies(np.unique(column, return_inverse=True)[1]) if few else column[:, None]
        for column, few in zip(values.T, coded, strict=True)
    ]
    return floats(np.hstack(blocks))

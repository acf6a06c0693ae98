"""Tables whose columns are related in a way that no causal question intends."""

import numpy as np

from ..core.arrays import Array, floats, level_count, residuals, standardise
from .table import Table

SOME_ROWS = 2000
# A trial has at most this many arms, so full compliance makes a copy of no more levels.
MOST_ARMS = 10
# Single precision leaves about this much of a copy's variance unexplained.
EXACT = 1e-10
MOST_INTERACTED = 50


def _explains(features: Array, values: Array) -> bool:
    features = np.column_stack([np.ones(len(values)), features])
    weights = np.full(len(values), 1 / len(values))
    return (
        bool(np.ptp(values))
        and weights @ residuals(standardise(values), features, weights) ** 2 < EXACT
    )


def check_relations(table: Table) -> None:
    if "instrument" not in table.blocks:
        return
    some = slice(None, None, -(-len(table.used) // SOME_ROWS))
    x, z, w = (
        floats(table.blocks[role][some]) for role in ("treatment", "instrument", "covariates")
    )
    treatments, instruments, covariates = (
        table.names[role] for role in ("treatment", "instrument", "covariates")
    )
    correlations = standardise(x).T @ standardise(z) / len(x)
    for i, j in zip(*np.nonzero(correlations**2 > 1 - EXACT), strict=True):
        if z.shape[1] > x.shape[1] or level_count(x[:, i], MOST_ARMS + 1) > MOST_ARMS:
            raise ValueError(
                f"The instrument {instruments[j]!r} is a copy of the treatment {treatments[i]!r}, "
                "up to its units, so the answer would be the naive regression. Remove it."
            )
    others = [
        (i, k) for i in range(x.shape[1]) for k in range(x.shape[1]) if i != k and x.shape[1] <= 6
    ]
    for (i, k), j in (
        (pair, j) for pair in others for j in range(min(w.shape[1], MOST_INTERACTED))
    ):
        pair = standardise(np.column_stack([x[:, k], w[:, j]]))
        if (
            len(x) > 10
            and _explains(np.column_stack([pair, pair.prod(axis=1)]), x[:, i])
            and not _explains(pair, x[:, i])
        ):
            name = covariates[j].partition("=")[0]
            raise ValueError(
                f"The treatment {treatments[i]!r} is {treatments[k]!r} times the covariate "
                f"{name!r}, so it cannot be set on its own. Drop it, and ask for the effect in "
                f"each group with `among={{{name!r}: value}}`."
            )

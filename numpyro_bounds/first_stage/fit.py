"""Fitting a flow, one column at a time."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import Array, as_matrix, location_scale, standardise
from ..core.checks import finite, valid_weights
from ..core.sample import PILOT_ROWS, Sample
from ..distributions.flow import Flow
from ..distributions.margin import Margin, within
from ..distributions.triangular import Triangular
from .growth import Candidates
from .likelihood import maximise
from .score_tests import curves_in, score_test
from .search import Search
from .ties import find_ties

FEWEST_ROWS = 10
# Ranks are chained once a test at this level finds that their dependence changes.
CHAIN_LEVEL = 0.01

MarginFitter = Callable[[Array, Array, Sample], tuple[Margin, ...]]


def best_margins(x: Array, given: Array, sample: Sample) -> tuple[Margin, ...]:
    """For each column, the margin of greatest penalised likelihood."""
    rows, few = sample.thinned(given.shape[1] + 1)
    candidates, margins = Candidates(given[rows], few), []
    for column in x.T:
        margin = Search(column[rows], candidates, find_ties(column[rows], few)).best()
        if few is not sample:
            ties = margin.ties and find_ties(column, sample)
            margin = maximise(replace(margin, ties=ties), column, given, sample, steps=2)[0]
        margins.append(margin)
    return tuple(margins)


def adequate_margins(x: Array, given: Array, sample: Sample) -> tuple[Margin, ...]:
    """For each column, the first margin found whose noise is independent of ``given``.

    That is all that the bounds ask of one, and it seldom takes a search.
    """
    rows, few = sample.thinned(most=PILOT_ROWS)
    candidates = Candidates(given[rows], few)
    return tuple(
        Search(column[rows], candidates, find_ties(column[rows], few)).adequate() for column in x.T
    )


def _dependence_changes(transform: Triangular, x: Array, given: Array, sample: Sample) -> bool:
    rows, sample = sample.thinned(most=PILOT_ROWS)
    low, high = transform.intervals(x[rows], given[rows])
    ranks = np.clip(np.where(high > low, within(low, high, 0.5), low), -3, 3)
    products = np.column_stack([a * b for a, b in itertools.combinations(ranks.T, 2)])
    features, constant = curves_in(given[rows], sample, 3), np.ones((len(rows), 1))
    return score_test(products[:, :15], features, constant, sample) < CHAIN_LEVEL


def fit_ranks(
    x: Array, given: Array, sample: Sample, fit: MarginFitter = best_margins, joint: bool = False
) -> Flow:
    """A flow without links, which the bounds do not need: they average over the observed ranks.

    That is not enough where the ranks' ``joint`` law is carried to other values of ``given``, as a
    mediator's is. Then the margins are chained if that law changes.
    """
    matrix = as_matrix(x)
    center, scale = location_scale(as_matrix(given), sample.weights)
    scaled, least = (as_matrix(given) - center) / scale, matrix.min(axis=0)
    signs = tuple("positive" if v > 0 else "real" if v else "nonnegative" for v in least)
    transform = Triangular(fit(matrix, scaled, sample), (), x.shape[1:], signs)
    several = matrix.shape[1] > 1 and scaled.size > 0
    if joint and several and _dependence_changes(transform, x, scaled, sample):
        earlier, margins = standardise(matrix, sample.weights), list(transform.margins)
        for j in range(1, len(margins)):
            (margin,) = best_margins(matrix[:, [j]], np.hstack([scaled, earlier[:, :j]]), sample)
            margins[j] = margin
        transform = replace(transform, margins=tuple(margins), chained=True)
    return Flow(center, scale, transform, given.shape[1:])


def fit_flow(rng_key: Any, x: Any, given: Any = None, *, weights: Any = None) -> Flow:
    """Fit the conditional distribution of ``x`` given instruments, covariates or other causes.

    :param rng_key: taken as NumPyro's routines take it; the fit is the same for every key.
    :param x: shaped (n,) or (n, p).
    :param given: shaped (n,) or (n, q), or ``None`` for the marginal distribution.
    :param weights: one weight a row.
    :return: a :class:`Flow`. ``flow(given)`` is a NumPyro distribution and
        ``flow.noise(x, given)`` inverts it.
    """
    x = finite("`x`", x)
    if x.ndim not in (1, 2) or len(x) < FEWEST_ROWS:
        raise ValueError(
            f"`x` must have shape (n,) or (n, p), with n ≥ {FEWEST_ROWS}; got {x.shape}."
        )
    given = np.empty((len(x), 0)) if given is None else finite("`given`", given)
    if given.ndim not in (1, 2) or len(given) != len(x):
        raise ValueError(
            f"`given` must have shape ({len(x)},) or ({len(x)}, q); got {given.shape}."
        )
    if weights is not None:
        weights = valid_weights("`weights`", weights, len(x))
        x = x[weights > 0]
        given = given[weights > 0]
        weights = weights[weights > 0]
    for column in np.flatnonzero(np.ptp(as_matrix(x), axis=0) == 0):
        raise ValueError(f"Column {column} of `x` is constant, so it has no distribution to fit.")
    sample = Sample.of(len(x), weights)
    flow = fit_ranks(x, given, sample, joint=True)
    if as_matrix(x).shape[1] == 1 or flow.transform.chained:
        return flow
    ranks = flow.noise(x, given)
    links = [best_margins(ranks[:, [j]], ranks[:, :j], sample)[0] for j in range(1, ranks.shape[1])]
    return replace(flow, transform=replace(flow.transform, links=tuple(links)))

"""Tests that some columns are unrelated to others."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri, fdtrc, ndtr, ndtri

from ..bases import SplineBasis
from ..core.arrays import Array, gram, inverse_root, residuals, side_by_side, solve_gram
from ..core.sample import Sample, Totals


def normal_scores(values: Array, weights: Array) -> Array:
    """The normal quantile of each value's mid-rank."""
    codes = np.unique(values, return_inverse=True)[1]
    shares = np.bincount(codes, weights)
    return ndtri(np.clip(np.cumsum(shares) - shares / 2, 1e-9, 1 - 1e-9))[codes]


def whitened(values: Array, controls: Array, weights: Array) -> Array:
    """An orthonormal basis of what ``values`` add to the controls."""
    rest = residuals(values, controls, weights)
    rest = rest[:, weights @ rest**2 > 1e-10 * (weights @ values**2)]
    return rest @ inverse_root(gram(rest, weights), 1e-9)


def p_value(targets: Array, features: Array, sample: Sample) -> float:
    """A robust test that no target is correlated with any of the orthonormal features."""
    count, statistic = features.shape[1], 0.0
    if not 0 < count < sample.units - 1:
        return 1.0
    for target in targets.T:
        slopes = (sample.weights * target) @ features
        if not sample.groupings:
            totals = sample.unit_totals(features * target[:, None])
            statistic += slopes @ solve_gram(totals.T @ totals, slopes)
            continue
        # A score test has no power with few clusters, as a strong effect inflates its variance.
        scores = features * (target - features @ slopes)[:, None]
        covariance = Totals.corrected(sample, scores, features).covariance()
        # It can be singular: in a panel of two periods, odd features cancel within each unit.
        own = slopes @ solve_gram(covariance + 1e-18 * np.eye(count), slopes)
        freedom = max(sample.freedom + 1 - count, 1.0)
        tail = fdtrc(count, freedom, own * freedom / (count * sample.freedom))
        statistic += chdtri(count, max(tail, 1e-200))
    return float(chdtrc(targets.shape[1] * count, statistic))


def score_test(targets: Array, features: Array, controls: Array, sample: Sample) -> float:
    """The p-value that, given the controls, no target is correlated with any feature."""
    targets, features = (whitened(v, controls, sample.weights) for v in (targets, features))
    return p_value(targets, features, sample)


def curves_in(columns: Array, sample: Sample, size: int) -> Array:
    """The columns, with a spline in each if the sample can afford it."""
    if not 0 < columns.shape[1] * size <= sample.draws / 20:
        return columns
    fitted = [SplineBasis(size).fit(column, weights=sample.weights) for column in columns.T]
    return np.hstack([f(column)[:, 1:] for f, column in zip(fitted, columns.T, strict=True)])


def legendre(normal: Array, degree: int) -> Array:
    """Bounded functions of standard normal values, orthonormal, of degrees 1 to ``degree``."""
    shapes = np.polynomial.legendre.legvander(2 * ndtr(normal) - 1, degree)[:, 1:]
    return shapes * np.sqrt(2 * np.arange(1, degree + 1) + 1)


class Dependence(NamedTuple):
    """How much of a noise's location, spread, skew and tails some other columns explain.

    ``shares`` has the share of each, and every one has ``freedom`` degrees of freedom.
    """

    shares: Array
    freedom: int

    def p_value(self, size: float, orders: slice = slice(None)) -> float:
        """The p-value of independence, in a sample worth ``size`` rows."""
        shares = self.shares[orders]
        return float(chdtrc(len(shares) * max(self.freedom, 1), size * shares.sum()))


def probes(given: Array, weights: Array, controls: Array = None) -> Array:
    """Orthonormal curves in the standardised columns ``given``, beyond the controls."""
    curves = side_by_side([legendre(column, 3) for column in given.T], len(given))
    return whitened(curves, np.ones((len(given), 1)) if controls is None else controls, weights)


def dependence(noise: Array, curves: Array, weights: Array) -> Dependence:
    """How a noise depends on the columns of which ``curves`` are the :func:`probes`."""
    shares = (((legendre(noise, 4).T * weights) @ curves) ** 2).sum(axis=1)
    return Dependence(shares, curves.shape[1])

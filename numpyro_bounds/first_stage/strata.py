"""The first stage of a discrete study: the instrument's arms, and strata of the covariates.

Pooling covariate values keeps an arm valid, once its rows are weighted by the inverse of their
propensity, so long as every unit could have been in it. So any strata give valid bounds, and finer
ones give sharper bounds.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..core.arrays import (
    Array,
    few_levels,
    find_levels,
    gram,
    inverse_root,
    quantiles,
    regress,
    side_by_side,
)
from ..core.sample import Sample, renumbered
from .adjustment import Adjustment
from .instruments import Instruments
from .learner import assign_folds

MOST_EXACT_STRATA, ROWS_AN_EXACT_STRATUM = 200, 50
MOST_FITTED_STRATA, ROWS_A_FITTED_STRATUM = 16, 1000
# A unit could not have been in an arm if its propensity is under this share of the arm's size.
LEAST_PROPENSITY = 0.02
# If fewer rows than this share are so, they are taken to be outliers of the propensity's model.
NEGLIGIBLE_SHARE = 0.02
# The outermost arms of a many-valued instrument hold this multiple of n^(2/3) rows: enough that
# their noise is about what pooling them loses.
TAIL_ROWS = 2.5


def pooled_arms(instruments: Instruments) -> Array:
    """Pool a many-valued instrument into up to five arms, by how much treatment it leads to.

    Where that must be estimated from the same rows, each is placed by the other folds' estimate.
    Otherwise the outermost arms would be the luckiest, not the most extreme. Leaving out just the
    row would not do, as its own treatment would then decide its arm.
    """
    sample, index = instruments.sample, instruments.fitted()[:, 0]
    if instruments.count > 8 and sample.counting_copies.counts.max() == 1:
        marks = side_by_side([instruments.x, instruments.y, np.arange(len(index))], len(index))
        index = instruments.held_out(assign_folds(marks, instruments.dependent_groups, 10))[:, 0]
    tail = min(TAIL_ROWS * sample.draws ** (-1 / 3), 1 / 3)
    cuts = [tail, 1 - tail] if tail > 0.15 else [tail, 2.5 * tail, 1 - 2.5 * tail, 1 - tail]
    index = index.round(9)
    edges = quantiles(index, np.array(cuts), sample.weights)
    # A value at a cut goes with the tail that the cut is for.
    return renumbered(np.searchsorted(edges + 1e-10 * np.sign(0.5 - np.array(cuts)), index))


def _fitted_strata(features: Array, targets: Array, sample: Sample, most: int) -> Array:
    """Halve the rows again and again, along the fit of each target in turn."""
    most = int(min(most, MOST_FITTED_STRATA, sample.draws / ROWS_A_FITTED_STRATUM))
    fits = features @ regress(features, targets, sample.weights)
    strata = np.zeros(len(fits), int)
    for depth in range(int(np.log2(max(most, 1)))):
        fit, halves = fits[:, depth % fits.shape[1]], 2 * strata
        for stratum in np.unique(strata):
            inside = strata == stratum
            halves[inside] += (
                fit[inside] > quantiles(fit[inside], 0.5, sample.weights[inside]) + 1e-9
            )
        strata = halves
    return strata


def _propensities(features: Array, arms: Array, offsets: Array, sample: Sample) -> Array:
    """Each row's probability of each arm, by multinomial logit."""
    from scipy.optimize import minimize  # 0.1 s that `import numpyro_bounds` is spared

    weights, chosen = sample.weights, np.eye(arms.max() + 1)[arms]
    features = features @ inverse_root(gram(features, weights))
    ridge = 0.05 / sample.draws

    def fitted(flat: Array) -> Array:
        return softmax(
            (flat.reshape(chosen.shape[1], -1) @ features.T) + np.transpose(offsets), axis=0
        ).T

    def loss(flat: Array) -> tuple[float, Array]:
        found = fitted(flat)
        value = -weights @ np.log((found * chosen).sum(1) + 1e-300) + ridge * flat @ flat / 2
        return value, (((found - chosen).T * weights) @ features).ravel() + ridge * flat

    start = np.zeros(features.shape[1] * chosen.shape[1])
    options = {"ftol": 1e-13, "gtol": 1e-8, "maxiter": 200}
    return fitted(minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x)


class Strata(NamedTuple):
    """Each row's stratum, and one over its propensity; zero if its arm cannot be used.

    ``scores`` has the scores of the propensity's model, or is ``None`` if the strata are exact.
    ``lacking`` is the share of the rows that could not have been in some arm.
    """

    codes: Array
    inverse: Array
    scores: Array | None
    lacking: float


def stratify(adjustment: Adjustment, arms: Array, targets: Array, most: int) -> Strata:
    """Exact strata if the covariates have few combinations, and otherwise at most ``most``."""
    sample, size = adjustment.sample, len(arms)
    codes = list(adjustment.effects.codes) if adjustment.effects else []
    limit = int(min(most, MOST_EXACT_STRATA, max(2, sample.draws / ROWS_AN_EXACT_STRATUM)))
    if exact := few_levels(side_by_side([adjustment.covariates, *codes], size), limit):
        return Strata(exact[1], np.ones(size), None, 0.0)
    features = adjustment.with_constant(np.arange(size))
    shares = np.bincount(arms, sample.weights)
    offsets: Array = 0.0
    if codes:
        cells = find_levels(side_by_side(codes, size))[1]
        mass = np.bincount(
            cells * len(shares) + arms, sample.weights, (cells.max() + 1) * len(shares)
        )
        offsets = np.log(mass.reshape(-1, len(shares)) + 1e-300)[cells]
    propensities = _propensities(features, arms, offsets, sample)
    usable = (propensities > LEAST_PROPENSITY * shares) & (not adjustment.determined)
    usable |= sample.weights @ ~usable < NEGLIGIBLE_SHARE
    patterns = renumbered(usable @ (1 << np.arange(len(shares))))
    rare = (np.bincount(patterns, sample.weights) < NEGLIGIBLE_SHARE / 2)[patterns]
    usable[rare], patterns = False, renumbered((patterns + 1) * ~rare)
    halves = _fitted_strata(features, targets, sample, most // (patterns.max() + 1))
    own = np.arange(size), arms
    inverse = usable[own] / np.maximum(propensities[own], LEAST_PROPENSITY * shares[arms])
    errors = (np.eye(len(shares))[arms] - propensities)[:, 1:]
    scores = (features[:, :, None] * errors[:, None]).reshape(size, -1)
    lacking = float(sample.weights @ ~usable.all(axis=1))
    return Strata(renumbered(patterns * (halves.max() + 1) + halves), inverse, scores, lacking)

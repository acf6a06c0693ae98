"""Groups of rows, by their covariates, that the instrument moves differently or not at all."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.arrays import (
    Array,
    few_levels,
    floats,
    largest,
    quantiles,
    regress,
    side_by_side,
    standardise,
)
from ..core.sample import Sample
from .instruments import Instruments

MOST_GROUP_LEVELS, MOST_CELLS = 8, 32
COMPARED_ROWS = 100_000
# A group smaller than this changes an average by too little to refuse an answer for.
SMALLEST_SHARE = 0.03
# In standard errors: a difference between groups that is plain, and one worth allowing for.
PLAIN, LIKELY = 4.5, 3.0
# An instrument with less than this share of its usual variance in a group does not vary there.
LEAST_VARIATION = 0.02
# An unmoved group's first stage is, by two standard errors, under this share of the others'.
UNMOVED_SHARE = 0.5
MOST_MODIFIERS = 6
# A cubic in a covariate stays level beyond this many standard deviations, for outliers' sake.
FARTHEST = 2.5


class Group(NamedTuple):
    """The rows whose covariates numbered ``columns`` are between ``low`` and ``high``."""

    columns: list[int]
    low: Array
    high: Array
    share: float
    varies: bool


class Overlap(NamedTuple):
    """The largest group that the instrument plainly does not move, if there is one.

    ``modifiers`` has a column for each covariate along which its pull changes: that pull,
    standardised. An effect that changes with it would be averaged with the wrong weights, so it
    must be allowed to.
    """

    unmoved: Group | None
    modifiers: Array


class _Pull:
    """What each row adds to one treatment's first stage, to be summed within any groups."""

    def __init__(self, index: Array, x: Array, sample: Sample) -> None:
        weights, pull, noise = sample.weights, index * x, index * (x - index)
        squares = [(weights * part) ** 2 / sample.counts for part in (noise, pull)]
        clustering = (sample.unit_totals(noise[:, None]) ** 2).sum() / (squares[0].sum() + 1e-300)
        self.summands = [weights, weights * index**2, weights * pull]
        self.summands += [part * max(clustering, 1) for part in squares]

    def compare(self, codes: Array) -> tuple[Array, Array, Array]:
        """For each group: if it is unmoved, if its index is constant, and its pull's z-score."""
        mass, size, moved, chance, uneven = (np.bincount(codes, part) for part in self.summands)
        with np.errstate(all="ignore"):
            slope, error, rest = moved / size, np.sqrt(chance) / size, size.sum() - size
            others, theirs = (moved.sum() - moved) / rest, np.sqrt(chance.sum() - chance) / rest
            unmoved = others - slope > PLAIN * np.hypot(error, theirs)
            unmoved &= np.abs(slope) < np.maximum(2.5 * error, 0.05 * others)
            unmoved &= np.abs(slope) + 2 * error < UNMOVED_SHARE * others
            variance = uneven * (1 - mass) ** 2 + (uneven.sum() - uneven) * mass**2
            score = np.abs(moved - mass * moved.sum()) / np.sqrt(variance)
        return unmoved, size < LEAST_VARIATION * mass * size.sum(), score


def _groupings(covariates: Array) -> Iterator[tuple[list[int], Array, bool]]:
    """Columns, each row's group by them, and whether that is a column's levels or quartiles.

    The other groupings are a column's outer tenths, and the cells of the columns with few values.
    """
    few = []
    for column, values in enumerate(covariates.T):
        if found := few_levels(values[:, None], MOST_GROUP_LEVELS):
            few.append(column)
            yield [column], found[1], True
        else:
            bins = np.searchsorted(quantiles(values, [0.1, 0.25, 0.5, 0.75, 0.9]), values)
            yield [column], np.array([0, 0, 1, 2, 3, 3])[bins], True
            yield [column], np.array([0, 1, 1, 1, 1, 2])[bins], False
    if len(few) > 1 and (cells := few_levels(covariates[:, few], MOST_CELLS)):
        yield few, cells[1], False


def _pull_along(values: Array, index: Array, x: Array, weights: Array) -> Array:
    """The first stage's slope at each of a covariate's few levels, or as a cubic in it."""
    if found := few_levels(values[:, None], MOST_GROUP_LEVELS):
        moved, size = (np.bincount(found[1], weights * index * part) for part in (x, index))
        # A level with few rows, or in which the index hardly varies, takes the usual slope.
        slopes = (moved + SMALLEST_SHARE * moved.sum()) / (size + SMALLEST_SHARE * size.sum())
        return slopes[found[1]]
    powers = np.vander(np.clip(standardise(values, weights), -FARTHEST, FARTHEST), 4)
    return powers @ regress(powers * index[:, None], x, weights)


def find_overlap(instruments: Instruments, whole: Array) -> Overlap:
    """Compare the first stage across groups of rows, by the ``whole`` table of covariates."""
    if not whole.size or not instruments.count:
        return Overlap(None, np.empty((len(whole), 0)))
    rows, sample = instruments.sample.thinned(whole.shape[1], COMPARED_ROWS)
    covariates, weights = np.asfortranarray(floats(whole[rows])), sample.weights
    pairs = zip(instruments.index[rows].T, instruments.x[rows].T, strict=True)
    pulls = [_Pull(index, x, sample) for index, x in pairs]
    few = instruments.coded.shape[1] <= MOST_GROUP_LEVELS
    raw = standardise(floats(instruments.coded[rows]), weights).T if few else ()
    groups, evidence = [], np.zeros((len(pulls), covariates.shape[1]))
    for columns, codes, main in _groupings(covariates):
        mass = np.bincount(codes, weights) + 1e-300
        large = (mass > SMALLEST_SHARE) & (mass < 1 - SMALLEST_SHARE)
        moments = ([np.bincount(codes, weights * z**k) / mass for k in (1, 2)] for z in raw)
        constant = main and few and np.all([b - a**2 < LEAST_VARIATION for a, b in moments], axis=0)
        for seen, pull in zip(evidence, pulls, strict=True):
            unmoved, fixed, score = pull.compare(codes)
            fixed = (fixed | constant) & main
            if main:
                seen[columns] = np.nanmax(score[large], initial=0)
            for code in np.flatnonzero(large & (unmoved | fixed)):
                own = covariates[codes == code][:, columns]
                groups.append(Group(columns, own.min(0), own.max(0), mass[code], not fixed[code]))
    weights, modifiers = instruments.sample.weights, []
    for column in largest(evidence.max(axis=0), MOST_MODIFIERS):
        if evidence[moved := evidence[:, column].argmax(), column] > LIKELY:
            stage = instruments.index[:, moved], instruments.x[:, moved]
            pull_there = _pull_along(floats(whole[:, column]), *stage, weights)
            modifiers.append(standardise(pull_there, weights))
    unmoved_group = max(groups, key=lambda group: group.share, default=None)
    return Overlap(unmoved_group, side_by_side(modifiers, len(whole)))

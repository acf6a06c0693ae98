"""What to adjust for: terms in the covariates, learned predictions, and fixed effects."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.arrays import Array, side_by_side, standardise
from ..core.sample import PILOT_ROWS, Sample
from ..distributions.terms import Terms
from .fixed_effects import FixedEffects
from .growth import Candidates, grow
from .learner import cell_fit, cross_fitted, local_variance, smooth_fit
from .partialling import Controls, Rows
from .score_tests import score_test
from .screen import Structure, screen

# The screen sees this many rows. What it misses in them is small beside the curvature's bias.
SCREENED_ROWS = 50_000
# Trees are tried on this share of the studies that have nothing to find.
SCREEN_LEVEL = 0.002
# Where the outcome or a treatment has clear structure, this score shows it in the instrument too.
SHARED_SCORE = 3.5
# With less of its variance left by the trees, an instrument is mostly their error.
LEAST_VARIANCE_LEFT = 0.03
# So is it, if the noise among neighbouring rows is under this share of what they leave.
LEAST_NOISE = 0.6
# Waves cannot fill more dimensions than this.
MOST_SMOOTHED = 4


@dataclass(frozen=True, eq=False)
class Adjustment:
    """``terms`` in the standardised ``covariates``, and ``learned`` functions of them.

    ``determined`` says that the covariates all but fix the instrument, and ``incomplete`` that
    they still predict both it and the outcome, in a way that nothing tried has captured.
    """

    sample: Sample
    covariates: Array
    terms: Terms
    learned: Array
    effects: FixedEffects | None
    determined: bool = False
    incomplete: bool = False

    @property
    def empty(self) -> bool:
        return self.effects is None and not self.covariates.size

    def columns(self, rows: Rows) -> Array:
        """The controls at some rows, without the constant."""
        own = self.covariates[rows]
        plain = not self.terms.curves and not self.terms.pairs
        blocks = [own if plain else self.terms(own)[:, 1:]]
        return side_by_side(blocks + [self.learned[rows]] * bool(self.learned.size), len(own))

    def with_constant(self, rows: Array) -> Array:
        return side_by_side([np.ones(len(rows)), self.columns(rows)], len(rows))

    def leverage(self, rows: Array) -> Array:
        """How much of each row's error the controls absorb, where no cluster makes up for it."""
        sample, effects = self.sample, self.effects
        leverage = np.full(len(rows), self.controls.width / sample.counting_copies.draws)
        return leverage if effects is None or self._nested else leverage + effects.leverage(rows)

    @cached_property
    def _nested(self) -> bool:
        """Whether each group of the largest set of fixed effects lies within one cluster."""
        groups = self.effects.codes[0] if self.effects else np.zeros(len(self.sample), int)
        for clusters in self.sample.groupings:
            owner = np.zeros(groups.max() + 1, int)
            owner[groups] = clusters
            if np.array_equal(owner[groups], clusters):
                return True
        return False

    @cached_property
    def controls(self) -> Controls:
        width = self.terms.size - 1 + self.learned.shape[1]
        return Controls(self.sample, self.columns, width, self.effects)


def _look(adjustment: Adjustment, targets: Array) -> tuple[Array, Structure]:
    """The targets' residuals, and the structure that is left in them."""
    errors = adjustment.controls.residuals(targets)
    rows, sample = adjustment.sample.thinned(adjustment.covariates.shape[1], SCREENED_ROWS)
    return errors, screen(adjustment.covariates[rows], errors[rows], sample)


def _with_terms(adjustment: Adjustment, errors: Array, structure: Structure) -> Adjustment:
    """Add the curves and products that predict any target.

    One that predicts only an instrument and a treatment would act as an instrument if left out.
    """
    rows, sample = adjustment.sample.thinned(most=PILOT_ROWS)
    suspects, terms = structure.beyond(0.05), adjustment.terms
    involved = np.unique(structure.members[suspects.any(axis=0)])
    candidates = Candidates(adjustment.covariates[rows], sample, involved)
    for target in errors.T[suspects.any(axis=1)]:
        terms = grow(terms, candidates, standardise(target[rows], sample.weights))
    return adjustment if terms is adjustment.terms else replace(adjustment, terms=terms)


def _with_trees(
    adjustment: Adjustment, targets: Array, errors: Array, involved: Array, count: int
) -> Adjustment:
    """Add predictions of every target, if they predict one of the ``count`` instruments."""
    sample, covariates = adjustment.sample, adjustment.covariates[:, involved]
    learned, weights = cross_fitted(covariates, errors, sample), sample.weights
    rows, few = sample.thinned(most=SCREENED_ROWS)
    if score_test(errors[rows, :count], learned[rows], np.ones((len(rows), 1)), few) < SCREEN_LEVEL:
        fit = cell_fit(covariates, errors[:, :count], sample)
        if fit is None and len(involved) <= MOST_SMOOTHED:
            fit = smooth_fit(covariates, errors[:, :count], sample)
        if fit is not None:
            better = fit[1] < weights @ (errors - learned)[:, :count] ** 2
            learned = np.hstack([learned, fit[0][:, better]])
        adjustment = replace(adjustment, learned=standardise(learned, weights))
    left = weights @ adjustment.controls.residuals(targets[:, :count]) ** 2
    whole = (
        weights @ Controls.of(sample, None, adjustment.effects).residuals(targets[:, :count]) ** 2
    )
    noise = local_variance(covariates[rows], targets[rows, :count])
    determined = (left < LEAST_VARIANCE_LEFT * whole) | (noise < LEAST_NOISE * left)
    return replace(adjustment, determined=bool(determined.all()))


def adjust(
    covariates: Array, codes: list[Array], instruments: Array, others: Array, sample: Sample
) -> Adjustment:
    """Choose the controls for a few standardised ``instruments``, and ``others``: x and y."""
    effects = FixedEffects.of(codes, sample.weights) if codes else None
    linear = Terms(tuple(range(covariates.shape[1])))
    adjustment = Adjustment(sample, covariates, linear, covariates[:, :0], effects)
    if not covariates.size:
        return adjustment
    targets = side_by_side([instruments, others], len(others))
    count = instruments.shape[1]
    errors, structure = _look(adjustment, targets)
    if structure.beyond(0.05).any():
        adjustment = _with_terms(adjustment, errors, structure)
    if adjustment.terms is not linear:
        errors, structure = _look(adjustment, targets)
    clear = structure.beyond(SCREEN_LEVEL)
    # Structure in the others alone costs a little precision, but cannot bias the answer.
    shared = (structure.scores[:count] > SHARED_SCORE) & clear[count:].any(axis=0)
    if not (clear[:count] | shared).any():
        return adjustment
    involved = np.unique(structure.members[clear.any(axis=0)])
    adjustment = _with_trees(adjustment, targets, errors, involved, count)
    clear = _look(adjustment, targets)[1].beyond(SCREEN_LEVEL)
    return replace(adjustment, incomplete=bool((clear[:count] & clear[-1]).any()))

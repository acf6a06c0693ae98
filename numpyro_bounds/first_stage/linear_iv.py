"""A line through the instruments' index, and how far a Wald interval for it falls short."""

from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array, gram, side_by_side
from ..core.sample import Totals, leave_out
from .adjustment import Adjustment

# From this F on, a Wald interval has its level (Lee, McCrary, Moreira and Porter, 2022). The
# Anderson–Rubin interval is phased in below it, and counts in full from the second.
SAFE_F, WEAK_F = 104.7, 50.0


@dataclass(frozen=True)
class LinearIV:
    """The slope in each standardised treatment, with the variance of its score.

    If the true slope is the estimate plus τ, that variance is v[0] − 2τ·v[1] + τ²·v[2] for
    v = ``variances``. ``plain`` is v[0] as it would be if the index were known. Each slope is the
    mean of the outcome times a column of ``index @ combination``.
    """

    slopes: Array
    variances: Array
    plain: Array
    combination: Array
    jackknifed: bool

    @classmethod
    def of(cls, index: Array, x: Array, y: Array, many: int, adjustment: Adjustment) -> "LinearIV":
        """``many`` is the number of instruments if the index was jackknifed, and else zero."""
        weights, width = adjustment.sample.weights, x.shape[1]
        moved = gram(index, weights)
        if np.linalg.eigvalsh(moved)[0] < 1e-12:
            unknown = np.full(width, np.inf)
            return cls(0 * x[0], np.array([unknown, 0 * x[0], unknown]), unknown, 0 * moved, False)
        combination = np.linalg.inv(moved)
        slopes = combination @ ((weights * y) @ index)
        rows, sample = adjustment.sample.for_variance()
        share, pull = len(rows) / len(y), index[rows] @ combination
        # As one slope is varied, the others follow it to their best values.
        own = (x[rows] - index[rows]) @ (combination / np.diag(combination))
        errors = side_by_side([y[rows] - x[rows] @ slopes, own], len(rows))
        errors *= np.sqrt(leave_out(1.0, adjustment.leverage(rows)))[:, None]
        scores = side_by_side([pull * errors[:, :1], pull * errors[:, 1:]], len(rows))
        totals = Totals.corrected(sample, scores, np.tile(pull, 2))
        covariance, first = totals.covariance() * share, np.arange(width)
        variances = covariance[[first, first, first + width], [first, first + width, first + width]]
        plain = variances[0].copy()
        if many:
            # Each pair of rows enters the jackknife twice (Chao, Swanson, Hausman, Newey and
            # Woutersen, 2012).
            shared = np.array([(sample.weights * errors[:, 0]) @ own, sample.weights @ own**2])
            shared *= (
                np.diag(combination)
                * _held_out_scale(moved, many, adjustment, x)
                / adjustment.sample.effective
            )
            variances += many * shared[[0, 0, 1]] * shared[[0, 1, 1]]
        return cls(slopes, variances, plain, combination, bool(many))

    @property
    def strength(self) -> Array:
        """The robust first-stage F of each treatment's index, given the others."""
        return 1 / np.maximum(self.variances[2], 1e-300)

    def shortfall(self, critical: float, direct: Array) -> Array:
        """How far each slope's interval must reach beyond Wald's, below and above: (2, p).

        ``direct`` is how far a direct effect could move the slope. The interval is the union over
        such effects of the inverted Anderson–Rubin tests, and is infinite where they are.
        """
        base, mixed, first = self.variances
        sides = np.array([[-1.0], [1.0]])
        with np.errstate(all="ignore"):
            there = np.maximum(base - 2 * sides * direct * mixed + direct**2 * first, 0)
            wald = critical * np.sqrt(there)
            room, pull = 1 / critical**2 - first, direct * first - sides * mixed
            exact = (pull + np.sqrt(pull**2 + room * there)) / room
            weak = np.clip((SAFE_F - self.strength) / (SAFE_F - WEAK_F), self.jackknifed, 1)
            reach = wald + weak * np.maximum(exact - wald, 0) - critical * np.sqrt(self.plain)
        return np.where(room > 0, reach, np.inf)


def _held_out_scale(moved: Array, many: int, adjustment: Adjustment, x: Array) -> Array:
    """The factor by which the held-out fit was shrunk to make the index."""
    noise = many * (adjustment.sample.weights @ x**2) / adjustment.sample.effective
    # Shrinking a signal of variance s, seen with this noise, leaves s² / (s + noise).
    left = np.diag(moved)
    signal = (left + np.sqrt(left**2 + 4 * left * noise)) / 2
    return signal / (signal + noise)

"""The curvature limit: from the bends that the data show to a set of curves."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...model.structure import Structure
from .bends import Bends, measure_bends

# Any curve may have a parabola of this many standard deviations of the outcome, or this share of
# its standardised slope, however straight the data look.
LEAST_PARABOLA, SLOPE_SHARE = 0.06, 0.2
# A regression's curve is held whole. Each of its harmonics may also differ alone, by this share.
SHOWN_SHARE = 0.5
# No harmonic's limit is less than this share of the one before. A parabola larger than the
# outcome's whole spread is mostly cancelled by confounding, and so may the rest be: the share then
# grows with it, up to the second of these.
FASTEST_DECAY, SLOWEST_DECAY = 0.25, 0.7
# A kink's harmonics fall slowly, and go on beneath the noise. So a rate that is seen beyond the
# cubic goes on, within this share of the sizes that the regressions cannot rule out.
POSSIBLE_SHARE = 0.55
# A curve that is simple in the logarithm of a skewed treatment has many harmonics. The limit has
# these shares of them: for the visible slope, and for a parabola that only the instrument shows.
LOG_SHARES = (0.3, 1.3)


class Ellipsoid(NamedTuple):
    """The coefficients that bend by at most one: ``amplitudes * a + b @ curves``, |(a, b)| ≤ 1.

    An infinite amplitude leaves a coefficient free, and zero leaves it out. ``unresolved`` has the
    amplitudes of harmonics beyond the basis, at the coefficients that stand for them.
    """

    amplitudes: Array
    curves: Array
    unresolved: Array

    def axes(self) -> Array:
        """A column for each limited coefficient. Their combinations of length one are its edge."""
        limited = np.isfinite(self.amplitudes) & (self.amplitudes > 0)
        scaled = self.curves[:, limited] / self.amplitudes[limited]
        axes = np.eye(len(limited))[:, limited] * self.amplitudes[limited]
        if not len(scaled):
            return axes
        return axes @ np.linalg.cholesky(np.eye(scaled.shape[1]) + scaled.T @ scaled)

    def holding(self, curve: Array) -> "Ellipsoid":
        """Stretched along a curve by as little as takes it in."""
        limited = np.isfinite(self.amplitudes)
        squared = np.sum(np.linalg.solve(self.axes()[limited], curve[limited]) ** 2)
        if squared <= 1:
            return self
        return self._replace(curves=np.vstack([self.curves, curve * np.sqrt(1 - 1 / squared)]))

    def take(self, columns: Array) -> "Ellipsoid":
        return Ellipsoid(*(part[..., columns] for part in self))


@dataclass(frozen=True, eq=False)
class Visible:
    """ψ as harmonics, and the ``limit`` on their coefficients at a ratio of one.

    ψ is the model's features times ``transform``.
    """

    transform: Array
    degrees: Array
    owners: Array
    limit: Ellipsoid

    def parabola(self, owner: int) -> float:
        """The largest parabola within the limit: one treatment's, or any if it has none."""
        parabolas = self.degrees == 2
        sizes = np.hypot(self.limit.amplitudes, np.linalg.norm(self.limit.curves, axis=0))
        own = sizes[parabolas & (self.owners == owner)]
        return float(own[0] if len(own) else sizes[parabolas].max(initial=LEAST_PARABOLA))


def _slow_rate(seen: Array, parabola: float) -> float:
    """The slowest rate at which one treatment's harmonics beyond the cubic are seen to fall."""
    rates = (seen[2:] / max(parabola, seen.max())) ** (1 / np.arange(2, len(seen)))
    return min(rates.max(initial=0.0), SLOWEST_DECAY)


def _envelope(sizes: Array, rate: float, unseen: Array) -> Array:
    """The least sequence above one treatment's sizes that never rises, nor falls too fast."""
    sizes = np.maximum.accumulate(sizes[::-1])[::-1]
    decay = np.clip(FASTEST_DECAY * sizes[0], FASTEST_DECAY, SLOWEST_DECAY)
    for k in range(1, len(sizes)):
        sizes[k] = max(sizes[k], decay * sizes[k - 1], min(rate * sizes[k - 1], unseen[k]))
    return sizes


def _limit(bends: Bends, hidden_weight: float) -> Ellipsoid:
    degrees, owners, shown = bends.degrees, bends.owners, np.abs(bends.shown).max(axis=0)
    slopes = bends.slopes[owners] * (owners >= 0)
    floors = np.maximum(LEAST_PARABOLA, SLOPE_SHARE * slopes) * (degrees == 2)
    hidden = hidden_weight * np.maximum(bends.instrumented - np.maximum(shown, floors), 0)
    amplitudes = np.where(degrees > 1, np.maximum(SHOWN_SHARE * shown, floors) + hidden, np.inf)
    unseen, unresolved = POSSIBLE_SHARE * bends.possible, np.zeros(len(degrees))
    for owner in np.unique(owners[(degrees > 1) & (owners >= 0)]):
        own = np.flatnonzero((degrees > 1) & (owners == owner))
        scales = np.multiply(LOG_SHARES, [bends.slopes[owner], hidden[own[0]]])
        sizes = np.maximum(amplitudes[own], (scales * bends.logarithmic[:, own].T).max(axis=1))
        rate = _slow_rate(np.abs(bends.shown[1, own]), sizes[0])
        amplitudes[own] = _envelope(sizes, rate, unseen[own])
        # Beyond the basis they go on at that rate, the even and the odd each from their last.
        unresolved[own] = rate**2 * unseen[own[-2:]].mean() * bends.finest[own]
    limit = Ellipsoid(amplitudes, np.empty((0, len(degrees))), unresolved)
    for curve in (*bends.shown, *np.diag(bends.instrumented)[bends.instrumented > 0]):
        limit = limit.holding(curve)
    return limit


def visible_curvature(structure: Structure, hidden_weight: float = 1.0) -> Visible:
    """What a parabola has in two-stage least squares alone counts ``hidden_weight`` times."""
    bends = structure.evidence.once((Bends, structure.sites), lambda: measure_bends(structure))
    kept = bends.kept
    limit = _limit(bends, hidden_weight).take(kept)
    return Visible(bends.transform, bends.degrees[kept], bends.owners[kept], limit)

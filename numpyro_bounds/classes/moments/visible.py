"""How much the data visibly bend, harmonic by harmonic.

Confounding can cancel the bending in a plain regression, so three fits are asked, and the largest
answer counts: the plain regression, an additive control function, and two-stage least squares.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri

from ...bases import HarmonicBasis
from ...bases.harmonic import QUANTILES, Harmonics, find_harmonics
from ...core.arrays import (
    Array,
    gram,
    inverse_root,
    orthonormalise,
    quantiles,
    regress,
    residuals,
    side_by_side,
    solve_gram,
    standardise,
)
from ...core.sample import PILOT_ROWS, Totals
from ...first_stage.score_tests import whitened
from ...model.sites import Points
from ...model.structure import Structure
from .ridge import Ridges

# Any curve may have a parabola of this many standard deviations of the outcome, or this share of
# its standardised slope, however straight the data look.
LEAST_PARABOLA, SLOPE_SHARE = 0.06, 0.2
# No harmonic's limit is less than this share of the one before. A parabola larger than the
# outcome's whole spread is mostly cancelled by confounding, and so may the rest be: the share then
# grows with it, up to the second of these.
FASTEST_DECAY, SLOWEST_DECAY = 0.25, 0.7
# Ten times the rows that are looked at can be biased by bends that those do not show.
UNSEEN_DECAY = 0.36
# An amplitude is visible by as much as it exceeds this many standard errors: for a parabola, and
# for the higher harmonics, of which there are many.
DOUBT = (1.5, 3.5)
# A parabola that only the instrument shows is cancelled by the confounding, which must then bend
# as well. So what it has beyond the regressions' counts this many times.
HIDDEN_WEIGHT = 2.0
# The control function's bends are expected to be this many times the curve's, and to fall as
# fast as the roughness rises.
CONTROL_AMPLITUDE, CONTROL_BENDS = 2.0, 3
# The marginal likelihood rescales this prior size of a parabola, so it need only be rough.
PRIOR_PARABOLA = 0.1
# A curve that is simple in the logarithm of a skewed treatment has many harmonics. The limit holds
# this share of one with the visible slope or parabola.
LOG_SHARE = 0.7
# That logarithm's argument is kept above this share of its median.
LEAST_RATIO = 0.1
# So many rows are plenty to match a function to the harmonics.
MATCHED_ROWS = 2000


@cache
def normal_harmonics() -> Harmonics:
    """A parabola, a cubic and so on, in a standard normal noise."""
    found = find_harmonics(ndtri(QUANTILES), np.full(len(QUANTILES), 1 / len(QUANTILES)), 7)
    assert found is not None
    return found


def smoothness(harmonics: Harmonics) -> Array:
    """The amplitude at which each harmonic bends as much as a parabola of amplitude one."""
    return np.sqrt(harmonics.roughness[0] / harmonics.roughness)


@dataclass(frozen=True, eq=False)
class Visible:
    """ψ as harmonics, and the ``amplitudes`` that set the scale of each.

    ψ is the model's features times ``transform``. How much a curve bends is the root of
    Σ (coefficient / amplitude)², which is at most one for each of the curves that are ``shown``.
    """

    transform: Array
    degrees: Array
    owners: Array
    amplitudes: Array
    shown: Array

    def parabola(self, owner: int) -> float:
        """The amplitude of one treatment's parabola, or the largest if it has none."""
        parabolas = self.degrees == 2
        own = self.amplitudes[parabolas & (self.owners == owner)]
        return float(own[0] if len(own) else self.amplitudes[parabolas].max(initial=LEAST_PARABOLA))


def _holding(amplitudes: Array, shown: Array) -> Array:
    """Raise the amplitudes that the shown curves come closest to, until they hold those curves."""
    for curve in shown:
        raised = np.maximum(
            amplitudes, np.geomspace(1, np.sqrt(len(curve)) + 0.1, 60)[:, None] * curve
        )
        amplitudes = raised[np.argmax(np.linalg.norm(curve / raised, axis=1) <= 1)]
    return amplitudes


def _unskewed(x: Array, weights: Array) -> Array:
    """The shifted logarithm of x whose middle is symmetric, standardised. It is x if that is."""
    low, middle, high = quantiles(x, [0.05, 0.5, 0.95], weights)
    below, above = middle - low, high - middle
    if not below * above or abs(above - below) < 1e-3 * (high - low):
        return standardise(x, weights)
    ratio = 1 + (above - below) / (below * above) * (x - middle)
    return standardise(np.log(np.maximum(ratio, LEAST_RATIO)), weights)


class _Regressions:
    """The outcome on the harmonics, on some rows and after the controls.

    Every result has an entry for each harmonic, the constant included.
    """

    def __init__(self, structure: Structure) -> None:
        evidence, graph = structure.evidence, structure.evidence.graph
        self.rows, self.sample = rows, sample = graph.sample.thinned(most=PILOT_ROWS)
        self.basis = HarmonicBasis().fit(graph.matrix(graph.causes), weights=graph.sample.weights)
        self.x, weights = graph.matrix(graph.causes, rows), sample.weights
        self.harmonics = self.basis(self.x)
        self.degrees, self.owners = self.basis.layout()
        self.count, self.width = self.harmonics.shape[1], self.x.shape[1]
        # What stands for the confounder: the first stage's residual, or a mediator's treatment.
        adjusted = structure.instruments or evidence.instruments(tuple(graph.causes))
        if structure.instruments is not None:
            confounders = standardise(adjusted.residual[rows], weights)
        else:
            confounders = standardise(graph.matrix(graph.named("root"), rows), weights)
        controls = [evidence.adjustment.with_constant(rows)]
        if evidence.adjustment.effects is not None:
            usual = standardise(evidence.instruments(tuple(graph.causes)).location[rows], weights)
            controls += [usual, *(normal_harmonics()(column)[:, :2] for column in usual.T)]
        self.controls = side_by_side(controls, len(rows))
        self.confounders = confounders.shape[1]
        bends = [normal_harmonics()(column)[:, :CONTROL_BENDS] for column in confounders.T]
        columns = side_by_side([self.harmonics, confounders, *bends, adjusted.y[rows]], len(rows))
        self.columns = residuals(columns, self.controls, weights)
        self.columns[:, 0] = 0
        whole = gram(self.columns, weights)
        self.matrix, self.moment = whole[:-1, :-1], whole[:-1, -1]

    def shown(self) -> Array:
        """The coefficients beyond doubt in the plain regression, and beside a control function."""
        own = slice(self.count)
        sample = self.sample
        y, features = (self.columns[:, -1], self.columns[:, :-1])
        plain = np.zeros_like(self.matrix)
        plain[own, own] = solve_gram(self.matrix[own, own], np.eye(self.count))
        errors = y - features @ (plain @ self.moment)
        ridges = Ridges.of(self.matrix, self.moment, self._priors())
        ridge = ridges.likeliest(max(sample.weights @ errors**2, 1e-12) / sample.effective)
        inverses = np.array([plain, ridges.turn * ridges.gains(ridge) @ ridges.turn.T])[:, own]
        spread = gram(features, (sample.weights * errors) ** 2 / sample.counts)
        error = np.sqrt(np.maximum(np.sum(inverses @ spread * inverses, axis=2), 0))
        doubt = np.where(self.degrees > 2, DOUBT[1], DOUBT[0])
        found = inverses @ self.moment
        return np.sign(found) * np.maximum(np.abs(found) - doubt * error, 0) * (self.degrees > 1)

    def _priors(self) -> Array:
        curves = np.where(self.degrees > 1, 1.0, np.inf)
        for j, found in self.basis.fitted["harmonics"].items():
            curves[(self.degrees > 1) & (self.owners == j)] = smoothness(found)
        bends = CONTROL_AMPLITUDE * smoothness(normal_harmonics())[:CONTROL_BENDS]
        lines = np.full(self.confounders, np.inf)
        return PRIOR_PARABOLA * np.concatenate([curves, lines, np.tile(bends, self.confounders)])

    def slopes(self) -> Array:
        """The size of each treatment's standardised slope, beside a linear control function."""
        lines = np.r_[1 : 1 + self.width, self.count : self.count + self.confounders]
        return np.abs(solve_gram(self.matrix[np.ix_(lines, lines)], self.moment[lines]))[
            : self.width
        ]

    def instrumented(self, drivers: Array, curve: Array) -> Array:
        """The parabolas of two-stage least squares, shrunk by their standard errors.

        The higher harmonics of a visible ``curve`` are taken out first. With a skewed treatment
        they would pass for a far larger parabola.
        """
        sample, low = self.sample, np.flatnonzero((self.degrees == 1) | (self.degrees == 2))
        weights, sizes = sample.weights, np.zeros(self.count)
        psi, higher = self.columns[:, low], curve * (self.degrees > 2)
        y = self.columns[:, -1] - self.columns[:, : self.count] @ higher
        powers = HarmonicBasis(4).fit(drivers, weights=weights)(drivers)
        features = whitened(powers, self.controls, weights)
        fitted = features @ ((features.T * weights) @ psi)
        root = inverse_root(gram(fitted, weights), 1e-8)
        if root.shape[1] == len(low):
            pull = fitted @ (root @ root.T)
            found = (weights * y) @ pull
            scores = pull * (y - psi @ found)[:, None]
            variance = Totals.corrected(sample, scores, pull).variances()
            sizes[low] = np.abs(found) - variance / np.maximum(np.abs(found), 1e-300)
        return np.fmax(sizes, 0) * (self.degrees == 2)

    def of_logarithm(self, treatment: int, ladder: Array) -> Array:
        """What an unskewed scale adds to some harmonics of a line, and of a parabola."""
        some, few = self.sample.thinned(most=MATCHED_ROWS)
        weights, x = few.weights, self.x[some, treatment]
        lines = np.column_stack([_unskewed(x, weights), standardise(x, weights)])
        curves = np.hstack([lines, standardise(lines**2, weights)]).T * weights
        sizes = np.abs(curves @ self.harmonics[some][:, ladder])
        return sizes[::2] - sizes[1::2]


def _envelope(sizes: Array, rows: int) -> Array:
    """The least sequence above one treatment's sizes that never rises, nor falls too fast."""
    sizes = np.maximum.accumulate(sizes[::-1])[::-1]
    least = np.interp(np.log10(rows / PILOT_ROWS), [0, 1], [FASTEST_DECAY, UNSEEN_DECAY])
    decay = np.clip(FASTEST_DECAY * sizes[0], least, SLOWEST_DECAY)
    for k in range(1, len(sizes)):
        sizes[k] = max(sizes[k], decay * sizes[k - 1])
    return sizes


def _measure(structure: Structure) -> Visible:
    graph, instruments = structure.evidence.graph, structure.instruments
    if not graph.parents <= set(graph.causes):
        raise ValueError("RelativeCurvature needs features that depend on the treatments alone.")
    fits = _Regressions(structure)
    degrees = fits.degrees
    owners = fits.owners
    rows = fits.rows
    weights = fits.sample.weights
    curves, slopes, curved = fits.shown(), fits.slopes(), degrees > 1
    shown = np.abs(curves)
    floors = np.maximum(LEAST_PARABOLA, SLOPE_SHARE * slopes[owners] * (owners >= 0))
    amplitudes = np.maximum(shown.max(axis=0), floors * (degrees == 2))
    if instruments is not None and structure.values > structure.width + 1:
        hidden = fits.instrumented(instruments.drivers[rows], curves[1]) - amplitudes
        amplitudes = amplitudes + HIDDEN_WEIGHT * np.maximum(hidden, 0)
    for j in fits.basis.fitted["harmonics"]:
        ladder = np.flatnonzero(curved & (owners == j))
        logged = fits.of_logarithm(j, ladder) * np.array([[slopes[j]], [amplitudes[ladder[0]]]])
        sizes = np.maximum(amplitudes[ladder], LOG_SHARE * logged.max(axis=0))
        amplitudes[ladder] = _envelope(sizes, len(graph.y))
    amplitudes[curved] = _holding(amplitudes[curved], shown[:, curved])
    amplitudes[~curved] = np.inf
    # The model's own functions that come nearest to each harmonic, lowest degree first.
    some = slice(None, None, -(-len(rows) // MATCHED_ROWS))
    order = np.argsort(degrees, kind="stable")
    features = graph.features(Points(rows[some]))
    transform = regress(features, fits.harmonics[some], weights[some])
    kept = np.sort(order[orthonormalise(gram((features @ transform)[:, order], weights[some]))[1]])
    return Visible(
        transform[:, kept], degrees[kept], owners[kept], amplitudes[kept], shown[:, kept]
    )


def visible_curvature(structure: Structure) -> Visible:
    return structure.evidence.once(("visible", structure.sites), lambda: _measure(structure))

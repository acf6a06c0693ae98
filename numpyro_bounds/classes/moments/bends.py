"""How much the data visibly bend, harmonic by harmonic.

Confounding can cancel the bending in a plain regression, so three fits are asked: the plain
regression, an additive control function, and two-stage least squares.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...bases import HarmonicBasis
from ...bases.harmonic import QUANTILES, Harmonics, find_harmonics
from ...core.arrays import (
    Array,
    gram,
    inverse_root,
    level_count,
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

# An amplitude is visible by as much as it exceeds this many standard errors: for a parabola, and
# for the higher harmonics, of which there are many.
DOUBT = (2.5, 3.5)
# The control function's bends are expected to be this many times the curve's, and to fall as
# fast as the roughness rises.
CONTROL_AMPLITUDE, CONTROL_BENDS = 2.0, 3
# The marginal likelihood rescales this prior size of a parabola, so it need only be rough.
PRIOR_PARABOLA = 0.1
# The argument of a skewed treatment's logarithm is kept above this share of its median.
LEAST_RATIO = 0.1
# So many rows are plenty to match a function to the harmonics.
MATCHED_ROWS = 2000
# So many of the last harmonics stand for those beyond the basis. Two can both be zero at a point.
FINEST = 4


@cache
def normal_harmonics() -> Harmonics:
    """A parabola, a cubic and so on, in a standard normal noise."""
    found = find_harmonics(ndtri(QUANTILES), np.full(len(QUANTILES), 1 / len(QUANTILES)), 7)
    assert found is not None
    return found


def smoothness(harmonics: Harmonics) -> Array:
    """The amplitude at which each harmonic bends as much as a parabola of amplitude one."""
    return np.sqrt(harmonics.roughness[0] / harmonics.roughness)


class Bends(NamedTuple):
    """What the data show of each harmonic.

    ``shown`` has the coefficients that are beyond doubt in the plain regression and beside the
    control function, and ``possible`` the sizes that those two cannot rule out. ``instrumented``
    has the parabolas of two-stage least squares, and ``slopes`` each treatment's slope.
    ``logarithmic`` has what an unskewed scale would add to a line, and to a parabola. ``finest``
    marks the last harmonics of each treatment that has more values than they can fit. The model's
    features times ``transform`` come nearest to the ``kept`` harmonics.
    """

    degrees: Array
    owners: Array
    shown: Array
    possible: Array
    instrumented: Array
    slopes: Array
    logarithmic: Array
    finest: Array
    kept: Array
    transform: Array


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

    def coefficients(self) -> tuple[Array, Array]:
        """Those of the plain regression and beside a control function, and the doubt in each."""
        own = slice(self.count)
        sample = self.sample
        y, features = (self.columns[:, -1], self.columns[:, :-1])
        plain = np.zeros_like(self.matrix)
        plain[own, own] = solve_gram(self.matrix[own, own], np.eye(self.count))
        errors = y - features @ (plain @ self.moment)
        priors = self._priors()
        free = np.isinf(priors)
        ridges = Ridges.of(self.matrix, self.moment, free, np.diag(priors)[:, ~free])
        ridge = ridges.likeliest(max(sample.weights @ errors**2, 1e-12) / sample.effective)
        inverses = np.array([plain, ridges.turn * ridges.gains(ridge) @ ridges.turn.T])[:, own]
        spread = gram(features, (sample.weights * errors) ** 2 / sample.counts)
        error = np.sqrt(np.maximum(np.sum(inverses @ spread * inverses, axis=2), 0))
        return inverses @ self.moment, np.where(self.degrees > 2, DOUBT[1], DOUBT[0]) * error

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
        return np.maximum(sizes, 0) * (self.degrees == 2)

    def logarithmic(self) -> Array:
        """What an unskewed scale adds to the harmonics of a line, and of a parabola."""
        some, few = self.sample.thinned(most=MATCHED_ROWS)
        weights, harmonics, added = few.weights, self.harmonics[some], np.zeros((2, self.count))
        for j in self.basis.fitted["harmonics"]:
            x, own = self.x[some, j], (self.degrees > 1) & (self.owners == j)
            lines = np.column_stack([_unskewed(x, weights), standardise(x, weights)])
            curves = np.hstack([lines, standardise(lines**2, weights)]).T * weights
            sizes = np.abs(curves @ harmonics[:, own])
            added[:, own] = sizes[::2] - sizes[1::2]
        return added

    def finest(self) -> Array:
        marked = np.zeros(self.count, bool)
        for j in self.basis.fitted["harmonics"]:
            own = np.flatnonzero(self.owners == j)
            marked[own[-FINEST:]] = level_count(self.x[:, j], len(own) + 2) > len(own) + 1
        return marked


def measure_bends(structure: Structure) -> Bends:
    graph, instruments = structure.evidence.graph, structure.instruments
    if not graph.parents <= set(graph.causes):
        raise ValueError("RelativeCurvature needs features that depend on the treatments alone.")
    fits = _Regressions(structure)
    degrees, rows, weights = fits.degrees, fits.rows, fits.sample.weights
    found, doubt = fits.coefficients()
    shown = np.sign(found) * np.maximum(np.abs(found) - doubt, 0) * (degrees > 1)
    instrumented = np.zeros(fits.count)
    if instruments is not None and structure.values > structure.width + 1:
        instrumented = fits.instrumented(instruments.drivers[rows], shown[1])
    # The model's own functions that come nearest to each harmonic, lowest degree first.
    some = slice(None, None, -(-len(rows) // MATCHED_ROWS))
    order = np.argsort(degrees, kind="stable")
    features = graph.features(Points(rows[some]))
    transform = regress(features, fits.harmonics[some], weights[some])
    kept = np.sort(order[orthonormalise(gram((features @ transform)[:, order], weights[some]))[1]])
    return Bends(
        degrees=degrees,
        owners=fits.owners,
        shown=shown,
        possible=(np.abs(found) + doubt).max(axis=0),
        instrumented=instrumented,
        slopes=fits.slopes(),
        logarithmic=fits.logarithmic(),
        finest=fits.finest(),
        kept=kept,
        transform=transform[:, kept],
    )

"""The search for one column's margin: which terms, and whether the noise needs a shape."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from ..core.arrays import Array, evenly, gram, location_scale, quantiles, regress, standardise
from ..core.sample import PILOT_ROWS, Sample
from ..distributions.margin import Margin, Ties, within
from ..distributions.spline import MonotoneSpline
from ..distributions.terms import Terms
from .growth import Candidates, grow
from .likelihood import likelihood, maximise
from .score_tests import dependence, legendre, normal_scores

# The ways to shape the noise are raced on this many rows, which is enough to pick the winner.
RACE_ROWS = 1500
# Where an adequate margin takes a search, it is made on this many rows and then refitted.
SEARCH_ROWS = 4000
# A margin is adequate if a test at this level finds its noise independent.
ADEQUATE_LEVEL = 0.002
# The shape may change with w once the χ² of 8 degrees of freedom for that is above this.
CHANGING_SHAPE = 40
# A product is added once its χ² is above this, or somewhat more if there are many to try.
INTERACTION = 7


def _spline_through(u: Array, spread: float, sample: Sample, pieces: int) -> MonotoneSpline:
    """A spline that takes ``u`` roughly to a normal of standard deviation ``spread``."""
    reach = -ndtri(min(0.1, max(5 / sample.draws, 2e-4)))
    scores = np.linspace(-reach, reach, 100)
    v = np.arcsinh(quantiles(u, ndtr(scores), sample.weights))
    v, runs = np.unique(v, return_inverse=True)
    if len(v) < 2:
        return MonotoneSpline(v[0] + np.array([-1.0, 1.0]), np.zeros(2), np.array(1.0))
    scores = spread * np.bincount(runs, scores) / np.bincount(runs)
    # Knots follow the mass and the axis alike, so that a gap between two modes gets some.
    path = (v - v[0]) / np.ptp(v) + (scores - scores[0]) / np.ptp(scores)
    knots = np.interp(np.linspace(0, 2, pieces + 1), path, v)
    slopes = np.log(np.diff(np.interp(knots, v, scores)) / np.diff(knots))
    log_slopes = np.concatenate([slopes[:1], (slopes[:-1] + slopes[1:]) / 2, slopes[-1:]])
    spline = MonotoneSpline(knots, log_slopes, np.array(0.0))
    return replace(spline, middle=-(sample.weights @ spline.forward(u)[0]))


class Search:
    """The search for one column's margin."""

    def __init__(self, x: Array, candidates: Candidates, ties: Ties | None) -> None:
        self.x, self.candidates = x, candidates
        self.given, self.sample = candidates.columns, candidates.sample
        self.weights, self.ties = self.sample.weights, ties
        self.center, self.scale = location_scale(x, self.weights)
        self.standardised = (x - self.center) / self.scale
        self.linear = Terms(tuple(range(self.given.shape[1])))
        self.price = np.log(self.sample.draws) / (2 * self.sample.effective)
        levels = np.inf if self.ties is None else len(np.unique(x))
        self.pieces = int(min(max(2 * self.sample.draws**0.22, 4), 28, levels - 2))

    def best(self, thorough: bool = False) -> Margin:
        """The best margin of one shape, unless the shape clearly changes with w.

        A ``thorough`` search races the shapes on every row.
        """
        margin = self._steady(thorough)
        if self.pieces < 3 or margin.deterministic or not self.given.shape[1]:
            return margin
        shapes, indices = legendre(self._noise(margin), 8), []
        for terms, coefficients in zip(margin.terms, margin.coefficients, strict=True):
            index = terms(self.given) @ coefficients
            center, scale = location_scale(index, self.weights)
            shape_index = standardise(np.tanh((index - center) / (1.5 * scale)), self.weights)
            strength = self.sample.effective * (((self.weights * shape_index) @ shapes) ** 2).sum()
            coefficients = (coefficients - center * np.eye(1, terms.size)[0]) / (1.5 * scale)
            indices += [(strength, terms, coefficients)] if terms.size > 1 else []
        strength, terms, coefficients = max(indices, key=lambda found: found[0])
        if strength < CHANGING_SHAPE:
            return margin
        shape = margin.shape or self._with_shape(margin).shape
        assert shape is not None
        shape = replace(shape, index_slopes=np.zeros(len(shape.knots) + 1))
        varying = self._refine(replace(margin, shape=shape, shape_index=(terms, coefficients)))
        return self._winner([self._maximise(margin), varying])

    def adequate(self) -> Margin:
        """A location, a scale and a shape from moments if those will do, and else :meth:`best`."""
        margin = self._additive(robust=False)
        if margin.deterministic:
            return margin
        margin = self._with_products(margin)
        for _ in range(2 if self.ties is None else 0):
            shaped = self._with_shape(margin) if self._looks_abnormal(margin) else margin
            found = dependence(self._noise(shaped), self.candidates.probes, self.weights)
            if found.p_value(self.sample.effective) > ADEQUATE_LEVEL:
                return shaped
            margin = self._with_scale(margin)
        rows, few = self.sample.thinned(most=SEARCH_ROWS)
        if few is self.sample:
            return self.best()
        search = Search(self.x[rows], Candidates(self.given[rows], few), self.ties)
        # A large sample's bounds are sharp enough to show a near miss.
        found_on_few = search.best(thorough=len(self.x) >= PILOT_ROWS)
        return maximise(found_on_few, self.x, self.given, self.sample, steps=3)[0]

    def _with_products(self, margin: Margin) -> Margin:
        """Add the products of columns that move the noise, which no test of one at a time sees."""
        if (width := self.given.shape[1]) < 2:
            return margin
        scores = self.weights * self._noise(margin)
        spread = gram(self.given**2, scores**2 / self.sample.counts) + 1e-300
        evidence = np.triu(((self.given.T * scores) @ self.given) ** 2 / spread, 1)
        pairs = np.argwhere(evidence > INTERACTION + 2 * np.log(width * (width - 1) / 2)).tolist()
        terms = replace(self.linear, pairs=tuple((i, j) for i, j in pairs))
        return self._additive(robust=False, terms=terms) if pairs else margin

    def _with_scale(self, margin: Margin) -> Margin:
        """The margin with a log scale that is linear in w, by regressing the log residuals."""
        u = margin.residual(self.x, margin.frame(margin.features(self.given)))
        features, (location, _, shift) = self.linear(self.given), margin.coefficients
        log_scale = np.zeros(self.linear.size)
        for _ in range(3):
            size = np.abs(u) * np.exp(-features @ log_scale)
            # The small constant keeps a residual near zero from having a huge logarithm.
            log_scale += 1.15 * regress(features, np.log(size + 0.1 * size.mean()), self.weights)
        log_scale[0] += np.log(self.weights @ (u * np.exp(-features @ log_scale)) ** 2) / 2
        log_scale[: len(margin.coefficients[1])] += margin.coefficients[1]
        return self._margin((margin.terms[0], self.linear, Terms()), location, log_scale, shift)

    def _steady(self, thorough: bool) -> Margin:
        """A normal if that fits, and otherwise the best of the ways to give the noise a shape."""
        if (start := self._additive(robust=False)).deterministic:
            return start
        if thorough or len(self.x) <= 1.5 * RACE_ROWS or self.pieces < 1:
            return self._race(start, thorough=True)
        plain, shaped = self._maximise(start)[0], []
        if self._looks_abnormal(plain):
            # The ways to shape it are raced on some of the rows, and only the winner goes on.
            rows, few = self.sample.thinned(most=RACE_ROWS)
            pilot = Search(self.x[rows], Candidates(self.given[rows], few), self.ties)
            winner = pilot._race(pilot._additive(robust=False), thorough=False)
            shaped = [] if winner.shape is None else [self._with_knots(winner)]
            # Few rows afford a rough curve, and a shape may be standing in for the rest of it.
            if shaped and not winner.terms[0].curves:
                return self._refine(shaped[0])[0]
        fits = [self._refine(plain)]
        if self._looks_abnormal(fits[0][0]):
            others = [self._maximise(start) for start in [*shaped, self._with_shape(fits[0][0])]]
            fits.append(self._refine(self._winner(others)))
        return self._winner(fits)

    def _race(self, start: Margin, thorough: bool) -> Margin:
        """Try a normal, an additive shape, a single index, and a shape on the normal's terms."""
        plain = self._maximise(start)[0]
        fits = [self._refine(plain)]
        normal = fits[0][0]
        # The test has little power on few rows, where the race costs little.
        doubt = len(self.x) <= 600 or self._looks_abnormal(plain) or self._looks_abnormal(normal)
        if self.pieces >= 1 and doubt:
            starts = [self._with_shape(self._additive(robust=True))]
            starts += [self._single_index()] if self.given.shape[1] else []
            starts += (
                [self._with_shape(normal)] if len(normal.parameters) > len(plain.parameters) else []
            )
            shaped = [self._maximise(start) for start in starts]
            leader = max(value for _, value in shaped)
            # The additive shape has the most to gain from further terms.
            close = [m for i, (m, v) in enumerate(shaped) if v > leader - (0.05 if i else 0.5)]
            fits += [self._refine(margin) for margin in close] if thorough else shaped
        return self._winner(fits)

    def _winner(self, fits: list[tuple[Margin, float]]) -> Margin:
        def score(fit: tuple[Margin, float]) -> float:
            # A knot is charged half the price of a term, as it adds little variance to the bounds.
            knots = 0 if fit[0].shape is None else len(fit[0].shape.knots)
            return fit[1] - self.price * (len(fit[0].parameters) - knots / 2)

        return max(fits, key=score)[0]

    def _margin(self, terms: tuple[Terms, ...], *coefficients: Array) -> Margin:
        return Margin(self.center, self.scale, terms, coefficients, None, self.ties)

    def _additive(self, robust: bool, terms: Terms | None = None) -> Margin:
        """Least squares, or least absolute deviations, which heavy tails do not lead astray."""
        target, terms = self.standardised, terms or self.linear
        features = terms(self.given)
        weights = self.weights
        residual = target - quantiles(target, 0.5, weights) if robust else target
        for _ in range(6 if robust else 1):
            if robust:
                typical = quantiles(np.abs(residual), 0.5, self.weights)
                weights = self.weights / np.maximum(np.abs(residual), max(typical, 1e-6))
            location = regress(features, target, weights)
            residual = target - features @ location
        spread = np.sqrt(self.weights @ residual**2)
        if robust:
            spread = 1.5 * quantiles(np.abs(residual), 0.5, self.weights) or spread
        log_scale = np.log([max(spread, 1e-6)])
        return self._margin((terms, Terms(), Terms()), location, log_scale, np.zeros(1))

    def _single_index(self) -> Margin:
        """x as a monotone function of a linear index plus normal noise."""
        scores, features = normal_scores(self.x, self.weights), self.linear(self.given)
        index = regress(features, scores, self.weights)
        spread = 1 / max(np.sqrt(self.weights @ (scores - features @ index) ** 2), 1e-3)
        low, middle, high = quantiles(self.standardised, [0.16, 0.5, 0.84], self.weights)
        frame = np.array([middle]), np.log([(high - low) / 2 or 1.0]), index * spread
        return self._with_shape(self._margin((Terms(), Terms(), self.linear), *frame), spread)

    def _with_shape(self, margin: Margin, spread: float = 1.0) -> Margin:
        u = margin.residual(self.x, margin.frame(margin.features(self.given)))
        return replace(margin, shape=_spline_through(u, spread, self.sample, self.pieces))

    def _with_knots(self, margin: Margin) -> Margin:
        """Nearly the same margin, on the knots that these rows call for."""
        old, new = margin.shape, self._with_shape(margin).shape
        assert old is not None and new is not None
        slopes = np.interp(new.knots, old.knots, np.exp(old.log_slopes))
        middle = old.forward(np.sinh(new.knots[len(new.knots) // 2]))[0]
        return replace(margin, shape=MonotoneSpline(new.knots, np.log(slopes), middle))

    def _noise(self, margin: Margin) -> Array:
        low, high = margin.interval(self.x, self.given)
        return low if margin.ties is None else within(low, high, evenly(np.arange(len(low))))

    def _looks_abnormal(self, margin: Margin) -> bool:
        """A cheap test, by Hermite moments and by bins, of whether a spline is worth trying."""
        noise = self._noise(margin)
        weighted = self.weights * noise**2
        skew, kurtosis = weighted @ noise, weighted @ noise**2 - 3
        bins = np.bincount(np.minimum(ndtr(noise) * 16, 15).astype(int), self.weights, 16)
        size = self.sample.effective
        uneven = size * 16 * ((bins - 1 / 16) ** 2).sum() > 40
        return bool(uneven or size * (skew**2 / 6 + kurtosis**2 / 24) > 12 or margin.discrete)

    def _maximise(self, margin: Margin) -> tuple[Margin, float]:
        return maximise(margin, self.x, self.given, self.sample)

    def _refine(self, margin: Margin) -> tuple[Margin, float]:
        """Fit, then add the terms that the scores call for, one function of w at a time."""
        margin, value = self._maximise(margin)
        blocks = [0] if self.pieces < 1 else [0, 1] if margin.shape is None else [0, 1, 2]
        if margin.terms[2].size > 1:
            blocks.reverse()
        strained = margin.terms[0].size > self.linear.size
        for _ in range(3 if self.given.shape[1] else 0):
            before, first = margin, value
            for block in blocks:
                grown = self._grown(margin, block)
                if grown is not margin:
                    grown, reached = self._maximise(grown)
                    added = len(grown.parameters) - len(margin.parameters)
                    if reached - value > self.price * added:
                        margin, value = grown, reached
            gained, first = value - first, value
            if (
                margin.shape is not None
                and margin.shape_index is None
                and margin.terms[2].size == 1
                and (gained > 0.02 or strained)
            ):
                # The residuals have moved, so the knots follow them.
                others = (margin, value), self._maximise(self._with_shape(margin))
                margin, value = max(others, key=lambda fit: fit[1])
            if margin is before:
                break
            strained = value - first > 0.005
        return margin, value

    def _grown(self, margin: Margin, block: int) -> Margin:
        features = margin.features(self.given)
        score = likelihood(margin, self.x, features)[1].frame[block]
        precision = margin.frame(features).scale ** (-2 if block == 0 else 0)
        terms = grow(margin.terms[block], self.candidates, score / precision, precision)
        if terms is margin.terms[block]:
            return margin
        all_terms, coefficients = list(margin.terms), list(margin.coefficients)
        fitted = features[block] @ coefficients[block]
        all_terms[block] = terms
        coefficients[block] = regress(terms(self.given), fitted, self.weights)
        return replace(margin, terms=tuple(all_terms), coefficients=tuple(coefficients))

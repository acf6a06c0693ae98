"""Forward selection of curved terms and products, for any weighted least-squares problem."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from ..bases import Basis, PolynomialBasis, SplineBasis
from ..core.arrays import Array, gram, inverse_root, largest, level_count, row_sums
from ..core.sample import Sample, leave_out
from ..distributions.terms import Terms
from .score_tests import probes

# Each round tries only this many columns, and pairs, picked by a cheap score.
MOST_TRIED = 6
# The usual rule of thumb for a regression that is not overfitted.
ROWS_A_COEFFICIENT = 10


def spline_sizes(top: int) -> list[int]:
    """Sizes that grow by about a third each, from 5 up to ``top``."""
    sizes = [5]
    while sizes[-1] < top:
        sizes.append(min(top, round(sizes[-1] * 4 / 3)))
    return sizes


class Candidates:
    """The terms on offer for standardised ``columns``, each built when it is first tried.

    If ``only`` lists some columns, the others get no curves.
    """

    def __init__(self, columns: Array, sample: Sample, only: Array = None) -> None:
        self.columns, self.sample = np.asfortranarray(columns), sample
        self.levels = [level_count(column, 65) for column in columns.T]
        self.curvable = np.flatnonzero(np.array(self.levels) > 2)
        self.curvable = self.curvable if only is None else np.intersect1d(self.curvable, only)
        self._curves: dict[tuple[int, bool], list[tuple[Basis, Array]]] = {}
        self._bins: Array = None

    @cached_property
    def probes(self) -> Array:
        return probes(self.columns, self.sample.weights)

    def curves(self, column: int, again: bool = False) -> list[tuple[Basis, Array]]:
        """Each rung of the column's ladder, with its features beyond the linear ones.

        A column that has a curve already may ask ``again``, for splines finer than the top.
        """
        if (column, again) not in self._curves:
            values, levels = self.columns[:, column], self.levels[column]
            top = max(round(self.sample.draws ** (1 / 4)), 5)
            sizes = {top * 3 // 2, top * 5 // 2} if again else {*spline_sizes(top)[::2], top}
            if levels <= min(64, self.sample.draws / 20):
                sizes.add(levels)  # a few dozen levels may be a category that is coded by numbers
            rungs = [PolynomialBasis(degree) for degree in (2, 3) if degree < levels]
            splines = [
                SplineBasis(size) for size in sorted({min(s, levels) for s in sizes}) if size > 3
            ]
            fitted = [rung.fit(values, weights=self.sample.weights) for rung in [*rungs, *splines]]
            self._curves[column, again] = [(f, np.asfortranarray(f(values)[:, 2:])) for f in fitted]
        return self._curves[column, again]

    def promising(self, scores: Array) -> Array:
        """The few columns in which ``scores`` look most curved."""
        if len(self.curvable) <= MOST_TRIED:
            return self.curvable
        values = self.columns[:, self.curvable]
        if self._bins is None:
            edges = np.quantile(values, np.linspace(0, 1, 13)[1:-1], axis=0)
            self._bins = [np.searchsorted(e, v) for e, v in zip(edges.T, values.T, strict=True)]
        power = scores**2
        evidence = _evidence(values**2 - 1, scores)
        for position, bins in enumerate(self._bins):
            steps = np.bincount(bins, scores) ** 2 / np.maximum(np.bincount(bins, power), 1e-300)
            evidence[position] += steps.sum()
        return self.curvable[largest(evidence, MOST_TRIED)]

    def offers(self, terms: Terms, scores: Array) -> list[list[tuple[Callable[..., Terms], Array]]]:
        """Groups of alternative additions to ``terms``: how to add each one, and its features."""
        columns, groups = self.columns, []
        absent = np.setdiff1d(np.arange(columns.shape[1]), terms.linear)
        for j in absent[largest(_evidence(columns[:, absent], scores), MOST_TRIED)].tolist():
            groups.append([(lambda t, j=j: t.with_linear(j), columns[:, [j]])])
        for j in self.promising(scores).tolist():
            linear = columns[:, [j] if j in absent else []]
            groups.append(
                [
                    (
                        partial(Terms.with_curve, column=j, curve=curve),
                        np.hstack([linear, curved]) if linear.size else curved,
                    )
                    for curve, curved in self.curves(j, j in terms.curved)
                ]
            )
        first, second = np.triu_indices(columns.shape[1], 1)
        if len(first) > MOST_TRIED:
            spread = gram(columns**2, scores**2) + 1e-300
            best = largest(
                (((columns.T * scores) @ columns) ** 2 / spread)[first, second], MOST_TRIED
            )
            first, second = first[best], second[best]
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            product = columns[:, [pair[0]]] * columns[:, [pair[1]]]
            features = np.hstack([columns[:, [j for j in pair if j in absent]], product])
            groups.append([(partial(Terms.with_pair, pair=pair), features)])
        return groups


def _evidence(features: Array, scores: Array) -> Array:
    return (scores @ features) ** 2 / (scores**2 @ features**2 + 1e-300)


def grow(
    terms: Terms,
    candidates: Candidates,
    target: Array,
    precision: Array | float = 1.0,
    beside: Sequence[Array] = (),
) -> Terms:
    """Add terms for as long as one lowers the error by more than log(n) times its variance.

    The regression is of ``target`` on the terms and on the features in ``beside``, with each
    row's weight multiplied by ``precision``. Returns ``terms`` itself if nothing helps.
    """
    sample = candidates.sample
    # Every row is multiplied by the root of its weight, which leaves plain least squares.
    plain = np.sqrt(sample.weights)
    root, price = (plain * np.sqrt(precision))[:, None], np.log(max(sample.draws, 8))

    def merit(features: Array, screen: bool = False) -> tuple[float, Array]:
        """The gain less its price, and an orthonormal basis of what the features add.

        A screen asks only whether the gain would pay for a single term.
        """
        features = features * root
        whole, shared = features.T @ features, span.T @ features
        rest = whole - shared.T @ shared
        new = np.diag(rest) > 1e-9 * np.diag(whole)
        turn = inverse_root(rest * new * new[:, None], 1e-8)
        slope = residual @ features @ turn
        # A term that fits a few rows perfectly leaves no residual to show its variance.
        least = len(slope) * (residual @ residual) / sample.draws / 2
        gain = slope @ slope - 1e-12 * total
        if screen:
            return gain - 0.9 * price * (residual @ residual) / sample.draws, None
        if gain <= price * least:
            return 0.0, None
        block = features @ turn - span @ (shared @ turn)
        errors = leave_out(residual - block @ slope, row_sums(block, block) / sample.counts)
        errors /= np.maximum(sample.weights, 1e-300)
        return gain - price * max(
            (sample.unit_totals(block * errors[:, None]) ** 2).sum(), least
        ), block

    span = np.hstack([terms(candidates.columns), *beside]) * root
    span, residual = span @ inverse_root(span.T @ span, 1e-9), target * root[:, 0]
    total, residual = residual @ residual, residual - span @ (residual @ span)
    for _ in range(20):
        winners = []
        for options in candidates.offers(terms, residual * root[:, 0]):
            if len(options) > 2 and merit(options[-1][1], screen=True)[0] < 0:
                continue
            winners.append(max(((merit(o[1])[0], o) for o in options), key=lambda pair: pair[0]))
        before = terms
        for first_merit, (add, features) in sorted(winners, key=lambda pair: -pair[0]):
            if first_merit <= 0:
                break
            gain, block = merit(features)
            if gain > 0 and span.shape[1] + block.shape[1] <= sample.draws / ROWS_A_COEFFICIENT:
                terms, span = add(terms), np.hstack([span, block])
                residual = residual - block @ (residual @ block)
        if terms is before:
            break
    return terms

"""The best fit of any outcome: its mean to the data, and its variance to the squared residuals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...core.arrays import Array, gram, residuals
from ...core.sample import Sample
from ...model.likelihood_fit import Density, information, maximum_likelihood
from .outcome import LOG_DENSITY, MEAN, OWN_VARIANCE, VARIANCE, Outcome, Values, View

# The mean and the variance are fitted in turn this many times, each with the other's weights.
ROUNDS = 4
# No row's variance is taken to be less than this share of the mean variance.
LEAST_VARIANCE = 0.02
# A log spread is pulled towards its start as if that were a prior with this standard deviation.
SPREAD_PRIOR = 1.5
# Latents that no gradient reaches at the start, such as a network's, are moved by about this much.
JITTER = 0.5


@dataclass(frozen=True, eq=False)
class BestFit:
    """Estimating equations for the parameters ``best``, on the rows of ``view``.

    Those marked ``second`` are fitted to the variance, and the rest to the mean.
    The first are consistent whenever the mean is right.
    """

    outcome: Outcome
    view: View
    sample: Sample
    best: Array
    second: Array

    @cached_property
    def values(self) -> Values:
        return self.outcome(self.best, self.view)

    @cached_property
    def precisions(self) -> tuple[Array, Array]:
        """The rows' weights in the two sets of equations."""
        return _precisions(self.values, self.sample)

    def errors(self, values: Values) -> Array:
        return (
            values.view.unit.values[self.outcome.graph.outcome] / self.outcome.scale
            - values.outputs[:, MEAN]
        )

    def scores(self, view: View) -> Array:
        """Each row's terms in the equations, which sum to zero."""
        values = self.outcome(self.best, view)
        if self.outcome.by_likelihood:
            return values.jacobian(LOG_DENSITY) * ~self.second
        errors, (first, second) = self.errors(values), self.precisions
        excess = (errors**2 - values.outputs[:, VARIANCE]) * second
        return np.where(
            self.second,
            self.values.jacobian(VARIANCE) * excess[:, None],
            self.values.jacobian() * (errors * first)[:, None],
        )

    @cached_property
    def slopes(self) -> Array:
        """Minus the equations' slopes in the parameters."""
        weights, values = self.sample.weights, self.values
        if self.outcome.by_likelihood:
            free = ~self.second
            return (
                information(_density(self.outcome, self.view, self.best, free), self.best, weights)
                * free
                * free[:, None]
            )
        first, second = (
            gram(values.jacobian(k), weights * p)
            for k, p in zip((MEAN, VARIANCE), self.precisions, strict=True)
        )
        prior = np.diag(self.outcome.spread / SPREAD_PRIOR**2 / self.sample.effective)
        return np.where(self.second[:, None], second + prior, first)


def _precisions(values: Values, sample: Sample) -> tuple[Array, Array]:
    own, whole = (values.outputs[:, k] for k in (OWN_VARIANCE, VARIANCE))
    own, whole = (
        np.maximum(v, LEAST_VARIANCE * (sample.weights @ v) + 1e-12) for v in (own, whole)
    )
    return (sample.weights @ own) / own, 0.5 / whole**2


def _density(outcome: Outcome, view: View, v: Array, free: Array) -> Density:
    def density(moved: Array) -> tuple[Array, Array]:
        values = outcome(np.where(free, moved, v), view)
        return values.outputs[:, LOG_DENSITY], values.jacobian(LOG_DENSITY) * free

    return density


def _least_squares(
    outcome: Outcome,
    view: View,
    v: Array,
    free: Array,
    output: int,
    target: Array,
    weights: Array,
    prior: tuple[Array, Array],
) -> Array:
    """Fit one output to ``target``. ``prior`` has each parameter's precision and centre."""
    from scipy.optimize import least_squares  # 0.1 s that `import numpyro_bounds` is spared

    root, pull, last = np.sqrt(weights), np.sqrt(prior[0][free]), {}

    def at(part: Array) -> Array:
        moved = v.copy()
        moved[free] = part
        last["values"] = outcome(moved, view)
        return np.append(
            root * (last["values"].outputs[:, output] - target), pull * (part - prior[1][free])
        )

    def slopes(part: Array) -> Array:
        return np.vstack(
            [np.nan_to_num(root[:, None] * last["values"].jacobian(output)[:, free]), np.diag(pull)]
        )

    # A gain of a thousandth of one row's squared error is far inside the sampling error.
    found = least_squares(at, v[free], slopes, x_scale="jac", ftol=1e-3 / len(target), max_nfev=40)
    v = v.copy()
    v[free] = found.x
    return v


def _start(outcome: Outcome, view: View) -> Array:
    v = outcome.start
    values = outcome(v, view)
    if not np.isfinite(values.outputs).all():
        raise ValueError(
            f"The outcome {outcome.graph.outcome!r} has no finite mean or density with its latents "
            "at their priors' means. Centre the priors, or scale the data."
        )
    dead = (
        ~values.slopes.any(axis=(0, 1))[view.slots]
        & ~outcome.spread
        & (np.ptp(view.features, axis=0) == 0)
    )
    return v + JITTER * dead * np.random.default_rng(0).normal(size=len(v))


def fit_outcome(outcome: Outcome, view: View, sample: Sample, two_valued: bool) -> BestFit:
    v, spread, weights = _start(outcome, view), outcome.spread, sample.weights
    if outcome.by_likelihood:
        what = f"The outcome {outcome.graph.outcome!r}"
        v = maximum_likelihood(_density(outcome, view, v, ~spread), v, weights, what)
        return BestFit(outcome, view, sample, v, spread)

    y = view.unit.values[outcome.graph.outcome] / outcome.scale
    shared = np.arange(len(v)) >= len(outcome.guide.start)
    # A ridge worth a ten-thousandth of a row keeps unidentified parameters finite.
    steady = np.full(len(v), 1e-4 / sample.effective)
    v = _least_squares(outcome, view, v, ~spread, MEAN, y, weights, (steady, v))
    values = outcome(v, view)
    slopes, squares = values.jacobian(), weights @ (y - values.outputs[:, MEAN]) ** 2
    # A shared latent that the mean cannot identify, such as a scale, goes with the variance.
    left = residuals(slopes, slopes[:, ~shared & ~spread], weights)
    alike = weights @ left**2 <= 1e-8 * (weights @ slopes**2)
    with np.errstate(all="ignore"):
        on_variance = residuals(
            values.jacobian(VARIANCE), values.jacobian(VARIANCE)[:, ~shared & ~spread], weights
        )
    second = spread | (shared & alike & (weights @ on_variance**2 > 1e-10))
    v = outcome.guide.scaled(v, np.sqrt(squares / (weights @ values.slopes[:, MEAN] ** 2 + 1e-12)))
    origin, prior = v, np.where(spread, SPREAD_PRIOR**-2 / sample.effective, steady)
    for _ in range(ROUNDS):
        before = values = outcome(v, view)
        if second.any() and not two_valued:
            squares = (y - values.outputs[:, MEAN]) ** 2
            whole = _precisions(values, sample)[1]
            whole = whole / max(weights @ (squares**2 * whole) / 1.5, 1.0)
            v = _least_squares(
                outcome, view, v, second, VARIANCE, squares, weights * whole, (prior, origin)
            )
            values = outcome(v, view)
        v = _least_squares(
            outcome,
            view,
            v,
            ~second,
            MEAN,
            y,
            weights * _precisions(values, sample)[0],
            (steady, v),
        )
        change = (outcome(v, view).outputs - before.outputs)[:, :2] / [
            1,
            weights @ values.outputs[:, VARIANCE],
        ]
        if np.all(weights @ change**2 < [0.003 / sample.effective, 0.01]):
            break
    return BestFit(outcome, view, sample, v, second)

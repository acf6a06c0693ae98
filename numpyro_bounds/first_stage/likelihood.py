"""A margin's likelihood, its derivatives, and Newton's method on them.

The derivatives are written out, and tested against automatic differentiation, so that a fit needs
no compilation.
"""

from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, gram, namespace, solve_gram
from ..core.devices import sum_rows
from ..core.sample import Sample
from ..distributions.margin import Frame, Margin, normal_mass


class Scores(NamedTuple):
    """Derivatives for each row: in its location, log scale and shift, and in the spline's parts."""

    frame: tuple[Array, ...]
    spline: Array | None

    def dense(self, features: tuple[Array, ...]) -> Array:
        """The derivatives in every parameter."""
        parts = [f * score[:, None] for f, score in zip(features, self.frame, strict=False)]
        parts += [] if self.spline is None else [self.spline]
        return namespace(parts).concatenate(parts, axis=1)


def _noise(
    margin: Margin, x: Array, frame: Frame, derivatives: bool, spline: bool
) -> tuple[Any, ...]:
    """The noise and the log of its slope in x; then, if wanted, the derivatives of each."""
    xp = namespace(margin, x)
    scale = frame.scale
    noise, slope, bend = margin.pull(x, frame)
    values = noise, xp.log(slope / (scale * margin.scale))
    if not derivatives:
        return *values, None, None
    u = margin.residual(x, frame)
    on_value = on_slope = None
    if margin.shape is not None and spline:
        on_value, on_slope = margin.shape.sensitivities(u, frame.shape_index)
    return (
        *values,
        Scores((-slope / scale, -slope * u, -xp.ones_like(u)), on_value),
        Scores((-bend / scale, -bend * u - 1, xp.zeros_like(u)), on_slope),
    )


def _mix(*terms: tuple[Array, Scores]) -> Scores:
    frame = tuple(sum(factor * scores.frame[i] for factor, scores in terms) for i in range(3))
    splines = [f[:, None] * scores.spline for f, scores in terms if scores.spline is not None]
    return Scores(frame, sum(splines[1:], splines[0]) if splines else None)


def likelihood(
    margin: Margin,
    x: Array,
    features: tuple[Array, ...],
    derivatives: bool = True,
    spline: bool = True,
) -> tuple[Array, Any]:
    """Each row's log-likelihood and scores. A tied row has the probability of its interval.

    Without ``spline``, the scores leave out the shape's parameters.
    """
    xp, frame = namespace(margin, x), margin.frame(features)
    low, high = margin.edges(x)
    noise, log_slope, d_noise, d_slope = _noise(margin, low, frame, derivatives, spline)
    density = log_slope - (noise**2 + np.log(2 * np.pi)) / 2
    if margin.ties is None:
        return density, derivatives and _mix((-noise, d_noise), (xp.ones_like(noise), d_slope))
    upper, _, d_upper, _ = _noise(margin, high, frame, derivatives, spline)
    tied, mass = high > low, normal_mass(noise, upper)
    at_low, at_high = (xp.exp(-(n**2) / 2) / (np.sqrt(2 * np.pi) * mass) for n in (noise, upper))
    return xp.where(tied, xp.log(mass), density), derivatives and _mix(
        (-xp.where(tied, at_low, noise), d_noise), (tied * at_high, d_upper), (1.0 - tied, d_slope)
    )


def noise_jacobian(margin: Margin, noise: Array, given: Array, spline: bool) -> Array:
    """How the parameters move the noise of the x that now has ``noise``."""
    features = margin.features(given)
    x = margin.inverse(noise, given)
    return _noise(margin, x, margin.frame(features), True, spline)[2].dense(features)


def _totals(margin: Margin, weights: Array, x: Array, *features: Array) -> tuple[Array, ...]:
    values, scores = likelihood(margin, x, features)
    dense = scores.dense(features)
    if margin.shape is None and margin.ties is None:
        # A normal's expected information stays right when the data are far from normal.
        scale, zero = margin.frame(features).scale, 0 * x
        moves = Scores((-1 / scale, zero, zero - 1), None).dense(features)
        spreads = Scores((zero, zero + np.sqrt(2), zero), None).dense(features)
        return weights @ values, weights @ dense, gram(moves, weights) + gram(spreads, weights)
    return weights @ values, weights @ dense, gram(dense, weights)


def _total(margin: Margin, weights: Array, x: Array, *features: Array) -> Array:
    return weights @ likelihood(margin, x, features, derivatives=False)[0]


class Objective:
    """The mean log-likelihood of margins with the same terms, less a little for rough splines."""

    def __init__(self, margin: Margin, x: Array, given: Array, sample: Sample) -> None:
        self.margin, self.x, self.given, self.sample = margin, x, given, sample
        self.width = len(margin.parameters)
        small = len(x) * self.width < 20_000_000
        self.features = margin.features(given) if small else None
        self.roughness = np.zeros((self.width, self.width))
        if margin.shape is not None:
            knots = len(margin.shape.knots)
            steps = np.diff(np.eye(knots), axis=0)
            # The end slopes rest on a few rows, and would otherwise close in on the last of them.
            steps[[0, -1]] *= 3
            first = sum(map(len, margin.coefficients))
            for start in range(first, self.width - 1, knots):
                block = slice(start, start + knots)
                self.roughness[block, block] = 0.3 * steps.T @ steps / sample.draws

    def _load(self, rows: slice) -> tuple[Array, ...]:
        if self.features is None:
            features = self.margin.features(self.given[rows])
        else:
            features = tuple(block[rows] for block in self.features)
        return self.sample.weights[rows], self.x[rows], *features

    def _sum(self, kernel: Any, parameters: Array) -> Any:
        margin = self.margin.with_parameters(parameters)
        with np.errstate(all="ignore"):
            return sum_rows(kernel, margin, self._load, len(self.x), 4 * self.width)

    def value(self, parameters: Array) -> float:
        return float(self._sum(_total, parameters) - parameters @ self.roughness @ parameters / 2)

    def derivatives(self, parameters: Array) -> tuple[float, Array, Array]:
        """The value, the gradient and the information."""
        value, gradient, information = self._sum(_totals, parameters)
        pull = self.roughness @ parameters
        # Location, shift and spline overlap; a little damping keeps steps off those flat ridges.
        damping = np.diag(np.diag(information)) * min(1e-4, 0.1 / self.sample.draws)
        return (
            value - parameters @ pull / 2,
            gradient - pull,
            information + self.roughness + damping,
        )


def _pinned(margin: Margin, given: Array, sample: Sample) -> Array:
    """A stiffness that holds the mean location and scale still, where a spline can do their job."""
    size = len(margin.parameters)
    pinned, start = np.zeros((size, size)), 0
    if margin.shape is None:
        return pinned
    rows, few = sample.thinned(most=5000)
    features = margin.features(given[rows])
    units = [margin.frame(features).scale.mean(), 1.0]
    for block, unit in zip(features, units, strict=False):
        mean, end = few.weights @ block / unit, start + block.shape[1]
        pinned[start:end, start:end], start = 30 * np.outer(mean, mean), end
    return pinned


def maximise(
    margin: Margin, x: Array, given: Array, sample: Sample, steps: int = 40
) -> tuple[Margin, float]:
    """The margin of greatest likelihood near ``margin``, and its mean log-likelihood."""
    objective, parameters = Objective(margin, x, given, sample), margin.parameters
    # In units of the whole sample's log-likelihood, where a parameter's sampling error costs 0.5.
    enough = max(0.02, 0.002 * len(parameters)) / sample.draws
    pinned, stalls = _pinned(margin, given, sample), 0
    for _ in range(steps):
        value, gradient, information = objective.derivatives(parameters)
        step = solve_gram(information + pinned, gradient)
        promised = gradient @ step
        if not promised > (enough if margin.shape is None else 10 * enough):
            break
        length = min(1.0, 3 / np.abs(step).max())
        while (
            length > 1e-4 and not (reached := objective.value(parameters + length * step)) > value
        ):
            length /= 3
        if length <= 1e-4:
            break
        parameters = parameters + length * step
        gain = reached - value
        value = reached
        # A spline's sharp edge can cut one step short, with much still to gain.
        stalls = stalls + 1 if gain < (1 if margin.shape is None else 20) * enough else 0
        if stalls >= (1 if promised < 100 * enough else 3):
            break
    return margin.with_parameters(parameters), value

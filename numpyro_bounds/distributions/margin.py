"""The conditional flow of one column."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.arrays import Array, namespace, special
from .spline import MonotoneSpline
from .terms import Terms

# With more levels than this, a column is taken to be a rounded continuous one.
MOST_DISCRETE_LEVELS = 6
# An open interval ends this many standard deviations out, which keeps the derivatives finite.
FAR = 1e6


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ties:
    """Tied values, each standing for the interval from ``low`` to ``high``."""

    levels: Array
    low: Array
    high: Array
    discrete: bool = field(metadata={"static": True})

    @property
    def complete(self) -> bool:
        """Whether the intervals leave no gaps."""
        return len(self.levels) > 1 and np.array_equal(self.high[:-1], self.low[1:])

    def interval(self, x: Array) -> tuple[Array, Array]:
        """The interval that holds x, or x twice where there is none."""
        inside, index, xp = self._find(x)
        low, high = xp.asarray(self.low)[index], xp.asarray(self.high)[index]
        return xp.where(inside, low, x), xp.where(inside, high, x)

    def snap(self, x: Array) -> Array:
        inside, index, xp = self._find(x)
        return xp.where(inside, xp.asarray(self.levels)[index], x)

    def _find(self, x: Array) -> tuple[Array, Array, Any]:
        xp = namespace(self, x)
        high = xp.asarray(self.high)
        index = xp.minimum(xp.searchsorted(high, x), len(high) - 1)
        return (x >= xp.asarray(self.low)[index]) & (x <= high[index]), index, xp


def normal_mass(low: Array, high: Array) -> Array:
    """Φ(high) − Φ(low), accurate in both tails."""
    xp = namespace(low, high)
    side = xp.where(low + high > 0, -1.0, 1.0)
    return xp.maximum(xp.abs(special(xp).ndtr(side * high) - special(xp).ndtr(side * low)), 1e-37)


def within(low: Array, high: Array, share: Array) -> Array:
    """The quantile ``share`` of a standard normal that is confined to (low, high)."""
    xp = namespace(low, high, share)
    side = xp.where(low + high > 0, -1.0, 1.0)
    first, last = special(xp).ndtr(side * low), special(xp).ndtr(side * high)
    point = side * special(xp).ndtri(xp.clip(first + share * (last - first), 1e-30, 1 - 1e-7))
    return xp.clip(point, low, high)


class Frame(NamedTuple):
    """A margin's functions of w at some rows, the first two in units of its ``scale``."""

    location: Array
    scale: Array
    shift: Array
    shape_index: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Margin:
    """noise = shape((x − location(w)) / exp(log_scale(w))) − shift(w), for conditioners w.

    ``terms`` and ``coefficients`` hold those three functions of w, in that order. The location
    moves x itself, as in x = z + e. The shift moves it before its shape, as in x = exp(z + e).
    Where the shape itself changes with w, ``shape_index`` has the terms and coefficients of the
    fixed index that it changes along.
    """

    center: Array
    scale: Array
    terms: tuple[Terms, ...]
    coefficients: tuple[Array, ...]
    shape: MonotoneSpline | None = None
    ties: Ties | None = None
    shape_index: tuple[Terms, Array] | None = None

    @property
    def discrete(self) -> bool:
        return self.ties is not None and self.ties.discrete

    @property
    def deterministic(self) -> bool:
        """Whether x is a function of w, so that its noise is only rounding error."""
        return self.ties is None and self.terms[1].size == 1 and self.coefficients[1][0] < -13

    @property
    def parameters(self) -> Array:
        spline = [] if self.shape is None else [self.shape.log_slopes, self.shape.index_slopes]
        return np.concatenate([*self.coefficients, *(part for part in spline if part is not None)])

    def with_parameters(self, parameters: Array) -> "Margin":
        *coefficients, rest = np.split(parameters, np.cumsum([len(c) for c in self.coefficients]))
        if (shape := self.shape) is not None:
            log_slopes, index_slopes = np.split(rest, [len(shape.knots)])
            shape = replace(
                shape,
                log_slopes=log_slopes,
                index_slopes=index_slopes if len(index_slopes) else None,
            )
        return replace(self, coefficients=tuple(coefficients), shape=shape)

    def features(self, given: Array) -> tuple[Array, ...]:
        """The features of each of the three functions, then the shape's index if there is one."""
        features = tuple(terms(given) for terms in self.terms)
        if self.shape_index is None:
            return features
        return *features, namespace(self, given).tanh(
            self.shape_index[0](given) @ self.shape_index[1]
        )

    def frame(self, features: tuple[Array, ...]) -> Frame:
        location, log_scale, shift = (
            f @ c for f, c in zip(features, self.coefficients, strict=False)
        )
        xp, shape_index = namespace(log_scale), None if self.shape_index is None else features[3]
        return Frame(location, xp.exp(xp.clip(log_scale, -15, 15)), shift, shape_index)

    def residual(self, x: Array, frame: Frame) -> Array:
        u = ((x - self.center) / self.scale - frame.location) / frame.scale
        return namespace(u).clip(u, -1e15, 1e15)

    def pull(self, x: Array, frame: Frame) -> tuple[Array, Array, Array]:
        """The noise at x, its slope in the residual, and the slope of that slope's log."""
        u = self.residual(x, frame)
        value, slope, bend = (
            (u, 1 + 0 * u, 0 * u)
            if self.shape is None
            else self.shape.forward(u, frame.shape_index)
        )
        return value - frame.shift, slope, bend

    def push(self, noise: Array, frame: Frame) -> Array:
        u = noise + frame.shift
        u = u if self.shape is None else self.shape.inverse(u, frame.shape_index)
        return self.center + self.scale * (frame.location + frame.scale * u)

    def forward(self, x: Array, given: Array) -> tuple[Array, Array]:
        """The noise at x, and the log of its derivative in x."""
        frame = self.frame(self.features(given))
        noise, slope, _ = self.pull(x, frame)
        return noise, namespace(slope).log(slope / (frame.scale * self.scale))

    def inverse(self, noise: Array, given: Array) -> Array:
        return self.push(noise, self.frame(self.features(given)))

    def edges(self, x: Array) -> tuple[Array, Array]:
        if self.ties is None:
            return x, x
        xp, reach = namespace(self, x), FAR * self.scale
        low, high = self.ties.interval(x)
        return xp.maximum(low, self.center - reach), xp.minimum(high, self.center + reach)

    def interval(self, x: Array, given: Array) -> tuple[Array, Array]:
        """The noises that give x: a single one, unless x is tied."""
        low, high = self.edges(x)
        first = self.forward(low, given)[0]
        return first, first if self.ties is None else self.forward(high, given)[0]

    def snap(self, x: Array) -> Array:
        return x if self.ties is None else self.ties.snap(x)

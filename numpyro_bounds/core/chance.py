"""How large an error can be by chance."""

from functools import cache

import numpy as np
from scipy.special import chdtri, chndtrix

from .arrays import Array


def by_chance(variance: float, freedom: float, level: float) -> float:
    """The root mean square that an error with this mean square exceeds with chance ``level``."""
    freedom = max(freedom, 1.0)
    return float(np.sqrt(variance * chdtri(freedom, level) / freedom))


def beyond_chance(excess: float, variance: float, freedom: float) -> float:
    """The root of the mean square ``excess``, less what chance gives in 99 samples of 100.

    ``variance`` is the mean square that chance gives on average.
    """
    return float(np.sqrt(max(excess - by_chance(variance, freedom, 0.01) ** 2, 0.0)))


@cache
def _margins(level: float) -> tuple[Array, Array]:
    # From a bias of four standard errors on, the interval can fail on one side only.
    biases = np.linspace(0, 2, 60) ** 2
    return biases, np.sqrt(chndtrix(level, 1, biases**2 + 1e-12)) - biases


def folded_normal_quantile(bias: Array, level: float) -> Array:
    """The quantile ``level`` of |N(bias, 1)|."""
    return bias + np.interp(bias, *_margins(level))

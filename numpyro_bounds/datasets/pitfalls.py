"""Studies with a valid instrument in which one textbook method or another is wrong."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv, ndtr, ndtri

from ..core.arrays import Array, floats
from .dataset import Dataset

ROLES = {"outcome": "y", "treatment": "x", "instrument": "z"}


class _Curve(NamedTuple):
    """x = first(z, u, v) and y = second(x, u, e), for standard normal z, u, v and e."""

    first: Callable[..., Array]
    second: Callable[..., Array]
    reach: float | None = None
    counts: bool = False


def _half(z: Array, u: Array, v: Array) -> Array:
    return 0.5 * z + u


def _weak(z: Array, u: Array, v: Array) -> Array:
    return 0.28 * z + 0.96 * u


def _spending(z: Array, u: Array, v: Array) -> Array:
    return (z + u > 0) * 4 * gammaincinv(4, ndtr(v))


# With a reach, the instrument is uniform within it. With counts, the outcome is Poisson.
_CURVES = {
    "varying-response": _Curve(
        lambda z, u, v: (1.5 + 0.8 * u) * z + v, lambda x, u, e: x + 2 * u + e
    ),
    "heap-at-zero": _Curve(_spending, lambda x, u, e: 0.1 * x + u + 0.5 * e),
    "probit-cancelled": _Curve(_half, lambda x, u, e: x - u + 0.5 * e > 0),
    "probit": _Curve(_half, lambda x, u, e: 0.9 * x - 0.7 * u + 0.71 * e > 0),
    "rare-event": _Curve(_half, lambda x, u, e: 0.7 * x - u + e > 2.6),
    "censored": _Curve(_half, lambda x, u, e: np.maximum(0, x - u + 0.5 * e)),
    "exponential": _Curve(_half, lambda x, u, e: np.exp(0.7 * x - u + 0.5 * e)),
    "own-threshold": _Curve(
        lambda z, u, v: z + u, lambda x, u, e: np.tanh(2 * (x - u)) + 0.3 * e, 1.0
    ),
    "own-peak": _Curve(
        lambda z, u, v: z + u, lambda x, u, e: np.exp(-((x - u) ** 2)) + 0.2 * e, 0.7
    ),
    "poisson": _Curve(_half, lambda x, u, e: np.exp(0.5 * x - 0.7 * u + 0 * e), counts=True),
    "own-optimum": _Curve(_half, lambda x, u, e: -((x - u) ** 2) + 0.5 * e),
    "near-optimum": _Curve(
        lambda z, u, v: 0.4 * z + 0.8 * u + 0.5 * v, lambda x, u, e: -0.5 * (x - 0.8 * u) ** 2 + e
    ),
    "power-law": _Curve(
        lambda z, u, v: np.exp(0.15 * z + 0.2 * u + 0.15 * v),
        lambda x, u, e: np.exp(0.5 * u) * x**-1.5 + 0.2 * e,
    ),
    "hidden-by-level": _Curve(_weak, lambda x, u, e: 0.5 * x**2 - 0.46 * u**2 + 0.5 * u + 0.7 * e),
    "hidden-by-slope": _Curve(_weak, lambda x, u, e: 0.5 * x**2 - 0.48 * x * u + 0.5 * u + 0.7 * e),
    "jump": _Curve(_weak, lambda x, u, e: (x > 0.2) + 0.5 * u + 0.7 * e),
}


def _curve(name: str, size: int, rng: np.random.Generator) -> Dataset:
    design, (z, u, v, e) = _CURVES[name], rng.normal(size=(4, size))
    z = z if design.reach is None else design.reach * (2 * ndtr(z) - 1)
    x = design.first(z, u, v)
    y = floats(design.second(x, u, e))
    # A lattice in the two normals gives the true curve to about three digits.
    steps = np.arange(46_368) + 0.5
    lattice = ndtri(steps / len(steps)), ndtri(steps * 28_657 / len(steps) % 1)

    def truth(at: Array) -> Array:
        return np.array([np.mean(design.second(value, *lattice)) for value in np.ravel(at)])

    return Dataset(
        name, {"y": floats(rng.poisson(y)) if design.counts else y, "x": x, "z": z}, ROLES, truth
    )


def _genotypes(name: str, size: int, rng: np.random.Generator) -> Dataset:
    genes, (u, v, e) = rng.binomial(2, 0.3, (100, size)), rng.normal(size=(3, size))
    data = {f"g{i}": column for i, column in enumerate(genes)}
    roles = ROLES | {"instrument": list(data)}
    data |= {"x": 0.05 * (genes - 0.6).sum(axis=0) + u + 0.5 * v, "y": u + 0.3 * e}
    return Dataset(name, data, roles, lambda at: 0 * np.ravel(at), 0.0)


def _hidden(name: str, size: int, rng: np.random.Generator) -> Dataset:
    """The instrument is valid only given a function of the covariates that has no main effects."""
    u, v, e, *normal = rng.normal(size=(6, size))
    if name == "places":
        covariates = normal[:2]
        hidden = 2 * np.sin(3 * normal[0]) * np.cos(3 * normal[1])
    elif name == "three-way":
        covariates, hidden = list(np.sign(normal)), np.sign(normal).prod(axis=0)
    else:
        effects, covariates = rng.normal(size=100), [rng.integers(100, size=size)]
        hidden = (effects - effects.mean())[covariates[0]]
    z, data = v + 0.7 * hidden, {f"w{i}": column for i, column in enumerate(covariates)}
    roles = ROLES | {"covariates": list(data)}
    return Dataset(
        name, data | {"z": z, "x": z + u, "y": z + 2 * u + hidden + 0.5 * e}, roles, np.ravel, 1.0
    )


def _panel(name: str, size: int, rng: np.random.Generator) -> Dataset:
    """Units of two to four periods, with effects that the instrument shares."""
    unit = np.repeat(np.arange(size), rng.integers(2, 5, size))[:size]
    period = np.arange(size) - np.searchsorted(unit, unit)
    v, u, e = rng.normal(size=(3, size))
    own, time = rng.normal(size=size)[unit], (period - period.mean()) / 2
    z = v + own + time
    x = 0.6 * z + own + u
    data = {"y": x + 2 * own - time - u + 0.5 * e, "x": x, "z": z, "unit": unit, "period": period}
    return Dataset(
        name, data, ROLES | {"absorb": ["unit", "period"], "cluster": "unit"}, np.ravel, 1.0
    )


def _judges(name: str, size: int, rng: np.random.Generator) -> Dataset:
    """Those whom no judge would treat have another effect."""
    judge, resistance = rng.integers(100, size=size), rng.random(size)
    x = resistance < np.linspace(0.25, 0.55, 100)[judge]
    y = rng.random(size) < 0.5 - 0.3 * resistance + np.where(resistance > 0.6, -0.15, 0.15) * x
    data = {"y": floats(y), "x": floats(x), "z": np.char.add("judge ", judge.astype(str))}
    return Dataset(name, data, ROLES, lambda at: 0.35 + 0.03 * np.ravel(at), 0.03)


def _few_clusters(name: str, size: int, rng: np.random.Generator) -> Dataset:
    group, (u, e) = rng.integers(15, size=size), rng.normal(size=(2, size))
    z, shared = rng.normal(size=(2, 15))[:, group]
    x = z + u + 0.3 * shared
    data = {"y": x - u - 0.3 * shared + e, "x": x, "z": z, "group": group}
    return Dataset(name, data, ROLES | {"cluster": "group"}, np.ravel, 1.0)


def _interacting(name: str, size: int, rng: np.random.Generator) -> Dataset:
    (a, b), (u, e) = rng.integers(2, size=(2, size)), rng.normal(size=(2, size))
    x = 2 * (a == b) + u
    return Dataset(
        name,
        {"y": x + u + e, "x": x, "a": a, "b": b},
        ROLES | {"instrument": ["a", "b"]},
        np.ravel,
        1.0,
    )


def _no_overlap(name: str, size: int, rng: np.random.Generator) -> Dataset:
    """Studies in which the instrument says nothing of some units, or of any."""
    z, u, v, w, e = rng.normal(size=(5, size))
    if name == "unmoved-group":
        w = floats(w > 0)
        x, slope = z * w + u, 0.5
        data = {"z": z, "x": x, "y": w * x + u + 0.5 * e, "w": w}
    elif name == "determined":
        z, slope = np.sin(2 * v * w), 0.0
        data = {"z": z, "x": 2 * z + u, "y": 2 * (z - z.mean()) + u + 0.5 * e, "w": w, "v": v}
    else:
        z, slope = floats(w + 0.3 * v > 0), 0.0
        data = {"z": z, "x": z, "y": w + 0.5 * e, "w": w}
    roles = ROLES | {"covariates": [column for column in "wv" if column in data]}
    return Dataset(name, data, roles, lambda at: slope * np.ravel(at), slope)


PITFALL_DESIGNS: dict[str, Callable[[str, int, np.random.Generator], Dataset]] = {
    **dict.fromkeys(_CURVES, _curve),
    "genotypes": _genotypes,
    **dict.fromkeys(["places", "three-way", "coded-groups"], _hidden),
    "panel": _panel,
    "judges": _judges,
    "few-clusters": _few_clusters,
    "interacting-instruments": _interacting,
    **dict.fromkeys(["unmoved-group", "determined", "little-overlap"], _no_overlap),
}
PITFALLS = tuple(PITFALL_DESIGNS)

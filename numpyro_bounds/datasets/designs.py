"""The named designs.

Every source of randomness is standard normal: the instrument z, the confounders c and u, and the
errors. The designs in ``PAPER`` are those of Padh et al. (2023).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from ..core.arrays import Array, floats
from ..core.checks import suggest, whole_number
from .dataset import Dataset
from .pitfalls import PITFALL_DESIGNS, PITFALLS


@dataclass(frozen=True)
class _Design:
    """x = first(z, c, e) and y = second(x, c) + error, where arrays have a row for each dimension.

    ``second`` has the true curve as its value at c = 0.
    """

    first: Callable[..., Array]
    second: Callable[..., Array]
    width: int = 1


def _moved(by_z: float, by_c: float) -> Callable[..., Array]:
    return lambda z, c, e: by_z * z + by_c * c + e


def _shared(z: Array, c: Array, e: Array) -> Array:
    return 2 * z + c[0] + 0.5 * e


def _several(x: Array, c: Array) -> Array:
    return x.sum(0) + 0.3 * x[0] ** 2 - 0.2 * x[0] * x[1] - (2 + 0.3 * x[-1]) * c[0]


def _strong(second: Callable[..., Array]) -> _Design:
    return _Design(_moved(2, 1), lambda x, c: second(x[0]) - c[0] * (1 + 0.2 * x[0]))


_PAPER = {
    "lin1": _Design(_moved(0.5, 3), lambda x, c: x[0] - 6 * c[0]),
    "lin2": _Design(_moved(3, 0.5), lambda x, c: x[0] - 6 * c[0]),
    "quad1": _Design(_moved(0.5, 3), lambda x, c: 0.3 * x[0] ** 2 - 1.5 * x[0] * c[0]),
    "quad2": _Design(_moved(3, 0.5), lambda x, c: 0.3 * x[0] ** 2 - 1.5 * x[0] * c[0]),
    "lin1-2d": _Design(_moved(0.5, 2), lambda x, c: x.sum(0) * (1 - 3 * c.sum(0)), 2),
    "lin2-2d": _Design(_moved(2, 1), lambda x, c: 5 * x[0] + 6 * x[1] - x[0] * c.sum(0), 2),
    "lin3-2d": _Design(_moved(1, 2), lambda x, c: 2 * x[0] + x[1] - c.sum(0), 2),
    "quad1-2d": _Design(_moved(1, 2), lambda x, c: 2 * (x**2).sum(0) - c.sum(0), 2),
    "quad2-2d": _Design(_moved(2, 1), lambda x, c: 5 * (x**2).sum(0) - x.sum(0) * c.sum(0), 2),
    "lin1-3d": _Design(_moved(1, 2), lambda x, c: x.sum(0) + x[2] + 2 * c[:2].sum(0), 3),
    "lin2-3d": _Design(
        _moved(2, 1), lambda x, c: x.sum(0) + x[2] - 0.5 * x[:2].sum(0) * c[:2].sum(0), 3
    ),
    "quad1-3d": _Design(
        _moved(1, 2), lambda x, c: (x[:2] ** 2).sum(0) + 2 * x[2] - 2 * c.sum(0), 3
    ),
    "quad2-3d": _Design(
        _moved(2, 1),
        lambda x, c: 2 * (x[:2] ** 2).sum(0) + 2 * x[2] - 0.3 * x[1:].sum(0) * c.sum(0),
        3,
    ),
}
_FURTHER = {
    "curved": _strong(lambda x: 2 * np.sin(x)),
    "kinked": _strong(np.abs),
    "saturating": _strong(lambda x: 3 * np.tanh(x)),
    "skewed": _Design(
        lambda z, c, e: np.exp(0.5 * z + 0.25 * c + 0.15 * e), lambda x, c: 2 * np.log(x[0]) - c[0]
    ),
    "skewed-noise": _Design(
        lambda z, c, e: 2 * z + np.exp(0.6 * c) + 0.3 * e,
        lambda x, c: x[0] + 0.1 * x[0] ** 2 - 2 * c[0],
    ),
    "changing-spread": _Design(
        lambda z, c, e: 2 * z + np.exp(0.3 * z) * (c + 0.5 * e),
        lambda x, c: x[0] - 0.1 * x[0] ** 2 - 2 * c[0],
    ),
    "weak": _Design(_moved(0.25, 1), lambda x, c: x[0] + 0.2 * x[0] ** 2 - 2 * c[0]),
    "five-levels": _Design(
        lambda z, c, e: np.digitize(1.5 * z + c + 0.5 * e, [-2, -0.6, 0.6, 2]) * 1.0,
        lambda x, c: np.sqrt(1 + 2 * x[0]) - c[0],
    ),
    "random-slope": _Design(
        lambda z, c, e: (1.5 + 0.8 * c) * z + e, lambda x, c: x[0] + c[0] * (2 + x[0])
    ),
    "shared-2": _Design(_shared, _several, 2),
    "shared-3": _Design(_shared, _several, 3),
    "shared-5": _Design(_shared, _several, 5),
}
_MEDIATORS = {"mediator1": (1.0, 3.0, 1.0, 0.44), "mediator2": (3.0, 1.0, 0.3, 0.17)}

PAPER = (*_PAPER, *_MEDIATORS)
NAMES = (*PAPER, *_FURTHER, "curved-covariate", "conditional-instrument", "binary-outcome", "yeast")


def _dataset(
    name: str, y: Array, curve: Callable[..., Array], leak: float | None = None, **blocks: Array
) -> Dataset:
    letters = {"treatment": "x", "instrument": "z", "mediator": "m", "covariates": "w"}
    data, width = {"y": y}, len(blocks["treatment"])
    roles: dict[str, Any] = {"outcome": "y"}
    for role, block in blocks.items():
        names = [letters[role] + (str(i + 1) if len(block) > 1 else "") for i in range(len(block))]
        data |= dict(zip(names, block, strict=True))
        roles[role] = names if len(names) > 1 else names[0]
    return Dataset(
        name,
        data,
        roles | ({} if leak is None else {"leak": leak}),
        lambda at: curve(floats(at).reshape(-1, width).T),
    )


def _yeast(size: int, rng: np.random.Generator) -> Dataset:
    fixed = np.random.default_rng(15)
    loadings, effects = fixed.normal(size=(15, 5)), fixed.normal(size=15) / 2
    z, c = 1.0 * (rng.random((5, size)) < 0.5), rng.normal(size=size)
    x = 2 * loadings @ (z - 0.5) + c + rng.normal(size=(15, size))
    return _dataset(
        "yeast",
        effects @ x + 2 * c + rng.normal(size=size),
        lambda x: effects @ x,
        treatment=x,
        instrument=z,
    )


def simulate(name: str, size: int | None = None, *, seed: int = 0) -> Dataset:
    """Draw the design ``name``, one of ``NAMES`` or ``PITFALLS``, with 10,000 rows by default.

    ``"yeast"`` has the shape of the paper's largest case: 15 treatments, 5 binary instruments and
    112 rows. Use a result as ``nb.iv_bounds(study.data, **study.roles)``.
    """
    if name not in (*NAMES, *PITFALLS):
        raise ValueError(f"There is no design {name!r}. {suggest(name, (*NAMES, *PITFALLS))}")
    rng = np.random.default_rng(seed)
    size = (
        (112 if name == "yeast" else 10_000)
        if size is None
        else whole_number("size", size, least=1)
    )
    if name in PITFALLS:
        return PITFALL_DESIGNS[name](name, size, rng)
    if name == "yeast":
        return _yeast(size, rng)
    design = (_PAPER | _FURTHER).get(name)
    z, c, e, u = rng.normal(
        size=(4, design.width if design else 2 if name in _MEDIATORS else 1, size)
    )
    error = rng.normal(size=size)
    if design is not None:
        x = design.first(z, c, e)
        return _dataset(
            name,
            design.second(x, c) + error,
            lambda x: design.second(x, 0 * x),
            treatment=x,
            instrument=z,
        )
    if name in _MEDIATORS:
        by_x, by_c, confounding, leak = _MEDIATORS[name]
        x = u + z
        m = by_x * x + by_c * c - e
        y = 2 * m[0] + m[1] - confounding * m.sum(0) * (c + u).sum(0) + error
        # The mediator shares c with its own coefficient, which shifts the curve.
        return _dataset(
            name,
            y,
            lambda x: by_x * (2 * x[0] + x[1]) - 2 * confounding * by_c,
            leak,
            treatment=x,
            mediator=m,
        )
    if name == "binary-outcome":
        x = 2 * z + c + e
        y = 1.0 * (0.5 * x[0] - c[0] + error > 0)
        return _dataset(name, y, lambda x: ndtr(0.5 * x[0] / np.sqrt(2)), treatment=x, instrument=z)
    z = z + (u + 0.5 * (u**2 - 1) if name == "conditional-instrument" else 0)
    x = 2 * z + u + np.sin(2 * u) + c + e
    y = x[0] + 0.05 * x[0] ** 2 + 2 * u[0] ** 2 + u[0] - 2 * c[0] + error
    return _dataset(
        name, y, lambda x: x[0] + 0.05 * x[0] ** 2 + 2, treatment=x, instrument=z, covariates=u
    )

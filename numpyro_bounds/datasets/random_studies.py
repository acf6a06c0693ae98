"""Random studies, with instruments as weak as real ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from ..core.arrays import Array, floats
from ..core.checks import one_of, whole_number
from .dataset import Dataset

CURVES: dict[str, Callable[[Array], Array]] = {
    "flat": lambda x: 0 * x,
    "line": lambda x: x,
    "parabola": lambda x: 0.5 * x + 0.35 * x**2,
    "hump": lambda x: -0.5 * x**2,
    "saturating": lambda x: 1.5 * np.tanh(x),
    "kinked": lambda x: 1.5 * np.maximum(x, 0),
    "diminishing": lambda x: -2 * np.logaddexp(0, -1.5 * x) / 1.5,
    "wave": lambda x: 1.3 * np.sin(1.5 * x),
}
FAMILIES = {
    "curve": tuple(CURVES),
    "first_stage": ("shift", "skewed", "changing spread", "random slope", "few responders"),
    "effects": ("equal", "varying slope", "varying position"),
    "confounding": ("positive", "negative"),
    "outcome": ("continuous", "binary", "count", "censored"),
    "instrument": ("normal", "uniform", "two-valued"),
}
"""The traits of a random study, and the values that each can take."""

# Most studies have a continuous outcome, and a third have a two-valued instrument.
_ODDS = {"outcome": [0.55, 0.15, 0.15, 0.15], "effects": [0.5, 0.25, 0.25]}
_POPULATION = 200_000
_RESPONDING = 0.3


@dataclass(frozen=True)
class _Law:
    """The structural equations. The treatment has about mean 0 and variance 1."""

    traits: dict[str, Any]
    effect: float
    confounding: float
    selection: float
    bend: float
    noise: float

    def treatment(self, rng: np.random.Generator, size: int) -> tuple[Array, Array, Array]:
        """The instrument, the confounder and the treatment."""
        z, u, v, other = rng.normal(size=(4, size))
        z = {"normal": z, "uniform": 12**0.5 * (ndtr(z) - 0.5), "two-valued": np.sign(z)}[
            self.traits["instrument"]
        ]
        r2, kind = self.traits["r2"], self.traits["first_stage"]
        pushed = r2**0.5 * z
        own = (1 - r2) ** 0.5 * (self.selection * u + (1 - self.selection**2) ** 0.5 * v)
        if kind == "changing spread":
            own = own * np.exp(0.25 * z - 0.25**2)
        elif kind == "random slope":
            pushed = pushed * (1 + 0.5 * u)
        elif kind == "few responders":
            responds = 0.6 * u + 0.8 * other > ndtri(1 - _RESPONDING)
            pushed = pushed * responds / _RESPONDING
        x = pushed + own
        if kind == "skewed":
            return z, u, (np.exp(0.4 * x) - np.exp(0.08)) / 0.451
        spread = {"random slope": 0.25, "few responders": 1 / _RESPONDING - 1}.get(kind, 0.0)
        return z, u, x / np.sqrt(1 + spread * r2)

    def index(self, x: Array, u: Array) -> Array:
        kind, curve = self.traits["effects"], CURVES[self.traits["curve"]]
        value = self.effect * curve(x - 0.5 * self.bend * u * (kind == "varying position"))
        value = value + 0.25 * self.bend * x * u * (kind == "varying slope")
        return value + self.confounding * u

    def mean(self, x: Array, u: Array) -> Array:
        index, kind = self.index(x, u), self.traits["outcome"]
        scaled = index / self.noise
        if kind == "binary":
            return ndtr(scaled)
        if kind == "censored":
            return index * ndtr(scaled) + self.noise * np.exp(-(scaled**2) / 2) / np.sqrt(2 * np.pi)
        # The cap keeps a parabola from giving counts that have no variance.
        return np.exp(np.minimum(0.6 * index, 4.0)) if kind == "count" else index

    def outcome(self, x: Array, u: Array, rng: np.random.Generator) -> Array:
        kind = self.traits["outcome"]
        if kind == "count":
            return floats(rng.poisson(self.mean(x, u)))
        value = self.index(x, u) + self.noise * rng.normal(size=len(x))
        return {"binary": floats(value > 0), "censored": np.maximum(value, 0)}.get(kind, value)

    @property
    def standard(self) -> bool:
        """Whether a model class of ``iv_bounds`` contains this law."""
        traits = self.traits
        if traits["first_stage"] in ("shift", "skewed", "changing spread"):
            return True
        if traits["outcome"] != "continuous":
            return False
        linear = traits["effects"] == "varying slope" and traits["first_stage"] == "random slope"
        return linear or traits["effects"] == "equal"


def random_study(seed: int, size: int = 1000, **traits: str) -> Dataset:
    """Draw a study's equations at random from ``FAMILIES``, and then ``size`` rows from them.

    The first stage's R² is between 0.05 and 0.5. A trait given as a keyword is held fixed, as in
    ``instrument="two-valued"``. The result's ``traits`` also has ``r2``, and ``standard``: whether
    one of the model classes holds. A seed has the same equations at every size.
    """
    rng = np.random.default_rng([whole_number("seed", seed, least=0), 2023])
    size = whole_number("size", size, least=1)
    drawn: dict[str, Any] = {
        name: values[rng.choice(len(values), p=_ODDS.get(name))]
        for name, values in FAMILIES.items()
    }
    for name, value in traits.items():
        one_of("trait", name, tuple(FAMILIES))
        one_of(name, value, FAMILIES[name])
    drawn |= {**traits, "r2": rng.uniform(0.05, 0.5)}
    law = _Law(
        drawn,
        effect=rng.uniform(0.3, 1.0) * rng.choice([-1, 1]),
        confounding=rng.uniform(0.3, 1.0) * (1 if drawn["confounding"] == "positive" else -1),
        selection=rng.uniform(0.4, 0.9),
        bend=rng.uniform(0.5, 1.5) * rng.choice([-1, 1]),
        noise=rng.uniform(0.4, 1.0),
    )
    _, u, x = law.treatment(rng, _POPULATION)
    slope = np.mean(law.mean(x + 1e-3, u) - law.mean(x - 1e-3, u)) / 2e-3
    confounders = ndtri((np.arange(4000) + 0.5) / 4000)
    z, u, x = law.treatment(np.random.default_rng([seed, size]), size)
    return Dataset(
        f"random study {seed}",
        {"y": law.outcome(x, u, rng), "x": x, "z": z},
        {"outcome": "y", "treatment": "x", "instrument": "z"},
        lambda at: law.mean(floats(at).reshape(-1, 1), confounders).mean(axis=1),
        float(slope),
        drawn | {"standard": law.standard},
    )

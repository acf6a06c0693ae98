"""The parts of a traced model: observed sites, latents, and the points at which it is rerun."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtr, ndtri

from ..core.arrays import Array, as_matrix, floats
from ..distributions.flow import Flow
from ..distributions.flow_distribution import FlowDistribution
from ..distributions.margin import Margin

# A noise is cut off at about this probability, beyond which a float cannot tell it from one.
TINY = 1e-15


def unwrapped(fn: Any) -> Any:
    """The distribution under a plate's expansion."""
    while isinstance(fn, dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def _steps(fn: Any, count: int) -> tuple[Array, Array]:
    """A discrete distribution's values, and each of ``count`` rows' cdf before and after each."""
    values = fn.expand((count,)).enumerate_support()
    cumulative = np.cumsum(np.exp(floats(fn.log_prob(values))), axis=0)
    return np.asarray(values[:, 0]), np.vstack([np.zeros(count), cumulative])


def noise_interval(name: str, fn: Any, value: Array) -> tuple[Array, Array]:
    """The ends of the normal noises behind a site's values, shaped (rows, columns)."""
    if isinstance(fn, FlowDistribution):
        return fn.transform.intervals(value, floats(fn.given))
    fn = fn.base_dist if isinstance(fn, dist.Independent) else fn
    try:
        if fn.support.is_discrete:
            values, cdf = _steps(fn, len(value))
            place, rows = np.searchsorted(values, value), np.arange(len(value))
            ends = [cdf[place, rows], cdf[place + 1, rows]]
        else:
            ends = [floats(fn.cdf(value))] * 2
    except NotImplementedError:
        raise ValueError(
            f"Site {name!r} has a {type(fn).__name__} distribution, which cannot be inverted to "
            "find each row's noise. Give it a flow from `fit_flow`."
        ) from None
    low, high = (as_matrix(ndtri(np.clip(end, TINY, 1 - TINY))) for end in ends)
    return low, high


def from_noise(fn: Any, noise: Array, event: tuple[int, ...]) -> Array:
    """The inverse of :func:`noise_interval`."""
    if isinstance(fn, FlowDistribution):
        return fn.transform.from_ranks(noise, floats(fn.given))
    fn = fn.base_dist if isinstance(fn, dist.Independent) else fn
    if fn.support.is_discrete:
        values, cdf = _steps(fn, len(noise))
        return floats(values[(cdf[1:-1] < ndtr(noise[:, 0])).sum(axis=0)])
    return floats(fn.icdf(ndtr(noise).reshape(-1, *event)))


@dataclass(frozen=True, eq=False)
class Site:
    """An observed site with a value for each row.

    Its role is ``"instrument"``, ``"covariate"``, ``"root"`` (it has no parents, and is its own
    noise) or ``"flow"`` (it is a function of its ``parents`` and a noise). An ``automatic`` flow is
    an ``AutoFlow``; once it is ``fitted``, it is given its parents side by side. A ``derived`` site
    is not the model's own, but was made for such a flow.
    """

    role: str
    value: Array
    parents: tuple[str, ...] = ()
    margins: tuple[Margin, ...] = ()
    discrete: bool = False
    automatic: bool = False
    fitted: Flow | None = None
    derived: bool = False

    @property
    def event(self) -> tuple[int, ...]:
        return self.value.shape[1:]

    @property
    def width(self) -> int:
        return int(np.prod(self.event))

    @property
    def tied(self) -> bool:
        """Whether some of its noises are known only up to an interval."""
        return self.discrete or any(margin.ties is not None for margin in self.margins)


@dataclass(frozen=True, eq=False)
class Latent:
    """A latent site or a parameter, with its ``value`` for one unit.

    ``noises`` names the sites that a unit's own latent may depend on, and is ``None`` for one that
    all units share. ``in_rows`` says that it was declared in the rows' plate. ``moves`` names the
    observed sites whose distributions it changes.
    """

    value: Any
    support: Any
    noises: tuple[str, ...] | None
    in_rows: bool = False
    prior: Any = None
    moves: frozenset[str] = frozenset()

    @classmethod
    def of_param(cls, msg: dict[str, Any], noises: tuple[str, ...] | None = None) -> "Latent":
        support = msg["kwargs"].get("constraint", dist.constraints.real)
        return cls(jax.tree.map(floats, msg["value"]), support, noises)

    def for_rows(self, count: int, value: Any = None) -> Any:
        """The value that the site returns in a run on ``count`` rows."""
        value = self.value if value is None else value
        return value * np.ones((count, *[1] * np.ndim(value))) if self.in_rows else value


@dataclass(frozen=True)
class Points:
    """Where to run the model: at ``rows`` of the data, except for the sites named.

    A site in ``values`` is set. One in ``noises`` follows its parents at that noise.
    """

    rows: Array
    values: dict[str, Array] = field(default_factory=dict)
    noises: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: slice | Array) -> "Points":
        return cls(np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def index(self) -> slice | Array:
        """The rows as a slice if they are a run, which reads an array without copying it."""
        first, count = int(self.rows[0]), len(self.rows)
        run = self.rows[-1] == first + count - 1 and (np.diff(self.rows) == 1).all()
        return slice(first, first + count) if run else self.rows

    def take(self, index: slice | Array) -> "Points":
        return Points(*jax.tree.map(lambda v: v[index], (self.rows, self.values, self.noises)))

    def under(self, settings: Mapping[str, Array], each: bool = False) -> "Points":
        """Every point under each of the settings, with the points varying fastest.

        With ``each``, the settings have a second axis over the points.
        """
        count = len(next(iter(settings.values())))
        tiled = self.take(np.tile(np.arange(len(self)), count))
        values = {
            name: v.reshape(-1, *v.shape[2:]) if each else np.repeat(v, len(self), axis=0)
            for name, v in settings.items()
        }
        return replace(tiled, values={**tiled.values, **values})

"""Guides for any outcome: from a unit's own parameters and its node to draws of its latents."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ...core.arrays import Array, side_by_side
from ...core.checks import listed
from ...model.evidence import Evidence
from ...model.graph import Graph
from ...model.handlers import Message, rerun
from ...model.inputs import Inputs
from ...model.sites import Latent, unwrapped
from ...model.units import Packing

# A unit with more latent numbers than this, such as a network's weights, gets means that are
# linear in the noise and no spread: they are flexible enough already.
MOST_SPREAD = 8
# A spread starts out negligible, and then at this share of what would move the mean by one error.
FIRST_LOG_SCALE, FIRST_SPREAD = np.log(1e-4), 0.1


def quadrature(size: int) -> tuple[Array, Array]:
    """Points and weights that have a standard normal's first three moments, or five if they can."""
    if size <= 3:
        points = np.sqrt(3) * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
        return points, np.append(1 - size / 3, np.full(2 * size, 1 / 6))
    half = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0] * np.sqrt(size)
    return np.vstack([half, -half]), np.full(2 * size, 0.5 / size)


class Guide(ABC):
    """A unit has a vector of its own, which is linear in the guide's parameters.

    Parameter c adds itself, times column c of :meth:`features`, to the entry ``slots[c]``.
    ``spread`` marks the parameters that belong to Σ.
    """

    start: Array
    slots: Array
    spread: Array
    points: Array
    weights: Array

    def features(self, inputs: Inputs) -> Array:
        return np.ones((len(inputs.low), len(self.slots)))

    def seen(self, inputs: Inputs) -> dict[str, Array]:
        """What :meth:`draw` needs of each unit's node."""
        return {}

    def scaled(self, v: Array, units: Array) -> Array:
        """The parameters with the spreads reset, given what change in each entry is one error."""
        return v

    @abstractmethod
    def draw(self, own: Array, seen: dict[str, Array], normal: Array, key: Array) -> dict[str, Any]:
        """One unit's latents, at a standard normal point."""

    @abstractmethod
    def named(self, parameters: Array) -> dict[str, Any]:
        """The parameters by name. They may have leading axes."""


@dataclass(eq=False)
class NormalGuide(Guide):
    """On their unconstrained scales the latents are independent normals, given the node.

    Each one's mean is a polynomial in its own noises. The one numbered ``level`` also moves with
    the covariates that the outcome does not use itself.
    """

    evidence: Evidence
    curved: bool
    level: int | None = None

    def __post_init__(self) -> None:
        graph = self.evidence.graph
        self.packing = Packing({name: k for name, k in graph.own.items() if k.moves})
        size = len(self.packing)
        self.spreads = size if size <= MOST_SPREAD else 0
        self.degree = 2 if self.curved and self.spreads else 1
        self.points, self.weights = (
            quadrature(size) if self.spreads else (np.zeros((1, size)), np.ones(1))
        )
        width = sum(graph.sites[name].width for name in graph.confounded)
        columns: list[int] = []
        slots: list[int] = []
        for slot, owner in enumerate(self.packing.owners):
            noises = [c for name in graph.own[owner].noises or () for c in graph.columns(name)]
            own = [0, *(1 + power * width + c for power in range(self.degree) for c in noises)]
            if slot == self.level:
                own += range(
                    1 + self.degree * width, 1 + self.degree * width + self._controls(slice(1)).size
                )
            columns, slots = columns + own, slots + [slot] * len(own)
        self.columns = np.array(columns + [0] * self.spreads)
        self.slots = np.array(slots + [size + k for k in range(self.spreads)])
        self.spread = self.slots >= size
        first = np.append(self.packing.start(), np.full(self.spreads, FIRST_LOG_SCALE))
        self.start = first[self.slots] * (self.columns == 0)

    def _controls(self, rows: slice | Array) -> Array:
        graph = self.evidence.graph
        unused = [name for name in graph.named("covariate") if name not in graph.parents]
        if len(unused) == len(graph.named("covariate")):
            return self.evidence.adjustment.columns(rows)
        owners = [name for name in graph.named("covariate") for _ in range(graph.sites[name].width)]
        return graph.covariates(rows)[:, np.isin(owners, unused)]

    def features(self, inputs: Inputs) -> Array:
        powers = [
            w @ (points**k - k + 1) / k**0.5
            for k in range(1, self.degree + 1)
            for points, w in inputs.quadrature
        ]
        controls = [] if self.level is None else [self._controls(inputs.rows)]
        return side_by_side([np.ones(len(inputs.low)), *powers, *controls], len(inputs.low))[
            :, self.columns
        ]

    def scaled(self, v: Array, units: Array) -> Array:
        v = v.copy()
        v[np.flatnonzero(self.spread)] = np.log(FIRST_SPREAD * np.minimum(units[: self.spreads], 3))
        return v

    def draw(self, own: Array, seen: dict[str, Array], normal: Array, key: Array) -> dict[str, Any]:
        mean, log_scale = jnp.split(own, [len(self.packing)])
        return self.packing.unpack(mean + jnp.exp(log_scale) * normal if self.spreads else mean)

    def named(self, parameters: Array) -> dict[str, Any]:
        return {"mean": parameters[..., ~self.spread], "log_scale": parameters[..., self.spread]}


class UserGuide(Guide):
    """``guide(inputs)``, which may be written for one node or for a batch of them."""

    def __init__(self, guide: Callable[..., Any], graph: Graph, example: Inputs) -> None:
        self._guide, self._graph, self._own = guide, graph, Packing(graph.own)
        self.name = getattr(guide, "__name__", guide)
        nodes, failure = self.seen(example), None
        for self._batched in (True, False):
            seen = nodes if self._batched else {name: v[0] for name, v in nodes.items()}
            try:
                messages = rerun(partial(guide, seen), self._first_value)
                for name, latent in graph.own.items():
                    shape = (len(example.low),) * self._batched + np.shape(latent.value)
                    np.broadcast_to(0, shape) + np.zeros(np.shape(messages[name]["value"]))
                break
            except (TypeError, ValueError, IndexError, KeyError) as error:
                failure = failure or error
        else:
            raise ValueError(
                f"The guide must take one argument, a dict of {listed(nodes)}, and give "
                f"{listed(graph.own)} for each node. It failed with: {failure!r}"
            )
        params = {name: msg for name, msg in messages.items() if msg["type"] == "param"}
        self._params = Packing({name: Latent.of_param(msg) for name, msg in params.items()})
        if not len(self._params):
            raise ValueError("The guide has no `numpyro.param`, so there is nothing to optimise.")
        self.start, self.slots = self._params.start(), np.arange(len(self._params))
        self.points, self.weights = quadrature(len(self._own))
        self._check(nodes)

    @staticmethod
    def _first_value(msg: Message) -> Array:
        return msg["value"] if msg["type"] == "param" else jnp.zeros(msg["fn"].shape())

    def _check(self, nodes: dict[str, Array]) -> None:
        """Find the parameters that leave θ's mean alone, and see that it can follow every noise."""

        def mean(own: Array, seen: dict[str, Array]) -> Array:
            key, sides = jax.random.key(0), (self.points[-1], -self.points[-1])
            draws = [self.draw(own, seen, normal, key) for normal in sides]
            return sum(
                jnp.ravel(v) @ np.cos(np.arange(np.size(v))) for d in draws for v in d.values()
            )

        away = self.start + 0.3 * np.cos(np.arange(len(self.start)) + 1.0)
        with jax.enable_x64(True):
            slopes = jax.jit(jax.vmap(jax.grad(mean, (0, 1), allow_int=True), (None, 0)))(
                away, nodes
            )
        self.spread = np.abs(slopes[0]).max(axis=0) < 1e-12
        for name in self._graph.confounded:
            if not np.any(slopes[1][name]):
                raise ValueError(
                    f"The guide ignores the noise of {name!r}, as a mean-field guide does, so it "
                    f"cannot express confounding. Let θ's mean depend on `inputs[{name!r}]`."
                )

    def seen(self, inputs: Inputs) -> dict[str, Array]:
        graph, seen = self._graph, {}
        for name in [*graph.confounded, *graph.named("covariate")]:
            site = graph.sites[name]
            values = site.value[inputs.rows]
            if site.role == "flow":
                rules = [inputs.quadrature[column] for column in graph.columns(name)]
                values = np.column_stack([weights @ points for points, weights in rules])
            seen[name] = values.reshape(-1, *site.event)
        return seen

    @cached_property
    def _places(self) -> dict[str, Array]:
        return {name: np.flatnonzero(self._own.owners == name) for name in self._graph.own}

    def draw(self, own: Array, seen: dict[str, Array], normal: Array, key: Array) -> dict[str, Any]:
        params = self._params.unpack(own)

        def decide(msg: Message) -> Array:
            if msg["type"] == "param":
                return params[msg["name"]]
            fn, places = unwrapped(msg["fn"]), self._places.get(msg["name"])
            fn = unwrapped(fn.base_dist) if isinstance(fn, dist.Independent) else fn
            if places is not None and isinstance(fn, dist.Normal):
                return fn.loc + fn.scale * normal[places].reshape(
                    np.shape(self._graph.own[msg["name"]].value)
                )
            if places is not None and isinstance(fn, dist.MultivariateNormal):
                return fn.loc + fn.scale_tril @ normal[places]
            return fn.sample(jax.random.fold_in(key, len(msg["name"])))

        seen = {name: value[None] for name, value in seen.items()} if self._batched else seen
        messages = rerun(partial(self._guide, seen), decide)
        shapes = {name: np.shape(latent.value) for name, latent in self._graph.own.items()}
        return {
            n: jnp.broadcast_to(messages[n]["value"], (1, *shape))[0] for n, shape in shapes.items()
        }

    def named(self, parameters: Array) -> dict[str, Any]:
        return self._params.values(parameters)

"""The outcome's moments at any points and parameters, averaged over the guide's draws."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array, side_by_side
from ...model.graph import Graph
from ...model.inputs import Inputs
from ...model.kernel import Kernel
from ...model.probing import uncensored
from ...model.sites import Points, unwrapped
from ...model.units import Packing, Unit, as_units, run_unit
from .guides import Guide

MEAN, VARIANCE, OWN_VARIANCE = 0, 1, 2
LOG_DENSITY = 1
"""The places of the outputs: the moments, or for an outcome that lacks them, the mean and this."""


@dataclass(frozen=True)
class View:
    """Some points as the kernel reads them.

    A point's own vector is ``base`` plus each parameter times its ``features``, in its ``slots``.
    """

    unit: Unit
    seen: dict[str, Array]
    features: Array
    slots: Array
    base: Array

    def __len__(self) -> int:
        return len(self.features)

    def take(self, index: Array) -> "View":
        unit, seen, features, base = jax.tree.map(
            lambda leaf: leaf[index], (self.unit, self.seen, self.features, self.base)
        )
        return View(unit, seen, features, self.slots, base)

    def own(self, v: Array) -> Array:
        """Each point's vector, for parameters that are the same for all or have a row for each."""
        return self.base + (self.features * v) @ np.eye(self.base.shape[1])[self.slots]


class Values(NamedTuple):
    """The outputs at each point, (points, k), and their slopes in the point's own vector."""

    outputs: Array
    slopes: Array
    view: View

    def jacobian(self, output: int = MEAN) -> Array:
        """An output's slopes in the parameters."""
        return self.view.features * self.slopes[:, output, self.view.slots]


class Outcome:
    """The parameters are the guide's, and then the shared latents that move the outcome.

    The outputs are for the outcome over its standard deviation. ``by_likelihood`` says that it is
    censored or has no variance, so that it is fitted by its density.
    """

    def __init__(self, graph: Graph, guide: Guide, example: Inputs) -> None:
        self.graph, self.guide = graph, guide
        self.shared = Packing(graph.shared([graph.outcome]))
        self.scale = graph.outcome_scale[1]
        self._own = guide.slots.max() + 1
        fn = graph.outcome_at(Points(example.rows))
        with jax.enable_x64(True):
            if not self._has(uncensored(fn), "mean"):
                raise ValueError(
                    f"The outcome's {type(uncensored(fn)).__name__} distribution has no `mean`, "
                    "which is what is bounded. Define that property."
                )
            self.by_likelihood = uncensored(fn) is not fn or not self._has(fn, "variance")
        view = self.view(Points(example.rows), example)
        self._kernel = Kernel(self._outputs, view.base.shape[1], (view.unit, view.seen))

    @staticmethod
    def _has(fn: Any, moment: str) -> bool:
        try:
            return getattr(fn, moment) is not None
        except NotImplementedError:
            return False

    @property
    def start(self) -> Array:
        return np.append(self.guide.start, self.shared.start())

    @property
    def spread(self) -> Array:
        return np.append(self.guide.spread, np.zeros(len(self.shared), bool))

    def _distribution(self, own: Array, row: tuple[Unit, Any], normal: Array, key: Array) -> Any:
        latents = self.guide.draw(own[: self._own], row[1], normal, key) | self.shared.unpack(
            own[self._own :]
        )
        return unwrapped(run_unit(self.graph, row[0], latents)[self.graph.outcome]["fn"])

    def _outputs(self, own: Array, row: tuple[Unit, Any]) -> Array:
        def at_draw(normal: Array, number: Array) -> tuple[Array, Array]:
            fn = self._distribution(own, row, normal, jax.random.key(number))
            second = (
                fn.log_prob(row[0].values[self.graph.outcome])
                if self.by_likelihood
                else fn.variance
            )
            return jnp.reshape(uncensored(fn).mean, ()), jnp.reshape(second, ())

        weights = self.guide.weights
        means, seconds = jax.vmap(at_draw)(self.guide.points, np.arange(len(weights)))
        mean, second = weights @ means, weights @ seconds
        if self.by_likelihood:
            return jnp.stack([mean, second])
        return jnp.stack([mean, second + weights @ (means - mean) ** 2, second])

    def view(self, points: Points, inputs: Inputs) -> View:
        """The model at ``points``, for units whose nodes are ``inputs``, repeated in turn."""
        guide, repeats = self.guide, len(points) // len(inputs.low)
        features = side_by_side(
            [guide.features(inputs), np.ones((len(inputs.low), len(self.shared)))], len(inputs.low)
        )
        seen, features = jax.tree.map(
            lambda v: np.concatenate([v] * repeats), (guide.seen(inputs), features)
        )
        slots = np.append(guide.slots, self._own + np.arange(len(self.shared)))
        base = np.zeros((len(points), self._own + len(self.shared)))
        return View(self.units(points), seen, features, slots, base)

    def units(self, points: Points) -> Unit:
        return as_units(self.graph, points)

    def __call__(self, v: Array, view: View) -> Values:
        outputs, slopes = self._kernel(view.own(v), (view.unit, view.seen))
        units = self.scale ** -np.array([1.0, 0.0] if self.by_likelihood else [1.0, 2.0, 2.0])
        return Values(outputs * units, slopes * units[:, None], view)

    def with_outcomes(self, view: View, y: Array) -> View:
        return replace(
            view, unit=view.unit._replace(values=view.unit.values | {self.graph.outcome: y})
        )

    def sample(self, v: Array, view: View, draws: int, rng: np.random.Generator) -> Array:
        """Outcomes shaped (draws, points), each from a fresh draw of the unit's latents."""

        def one(own: Array, row: tuple[Unit, Any], key: Array) -> Array:
            first, second, third = jax.random.split(key, 3)
            normal = jax.random.normal(first, self.guide.points.shape[1:])
            return jnp.reshape(self._distribution(own, row, normal, second).sample(third), ())

        with jax.enable_x64(True):
            keys = jax.random.split(jax.random.key(rng.integers(1 << 31)), (draws, len(view)))
            every = jax.jit(jax.vmap(jax.vmap(one), (None, None, 0)))
            return np.asarray(every(view.own(v), (view.unit, view.seen), keys), float)

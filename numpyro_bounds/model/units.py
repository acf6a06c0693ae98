"""Running a model on one unit, so that every latent has the shape that the user declared."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from ..core.arrays import Array, floats
from .graph import Graph
from .handlers import Message, rerun
from .sites import Latent, Points


@dataclass(frozen=True, eq=False)
class Packing:
    """Some latents as one vector, on scales where any real numbers are within their supports."""

    latents: dict[str, Latent]

    def _free(self, name: str, value: Any) -> list[Array]:
        with jax.enable_x64(True):
            inverse = biject_to(self.latents[name].support).inv
            return [floats(inverse(floats(leaf))) for leaf in jax.tree.leaves(value)]

    @cached_property
    def _shapes(self) -> dict[str, list[tuple[int, ...]]]:
        return {n: [v.shape for v in self._free(n, k.value)] for n, k in self.latents.items()}

    @cached_property
    def owners(self) -> Array:
        """The name of the latent that each entry of the vector belongs to."""
        sizes = [sum(int(np.prod(shape)) for shape in own) for own in self._shapes.values()]
        return np.repeat(np.array(list(self.latents), object), sizes)

    def __len__(self) -> int:
        return len(self.owners)

    def pack(self, values: Mapping[str, Any], batch: tuple[int, ...] = ()) -> Array:
        parts = [v.reshape(*batch, -1) for n in self.latents for v in self._free(n, values[n])]
        return np.concatenate([np.empty((*batch, 0)), *parts], axis=-1)

    def unpack(self, vector: Array) -> dict[str, Any]:
        values, start = {}, 0
        for name, latent in self.latents.items():
            leaves = []
            for shape in self._shapes[name]:
                piece = vector[..., start : (start := start + int(np.prod(shape)))]
                leaves.append(
                    biject_to(latent.support)(piece.reshape((*vector.shape[:-1], *shape)))
                )
            values[name] = jax.tree.unflatten(jax.tree.structure(latent.value), leaves)
        return values

    def values(self, vector: Array) -> dict[str, Any]:
        """:meth:`unpack`, as NumPy arrays."""
        with jax.enable_x64(True):
            return jax.tree.map(floats, self.unpack(vector))

    def start(self) -> Array:
        """Where a fit begins: a parameter's first value, or a latent's prior mean if finite."""
        values = {}
        for name, latent in self.latents.items():
            try:
                with jax.enable_x64(True):
                    mean = floats(latent.prior.mean)
            except (AttributeError, NotImplementedError):
                mean = np.nan
            mean = mean[0] if latent.in_rows and np.ndim(mean) else mean
            values[name] = mean if np.isfinite(mean).all() else latent.value
        return self.pack(values)


class Unit(NamedTuple):
    """All that the model reads of a unit: its sites, its row, and arguments that are cut down."""

    values: dict[str, Array]
    row: Array
    arguments: dict[int, Array]


def as_units(graph: Graph, points: Points) -> Unit:
    """The points, with one entry of every array for each."""
    values = {
        name: v for name, v in graph.settle(points).values.items() if not graph.sites[name].derived
    }
    values |= {name: other[points.rows] for name, other in graph.others.items()}
    origin = graph.origin[points.rows]
    return Unit(values, origin, graph.model.by_row(origin))


def _constant(value: Array) -> Array:
    """A traced copy. A bare number would become part of the program, and cause a compilation."""
    return jnp.asarray(np.asarray(value)[None])[0]


def run_unit(graph: Graph, unit: Unit, latents: Mapping[str, Any]) -> dict[str, Message]:
    """The model's messages on a plate of one row."""

    def decide(msg: Message) -> Array:
        name = msg["name"]
        if name in graph.latents:
            latent = graph.latents[name]
            value = latents[name] if name in latents else jax.tree.map(_constant, latent.value)
            return latent.for_rows(1, value)
        return unit.values[name][None] if name in unit.values else msg["value"]

    def plate(size: int) -> Array:
        return jnp.reshape(unit.row, 1) if size == graph.size else None

    arguments = {place: value[None] for place, value in unit.arguments.items()}
    return rerun(partial(graph.model, arguments), decide, plate, graph.outcome)

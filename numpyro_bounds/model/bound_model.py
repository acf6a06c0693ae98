"""A model with its arguments, out of reach of later changes to either."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..core.arrays import Array


def _copied(leaf: Any) -> Any:
    """A private NumPy copy of an array.

    JAX remembers at which precision it has seen an array, so one that NUTS was given cannot be
    used again in double precision.
    """
    if isinstance(leaf, np.ndarray) and not leaf.flags.writeable:
        return leaf.view()
    return np.array(leaf) if isinstance(leaf, np.ndarray | jax.Array) else leaf


@dataclass(frozen=True, eq=False)
class BoundModel:
    """With ``size``, every argument that has that many rows is cut down to the rows asked for."""

    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    size: int | None = None

    @classmethod
    def of(
        cls, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "BoundModel":
        import cloudpickle  # copies a notebook's function with the globals that it uses

        # If it cannot be copied, `Answer.check_unchanged` still guards the follow-up questions.
        with suppress(TypeError, AttributeError, pickle.PicklingError):
            function = pickle.loads(cloudpickle.dumps(function))
        return cls(function, jax.tree.map(_copied, (tuple(args), dict(kwargs))))

    def by_row(self, rows: Array) -> dict[int, Array]:
        """Some rows of the arguments that are cut down, by their place among all the leaves."""
        leaves = enumerate(jax.tree.leaves(self.arguments) if self.size else ())
        return {i: np.asarray(v)[rows] for i, v in leaves if np.shape(v)[:1] == (self.size,)}

    def __call__(self, by_row: Mapping[int, Array] | None = None) -> None:
        args, kwargs = self.arguments
        if by_row:
            leaves, structure = jax.tree.flatten(self.arguments)
            args, kwargs = jax.tree.unflatten(
                structure, [by_row.get(i, v) for i, v in enumerate(leaves)]
            )
        self.function(*args, **kwargs)

"""A function of one unit, compiled for all of them, and compiled only once for its structure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from ..core.arrays import Array

# Rows go through in blocks of one size, so that their number never causes a compilation.
BLOCK_ROWS, BLOCK_CELLS = 1024, 1 << 19


@dataclass(frozen=True)
class _Program:
    """A traced function without its constants. Two are equal if they read the same."""

    text: str
    jaxpr: Any = field(compare=False)


@lru_cache(maxsize=32)
def _compiled(program: _Program) -> Callable[..., tuple[Array, Array]]:
    def unit(constants: list[Array], v: Array, row: list[Array]) -> tuple[Array, Array]:
        def outputs(v: Array) -> tuple[Array, Array]:
            (found,) = jaxpr_as_fun(ClosedJaxpr(program.jaxpr, constants))(v, *row)
            return found, found

        return jax.jacrev(outputs, has_aux=True)(v)[::-1]

    return jax.jit(jax.vmap(unit, (None, 0, 0)))


class Kernel:
    """``function(v, row)`` gives a vector of outputs, from a vector v and a pytree of one row.

    Tracing it copies everything that it reads, so later changes to the model cannot reach it.
    """

    def __init__(self, function: Callable[[Array, Any], Array], size: int, rows: Any) -> None:
        example = jax.tree.map(lambda leaf: np.asarray(leaf)[0], rows)
        # Inlining the calls to jitted functions brings their constants into the open.
        try:
            with jax.enable_x64(True), jax.disable_jit():
                traced = jax.make_jaxpr(function)(np.zeros(size), example)
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                "The model uses NumPy, or an `if`, on the value of a site. The bounds rerun it at "
                "other values under `vmap`, so use `jax.numpy` there, also for an array that a "
                "site's value indexes."
            ) from error
        inputs = (v for equation in traced.jaxpr.eqns for v in equation.invars)
        literals = [np.asarray(v.val).tobytes() for v in inputs if isinstance(v, Literal)]
        self._program = _Program(f"{traced.jaxpr}{literals}", traced.jaxpr)
        self._constants = [np.array(constant) for constant in traced.consts]
        self._block = int(min(BLOCK_ROWS, max(BLOCK_CELLS // max(size, 1), 64)))

    def __call__(self, v: Array, rows: Any) -> tuple[Array, Array]:
        """The outputs, (rows, k), and their slopes, (rows, k, size). v may differ by row."""
        leaves = jax.tree.leaves(rows)
        compiled = _compiled(self._program)
        parts = []
        count = len(leaves[0])
        v = np.broadcast_to(v, (count, np.shape(v)[-1]))
        with jax.enable_x64(True):
            for start in range(0, count, self._block):
                index = np.minimum(np.arange(start, start + self._block), count - 1)
                parts.append(compiled(self._constants, v[index], [leaf[index] for leaf in leaves]))
            values, slopes = (np.concatenate(part)[:count] for part in zip(*parts, strict=True))
        return values, slopes

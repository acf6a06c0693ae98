"""Least squares on any number of sets of dummies, without making the dummies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from ..core.arrays import Array
from ..core.sample import group_totals

# The within variation must stay right where the effects explain all but 1e-8 of a column.
TOLERANCE = 1e-11
MOST_ITERATIONS = 10_000
# The reduced equations are formed if that takes no more than this many products for each row.
MOST_FILL = 30


@dataclass(frozen=True, eq=False)
class FixedEffects:
    """``codes`` has each row's level in each set, with the largest set first.

    That set is eliminated exactly, by its groups' means. The others are left to conjugate
    gradients.
    """

    codes: tuple[Array, ...]
    weights: Array

    @classmethod
    def of(cls, codes: list[Array], weights: Array) -> "FixedEffects":
        return cls(tuple(sorted(codes, key=lambda own: -own.max())), weights)

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0] + [int(codes.max()) + 1 for codes in self.codes])

    @cached_property
    def _mass(self) -> Array:
        return np.concatenate([np.bincount(codes, self.weights) for codes in self.codes])

    def totals(self, rows: slice, columns: Array) -> Array:
        """Each level's weighted sum of some rows' columns, with the sets stacked."""
        pairs = zip(self.codes, np.diff(self._starts), strict=True)
        columns = np.ascontiguousarray(columns)
        return np.vstack([group_totals(c[rows], self.weights[rows], columns, n) for c, n in pairs])

    def fitted(self, effects: Array, rows: slice | Array) -> Array:
        """The sum of each row's effects."""
        pairs = zip(self.codes, self._starts, strict=False)
        return sum(np.take(effects, codes[rows] + start, axis=0) for codes, start in pairs)

    def leverage(self, rows: Array) -> Array:
        """Nearly each row's leverage: its share of its groups' weights."""
        return self.weights[rows] * (self.fitted(1 / self._mass, rows) - len(self.codes) + 1)

    @cached_property
    def _reduced(self) -> tuple[Any, Any]:
        """The weight that the first set's levels share with the rest, and the rest's equations."""
        from scipy.sparse.linalg import aslinearoperator  # 0.1 s that the import is spared

        size, first = len(self.weights), self._starts[1]
        dummies = scipy.sparse.hstack(
            [scipy.sparse.csr_array((np.ones(size), c, np.arange(size + 1))) for c in self.codes],
            "csc",
        )
        products = (dummies.T @ (dummies[:, first:] * self.weights[:, None])).tocsr()
        shared, own = products[:first], products[first:]
        scaled = (shared / self._mass[:first, None]).tocsr()
        if (np.diff(shared.indptr).astype(float) ** 2).sum() <= MOST_FILL * size:
            return shared, own - shared.T @ scaled
        return shared, aslinearoperator(own) - aslinearoperator(shared.T) @ aslinearoperator(scaled)

    def solve(self, totals: Array) -> Array:
        """The effects that fit columns with these :meth:`totals`."""
        first = self._starts[1]
        means = totals[:first] / self._mass[:first, None]
        if len(self.codes) == 1:
            return means
        from scipy.sparse.linalg import LinearOperator, cg

        shared, equations = self._reduced
        # On this scale the equations have a diagonal near one, and the columns a variance near one.
        root, shape = np.sqrt(self._mass[first:, None]), totals[first:].shape

        def product(flat: Array) -> Array:
            return (equations @ (flat.reshape(shape) / root) / root).ravel()

        right = ((totals[first:] - shared.T @ means) / root).ravel()
        operator = LinearOperator((len(right),) * 2, product, dtype=float)
        solved, failed = cg(operator, right, rtol=0, atol=TOLERANCE, maxiter=MOST_ITERATIONS)
        if failed:
            raise ValueError(
                "The fixed effects in `absorb` are so weakly linked that they cannot be told "
                "apart. Absorb fewer sets, or coarser ones."
            )
        others = solved.reshape(shape) / root
        return np.vstack([means - shared @ others / self._mass[:first, None], others])

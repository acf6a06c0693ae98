"""The program that both solvers read."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse

from ..core.arrays import NULL_EIGENVALUE, Array

SIDES = np.array([-1.0, 1.0])


@dataclass(frozen=True)
class Limit:
    """``matrix @ v`` is at most ``bound``, equal to it, or within ``radius`` of it.

    ``source`` is the assumption that it expresses, or ``None`` if it is part of the model. The
    solution has the duals of every limit that has a ``name``.
    """

    kind: Literal["below", "equal", "ball"]
    matrix: Any
    bound: Array
    radius: float = 0.0
    source: object = None
    name: str | None = None

    def excess(self, v: Array) -> Array:
        """How far v, shaped (d,) or (points, d), is outside the limit."""
        gap = (self.matrix @ v.T).T - self.bound
        if self.kind == "ball":
            return np.linalg.norm(gap, axis=-1) - self.radius
        return (gap if self.kind == "below" else np.abs(gap)).max(axis=-1, initial=-np.inf)


def row_norms(matrix: Any) -> Array:
    return np.sqrt(np.asarray((matrix * matrix).sum(axis=1))).ravel()


def scale_rows(matrix: Any, factors: Array) -> Any:
    scaled = matrix * factors[:, None]
    return scaled.tocsr() if scipy.sparse.issparse(scaled) else scaled


def block_diagonal(blocks: Array) -> Any:
    """A sparse matrix from blocks shaped (count, rows, columns)."""
    count, rows, columns = blocks.shape
    if not rows:
        return scipy.sparse.csr_array((0, count * columns))
    layout = (np.ascontiguousarray(blocks), np.arange(count), np.arange(count + 1))
    matrix = scipy.sparse.bsr_array(layout, shape=(count * rows, count * columns)).tocsr()
    matrix.eliminate_zeros()
    return matrix


def block_grams(matrix: Any, count: int) -> Array:
    """The diagonal blocks of matrix' matrix."""
    if count == 1 and not scipy.sparse.issparse(matrix):
        return (matrix.T @ matrix)[None]
    size = matrix.shape[1] // count
    product = scipy.sparse.coo_array(matrix.T @ matrix)
    blocks = np.zeros((count, size, size))
    blocks[product.row // size, product.row % size, product.col % size] = product.data
    return blocks


def block_inverse_roots(blocks: Array) -> tuple[Array, Array]:
    """The symmetric root of each block's pseudo-inverse, and the projector on its null space."""
    values, vectors = np.linalg.eigh(blocks)
    keep = values > NULL_EIGENVALUE * values[:, -1:]
    roots = keep / np.sqrt(np.where(keep, values, 1.0))
    turned = vectors.transpose(0, 2, 1)
    return (vectors * roots[:, None]) @ turned, (vectors * ~keep[:, None]) @ turned


def by_block(blocks: Array, vectors: Array) -> Array:
    """Multiply vectors, shaped (..., d), by a symmetric block-diagonal matrix."""
    stacked = vectors.reshape(-1, *blocks.shape[:2]).transpose(1, 0, 2)
    return (stacked @ blocks).transpose(1, 0, 2).reshape(vectors.shape)


class Layout(NamedTuple):
    """A guide's nodes, with their weights and what a network may see of them.

    A program's first variables belong to the nodes in turn, ``each`` to a node.
    """

    weights: Array
    inputs: Array
    each: int


@dataclass(frozen=True, eq=False)
class Program:
    """Extremise ``offset + objective @ v`` over the v that fit the data and obey the limits.

    All in standard deviations of the outcome. ``misfit @ v - target`` has the misfit's root mean
    square as its length; ``pointwise`` gives the misfit at each constraint point under the max
    norm. v falls into ``blocks`` equal parts, and no row of a matrix mixes two of them.
    ``capped`` says that the limits are known to bound every objective. ``allowance`` widens each
    objective on both sides, for departures that have a closed form and need no variables.
    """

    objective: Array
    offset: Array
    misfit: Any
    target: Array
    blocks: int = 1
    pointwise: tuple[Any, Array] | None = None
    limits: list[Limit] = field(default_factory=list)
    capped: bool = False
    allowance: Array | float = 0.0
    layout: Layout | None = None
    _whitened: list[Any] = field(default_factory=list, repr=False)

    @property
    def size(self) -> int:
        return self.objective.shape[1]

    @cached_property
    def whitening(self) -> tuple[Array, Array]:
        """:func:`block_inverse_roots` of the misfit's Gram matrix, shared by a program's copies."""
        for misfit, found in self._whitened:
            if misfit is self.misfit:
                return found
        found = block_inverse_roots(block_grams(self.misfit, self.blocks))
        self._whitened.append((self.misfit, found))
        return found

    def solve_normal(self, vectors: Array) -> Array:
        return by_block(self.whitening[0], by_block(self.whitening[0], vectors))

    @cached_property
    def best_fit(self) -> Array:
        return self.solve_normal(self.target @ self.misfit)

    def values(self, points: Array) -> Array:
        """The objectives at points shaped (2, m, size): the lower bounds, then the upper ones."""
        reached = np.einsum("smd,md->sm", points, self.objective)
        return self.offset + reached + SIDES[:, None] * self.allowance

    def with_limit(self, limit: Limit) -> "Program":
        return replace(self, limits=[*self.limits, limit])

    def widened(self, allowance: Array) -> "Program":
        return replace(self, allowance=self.allowance + allowance)

    def only(self, source: object) -> "Program":
        """The program under one of its assumptions."""
        return replace(self, limits=[k for k in self.limits if k.source in (None, source)])


@dataclass(frozen=True)
class Region:
    """The feasible set: every constraint, with the slack in place, and a point inside it.

    The first constraint is named ``"misfit"``. Under the max norm the next two are ``"above"`` and
    ``"below"``. ``distance`` is the least misfit that obeys the assumptions.
    """

    constraints: list[Limit]
    anchor: Array
    distance: float

    def excess(self, v: Array) -> float:
        """How far the worst of the points v is outside the set."""
        return float(max(np.max(limit.excess(v), initial=0.0) for limit in self.constraints))


@dataclass(frozen=True)
class Solution:
    """Results for the lower bounds, then the upper ones: every array starts with shape (2, m).

    ``duals`` has, for each named limit, the slope of the value in its ``bound``. ``excess`` is how
    far the worst of the points breaks a constraint.
    """

    values: Array
    status: Array
    points: Array
    duals: dict[str, Array]
    excess: float = 0.0

    @classmethod
    def without_values(cls, status: str, count: int) -> "Solution":
        values = np.full((2, count), np.nan)
        if status == "unbounded":
            values[:] = SIDES[:, None] * np.inf
        return cls(values, np.full((2, count), status, "U13"), np.empty((2, count, 0)), {})


class SolverFailure(RuntimeError):
    """A solver stopped with neither an answer nor a proof that there is none."""

"""Array helpers.

Concrete arrays are computed on with NumPy in double precision, which needs no compilation.
The same code runs on ``jax.numpy`` when it is traced.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

Array: TypeAlias = Any

# A chunk of this many numbers stays in a processor's last cache.
CHUNK_CELLS = 1 << 20
# Rounding leaves a null direction of a Gram matrix with an eigenvalue of up to this share.
NULL_EIGENVALUE = 1e-11
# Keeps rounding in the weights from deciding an exact tie between quantiles.
_NUDGE = 1e-11

# glibc returns freed memory to the system once there is twice as much as the largest block that it
# has freed. Faulting it back in would take half of a small job's time, so free a large block now.
np.empty(30 << 20, np.uint8)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """``jax.numpy`` if anything in ``trees`` is being traced, and NumPy otherwise."""
    return jnp if is_traced(*trees) else np


def special(xp: Any) -> Any:
    return scipy.special if xp is np else jax.scipy.special


def floats(values: Any, xp: Any = np) -> Array:
    return xp.asarray(values, dtype=float)


def as_matrix(values: Any) -> Array:
    """One row for each entry of the first axis."""
    values = floats(values)
    return values.reshape(len(values), int(np.prod(values.shape[1:])))


def side_by_side(blocks: list[Array], size: int) -> Array:
    """Join the columns of any number of blocks, each of ``size`` rows.

    Columns are contiguous, which makes work down the rows several times faster.
    """
    matrices = [as_matrix(block) for block in blocks]
    if len(matrices) == 1:
        return matrices[0]
    joined = np.empty((size, sum(matrix.shape[1] for matrix in matrices)), order="F")
    return np.concatenate(matrices, axis=1, out=joined) if matrices else joined


def chunks(size: int, width: int) -> Iterator[slice]:
    """Slices of ``size`` rows, short enough to hold ``width`` numbers a row in little memory."""
    step = max(CHUNK_CELLS // max(width, 1), 64)
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def quantiles(values: Array, probabilities: Array, weights: Array | None = None) -> Array:
    """Inverse of the empirical distribution function, so a weight acts as a repeated row."""
    if weights is not None and np.ptp(weights) > 0:
        return values[quantile_rows(values, probabilities, weights)]
    position = np.ceil((np.asarray(probabilities) - _NUDGE) * len(values)).astype(int) - 1
    return np.sort(values)[np.maximum(position, 0)]


def quantile_rows(values: Array, probabilities: Array, weights: Array) -> Array:
    """The rows at which :func:`quantiles` are found."""
    order = np.argsort(values)
    mass = np.cumsum(weights[order])
    position = np.searchsorted(mass, (np.asarray(probabilities) - _NUDGE) * mass[-1])
    return order[np.minimum(position, len(values) - 1)]


def location_scale(values: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """Mean and standard deviation down the rows; a constant column gets scale 1."""
    weights = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    shifted = floats(values) - values[0]
    mean = weights @ shifted
    shifted -= mean
    # Squares of very large or very small numbers would leave the range of a float.
    unit = np.maximum(np.maximum(shifted.max(axis=0), -shifted.min(axis=0)), 1e-300)
    shifted /= unit
    scale = unit * np.sqrt(weights @ np.square(shifted, out=shifted))
    return values[0] + mean, np.where(scale > 0, scale, 1.0)


def standardise(values: Array, weights: Array | None = None) -> Array:
    center, scale = location_scale(values, weights)
    return (values - center) / scale


def gram(features: Array, weights: Array) -> Array:
    """The weighted mean of each pair of columns' product."""
    if isinstance(weights, np.ndarray) and weights.min() == weights.max():
        return features.T @ features * weights[0]
    scaled = features * weights[:, None] ** 0.5
    return scaled.T @ scaled


def inverse_root(matrix: Array, tolerance: float = NULL_EIGENVALUE) -> Array:
    """W, with a column for each direction that is not null, such that W' matrix W = I."""
    diagonal = matrix.diagonal()
    alive = diagonal > 1e-20 * diagonal.max(initial=0.0)
    scale = alive / np.sqrt(np.where(alive, diagonal, 1.0))
    values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    keep = values > tolerance * values.max(initial=0.0)
    return scale[:, None] * vectors[:, keep] / np.sqrt(values[keep])


def solve_gram(matrix: Array, right: Array, tolerance: float = NULL_EIGENVALUE) -> Array:
    """Solve normal equations that may be singular."""
    root = inverse_root(matrix, tolerance)
    return root @ (root.T @ right)


def regress(features: Array, target: Array, weights: Array) -> Array:
    """Weighted least-squares coefficients."""
    return solve_gram(gram(features, weights), (features.T * weights) @ target)


def residuals(values: Array, features: Array, weights: Array) -> Array:
    """What weighted least squares on ``features`` leaves of ``values``."""
    return values - features @ regress(features, values, weights)


def row_sums(first: Array, second: Array) -> Array:
    """Each row's inner product."""
    return np.einsum("ij,ij->i", first, second)


def orthonormalise(matrix: Array) -> tuple[Array, Array]:
    """Gram-Schmidt in column order, from a Gram matrix.

    Returns the transform and the positions of the columns that added something new.
    """
    size = len(matrix)
    transform, kept = np.zeros((size, size)), np.zeros(size, bool)
    for column, vector in enumerate(np.eye(size)):
        for _ in range(2):
            vector = vector - transform @ (transform.T @ (matrix @ vector))
        length = vector @ matrix @ vector
        if length > 1e-10 * matrix[column, column] + 1e-24:
            transform[:, column], kept[column] = vector / np.sqrt(length), True
    return transform[:, kept], np.flatnonzero(kept)


def fingerprint(matrix: Array, start: int = 0) -> Array:
    """One number a row, equal for equal rows, and unchanged by the columns' units.

    A library's hash would not do: rows are sorted by this, and the order must survive rescaling.
    """
    total = np.zeros(len(matrix))
    for position, column in enumerate(matrix.T, start):
        column = floats(column)
        low, high = column.min(), column.max()
        total += (column - low) * (
            (2 + np.sin(np.sqrt(position + 2.0) * 1e3)) / ((high - low) or 1.0)
        )
    return total


def few_levels(matrix: Array, most: int) -> tuple[Array, Array] | None:
    """:func:`find_levels`, if there are ``most`` or fewer."""
    if len(np.unique(fingerprint(matrix[: 4 * most + 64]))) > most:
        return None
    found = find_levels(matrix)
    return found if len(found[0]) <= most else None


def find_levels(matrix: Array) -> tuple[Array, Array]:
    """The first row of each distinct level, and each row's level."""
    marks = fingerprint(matrix)
    levels = np.unique(marks)
    codes: Array = np.searchsorted(levels, marks)
    first = np.empty(len(levels), int)
    first[codes[::-1]] = np.arange(len(codes))[::-1]
    return first, codes


def level_count(column: Array, most: int) -> int:
    """The number of distinct values, or ``most`` if there are more."""
    if len(np.unique(column[: 4 * most + 64])) >= most:
        return most
    return min(len(np.unique(column)), most)


def evenly(positions: Array) -> Array:
    """Numbers in (0, 1) that any run of positions spreads evenly over it."""
    return (positions * 0.6180339887498949 + 0.5) % 1


def largest(values: Array, count: int) -> Array:
    """Positions of the ``count`` largest values, largest first."""
    return np.argsort(-values, kind="stable")[:count]


def quantile_sample(key: Array, weights: Array, count: int) -> Array:
    """``count`` rows that each stand for the same weight, spread evenly along ``key``."""
    return quantile_rows(key, (np.arange(count) + 0.5) / count, weights)

"""A rich spline whose functions are ordered by how much they bend: a parabola, a cubic, ..."""

from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, gram, inverse_root, level_count, quantiles, regress
from ..core.checks import whole_number
from .base import Basis
from .polynomial import monomials, pairs_of

# Beyond the knots the curves go on as parabolas. That leaves out this many rows at each end, but a
# share between these two: a large sample would take the misfit out there for confounding.
TAIL_ROWS, TAIL_SHARES = 50, (0.003, 0.01)
# Beyond this multiple of the knots' span they go on as lines, so that no outlier is squared.
REACH = 0.75
QUANTILES = (np.arange(1000) + 0.5) / 1000


class Harmonics(NamedTuple):
    """One column's curves, orthonormal over its distribution and orthogonal to its line.

    They are combinations of the :meth:`powers` of (x − origin) / span. ``roughness`` is the mean
    square of each one's second derivative.
    """

    origin: Array
    span: Array
    knots: Array
    combinations: Array
    roughness: Array

    def first(self, count: int) -> "Harmonics":
        return self._replace(
            combinations=self.combinations[:, :count], roughness=self.roughness[:count]
        )

    def powers(self, x: Array, xp: Any = np) -> tuple[Array, Array]:
        """1, u, u² and how far u is beyond its reach at each end; then cubes from each knot on."""
        u = (x - self.origin) / self.span
        inside = xp.clip(u, -REACH, 1 + REACH)
        past = (inside - self.knots[:, None]).clip(0)
        beyond = [xp.minimum(u - inside, 0), xp.maximum(u - inside, 0)]
        cubes = past * past
        cubes *= past
        return xp.stack([xp.ones_like(u), inside, inside**2, *beyond]), cubes

    def __call__(self, x: Array, xp: Any = np) -> Array:
        low, cubes = self.powers(xp.ravel(x), xp)
        curves = self.combinations[len(low) :].T @ cubes
        curves += self.combinations[: len(low)].T @ low
        return curves.T.reshape(*xp.shape(x), len(curves))


def _knots(points: Array, count: int, rows: int) -> Array:
    """Knots that follow the mass and the axis alike, so that a long tail gets some."""
    tail = round(np.clip(TAIL_ROWS / rows, *TAIL_SHARES) * len(points))
    inner = points[tail:-tail]
    inner = inner if inner[0] < inner[-1] else points
    path = np.linspace(0, 1, len(inner)) + (inner - inner[0]) / (inner[-1] - inner[0])
    return np.unique(np.interp(np.linspace(0, 2, count), path, inner))


def find_harmonics(column: Array, weights: Array, size: int) -> Harmonics | None:
    """The curves of a spline of ``size`` functions, or ``None`` for a column of two values."""
    saturated = level_count(column, size + 1) <= size
    if saturated:
        points, codes = np.unique(column, return_inverse=True)
        knots, mass = points, np.bincount(codes, weights)
    else:
        # Where a quantile falls between two rows it is their mean, so reversing x mirrors it.
        points = quantiles(column, QUANTILES + np.array([[0], [1e-9]]), weights).mean(axis=0)
        points[[0, -1]] = (column.min(), column.max()) if np.ptp(points) == 0 else points[[0, -1]]
        knots = _knots(points, size - 1, len(column))
        mass = np.full(len(points), 1 / len(points))
    if saturated and len(points) <= 2:
        return None
    origin, span = knots[0], knots[-1] - knots[0]
    points = np.clip(points, origin - REACH * span, origin + (1 + REACH) * span)
    found = Harmonics(origin, span, (knots - origin) / span, np.empty(0), np.empty(0))
    # The cubes cancel beyond the last knot, which leaves a parabola there.
    cubes = np.diff(np.eye(len(knots)), axis=1)
    raw = np.zeros((5 + len(knots), len(knots)))
    raw[2, 0], raw[5:, 1:] = 1, cubes
    raw[3] = -2 * REACH * raw[2]
    raw[4] = 2 * (1 + REACH) * raw[2] + 3 * (1 + REACH - found.knots) ** 2 @ raw[5:]
    powers = np.vstack(found.powers(points)).T
    line = regress(powers[:, :2], powers @ raw, mass)
    raw[:2] -= line
    raw[3:5] -= line[1]
    bends = 2 * raw[2] + 6 * np.maximum(powers[:, 1:2] - found.knots, 0) @ raw[5:]
    # With more curves than levels can show, those kept are the smoothest through the levels.
    smooth = inverse_root(gram(bends, mass + 1e-3 / len(mass)))
    sizes, turn = np.linalg.eigh(gram(powers @ raw @ smooth, mass))
    kept = np.flatnonzero(sizes > 1e-11 * sizes[-1])[::-1]
    combinations = raw @ smooth @ turn[:, kept] / np.sqrt(sizes[kept])
    return found._replace(combinations=combinations, roughness=1 / sizes[kept])


def usual_size(draws: float, width: int) -> int:
    """Enough functions that what a smooth curve has beyond them is lost in the noise."""
    alone = (6, 8, 10, 12, 15)[np.searchsorted([200, 3000, 30_000, 100_000], draws)]
    return alone if width == 1 else max(min(alone, 9 - width), 3 if draws < 30 * width else 4)


class HarmonicBasis(Basis):
    """The basis behind ``basis="auto"``: for each treatment a line, a parabola, a cubic, and so on.

    They are cubic splines, ``size`` functions for one treatment, and by default 6 to 15 as the
    rows allow. Up to six treatments also get the product of each pair.
    """

    def __init__(self, size: int | None = None) -> None:
        self.options = {} if size is None else {"size": whole_number("size", size, least=3)}

    def adapt(self, scaled: Array, y: Any, weights: Array) -> None:
        size = self.options.get("size") or usual_size(len(scaled), scaled.shape[1])
        found = {j: find_harmonics(column, weights, size) for j, column in enumerate(scaled.T)}
        self.fitted["harmonics"] = {j: own for j, own in found.items() if own is not None}
        self.fitted["pairs"] = pairs_of(scaled.shape[1])

    def curves(self, scaled: Array, xp: Any) -> list[Array]:
        own = [curves(scaled[..., j], xp) for j, curves in self.fitted["harmonics"].items()]
        return own + [monomials(scaled, self.fitted["pairs"])] * bool(len(self.fitted["pairs"]))

    def layout(self) -> tuple[Array, Array]:
        """Each function's degree, and the treatment that it belongs to, or −1 if not to one."""
        found = [(0, -1), *((1, j) for j in range(len(self.fitted["center"])))]
        for j, curves in self.fitted["harmonics"].items():
            found += [(2 + k, j) for k in range(len(curves.roughness))]
        degrees, owners = np.array(found + [(2, -1)] * len(self.fitted["pairs"])).T
        return degrees, owners

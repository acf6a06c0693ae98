"""Natural cubic splines."""

from typing import Any

import numpy as np

from ..core.arrays import Array, level_count, quantiles
from ..core.checks import whole_number, within_limit
from .base import Basis
from .polynomial import monomials, pairs_of


def _place_knots(column: Array, weights: Array, size: int) -> Array:
    if level_count(column, size + 1) <= size:
        return np.unique(column)
    knots = np.unique(quantiles(column, np.linspace(0.02, 0.98, size), weights))
    while len(knots) < size:
        # Ties merged some knots: put the rest where the most weight is far from any.
        levels, codes = np.unique(column, return_inverse=True)
        mass = np.bincount(codes, weights) * np.abs(levels[:, None] - knots).min(axis=1)
        knots = np.sort(np.append(knots, levels[np.argmax(mass)]))
    return knots


class SplineBasis(Basis):
    """Natural cubic splines with ``size`` knots, at quantiles from 2% to 98%.

    One treatment gets ``size`` functions. Several get a spline each, and the products of their
    pairs if there are six treatments or fewer.
    """

    def __init__(self, size: int) -> None:
        self.options = {"size": whole_number("size", size, least=2)}

    def adapt(self, scaled: Array, y: Any, weights: Array) -> None:
        from scipy.interpolate import CubicSpline  # 0.2 s that `import numpyro_bounds` is spared

        width = scaled.shape[1]
        within_limit("basis functions", width * (self.options["size"] - 1) + 1, "Lower the size.")
        splines = {}
        for position, column in enumerate(scaled.T):
            knots = _place_knots(column, weights, self.options["size"])
            if len(knots) > 2:
                spline = CubicSpline(knots, np.eye(len(knots))[:, 1:-1], bc_type="natural")
                # One linear piece on each side, so that every x falls in some piece.
                ends = np.zeros((4, 2, len(knots) - 2))
                ends[2] = spline(knots[[0, -1]], 1)
                pieces = np.concatenate([ends[:, :1], spline.c, ends[:, 1:]], axis=1)
                splines[position] = (knots, pieces)
        self.fitted.update(splines=splines, pairs=pairs_of(width))

    def curves(self, scaled: Array, xp: Any) -> list[Array]:
        parts = [monomials(scaled, self.fitted["pairs"])]
        for position, (knots, pieces) in self.fitted["splines"].items():
            knots = xp.asarray(knots)
            pieces = xp.asarray(pieces)
            column = scaled[..., position]
            piece = xp.searchsorted(knots, column, side="right")
            offset = (column - knots[xp.maximum(piece - 1, 0)])[..., None]
            value = xp.take(pieces[0], piece, axis=0)
            for power in range(1, 4):
                value = value * offset + xp.take(pieces[power], piece, axis=0)
            parts.append(value)
        return parts

"""The monotone spline that gives a flow its shape."""

from dataclasses import dataclass
from typing import Any

import jax

from ..core.arrays import Array, namespace


def _pick(table: Array, piece: Array, xp: Any) -> Array:
    """Each point's entry in a table that all share, or in its own."""
    if table.ndim == 1:
        return table[piece]
    table = xp.broadcast_to(table, (*piece.shape, table.shape[-1]))
    return xp.take_along_axis(table, piece[..., None], axis=-1)[..., 0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MonotoneSpline:
    """u ↦ T(asinh u), where T's slope is linear between knots and constant outside them.

    The asinh makes the tails as heavy as a log-normal's, so no outlier has a vanishing density.
    ``middle`` is T at the middle knot. With ``index_slopes`` the shape differs from row to row.
    They are the slopes, in the row's ``shape_index``, of the log slopes and then of ``middle``.
    """

    knots: Array
    log_slopes: Array
    middle: Array
    index_slopes: Array = None

    def _slopes(self, shape_index: Array, xp: Any) -> Array:
        return xp.exp(
            self.log_slopes
            + (0 if self.index_slopes is None else shape_index[..., None] * self.index_slopes[:-1])
        )

    def _pieces(self, shape_index: Array, xp: Any) -> tuple[Array, Array, Array, Array]:
        """Where each piece starts, and its height, slope and curvature there."""
        knots, slopes = xp.asarray(self.knots), self._slopes(shape_index, xp)
        widths, zero = xp.diff(knots), xp.zeros_like(slopes[..., :1])
        rises = widths * (slopes[..., :-1] + slopes[..., 1:]) / 2
        heights = xp.concatenate([zero, zero, xp.cumsum(rises, axis=-1)], axis=-1)
        middle = self.middle + (
            0 if self.index_slopes is None else shape_index[..., None] * self.index_slopes[-1]
        )
        heights = heights - heights[..., 1 + len(knots) // 2, None] + middle
        bends = xp.concatenate([zero, xp.diff(slopes, axis=-1) / widths, zero], axis=-1)
        slopes = xp.concatenate([slopes[..., :1], slopes], axis=-1)
        return xp.concatenate([knots[:1], knots]), heights, slopes, bends

    def forward(self, u: Array, shape_index: Array = None) -> tuple[Array, Array, Array]:
        """The value, its derivative in u, and the derivative in u of that derivative's log."""
        xp = namespace(self, u, shape_index)
        origins, *tables = self._pieces(shape_index, xp)
        v, stretch = xp.arcsinh(u), 1 / xp.sqrt(1 + u * u)
        piece = xp.searchsorted(origins[1:], v, side="right")
        offset, (height, first, bend) = v - origins[piece], (_pick(t, piece, xp) for t in tables)
        slope = first + bend * offset
        value = height + offset * (first + slope) / 2
        return value, slope * stretch, (bend / slope - u * stretch) * stretch

    def inverse(self, value: Array, shape_index: Array = None) -> Array:
        xp = namespace(self, value, shape_index)
        origins, *tables = self._pieces(shape_index, xp)
        if self.index_slopes is None:
            piece = xp.searchsorted(tables[0][1:], value, side="right")
        else:
            piece = (tables[0][..., 1:] <= value[..., None]).sum(axis=-1)
        height, slope, bend = (_pick(table, piece, xp) for table in tables)
        rise = xp.clip(value, -1e3, 1e3) - height
        root = xp.sqrt(xp.maximum(slope**2 + 2 * bend * rise, 1e-30))
        return xp.sinh(xp.clip(origins[piece] + 2 * rise / (slope + root), -40, 40))

    def sensitivities(self, u: Array, shape_index: Array = None) -> tuple[Array, Array]:
        """Derivatives of the value, and of the log of its slope, in the spline's parameters."""
        xp = namespace(self, u, shape_index)
        knots, slopes = xp.asarray(self.knots), self._slopes(shape_index, xp)
        widths, zero, v = xp.diff(knots), xp.zeros(1), xp.arcsinh(u)
        inside = xp.clip(v, knots[0], knots[-1])
        piece = xp.clip(xp.searchsorted(knots, inside, side="right") - 1, 0, len(widths) - 1)
        part = (inside - knots[piece]) / widths[piece]
        # Each slope is the height of a hat function, whose area counts in full once it is passed.
        before = xp.concatenate([zero, widths]) / 2
        after = xp.concatenate([widths, zero]) / 2
        hats = xp.diag(slopes) if self.index_slopes is None else xp.eye(len(knots))
        passed = xp.cumsum(hats * (before + after), axis=0) - hats * after
        value = xp.take(passed - passed[len(knots) // 2], piece, axis=0)
        left, right = xp.take(hats, piece, axis=0), xp.take(hats, piece + 1, axis=0)
        on_right = widths[piece] * part**2 / 2
        on_left = widths[piece] * part - on_right + xp.minimum(v - inside, 0)
        on_right = on_right + xp.maximum(v - inside, 0)
        value = value + left * on_left[:, None] + right * on_right[:, None]
        slope = _pick(slopes, piece, xp) * (1 - part) + _pick(slopes, piece + 1, xp) * part
        log_slope = left * ((1 - part) / slope)[:, None] + right * (part / slope)[:, None]
        if self.index_slopes is None:
            return value, log_slope
        value = value * slopes
        log_slope = log_slope * slopes
        shape_index = shape_index[:, None]
        return xp.hstack([value, shape_index * value, shape_index]), xp.hstack(
            [log_slope, shape_index * log_slope, 0 * shape_index]
        )

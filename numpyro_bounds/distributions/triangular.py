"""A flow's map from noise to several columns, one after another."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..core.arrays import Array, floats, namespace, special
from .margin import Margin, normal_mass, within


def _log_normal(noise: Array) -> Array:
    return -(noise**2 + float(np.log(2 * np.pi))) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Triangular:
    """``margins`` turn each column of x into its own normal rank.

    If the ranks depend on each other in one way throughout, ``links`` take from each what the
    earlier ones explain. If they do not, the margins are ``chained``: each is also given the
    columns before it. Either way the noises are independent. ``signs`` says of each column whether
    all its values were ``"positive"``, ``"nonnegative"``, or just ``"real"``.
    """

    margins: tuple[Margin, ...]
    links: tuple[Margin, ...]
    event_shape: tuple[int, ...] = field(metadata={"static": True})
    signs: tuple[str, ...] = field(metadata={"static": True})
    chained: bool = field(default=False, metadata={"static": True})

    def columns(self, values: Any) -> list[Array]:
        values = floats(values, namespace(self, values))
        if not self.event_shape:
            return [values]
        if values.shape[-1:] != self.event_shape:
            raise ValueError(f"Expected {self.event_shape[0]} columns of x; got {values.shape}.")
        return [values[..., column] for column in range(len(self.margins))]

    def joined(self, columns: list[Array]) -> Array:
        xp = namespace(columns)
        return xp.stack(xp.broadcast_arrays(*columns), -1) if self.event_shape else columns[0]

    def conditioners(self, given: Array, earlier: list[Array]) -> Array:
        """What the margin after the ``earlier`` columns is given."""
        if not (self.chained and earlier):
            return given
        xp = namespace(self, given, earlier)
        scaled = self.joined(
            [(x - m.center) / m.scale for m, x in zip(self.margins, earlier, strict=False)]
        )
        rows = np.broadcast_shapes(given.shape[:-1], scaled.shape[:-1])
        parts = [xp.broadcast_to(part, (*rows, part.shape[-1])) for part in (given, scaled)]
        return xp.concatenate(parts, axis=-1)

    def intervals(self, x: Array, given: Array) -> tuple[Array, Array]:
        """The ends of the ranks that give each row of x, shaped (rows, columns)."""
        columns = self.columns(x)
        ends = [
            margin.interval(columns[j], self.conditioners(given, columns[:j]))
            for j, margin in enumerate(self.margins)
        ]
        return np.column_stack([low for low, _ in ends]), np.column_stack([h for _, h in ends])

    def from_ranks(self, ranks: Array, given: Array) -> Array:
        """The rows of x, rounded as the data are, that have these ranks."""
        columns: list[Array] = []
        for margin, rank in zip(self.margins, ranks.T, strict=True):
            columns.append(margin.snap(margin.inverse(rank, self.conditioners(given, columns))))
        return self.joined(columns)

    def _linked(self, column: int, rank: Array, earlier: list[Array]) -> tuple[Array, Array]:
        """The noise behind a rank, and the log of its slope."""
        if not (column and self.links):
            return rank, 0 * rank
        return self.links[column - 1].forward(rank, self.joined(earlier))

    def _at_zero(self, column: int, given: Array, ranks: list[Array]) -> Array:
        """The noise at which a column reaches zero."""
        zero = namespace(given).zeros(given.shape[:-1])
        return self._linked(column, self.margins[column].forward(zero, given)[0], ranks)[0]

    def invert(self, x: Any, given: Array) -> tuple[Array, Array, Array]:
        """The noise, each column's cdf given those before it, and the log density."""
        xp, columns = namespace(self, x, given), self.columns(x)
        ranks: list[Array] = []
        ndtr, noises, shares, log_density = special(xp).ndtr, [], [], 0.0
        for j, (margin, column) in enumerate(zip(self.margins, columns, strict=True)):
            own = self.conditioners(given, columns[:j])
            if margin.discrete:
                low, high = margin.interval(column, own)
                rank = within(low, high, 0.5)
                log_slope = xp.log(normal_mass(low, high)) - _log_normal(rank)
            else:
                rank, log_slope = margin.forward(column, own)
            noise, link_slope = self._linked(j, rank, ranks)
            share, term = ndtr(noise), log_slope + link_slope + _log_normal(noise)
            if margin.ties is not None and margin.discrete:
                levels = xp.asarray(margin.ties.levels)
                reached = xp.searchsorted(levels, column + 1e-6 * margin.scale, side="right")
                edge = margin.edges(levels)[1][xp.maximum(reached - 1, 0)]
                share = ndtr(self._linked(j, margin.forward(edge, own)[0], ranks)[0]) * (
                    reached > 0
                )
                is_level = xp.abs(margin.snap(column) - column) <= 1e-6 * margin.scale
                term = xp.where(is_level, term, -xp.inf)
            elif self.signs[j] == "positive":
                above = xp.maximum(ndtr(-self._at_zero(j, own, ranks)), 1e-30)
                share = xp.maximum(1 - ndtr(-noise) / above, 0)
                term = xp.where(column > 0, term - xp.log(above), -xp.inf)
            elif self.signs[j] == "nonnegative":
                heap = xp.where(column == 0, special(xp).log_ndtr(noise), -xp.inf)
                share, term = share * (column >= 0), xp.where(column > 0, term, heap)
            ranks.append(rank)
            noises.append(noise)
            shares.append(share)
            log_density = log_density + term
        return self.joined(noises), self.joined(shares), log_density

    def push(self, noise: Any, given: Array) -> Array:
        """A draw of x from standard normal noise, within the support."""
        xp = namespace(self, noise, given)
        columns: list[Array] = []
        ranks: list[Array] = []
        for j, (margin, rank) in enumerate(zip(self.margins, self.columns(noise), strict=True)):
            own, sign = self.conditioners(given, columns), self.signs[j]
            if sign == "positive" and not margin.discrete:
                above = special(xp).ndtr(-self._at_zero(j, own, ranks))
                cut = -special(xp).ndtri(xp.clip(special(xp).ndtr(-rank) * above, 1e-30, 1 - 1e-7))
                rank = xp.where(above < 1 - 1e-9, cut, rank)
            if j and self.links:
                rank = self.links[j - 1].inverse(rank, self.joined(ranks))
            value = margin.inverse(rank, own)
            least = {"positive": 1e-12 * margin.scale, "nonnegative": 0.0, "real": -np.inf}[sign]
            columns.append(margin.snap(value) if margin.discrete else xp.maximum(value, least))
            ranks.append(rank)
        return self.joined(columns)

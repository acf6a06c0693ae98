"""A convex program in the whitened coordinates that the Lagrangian needs, and the way back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.tree_util import Partial

from ..core.arrays import Array
from ..core.checks import within_limit
from .ascent import Lanes, Problem
from .exact import nearest_point
from .network import first_layers, network
from .program import (
    SIDES,
    Program,
    Region,
    Solution,
    block_diagonal,
    block_grams,
    block_inverse_roots,
    by_block,
)

# The penalties at which Adam, with its usual learning rates, settles soonest.
BALL_STIFFNESS = 4.0
ROW_STIFFNESS = 2.0
# A run has converged within this share of the exact half-width: for a plain ball, and otherwise.
PLAIN_GAP, GAP = 0.02, 0.05


def scaled_position(scale: Array, params: dict[str, Array]) -> Array:
    return scale * params["departure"]


def neural_position(scale: Array, inputs: Array, params: dict[str, Any]) -> Array:
    return scale * jnp.concatenate([network(params["layers"], inputs).ravel(), params["departure"]])


def _evaluate(
    balls: list[Any], inequalities: list[Any], u: Array, aim: Array
) -> tuple[Array, Array]:
    def gaps(blocks: Array, bound: Array) -> Array:
        return (jnp.einsum("brd,bd->br", blocks, u.reshape(len(blocks), -1)) - bound).ravel()

    lengths = [jnp.sqrt(jnp.sum(gaps(*ball) ** 2) + 1e-12)[None] - 1 for ball in balls]
    return aim @ u, jnp.concatenate(
        [jnp.zeros(1, u.dtype), *lengths, *(gaps(*rows) for rows in inequalities)]
    )


def _rounded_up(count: int) -> int:
    """The next of 64, 96, 128, ..., so that programs of similar sizes share a compilation."""
    return min(size for power in range(5, 40) for size in (2 << power, 3 << power) if size >= count)


def _as_blocks(matrix: Any, bound: Array, count: int) -> tuple[Array, Array]:
    """Dense blocks (count, rows, columns) and their bounds, padded with rows of zeros."""
    entries = scipy.sparse.coo_array(matrix)
    width, owner = matrix.shape[1] // count, np.zeros(matrix.shape[0], int)
    owner[entries.row] = entries.col // width
    order = np.argsort(owner, kind="stable")
    slot = np.empty_like(owner)
    slot[order] = np.arange(len(owner)) - np.searchsorted(owner[order], owner[order])
    rows = slot.max(initial=0) + 1
    within_limit("numbers in the program", 10 * count * rows * width, "Use `solver='exact'`.")
    blocks, bounds = np.zeros((count, rows, width)), np.zeros((count, rows))
    blocks[owner[entries.row], slot[entries.row], entries.col % width] = entries.data
    bounds[owner, slot] = bound
    return blocks, bounds


@dataclass(frozen=True, eq=False)
class Whitened:
    """v = anchor + metric @ u, where the feasible u have length of about one or less.

    ``reference`` is the exact solution. It says which objectives are bounded, and it is what a run
    must come close to before its value counts as a bound. With ``hidden`` layers, a network gives
    the variables of the program's nodes.
    """

    program: Program
    region: Region
    reference: Solution
    hidden: tuple[int, ...] | None

    @cached_property
    def _curvature(self) -> Array:
        blocks, width = self.program.blocks, self.program.size // self.program.blocks
        within_limit("numbers in the program", 50 * blocks * width**2, "Use `solver='exact'`.")
        flat = [limit for limit in self.region.constraints if limit.kind != "below"]
        total = sum(block_grams(k.matrix, blocks) / max(k.radius, 1e-4) ** 2 for k in flat)
        if any(
            limit.source is not None and limit.kind == "below" for limit in self.region.constraints
        ):
            # Directions that only an assumption limits get the step that the solution shows.
            moves = (self.reference.points - self.region.anchor).reshape(-1, self.program.size)
            loose = np.linalg.norm(moves, axis=1).max()
            total = total + np.eye(width) / max(2 * loose, 1e-6) ** 2
        return total

    @cached_property
    def metric(self) -> Array:
        return block_inverse_roots(self._curvature)[0]

    @property
    def _width(self) -> int:
        """The length of a block of u."""
        return (
            _rounded_up(self.program.size)
            if self.program.blocks == 1 and self.program.layout is None
            else len(self.metric[0])
        )

    def _scale(self) -> Array:
        """The size of each variable at which u has a length of about one."""
        size, layout = self.program.size, self.program.layout
        if layout is None:
            return np.full(size, size**-0.5)
        at_nodes = np.repeat(layout.weights, layout.each) / layout.each
        others = size - len(at_nodes)
        return np.sqrt(np.concatenate([at_nodes, np.ones(others) / max(others, 1)]))

    def _parametrise(self, scale: Array, rng: np.random.Generator) -> tuple[Any, Any]:
        """The map from the guide's parameters to u, and the parameters that give u = 0."""
        layout = self.program.layout
        if self.hidden is None or layout is None:
            return Partial(scaled_position, scale), {"departure": np.zeros_like(scale)}
        inputs = layout.inputs if layout.inputs.shape[1] else np.zeros((len(layout.inputs), 1))
        layers = first_layers(rng, inputs.shape[1], self.hidden, layout.each)
        inputs, layers = jax.tree.map(np.float32, (inputs, layers))
        others = np.zeros_like(scale[len(inputs) * layout.each :])
        return Partial(neural_position, scale, inputs), {"layers": layers, "departure": others}

    def build(self, rng: np.random.Generator) -> tuple[Problem, Any, Any]:
        """The problem, the guide's first parameters, and each lane's data."""
        blocks = self.program.blocks
        _, width, _ = self.metric.shape
        padded = self._width
        metric = np.pad(self.metric, [(0, 0), (0, 0), (0, padded - width)])
        scale = np.pad(self._scale().reshape(blocks, width), [(0, 0), (0, padded - width)])
        balls: list[Any] = []
        inequalities: list[Any] = []
        for limit in self.region.constraints:
            if limit.kind != "below" and limit.radius == 0:
                continue  # the metric keeps every step inside an equality
            rows, bound = _as_blocks(
                limit.matrix, limit.bound - limit.matrix @ self.region.anchor, blocks
            )
            rows = rows @ metric
            lengths = np.linalg.norm(rows * scale[:, None], axis=2) + 1e-9
            lengths = np.full_like(lengths, limit.radius) if limit.kind == "ball" else lengths
            extra = (0, _rounded_up(rows.shape[1]) - rows.shape[1] if blocks == 1 else 0)
            rows = np.pad(rows / lengths[:, :, None], [(0, 0), extra, (0, 0)])
            (balls if limit.kind == "ball" else inequalities).append(
                (rows, np.pad(bound / lengths, [(0, 0), extra]))
            )
        aims = (
            SIDES[:, None, None]
            * self.program.objective
            * np.isfinite(self.reference.values)[:, :, None]
        )
        aims = (aims.reshape(-1, blocks, 1, width) @ metric).reshape(-1, blocks * padded)
        aims /= np.linalg.norm(aims, axis=1, keepdims=True) + 1e-300
        rows = sum(bound.size for _, bound in inequalities)
        stiffness = np.repeat(
            [BALL_STIFFNESS, ROW_STIFFNESS / self.program.size], [1 + len(balls), rows]
        )
        balls, inequalities, aims, stiffness, scale = jax.tree.map(
            np.float32, (balls, inequalities, aims, stiffness, scale.ravel())
        )
        position, params = self._parametrise(scale, rng)
        return Problem(position, Partial(_evaluate, balls, inequalities), stiffness), params, aims

    def points(self, u: Array) -> Array:
        blocks, width, _ = self.metric.shape
        u = np.asarray(u, float).reshape(len(u), blocks, -1)[:, :, :width]
        return self.region.anchor + by_block(self.metric, u.reshape(len(u), -1))

    def _feasible(self, v: Array) -> Array:
        """Shrink v towards the anchor until it is feasible, or project it if that costs much."""
        anchor, share = self.region.anchor, 1.0
        for limit in self.region.constraints:
            start = limit.matrix @ anchor - limit.bound
            move = limit.matrix @ (v - anchor)
            if limit.kind == "below":
                rising = move > 1e-12
                share = min(share, (np.maximum(-start[rising], 0) / move[rising]).min(initial=1.0))
            elif np.linalg.norm(start + move) > limit.radius + 1e-9:
                a = move @ move + 1e-300
                b = start @ move
                c = start @ start - limit.radius**2
                share = min(share, max((np.sqrt(max(b * b - a * c, 0)) - b) / a, 0.0))
        if share < 0.99 and len(self.region.constraints) > 1:
            projected = nearest_point(self.region, block_diagonal(self._curvature), v)
            if projected is not None:
                return projected
        return anchor + share * (v - anchor)

    def finish(self, lanes: Lanes) -> Solution:
        """The nearest feasible points, and whether each came close to the exact solution."""
        exact, program = self.reference, self.program
        bounded = np.isfinite(exact.values)
        points = self.points(lanes.average).reshape(exact.points.shape)
        broken = ~np.isfinite(points).all(axis=2)
        points[broken | ~bounded] = self.region.anchor
        for lane in zip(*np.nonzero(bounded), strict=True):
            points[lane] = self._feasible(points[lane])
        values = program.values(points)
        at_anchor = program.offset + program.objective @ self.region.anchor
        reach = np.abs(np.where(bounded, exact.values, at_anchor) - at_anchor).sum(
            axis=0
        ) / np.maximum(bounded.sum(axis=0), 1)
        plain = len(self.region.constraints) == 1 and self.hidden is None
        with np.errstate(invalid="ignore"):
            close = np.abs(exact.values - values) <= (PLAIN_GAP if plain else GAP) * reach + 1e-5
        status = np.where(close & (exact.status == "optimal"), "converged", "not_converged")
        status = np.where(bounded, status, exact.status)
        values = np.where(bounded, values, exact.values)
        return Solution(values, status, points, exact.duals, self.region.excess(points[bounded]))

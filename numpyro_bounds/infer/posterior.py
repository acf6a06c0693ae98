"""Draws of the bounds, from a posterior of the first stage and a Bayesian bootstrap of the rest."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..classes.base import Posed
from ..classes.estimate import blocks
from ..classes.question import Question
from ..core.arrays import Array, chunks, floats
from ..core.runtime import generator
from ..solve.program import Solution
from .intervals import by_side

# With more independent units than this, the bootstrap's weighted sums are drawn as normal.
MOST_BOOTSTRAPPED = 5000


def read_posterior(
    posterior: Any, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, Array], tuple[int, int]]:
    """The latents' draws, each shaped (chains, draws, ...), and those two numbers."""
    if hasattr(posterior, "get_samples"):
        posterior = posterior.get_samples(group_by_chain=True)
    posterior = getattr(posterior, "posterior", posterior)
    known = [name for name in shapes if isinstance(posterior, Mapping) and name in posterior]
    if not known:
        raise ValueError("`posterior` must be an `MCMC` run of this model, or its samples.")
    draws = {name: floats(posterior[name]) for name in known}
    batch = draws[known[0]].shape[: draws[known[0]].ndim - len(shapes[known[0]])]
    if len(batch) not in (1, 2):
        raise ValueError(f"`posterior` has shape {draws[known[0]].shape} for {known[0]!r}.")
    if len(batch) == 1:
        draws, batch = {name: values[None] for name, values in draws.items()}, (1, *batch)
    return draws, (batch[0], batch[1])


def draw_bounds(question: Question, posed: Posed, solution: Solution, count: int) -> Array:
    """How far each draw moves the bounds, by one Newton step from their fit: (draws, 2, m).

    A draw's Dirichlet weights move each row's term, and its latents move the noises.
    """
    written, parts = question.written, []
    for points in blocks(len(question.target)):
        influence, rng = posed.influence(solution, points), generator(question.seed)
        totals = influence.totals.ways[0]
        size = len(range(len(question.target))[points])
        if len(totals) > MOST_BOOTSTRAPPED or len(influence.totals.ways) > 1:
            values, vectors = np.linalg.eigh(influence.totals.covariance())
            moves = rng.normal(size=(count, len(values))) @ (vectors * np.sqrt(np.abs(values))).T
        else:
            weights = (
                rng.standard_exponential((s.stop - s.start, len(totals)))
                for s in chunks(count, len(totals))
            )
            moves = np.vstack([(w / w.mean(axis=1, keepdims=True) - 1) @ totals for w in weights])
        if written is not None and written.draws is not None and influence.on_shared is not None:
            moves += (written.draws.reshape(count, -1) - written.best) @ influence.on_shared
        parts.append(np.array([by_side(move, size) for move in moves]))
    return np.concatenate(parts, axis=2)


def robust_interval(draws: Array, level: float, simultaneous: bool) -> Array:
    """The shortest interval that holds both bounds in ``level`` of the draws, shaped (2, m).

    It is Giacomini and Kitagawa's (2021) robust credible region. ``draws`` is (draws, 2, m).
    """
    count = len(draws)
    if simultaneous:
        with np.errstate(invalid="ignore"):
            ranks = (draws * [[-1], [1]]).argsort(axis=0).argsort(axis=0) * np.isfinite(draws)
        worst = np.sort(ranks.max(axis=(1, 2)))[int(np.ceil(level * count)) - 1]
        return np.array(
            [-np.sort(-draws[:, 0], axis=0)[worst], np.sort(draws[:, 1], axis=0)[worst]]
        )
    found, kept = np.empty(draws.shape[1:]), int(np.ceil(level * count))
    for point, (lower, upper) in enumerate(draws.transpose(2, 1, 0)):
        order = np.argsort(lower)
        # Leave out the lowest few, and then the highest of the rest.
        starts = np.unique(np.linspace(0, count - kept, 41).astype(int))
        ends = np.array([np.partition(upper[order[k:]], kept - 1)[kept - 1] for k in starts])
        lows = lower[order[starts]]
        with np.errstate(invalid="ignore"):
            lengths = np.where(np.isfinite(ends), ends, 0) - np.where(np.isfinite(lows), lows, 0)
        found[:, point] = lows[np.argmin(lengths)], ends[np.argmin(lengths)]
    return found

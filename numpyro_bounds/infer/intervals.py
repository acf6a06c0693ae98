"""From each row's influence on the bounds to confidence intervals."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from ..classes.base import Posed
from ..classes.estimate import BLOCK, blocks
from ..classes.influence import Influence
from ..classes.question import Question
from ..core.arrays import Array, location_scale, side_by_side
from ..core.chance import folded_normal_quantile
from ..core.checks import confidence_level
from ..model.sites import Points
from ..solve.program import Solution

# A band's critical value comes from this many normal draws, which fix it to about 1%.
BAND_DRAWS = 4000
DISPLACED_ROWS = 200


@dataclass(frozen=True)
class Confidence:
    """Intervals at ``level``, or none. With ``simultaneous`` they hold at all points together."""

    level: float | None = 0.95
    simultaneous: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", confidence_level(self.level))
        if not isinstance(self.simultaneous, bool | np.bool_):
            raise ValueError(f"`simultaneous` must be True or False; got {self.simultaneous!r}.")


def by_side(values: Array | float, count: int) -> Array:
    """One value for both sides of each point, or one for each, shaped (2, count)."""
    return np.broadcast_to(
        np.reshape(values, (-1, count)) if np.ndim(values) else values, (2, count)
    )


def _pointwise_level(influence: Influence, level: float) -> float:
    """The level at which intervals hold at each point, if they hold at all with ``level``."""
    covariance = influence.totals.covariance()
    errors = np.sqrt(np.diag(covariance))
    varying = errors > 1e-9 * errors.max(initial=0.0)
    if varying.sum() < 2 or not np.isfinite(covariance).all():
        return level
    values, vectors = np.linalg.eigh(
        (covariance / errors.clip(1e-300) / errors.clip(1e-300)[:, None])[np.ix_(varying, varying)]
    )
    root = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T
    draws = np.random.default_rng(0).normal(size=(BAND_DRAWS, len(root))) @ root
    return max(float(2 * ndtr(np.quantile(np.abs(draws).max(axis=1), level)) - 1), level)


def _student(question: Question, normal: Array) -> Array:
    """A normal critical value, for a variance with the sample's degrees of freedom."""
    freedom = question.graph.sample.freedom
    return stdtrit(freedom, ndtr(normal)) * np.sqrt(1 + 1 / freedom)


def _displacement(question: Question) -> Array:
    """Each objective's change if a line of slope one in each standardised cause is added."""
    graph = question.graph
    sites = list(question.structure.sites)
    target = question.target
    center, scale = location_scale(graph.matrix(sites), graph.sample.weights)
    rows = graph.sample.thinned(most=DISPLACED_ROWS)[0]
    units = target.units(graph, rows)[0] if target.following else Points(rows)

    def lines(points: Points) -> Array:
        values = graph.settle(points).values
        return (side_by_side([values[name] for name in sites], len(points)) - center) / scale

    return target.combine(graph, units, lines).mean(axis=1)


def _weak_extension(question: Question, level: float) -> Array:
    """How much further each side must reach, as the first stage is weak or many-valued: (2, m)."""
    instruments = question.structure.instruments
    if instruments is None or instruments.relevance.mean_unmoved.size:
        return np.zeros((2, 1))
    linear, direct = instruments.linear, np.zeros(instruments.x.shape[1])
    if size := question.loss.direct_effect / question.graph.outcome_scale[1]:
        pulls = (instruments.index @ linear.combination).T * instruments.sample.weights
        direct = size * np.abs(pulls @ instruments.direct).sum(axis=1)
    shortfall = linear.shortfall(float(_student(question, ndtri((1 + level) / 2))), direct)
    if not np.abs(shortfall).max() > 1e-9:
        return np.zeros((2, 1))
    moved = _displacement(question)
    with np.errstate(invalid="ignore"):
        parts = [
            np.where(moved > 0, shortfall[s], shortfall[1 - s]) * np.abs(moved) for s in (0, 1)
        ]
    return np.where(np.abs(moved) > 1e-9, parts, 0.0).sum(axis=2)


def margins(question: Question, posed: Posed, solution: Solution, confidence: Confidence) -> Array:
    """How far to widen each bound, in the program's units, shaped (2, m)."""
    count, level, found = len(question.target), confidence.level, []
    assert level is not None
    influences: Iterator[Influence] = (
        posed.influence(solution, points) for points in blocks(count)
    )
    if confidence.simultaneous and count <= BLOCK:
        influences = iter([first := next(influences)])
        level = _pointwise_level(first, level)
    elif confidence.simultaneous:
        level = _pointwise_level(
            posed.influence(solution, slice(None, None, -(-count // (2 * BLOCK)))), level
        )
    for points, influence in zip(blocks(count), influences, strict=True):
        size = len(range(count)[points])
        errors = by_side(np.sqrt(influence.totals.variances()), size)
        ratio = np.minimum(influence.bias / np.maximum(errors, 1e-300), 10)
        each = 2 * ((1 + level) / 2) ** (1 / influence.contenders) - 1
        critical = _student(question, folded_normal_quantile(ratio, each) - ratio)
        # With no events seen, the exact interval allows for this many (Clopper and Pearson, 1934).
        unseen = -np.log((1 - level) / 2) * by_side(influence.one_event, size)
        found.append(np.hypot(critical * errors, unseen))
    widths = np.hstack(found)
    return (
        np.maximum(widths + _weak_extension(question, level), widths / 2) if posed.wald else widths
    )

"""What to set beside the bounds: the naive regression, two-stage least squares, and the slope."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..bases import SplineBasis
from ..classes import STANDARD_MODELS
from ..classes.question import Question
from ..core.arrays import Array, side_by_side, solve_gram
from ..estimands import Slope
from ..first_stage.two_stage import TwoStage, two_stage
from ..infer.answer import Answer
from ..infer.intervals import Confidence
from ..model.sites import Points
from ..solve.solvers import Exact

AVERAGED_ROWS = 2000


def _applied(question: Question, features: Callable[[Array], Array], slopes: Array) -> Array:
    """The target for one curve that all units share, and which passes through the data's mean."""
    graph, target = question.graph, question.target
    rows, sample = graph.sample.thinned(most=AVERAGED_ROWS)

    def curve(points: Points) -> Array:
        x = side_by_side([points.values[name] for name in target.sites], len(points))
        return features(x) @ slopes

    weights = sample.weights * target.shares(graph, Points(rows))
    each = target.combine(graph, Points(rows), curve)[:, :, 0]
    means = each[:, 0] if each.shape[1] == 1 else each @ weights / weights.sum()
    rows, sample = graph.working
    usual = sample.weights @ (features(graph.matrix(target.sites, rows)) @ slopes)
    return means + target.levels * (graph.outcome_scale[0] - usual)


def naive_regression(question: Question) -> Array:
    """The objectives by a regression on the treatment and the controls, with no instrument."""
    graph, (center, scale) = question.graph, question.graph.outcome_scale
    x, (rows, sample) = graph.matrix(question.target.sites), graph.working
    size = int(np.clip(sample.draws / 20 / x.shape[1], 2, 6))
    basis = SplineBasis(size).fit(x[rows], weights=sample.weights)

    def load(some: slice) -> Array:
        return np.column_stack([basis(x[some]), (graph.y[some] - center) / scale])

    within = question.evidence.adjustment.controls.partial(load, basis.size + 1).gram
    return _applied(question, basis, scale * solve_gram(within[:-1, :-1], within[:-1, -1]))


def textbook(question: Question, level: float | None) -> TwoStage | None:
    """Two-stage least squares on the sites that are set, if they have instruments."""
    graph = question.graph
    evidence = question.evidence
    sites = question.target.sites
    if not evidence.raw.size or set(sites) & set(graph.named("instrument")):
        return None
    return evidence.once(
        (TwoStage, tuple(sites), level),
        lambda: two_stage(
            graph.matrix(sites), graph.y, evidence.raw, evidence.adjustment, level or 0.95
        ),
    )


def textbook_line(question: Question, found: TwoStage) -> tuple[Array, Array]:
    """The objectives on that line, and their standard errors from its slopes'."""
    graph, levels = question.graph, question.target.levels
    origin, unit = levels * graph.outcome_scale[0], np.eye(np.size(found.estimate))
    moved = np.array([_applied(question, lambda x: x, slopes) - origin for slopes in unit]).T
    of_mean = levels * graph.outcome_scale[1] / np.sqrt(graph.sample.counting_copies.effective)
    errors = np.hypot(np.linalg.norm(moved * found.standard_error, axis=1), of_mean)
    return origin + moved @ np.atleast_1d(found.estimate), errors


def average_slope(answer: Answer, among: str | None = None, *more: object) -> Answer:
    """The answer about the average slope: ``among`` others, or with ``more`` assumptions."""
    loss, method = answer.question.loss, answer.method
    if isinstance(loss.estimand, Slope) and among is None and not more:
        return answer
    estimand = Slope(
        loss.estimand.site, wrt=answer.question.target.sites[0], among=among or loss.estimand.among
    )
    convex = not any(part.fitted and part.fitted.obstacle() for part in answer.parts)
    method = replace(
        method,
        solver=Exact() if convex else method.solver,
        confidence=Confidence(method.confidence.level),
        classes=STANDARD_MODELS if among else method.classes,
    )
    return answer.asking(method, estimand=estimand, assume=(*loss.assume, *more))

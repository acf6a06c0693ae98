"""Testing shapes by the average slope, of which the data say far more than of a curve."""

import numpy as np

from ..classes.base import NoBounds
from ..classes.question import Question
from ..core.checks import listed
from ..estimands import Slope
from ..solve.program import SIDES
from ..solve.solvers import Exact, Solver
from .intervals import Confidence
from .limits import limits
from .part import Part, refused, solve_part

# A shape is rejected if the average slope's interval at this level holds no slope that it allows.
LEVEL = 0.999


def _by_slope(question: Question, part: Part) -> NoBounds | None:
    loss, (cause, *others) = question.loss, question.graph.causes
    if others or part.posed is None or not part.posed.estimated:
        return None
    asked = question.asking(
        estimand=Slope(loss.estimand.site, wrt=cause, among=loss.estimand.among)
    )
    least, most = question.evidence.once((limits, loss), lambda: limits(asked))
    if np.isinf([least, most]).all():
        return None
    free = asked.asking(assume=[item for item in loss.assume if item not in loss.shapes])
    anything = SIDES[:, None] * np.full(len(least), np.inf)
    low, high = solve_part(part.model_class, free, Exact(), Confidence(LEVEL), anything).intervals
    broken = np.flatnonzero((low > most) | (high < least))
    if not len(broken):
        return None
    alone = [s for s in loss.shapes if np.isfinite(limits(asked.asking(assume=[s]))).any()]
    j = broken[0]
    return NoBounds(
        "rejected",
        f"The data contradict {listed(alone or loss.shapes)}. With {LEVEL:.1%} confidence the "
        f"average slope is from {low[j]:.3g} to {high[j]:.3g}. Drop or weaken the assumption.",
    )


def after_tests(question: Question, parts: list[Part], solver: Solver) -> list[Part]:
    """The parts, with those rejected whose slope breaks a shape.

    A class that cannot test a shape in full falls with the classes that can.
    """
    if all(question.obeys(shape) for shape in question.loss.shapes):
        return parts
    reasons = [_by_slope(question, part) for part in parts]
    parts = [refused(p, r, solver) if r else p for p, r in zip(parts, reasons, strict=True)]
    rejections = [part.refusal for part in parts if part.rejected and part.refusal]
    if rejections and all(p.rejected or (p.posed and not p.posed.tests_shapes) for p in parts):
        return [p if p.rejected else refused(p, rejections[0], solver) for p in parts]
    return parts

"""Why the data cannot bound an estimand, and what would help."""

import numpy as np

from ..assumptions import OutcomeRange, RelativeCurvature
from ..core.checks import listed
from .base import NoBounds
from .question import Question

RANGE = "`assume=[OutcomeRange(low, high)]`"


def remedies(question: Question, *options: str) -> str:
    """A sentence of things to try, with the outcome's range unless one is in force."""
    ranged = any(isinstance(shape, OutcomeRange) for shape in question.shapes)
    options = (*options, *([] if ranged else [f"state the outcome's range with {RANGE}"]))
    sentence = "; or ".join(options)
    return f" {sentence[0].upper()}{sentence[1:]}." if sentence else ""


def _directions(question: Question) -> str:
    names, unmoved = question.graph.labels(*question.structure.sites), question.structure.unmoved
    alone = np.linalg.norm(unmoved, axis=1) > 0.98
    found = [repr(name) for name, flag in zip(names, alone, strict=True) if flag]
    rest = np.linalg.svd(unmoved * ~alone[:, None], full_matrices=False)[0]
    rest = rest[:, : unmoved.shape[1] - alone.sum()]
    for direction in rest.T[:3]:
        pairs = zip(direction, names, strict=True)
        terms = [f"{weight:+.2f}·{name!r}" for weight, name in pairs if abs(weight) > 0.1]
        found.append(" ".join(terms) + " (standardised)")
    more = f"; and {rest.shape[1] - 3} more combinations" if rest.shape[1] > 3 else ""
    return "; ".join(found) + more


def instrument_names(question: Question) -> str:
    return listed(question.graph.columns_given(*question.graph.exogenous), 4)


def why_unidentified(question: Question) -> str:
    """For a curve that the instruments cannot fix."""
    graph, structure = question.graph, question.structure
    causes = listed(graph.labels(*graph.causes))
    instruments = instrument_names(question)
    if structure.instruments is None:
        return (
            f"Nothing moves {causes} but its own noise, which may be confounded without limit."
            + remedies(question, "add an instrument", "give a mediator a finite `leak`")
        )
    if structure.instruments.adjustment.determined or not structure.instruments.count:
        adjusted = "covariates" if graph.named("covariate") else "fixed effects"
        return (
            f"The {adjusted} all but determine the instrument {instruments}, so no units that are "
            "alike have different values of it, as in a regression discontinuity."
            + remedies(question, "adjust only for what the instrument needs")
        )
    if not structure.relevant:
        return (
            f"By a test at 1%, {instruments} moves neither the mean nor the spread of "
            f"{_directions(question)}." + remedies(question, "add a stronger instrument")
        )
    few = np.isfinite(structure.values)
    has = f"takes {structure.values:g} values" if few else "has too few dimensions"
    options = ["limit how it bends with `assume=[RelativeCurvature(2)]`"]
    options = options if not question.loss.stated(RelativeCurvature) else []
    options += ["assume a straight line with `basis=PolynomialBasis(1)`"]
    return f"The instrument {instruments} {has}, which cannot fix a curve." + remedies(
        question, *options
    )


def require_overlap(question: Question) -> None:
    """Refuse to lend the effect in the units that the instrument moves to any others."""
    group, graph = question.structure.overlap.unmoved, question.graph
    if group is None or not question.structure.relevant:
        return
    names = [graph.labels(*graph.named("covariate"))[column] for column in group.columns]
    where = " and ".join(
        f"{name!r} is {low:g}" if low == high else f"{name!r} is from {low:g} to {high:g}"
        for name, low, high in zip(names, group.low, group.high, strict=True)
    )
    others = f"ask about the others with `among={{{names[0].partition('=')[0]!r}: [...]}}`"
    fails = (
        f"does not move {listed(graph.labels(*graph.causes))}" if group.varies else "does not vary"
    )
    raise NoBounds(
        "unbounded",
        f"Where {where}, in {group.share:.0%} of the rows, the instrument {fails}, so "
        "nothing is known of the effect there."
        + remedies(
            question,
            others if np.array_equal(group.low, group.high) else "leave those rows out",
            "ask for `estimand='slope', among='compliers'`",
            "assume one effect for all with `assume=[AdditiveConfounding()]`",
        ),
    )


def refuse_unless_shapes_help(question: Question) -> None:
    """For an unidentified curve: stop, unless an assumption or a moved direction could bound it."""
    structure = question.structure
    partly_moved = 0 < structure.unmoved.shape[1] < structure.width
    if question.loss.nonparametric:
        helps = bool(question.loss.shapes)
    else:
        helps = (
            bool(question.shapes) or partly_moved or (structure.relevant and structure.width > 1)
        )
    if not helps:
        raise NoBounds("unbounded", why_unidentified(question))

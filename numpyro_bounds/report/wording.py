"""What a result says in words: its assumptions, and a cause and a remedy for every warning."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..assumptions import AdditiveConfounding, NoDefiers, RankInvariance, RelativeCurvature
from ..classes.question import Question
from ..classes.reasons import remedies
from ..core.arrays import Array, largest, level_count, standardise
from ..core.checks import listed
from ..infer.answer import Answer
from ..model.graph import Graph

# A few rows dominate a column if each holds this share of its variance, and together half.
DOMINANT_SHARE, MOST_DOMINANT = 0.04, 5
MOST_NAMED = 4


def counted(names: list[str], noun: str) -> str:
    """A few names, or just how many there are."""
    return ", ".join(names) if len(names) <= MOST_NAMED else f"{len(names)} {noun}"


def population(question: Question) -> str:
    among = question.loss.estimand.among or question.graph.names.get("among")
    if isinstance(among, Mapping):
        shown = {n: np.ravel(np.array(v, object)).tolist() for n, v in among.items()}
        return " where " + " and ".join(
            f"{n} is {' or '.join(map(str, v))}" for n, v in shown.items()
        )
    return "" if among is None else f" among {'the ' * (among != 'compliers')}{among}"


def estimand(question: Question) -> str:
    graph, target = question.graph, question.target
    label = target.functional.label.replace("{outcome}", "\0").replace(
        "{treatment}", ", ".join(graph.labels(*target.sites))
    )
    return label.replace("\0", graph.labels(graph.outcome)[0]) + population(question)


def _graph(question: Question) -> str:
    graph = question.graph

    def names(*sites: str) -> str:
        return counted(graph.columns_given(*sites), "columns")

    if graph.instrumented:
        line = f"{names(*graph.exogenous)}, as good as random, can move {names(graph.outcome)} "
        line += f"only through {names(*graph.causes)}"
    else:
        parts = [f"{names(graph.outcome)} depends directly on {names(*graph.causes)}"]
        parts += [f"it is confounded with {names(*graph.confounded)}"] * bool(graph.confounded)
        parts += [f"{names(*graph.exogenous)} is independent of the confounding"] * bool(
            graph.exogenous
        )
        line = "; ".join(parts)
    given = [counted(graph.columns_given(*graph.named("covariate")), "covariates")]
    given += [f"fixed effects of {names(*graph.effects)}"] * bool(graph.effects)
    given += ["boosted trees of the covariates"] * bool(question.evidence.adjustment.learned.size)
    return f"Graph: {line}" + (", given " + " and ".join(filter(None, given)) if any(given) else "")


def _models(answer: Answer) -> Iterator[str]:
    question, kinds = answer.question, [part.model_class for part in answer.parts]
    if len(kinds) == 1:
        yield f"{kinds[0].name.capitalize()}: {kinds[0].assumes}"
    else:
        yield "Any one of these models: " + "; ".join(
            f"{kind.name.capitalize()}, {kind.assumes}" for kind in kinds
        )
    graph = question.graph
    if not question.loss.nonparametric and graph.response and not kinds[0].alone:
        (name, *_), size = graph.own, sum(np.size(latent.value) for latent in graph.own.values())
        yield f"Basis: {graph.names.get(name, ['that of the model'])[0]}, with {size} functions"
    for part in answer.parts:
        yield from part.fitted.describe(question) if part.fitted else ()


def assumptions(answer: Answer) -> tuple[str, ...]:
    question, loss = answer.question, answer.question.loss
    outcome = question.graph.labels(question.graph.outcome)[0]
    found = [_graph(question), *_models(answer)]
    if question.curvature is not None and not answer.parts[0].model_class.alone:
        found.append(question.curvature.describe(outcome))
    if answer.slack or question.stated_slack is not None:
        origin = "the misfit beyond chance, " if question.stated_slack is None else ""
        found.append(
            f"Slack: {answer.slack:.3g} standard deviations of {outcome} ({origin}{loss.norm})"
        )
    if loss.points != "crossed":
        found.append(f"Constraints: at {loss.points} random rows only")
    for item in question.assumptions:
        if isinstance(item, RankInvariance | AdditiveConfounding | NoDefiers):
            found.append(repr(item))
        elif not isinstance(item, RelativeCurvature) or np.isinf(item.ratio):
            found.append(
                item.describe(outcome)
                + ", as the outcome has two values" * (item not in loss.assume)
            )
    return tuple(dict.fromkeys(found))


def _dominant_rows(graph: Graph, values: Array) -> list[Any]:
    """The names of the few rows, if any, that hold over half the variance of a column."""
    sample = graph.sample
    if sample.draws < 50 or level_count(values, 3) < 3:
        return []
    shares = sample.weights * standardise(values, sample.weights) ** 2 / sample.counts
    big = np.flatnonzero(shares > DOMINANT_SHARE)
    rows = big[largest(shares[big], min(MOST_DOMINANT, 1 + len(values) // 50))]
    if shares[rows].sum() < 0.5:
        return []
    names = graph.names.get("rows", range(graph.size))
    return [names[graph.origin[row]] for row in rows]


def _unbounded(answer: Answer) -> Iterator[str]:
    question, reasons = answer.question, []
    is_open = (answer.status == "unbounded").any(axis=0)
    stated = bool(question.loss.shapes)
    treatments = listed(question.graph.labels(*question.target.sites))
    for part in answer.standing:
        own = (part.status == "unbounded").any(axis=0)
        if (
            part.refusal is not None
            and part.refusal.status == "unbounded"
            and (own.any() or not stated)
        ):
            reasons.append(part.refusal.reason)
        elif part.posed is not None and (own & part.posed.task.wanted).any():
            reasons.append(part.posed.why_unbounded())
    reasons = reasons[:1]
    for part in answer.standing:
        if (
            part.posed is not None
            and ((part.status == "unbounded") & ~part.posed.task.wanted).any()
        ):
            outside = f"A point, or `baseline`, lies outside the observed values of {treatments}."
            outside += remedies(
                question, "move it", "name a `basis` such as `PolynomialBasis(1)` to extrapolate"
            )
            reasons.append(part.posed.why_unwanted() or outside)
            break
    if reasons and is_open.any():
        yield f"Unbounded at {is_open.sum()} of {len(is_open)} points. " + " ".join(reasons)
    elif reasons:
        yield "Only the outcome's range limits the answer. " + " ".join(reasons)
    if (question.outside & ~is_open).any() and not question.loss.nonparametric:
        yield (
            f"Some points lie outside the observed values of {treatments}. Their bounds "
            "extrapolate the basis, which the data cannot check there."
        )


def notes(answer: Answer) -> Iterator[str]:
    """One message for each thing that the user should act on."""
    question = answer.question
    status = answer.status
    graph = answer.question.graph
    yield from _unbounded(answer)
    rejected = [
        (p.model_class.name, p.refusal.reason) for p in answer.parts if p.rejected and p.refusal
    ]
    if status[0, 0] == "rejected":
        yield "Rejected. " + rejected[0][1]
    elif rejected:
        names = " and ".join(name for name, _ in rejected)
        yield f"Left out of the answer: the {names} model. Under it: {rejected[0][1]}"
    if (short := (status == "not_converged").any(axis=0)).any():
        steps = "Raise `num_steps`, change the learning rate, or try the exact solver."
        yield (
            f"Not converged at {short.sum()} of {len(short)} points, so those bounds are NaN; "
            "`diagnostics()` has the values reached. "
            + (
                steps
                if answer.method.solver.takes_steps
                else "The solver failed; rescale the data, or drop an assumption."
            )
        )
    finite = np.isfinite(answer.bounds)
    if answer.method.confidence.level is not None and (np.isnan(answer.intervals) & finite).any():
        yield "A standard error could not be computed, so some intervals are NaN."
    if (np.isinf(answer.intervals) & finite).any():
        yield (
            "The instrument is too weak for a finite interval: an Anderson–Rubin test cannot "
            "reject even the steepest slopes. Rely on `ci_lower` and `ci_upper`, not the bounds."
        )
    if question.evidence.adjustment.incomplete and finite.any():
        yield (
            "The covariates still predict both the instrument and the outcome, in a way that "
            "neither terms nor boosted trees captured, so the answer may be biased. If you know "
            "that function of them, add it to `covariates`."
        )
    if question.loss.points != "crossed":
        yield (
            f"With {question.loss.points} random constraint points, a flexible guide can spike "
            "between them and has no finite optimum, and a stiff one depends on the draw. "
            "Prefer `points='crossed'`."
        )
    columns = zip(
        graph.labels(graph.outcome, *graph.causes),
        [graph.y, *graph.matrix(graph.causes).T],
        strict=True,
    )
    for name, values in columns:
        if rows := _dominant_rows(graph, values):
            yield (
                f"Rows {listed(rows)} hold over half the variance of {name!r}. Check them, or "
                "transform the column."
            )
    if status[0, 0] != "rejected":
        yield from (check.verdict for check in answer.checks.values() if not check.ok)

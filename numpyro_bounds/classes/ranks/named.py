"""The ranks class on a basis that is an assumption: the paper's program."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...assumptions import Leak
from ...core.arrays import Array
from ...core.runtime import generator
from ...first_stage.partialling import Controls
from ...guides import AutoGuide
from ...model.flows import with_full_flows
from ...model.nodes import cross, leak_deviations, place_nodes, separate_nodes
from ...model.sites import Points
from ...model.stage_error import StageError
from ..base import Checks, Fitted, Posed
from ..flow_checks import flow_checks, independence_check
from ..moments.equations import Anchored, Equations
from ..moments.fit import Fit
from ..moments.within_slack import Misfit, WithinSlack
from ..question import Question
from ..reasons import remedies, why_unidentified
from .ladder import Ladder
from .nodewise import Nodewise
from .noise import NodeUnits, residual_is_a_node
from .second_moment import SecondMoment


@dataclass(frozen=True, eq=False)
class Named(Fitted):
    """``identified`` says that the data alone fix the curve at each node."""

    fit: Fit
    units: NodeUnits
    misfit: Misfit
    identified: bool

    def _random_rows(self, question: Question) -> Array | None:
        if question.loss.points == "crossed":
            return None
        weights = self.fit.graph.sample.weights
        count = min(question.loss.points, np.count_nonzero(weights))
        return generator(question.seed).choice(len(weights), count, replace=False, p=weights)

    def _leak_gram(self, leak: Leak) -> Array:
        """ψ is orthonormal over the mediator's marginal, so the leak is just the spread of μ."""
        units, (first, second) = self.units, self.fit.equations.pairs
        nodes = place_nodes(
            units.graph, units.terms, [leak.site], profiles=1024, inner=8, exact=512, crossed=False
        )
        spread = leak_deviations(nodes, units.at(nodes.units))
        return (spread.T @ spread)[np.ix_(second, second)] * (first[:, None] == first)

    def _crossed(self, question: Question) -> Array:
        graph, terms = self.units.graph, self.units.terms
        crossing = cross(graph, terms, separate_nodes(graph, terms), question.structure)
        return self.fit.regressors(crossing.points.take(np.flatnonzero(crossing.weights)))

    def _reason(self, question: Question) -> str:
        if not self.identified:
            return why_unidentified(question)
        if question.loss.points != "crossed":
            return (
                "The guide can spike between the random constraint points. Use `points='crossed'`."
            )
        options = (
            ["use `guide=AutoSmooth`"]
            if question.auto_guide and question.auto_guide.nodewise
            else []
        )
        options += (
            ["use `guide=AutoLinear`"]
            if not options and question.auto_guide and question.auto_guide.curved
            else []
        )
        options += ["name a smaller basis"] if len(self.fit.equations.transform) > 2 else []
        return (
            "At some values of the noise, the treatment varies too little to fix every function of "
            "the basis." + remedies(question, *options)
        )

    def smooth(self, question: Question) -> WithinSlack:
        rows, fit = self._random_rows(question), self.fit
        return WithinSlack(
            question,
            fit,
            self.misfit,
            self.identified,
            self._reason(question),
            partial(self._crossed, question),
            None if rows is None else fit.regressors(Points(rows)),
            {leak.site: self._leak_gram(leak) for leak in question.loss.leaks},
        )

    def pose(self, question: Question) -> Posed:
        if self.identified and not (question.auto_guide and question.auto_guide.nodewise):
            return self.smooth(question)
        smooth = partial(self.smooth, question) if self.identified else None
        rows, reason = self._random_rows(question), self._reason(question)
        return Nodewise(question, self.fit, self.units, self.misfit, rows, reason, smooth)

    def describe(self, question: Question) -> list[str]:
        guide = question.auto_guide
        assert guide is not None
        kind = guide.description
        if not self.identified and not guide.nodewise:
            kind = "any function of the noise, as the data do not identify the curve"
        return [f"Guide: {guide!r}, {kind}"]

    def checks(self, question: Question) -> Checks:
        yield from independence_check(self.fit.graph)
        yield "mean_misfit", self.misfit.check(question, self.identified)

    def further_checks(self, question: Question) -> Checks:
        fit = self.fit
        yield from flow_checks(fit.graph)
        batch = fit.batch(fit.graph.working[0])
        errors = fit.errors(batch, fit.coefficients)
        yield "variance_misfit", SecondMoment.fit(fit.graph, errors, batch.psi).check()


def fit_named(question: Question, guide: AutoGuide, identified: bool) -> Named:
    evidence, instruments = question.evidence, question.structure.instruments
    graph = with_full_flows(question.structure)
    leaking = tuple(column for leak in question.loss.leaks for column in graph.columns(leak.site))
    key = "ladder", guide.curved, leaking
    design, misfit = evidence.once(key, lambda: Ladder(graph, guide.curved, leaking).choose())
    stage = StageError(graph, question.written)
    units = NodeUnits(graph, design.node, design.node.covariates, stage, bool(design.node.margins))
    parts = design.treatment.transform, units, design.pairs, design.treatment.has_constant

    # With a stated slack it is the paper's program, unless something would then stand in for the
    # instrument: the flow's bends in a tie and a covariate, its overfitting, or fixed effects.
    anchor = (
        instruments
        if evidence.graph.instrumented and identified and not question.two_valued_treatment
        else None
    )
    if anchor is not None:
        exposed = (
            (graph.tied and not evidence.adjustment.empty) or anchor.overfits or bool(graph.effects)
        )
        wanted = (question.stated_slack is None or exposed) and not guide.nodewise
        anchor = anchor if wanted and not anchor.relevance.mean_unmoved.size else None

    def fit() -> Fit:
        if anchor is None:
            return Fit.of(Equations(graph, Controls.of(graph.sample), *parts))
        return Fit.of(
            Anchored(graph, evidence.adjustment.controls, *parts, anchor, residual_is_a_node(graph))
        )

    return Named(evidence.once((key, anchor is None), fit), units, misfit, identified)

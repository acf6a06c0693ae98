"""The ranks class under the curvature limit: a curve at each node, all of them smooth."""

from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, gram
from ...core.sample import PILOT_ROWS
from ...distributions.terms import Terms
from ...guides import AutoGuide
from ...model.flows import with_brief_flows
from ...model.stage_error import StageError
from ..base import Checks
from ..flow_checks import flow_checks, independence_check
from ..moments.equations import Anchored, Equations
from ..moments.fit import Fit
from ..moments.visible import Ellipsoid, Visible, visible_curvature
from ..moments.within_curvature import Limited
from ..question import Question
from .node import EVERY_TREATMENT, MOST_DEGREE, NO_TREATMENT, Feature, make_node
from .noise import NodeUnits, residual_is_a_node
from .second_moment import SecondMoment

# Beside the mean curve's amplitudes: how much units' curves may differ from it, and how much their
# levels and slopes may bend in the noise.
VARIATION, LEVEL_BEND, SLOPE_BEND = 0.3, 0.8, 0.35
# A parabola that only the instrument shows is cancelled by the confounding, which in this class
# must then bend as well. So what it has beyond the regressions' counts this many times.
HIDDEN_WEIGHT = 2.0
# With several treatments, a product's degree may be this with a treatment's own noise. With
# another's it may be the second for up to three treatments, and else the third.
MOST_OWN_DEGREE, MOST_CROSS_DEGREE = 4, (3, 2)
# A free guide's products may have this many degrees more.
FREE_DEGREES = 3
# With this many rows, the products left out would bias the fit by more than its standard error. So
# the other guides' may have this many degrees more. Two would lose coverage on `own-peak`.
MANY_ROWS, MANY_ROWS_DEGREES = 50_000, 1


def _amplitudes(visible: Visible, features: list[Feature], free_guide: bool, rows: int) -> Array:
    """For each ψ and φ: the amplitude of their product, or NaN if it is left out."""
    width, degrees = visible.owners.max() + 1, visible.degrees
    table = np.tile(VARIATION * visible.limit.amplitudes[:, None], len(features))
    table[:, 0] = visible.limit.amplitudes
    for column, feature in zip(table.T[1:], features[1:], strict=True):
        parabola = visible.parabola(feature.owner)
        finer = rows >= MANY_ROWS and feature.degree < MOST_DEGREE - 1
        most: Array = MOST_DEGREE + max(FREE_DEGREES * free_guide, MANY_ROWS_DEGREES * finer)
        if width > 1 and feature.owner != EVERY_TREATMENT:
            own = (visible.owners == feature.owner) & (feature.owner != NO_TREATMENT)
            most = np.where(own, MOST_OWN_DEGREE, MOST_CROSS_DEGREE[int(width > 3)])
        column[degrees == 0] = LEVEL_BEND * feature.level * parabola
        column[degrees == 1] = SLOPE_BEND * feature.slope * parabola
        column[(degrees > 0) & (degrees + feature.degree > most)] = np.nan
        if feature.leak is not None:
            # The leak's coefficients are left out of the fit, and limited by the leak alone.
            column[:] = np.where(degrees + feature.degree <= 3 + (width == 1), 0.0, np.nan)
    return table


def _on_products(limit: Ellipsoid, table: Array, pairs: tuple[Array, Array]) -> Ellipsoid:
    """The limit with the table's amplitudes, and each held curve varying with each of φ."""
    limit, second = limit.take(pairs[0]), pairs[1]
    shares = (second == np.unique(second)[:, None]) * np.where(second == 0, 1.0, VARIATION)
    curves = (shares[:, None] * limit.curves).reshape(-1, len(second))
    return Ellipsoid(table[pairs], curves, limit.unresolved * (second == 0))


@dataclass(frozen=True, eq=False)
class _Limited(Limited):
    def describe(self, question: Question) -> list[str]:
        guide = question.auto_guide
        return [f"Guide: {guide!r}, {guide.description}"] if guide and question.guide else []

    def checks(self, question: Question) -> Checks:
        return independence_check(self.fit.graph)

    def further_checks(self, question: Question) -> Checks:
        fit = self.fit
        yield from flow_checks(fit.graph)
        batch = fit.batch(fit.graph.working[0])
        errors = fit.errors(batch, self.linearisation.best)
        yield "variance_misfit", SecondMoment.fit(fit.graph, errors, batch.psi[:, :4]).check()


def fit_limited(question: Question, guide: AutoGuide) -> Limited:
    structure, graph = question.structure, with_brief_flows(question.structure)
    visible, node = visible_curvature(structure, HIDDEN_WEIGHT), make_node(question, graph, guide)
    table = _amplitudes(visible, node.features, guide.nodewise, len(graph.y))
    first, second = np.nonzero(~np.isnan(table))
    pairs = first, second
    terms = Terms(tuple(range(graph.covariates(slice(1)).size)))
    units = NodeUnits(graph, node, terms, StageError(graph, question.written, exact=False), False)
    parts = graph, question.evidence.adjustment.controls, visible.transform, units, pairs, True
    instruments = structure.instruments
    if instruments and question.graph.instrumented and not instruments.relevance.mean_unmoved.size:
        fit = Fit.of(Anchored(*parts, instruments, residual_is_a_node(graph)))
    else:
        fit = Fit.of(Equations(*parts))

    leaks = {}
    for leak in question.loss.leaks:
        # The leak is measured with the mediator drawn apart from its own noise.
        rows, sample = graph.sample.thinned(most=PILOT_ROWS)
        phi = units.at(graph.units(rows))
        own = np.array([f.leak == leak.site for f in node.features])
        spreads = (
            gram(fit.batch(rows).psi, sample.weights),
            gram((phi - sample.weights @ phi) * own, sample.weights),
        )
        leaks[leak.site] = spreads[0][np.ix_(first, first)] * spreads[1][np.ix_(second, second)]
    return _Limited(fit, _on_products(visible.limit, table, pairs), question, True, leaks)

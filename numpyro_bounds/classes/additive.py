"""Additive confounding: E[y − g(x) | z, covariates] is free of z, whatever the first stage."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..assumptions import AdditiveConfounding
from ..bases import HarmonicBasis
from ..core.arrays import Array, inverse_root, regress, side_by_side, solve_gram, standardise
from ..core.chance import beyond_chance
from ..core.checks import listed
from ..core.sample import PILOT_ROWS, Totals
from ..first_stage.coding import MOST_CELLS
from ..first_stage.instruments import Instruments
from ..first_stage.partialling import Rows
from ..first_stage.score_tests import score_test
from ..model.consistency import check_rows
from ..model.sites import Points
from .base import Check, Checks, Fitted, ModelClass, NoBounds, Posed
from .moments.equations import Equations, Maps, UnitFeatures
from .moments.features import TreatmentFeatures
from .moments.fit import Fit
from .moments.visible import visible_curvature
from .moments.within_curvature import Limited
from .moments.within_slack import Misfit, WithinSlack
from .question import Question
from .reasons import instrument_names, refuse_unless_shapes_help, remedies, why_unidentified

# The main call warns of overidentification only if it is beyond doubt.
OVERIDENTIFICATION_LEVEL = 0.001
# Under the curvature limit, finer curves in the instrument than this tell nothing more.
MOST_INSTRUMENT_CURVES = 10
# The max norm is imposed at this many rows.
MAX_NORM_ROWS = 512


class Additive(ModelClass):
    name = "additive"
    assumes = "the confounder only adds to the outcome, as in two-stage least squares"
    keeps_ranks, additive = False, True

    def applies(self, question: Question) -> bool:
        graph = question.graph
        plain = graph.instrumented and graph.response and question.target.sites == graph.causes
        stated = bool(question.loss.stated(AdditiveConfounding))
        return plain and (stated or not question.two_valued_treatment)

    def fit(self, question: Question) -> Fitted:
        structure, instruments = question.structure, question.structure.instruments
        assert instruments is not None
        check_rows(question.graph)
        if (
            structure.relevant
            and instruments.relevance.mean_unmoved.size
            and not question.loss.shapes
        ):
            raise NoBounds("unbounded", _why_unbounded(question))
        limited = question.curvature is not None and not instruments.relevance.mean_unmoved.size
        functions = 0 if limited else structure.count_functions(question.graph.features)
        identified = limited or (
            structure.identifies(functions) and not instruments.relevance.mean_unmoved.size
        )
        if not identified:
            refuse_unless_shapes_help(question)

        def fit() -> Fitted:
            graph = question.graph
            if limited:
                visible = visible_curvature(structure)
                equations = _instrumented(question, instruments, visible.transform, True)
                return _Limited(Fit.of(equations), visible.limit, question)
            rows, sample = graph.working
            features = TreatmentFeatures.of(
                graph.features(Points(rows)), graph.matrix(graph.causes, rows), sample.weights
            )
            equations = _instrumented(
                question, instruments, features.transform, features.has_constant
            )
            return _Named(Fit.of(equations), identified)

        return question.evidence.once((self.name, limited), fit)


def _why_unbounded(question: Question) -> str:
    structure, graph = question.structure, question.graph
    if not (
        structure.relevant
        and structure.instruments
        and structure.instruments.relevance.mean_unmoved.size
    ):
        return why_unidentified(question)
    return (
        f"The instrument {instrument_names(question)} moves the spread of "
        f"{listed(graph.labels(*graph.causes))} but not its mean, which says nothing of a slope "
        "unless units keep their rank." + remedies(question, "state `assume=[RankInvariance()]`")
    )


@dataclass(frozen=True, eq=False)
class _Instrumented(Equations):
    """Two-stage least squares on ψ, with the index and ``curves`` of it as instruments.

    ``unmoved`` has the coefficients of the lines whose mean the instruments leave alone.
    """

    instruments: Instruments
    curves: HarmonicBasis | None
    unmoved: Array

    def further(self, rows: Rows) -> list[Array]:
        found = self.instruments
        curves = (
            found.columns(rows) if self.curves is None else self.curves(found.drivers[rows])[:, 1:]
        )
        return [found.x[rows], found.index[rows], curves]

    def moments(self, gram: Array) -> Array:
        """The instruments, orthonormal, as combinations of the columns."""
        width = self.instruments.x.shape[1]
        columns = np.eye(len(gram))[:, self.size + 1 :]
        x, index, curves = np.split(columns, [width, 2 * width], axis=1)
        if self.unmoved.size:
            # What the first stage fitted in those directions is noise, and no information.
            still = self.instruments.relevance.mean_unmoved
            index = index @ np.linalg.svd(still)[0][:, still.shape[1] :]
            return index @ inverse_root(index.T @ gram @ index, 1e-9)
        index = index @ inverse_root(index.T @ gram @ index, 1e-9)
        sizes = np.diag(curves.T @ gram @ curves)
        curves = curves - index @ (index.T @ gram @ curves)
        curves = curves[:, np.diag(curves.T @ gram @ curves) > 1e-8 * sizes]
        curves = curves @ inverse_root(curves.T @ gram @ curves, 1e-8)
        # The curves' chance correlation with the treatment would bias its slope towards the naive
        # regression's, so the index alone is left to identify the line.
        chance = np.linalg.lstsq(x.T @ gram @ index, x.T @ gram @ curves)[0]
        return np.hstack([index, curves - index @ chance])

    def maps(self, gram: Array) -> Maps:
        plain, moments = super().maps(gram), self.moments(gram)
        regressors = plain.regressors @ (
            np.eye(self.size) - self.unmoved @ np.linalg.pinv(self.unmoved)
        )
        return Maps(regressors, plain.outcome, moments @ (moments.T @ gram @ regressors))


def _instrumented(
    question: Question, instruments: Instruments, transform: Array, has_constant: bool
) -> _Instrumented:
    graph = question.graph
    size = transform.shape[1]
    width = instruments.x.shape[1]
    curves, (rows, sample) = None, graph.sample.thinned(most=PILOT_ROWS)
    if instruments.overfits or instruments.levels > MOST_CELLS:
        each = int(np.clip((size - 1) / width + 1.5, 4, max(sample.draws / 15 / width, 3)))
        each = each if question.curvature is None else min(each, MOST_INSTRUMENT_CURVES)
        curves = HarmonicBasis(max(each, 3)).fit(instruments.drivers[rows], weights=sample.weights)
    unmoved = np.empty((size, 0))
    if instruments.relevance.mean_unmoved.size:
        lines = (
            standardise(graph.matrix(graph.causes, rows), sample.weights)
            @ instruments.relevance.mean_unmoved
        )
        unmoved = regress(graph.features(Points(rows)) @ transform, lines, sample.weights)
    pairs = np.arange(size), np.zeros(size, int)
    controls = instruments.adjustment.controls
    return _Instrumented(
        graph,
        controls,
        transform,
        UnitFeatures(),
        pairs,
        has_constant,
        instruments,
        curves,
        unmoved,
    )


def _overidentification(question: Question, fit: Fit, coefficients: Array) -> Checks:
    """Whether several instruments tell one story, whatever the curve in their index."""
    instruments = question.structure.instruments
    assert instruments is not None
    width = instruments.x.shape[1]
    if (
        len(question.graph.columns_given(*question.graph.exogenous)) <= width
        or instruments.overfits
    ):
        return
    rows, sample = question.graph.sample.thinned(instruments.count, PILOT_ROWS)
    errors = fit.errors(fit.batch(rows), coefficients)
    controls = side_by_side([np.ones(len(rows)), instruments.index[rows]], len(rows))
    lines = instruments.adjustment.controls.residuals(standardise(instruments.coded))[rows]
    p_value = score_test(errors[:, None], lines, controls, sample)
    yield "overidentification", Check.of(
        p_value, p_value > OVERIDENTIFICATION_LEVEL,
        f"The instruments agree with each other (p = {p_value:.2g}).",
        f"The instruments disagree (test of overidentification, p = {p_value:.2g}). "
        "Either one of them acts on the outcome directly, which `DirectEffect` allows for, or they "
        "move units whose effects differ. The additive class stays in the hull.",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class _Limited(Limited):
    def checks(self, question: Question) -> Checks:
        return _overidentification(question, self.fit, self.linearisation.best)


@dataclass(frozen=True, eq=False)
class _Named(Fitted):
    """The fit on a basis that is an assumption."""

    fit: Fit
    identified: bool

    @cached_property
    def misfit(self) -> Misfit:
        fit, equations = self.fit, self.fit.equations
        assert isinstance(equations, _Instrumented)
        within = fit.partialled.gram
        moments = equations.moments(within)
        errors = fit.maps.outcome - fit.maps.regressors @ fit.coefficients
        rows, sample = fit.graph.sample.thinned(len(within), PILOT_ROWS)
        rest = fit.partialled.residuals(rows, fit.batch(rows).columns)
        scores = np.column_stack([rest @ moments, np.ones(len(rows))]) * (rest @ errors)[:, None]
        scores -= sample.weights @ scores
        covariance = Totals.of(sample, scores).covariance() * len(rows) / len(fit.graph.y)
        slopes = moments.T @ within @ fit.maps.regressors
        fitted = slopes @ solve_gram(slopes.T @ slopes, slopes.T, 1e-9)
        variance = np.sum(fitted * covariance[:-1, :-1])
        spare, unfitted = len(fitted) - np.trace(fitted), moments.T @ within @ errors
        excess = 0.0
        if spare > 0.5:
            excess = beyond_chance(
                unfitted @ unfitted, np.trace(covariance[:-1, :-1]) - variance, spare / 2
            )
        return Misfit(excess, variance + covariance[-1, -1], np.trace(fitted) + 1)

    def _pointwise(self) -> Array:
        fit, rows = self.fit, self.fit.graph.sample.thinned(most=MAX_NORM_ROWS)[0]
        return (
            fit.partialled.residuals(rows, fit.batch(rows).columns) @ fit.maps.instruments
            + fit.means
        )

    def pose(self, question: Question) -> Posed:
        reason = _why_unbounded(question)
        return WithinSlack(
            question, self.fit, self.misfit, self.identified, reason, self._pointwise
        )

    def checks(self, question: Question) -> Checks:
        return _overidentification(question, self.fit, self.fit.coefficients)

"""A discrete treatment, with nothing assumed of how units respond (Manski; Balke and Pearl)."""

from dataclasses import dataclass

import numpy as np

from ...assumptions import AdditiveConfounding, RelativeCurvature
from ...core.arrays import few_levels, fingerprint, level_count
from ...model.sites import Points
from ..base import Fitted, ModelClass, NoBounds, Posed
from ..question import Question
from .program import Types, keeps_ranks
from .table import Table

# The maps from arms to levels are listed if there are at most this many. Covariates multiply them
# by the strata, so then the levels must be fewer.
MOST_TYPES, MOST_ARMS = 1024, 10
MOST_OBSERVED_TYPES = 2200
MOST_LEVELS, MOST_LEVELS_WITH_COVARIATES = 32, 10


def _small_table(question: Question, levels: int) -> bool:
    instruments = question.structure.instruments
    assert instruments is not None
    few = levels <= max(question.graph.sample.draws / 3, 2)
    return few and instruments.levels <= MOST_ARMS and levels**instruments.levels <= MOST_TYPES


def _leaves_levels_free(question: Question, first: np.ndarray) -> bool:
    """Whether the model lets each unit have any mean outcome at each level."""
    graph = question.graph
    if question.loss.nonparametric:
        return True
    if not graph.response:
        size = sum(np.size(latent.value) for latent in graph.own.values())
        same = all(latent.noises for latent in graph.own.values())
        return same and size >= len(first) and not graph.shared([graph.outcome])
    points = Points(
        np.zeros(len(first), int), graph.split(graph.causes, graph.matrix(graph.causes, first))
    )
    features = graph.features(points)
    return np.linalg.matrix_rank(features / (np.abs(features).max(axis=0) + 1e-300)) == len(first)


class ResponseTypes(ModelClass):
    name = "response types"
    assumes = "nothing of how units respond to the instrument or to the treatment"
    alone = True

    def applies(self, question: Question) -> bool:
        graph, loss, guide = question.graph, question.loss, question.auto_guide
        simple = list(graph.confounded) == graph.causes and graph.parents.isdisjoint(
            graph.exogenous
        )
        simple &= all(graph.sites[name].role != "flow" for name in graph.exogenous)
        simple &= bool(graph.exogenous) and set(question.target.sites) == set(graph.causes)
        if (
            not simple
            or guide is None
            or not guide.curved
            or loss.points != "crossed"
            or loss.leaks
        ):
            return False
        adjusted = graph.named("covariate") or graph.effects
        found = few_levels(
            graph.matrix(graph.causes), MOST_LEVELS_WITH_COVARIATES if adjusted else MOST_LEVELS
        )
        if (
            found is None
            or loss.stated(AdditiveConfounding)
            or not _leaves_levels_free(question, found[0])
        ):
            return False
        if len(found[0]) > 2:
            limited = any(np.isfinite(item.ratio) for item in loss.stated(RelativeCurvature))
            return not limited and _small_table(question, len(found[0]))
        # Reaching units that the instrument never moves is for a guide that the user names.
        return _small_table(question, 2) or question.guide is None or guide.nodewise

    def fit(self, question: Question) -> Fitted:
        graph = question.graph
        instruments = question.structure.instruments
        target = question.target
        assert instruments is not None
        pooled = instruments.levels > MOST_ARMS
        observed = not target.uniform or target.functional.among is not None
        levels = level_count(fingerprint(graph.matrix(graph.causes)), MOST_LEVELS)
        if observed and levels > 2 and levels ** (instruments.levels + 1) > MOST_OBSERVED_TYPES:
            raise NoBounds(
                "unbounded",
                "With so many levels, an estimand that depends on each unit's own needs a curve. "
                "State `assume=[RelativeCurvature(2)]`, or `basis=PolynomialBasis(1)`.",
            )
        key = self.name, observed
        return _Tabulated(
            question.evidence.once(key, lambda: Table.of(graph, instruments, pooled, observed))
        )


@dataclass(frozen=True)
class _Tabulated(Fitted):
    table: Table

    def pose(self, question: Question) -> Posed:
        return Types(question, self.table)

    def describe(self, question: Question) -> list[str]:
        table = self.table
        lines = ["Ranks: units keep their rank in the treatment"] * keeps_ranks(question)
        if table.pooled:
            lines.append(
                f"Arms: the instrument is pooled into {table.shape[1] - 1}, by its mean treatment"
            )
        return lines

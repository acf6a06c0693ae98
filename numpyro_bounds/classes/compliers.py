"""The effect on compliers (Imbens and Angrist, 1994; Angrist, Graddy and Imbens, 2000)."""

from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array
from ..core.sample import leave_out
from ..estimands import Slope
from ..first_stage.instruments import Instruments
from ..model.target import Target
from .base import Fitted, ModelClass, NoBounds
from .estimate import Estimator, Linearised
from .question import Question
from .reasons import why_unidentified


class Compliers(ModelClass):
    name = "compliers"
    assumes = (
        "the instrument moves nobody the other way; units count as much as it moves them, and "
        "nothing is said of the rest"
    )
    alone = additive = True

    def applies(self, question: Question) -> bool:
        return question.loss.estimand.among == "compliers"

    def fit(self, question: Question) -> Fitted:
        structure, graph = question.structure, question.graph
        if structure.instruments is None or not graph.instrumented or structure.width > 1:
            raise ValueError("`among='compliers'` needs one treatment, and an instrument for it.")
        if not (question.two_valued_treatment or isinstance(question.loss.estimand, Slope)):
            raise ValueError(
                "With more than two values of the treatment, only the compliers' slope is "
                "identified. Ask for `estimand='slope'`."
            )
        if structure.instruments.relevance.mean_unmoved.size:
            reason = "The instrument leaves the treatment's mean alone, so there are no compliers."
            raise NoBounds(
                "unbounded", reason if structure.relevant else why_unidentified(question)
            )
        return _Wald(structure.instruments)


@dataclass(frozen=True, eq=False)
class _Wald(Estimator):
    instruments: Instruments

    def estimate(self, question: Question, target: Target, rows: Array) -> Linearised:
        graph = question.graph
        instruments = self.instruments
        weights = question.graph.sample.weights
        x, (center, scale) = graph.matrix(graph.causes)[:, 0], graph.outcome_scale
        spread = np.sqrt(weights @ (x - weights @ x) ** 2)
        outcomes = instruments.y[:, None]
        combination = np.ones((1, len(target))) / spread
        if question.two_valued_treatment:
            # The compliers' mean at a level is the effect of being at it on the outcome seen there.
            levels = np.array([x.min(), x.max()])
            at = target.settings(graph.causes)[:, 0]
            seen = (graph.y[:, None] - center) / scale * (x[:, None] == levels) * [-1, 1]
            outcomes = instruments.adjustment.controls.residuals(seen)
            matches = np.isclose(at[:, None], levels, 0, 1e-6 * np.ptp(levels))
            matches = np.where(matches.any(axis=1, keepdims=True) & target.fixed, matches, np.nan)
            combination = (target.weights @ matches).T * np.ptp(levels) / spread
        pull = instruments.index[:, 0] / (weights @ (instruments.index * instruments.x))
        slopes = (weights * pull) @ outcomes
        errors = outcomes[rows] - instruments.x[rows] * slopes
        errors *= np.sqrt(leave_out(1.0, instruments.adjustment.leverage(rows)))[:, None]
        reach = np.abs(combination).max(axis=0) * np.sign(combination[-1] + (combination[-1] == 0))
        pull = pull[rows, None]
        return Linearised(slopes @ combination, pull * errors @ combination, pull * reach)

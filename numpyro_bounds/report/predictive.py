"""Outcomes drawn around a fit, for the classes that have only a mean."""

from dataclasses import dataclass

import numpy as np

from ..bases import HarmonicBasis
from ..classes.question import Question
from ..core.arrays import Array, regress, side_by_side, standardise
from ..first_stage.score_tests import legendre
from ..infer.answer import Answer

# No row's variance is taken to be less than this share of the mean variance.
LEAST_VARIANCE = 0.05


@dataclass(frozen=True)
class Scatter:
    """The outcome's mean and variance at each row, by regression on all that causes it."""

    question: Question
    mean: Array
    variance: Array

    @classmethod
    def fit(cls, question: Question) -> "Scatter":
        graph = question.graph
        evidence = question.evidence
        weights = question.graph.sample.weights
        x, (center, scale) = graph.matrix(graph.causes), graph.outcome_scale
        curves = HarmonicBasis(6).fit(x, weights=weights)(x)
        instruments = question.structure.instruments
        noises = standardise(
            instruments.residual if instruments else graph.matrix(graph.confounded), weights
        )
        blocks = [curves, noises, *(legendre(noise, 3) for noise in noises.T)]
        blocks += [curves[:, 1 : 1 + x.shape[1]] * noise[:, None] for noise in noises.T]
        features = side_by_side(blocks, len(x))
        rest = evidence.adjustment.controls.residuals(
            side_by_side([features, (graph.y - center) / scale], len(x))
        )
        errors = rest[:, -1] - rest[:, :-1] @ regress(rest[:, :-1], rest[:, -1], weights)
        variance = np.maximum(
            features @ regress(features, errors**2, weights), LEAST_VARIANCE * (weights @ errors**2)
        )
        return cls(question, graph.y - scale * errors, scale**2 * variance)

    def around(self, mean: Array, rows: Array, rng: np.random.Generator) -> Array:
        """Outcomes with these means: two-valued if the data's are, and otherwise normal."""
        if self.question.evidence.two_valued:
            low, high = self.question.graph.y.min(), self.question.graph.y.max()
            return np.where(rng.uniform(low, high, mean.shape) < mean, high, low)
        return mean + np.sqrt(self.variance[rows]) * rng.normal(size=mean.shape)


def predictive(answer: Answer, draws: int, rng: np.random.Generator) -> Array:
    """Outcomes from the best fit for each row that was used, shaped (draws, rows)."""
    rows, fitted = answer.question.graph.positions, answer.parts[0].fitted
    found = fitted.predictive(rows, draws, rng) if fitted else None
    if found is not None:
        return found
    scatter = Scatter.fit(answer.question)
    return scatter.around(np.broadcast_to(scatter.mean[rows], (draws, len(rows))), rows, rng)

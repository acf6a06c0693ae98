"""A class whose models all agree on the estimand, so that it has an estimate to give."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..model.target import Target
from ..solve.exact import feasible_region
from ..solve.program import Program, Solution
from ..solve.solvers import Task
from .base import Fitted, Posed
from .influence import Influence, Tally, variance_rows
from .question import Question

# Objectives are estimated this many at a time, which keeps the rows' influence small in memory.
BLOCK = 64


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK) for start in range(0, count, BLOCK))


class Linearised(NamedTuple):
    """Estimates for the standardised outcome, with the rows' part in them, shaped (rows, m).

    An estimate's error is the weighted mean of its ``influence``. ``pull`` is the slope of that in
    the row's outcome.
    """

    values: Array
    influence: Array
    pull: Array


class Estimator(Fitted):
    """Base of the fits that give a point. A slack or a direct effect widens it to an interval."""

    @abstractmethod
    def estimate(self, question: Question, target: Target, rows: Array) -> Linearised:
        """The target's values, and the influence on them of some ``rows``."""

    def pose(self, question: Question) -> Posed:
        return _Point(self, question)


class _Point(Posed):
    estimated, tests_shapes = True, False

    def __init__(self, estimator: Estimator, question: Question) -> None:
        self._estimator = estimator
        self._question = question
        graph = question.graph
        (self.center, self.scale), self.slack = graph.outcome_scale, question.stated_slack or 0.0
        self._most = variance_rows(len(question.target))
        rows, sample = graph.sample.for_variance(self._most)
        values = []
        allowance = []
        for points in blocks(len(question.target)):
            self._last = points, estimator.estimate(question, question.target.take(points), rows)
            found, instruments = self._last[1], question.structure.instruments
            values.append(found.values)
            allowance.append(self.slack * np.sqrt(sample.weights @ found.pull**2))
            if question.loss.direct_effect and instruments is not None:
                shifts = (found.pull.T * sample.weights) @ instruments.direct[rows]
                allowance[-1] += question.loss.direct_effect / self.scale * np.abs(shifts).sum(1)
        offset = np.concatenate(values)
        program = Program(np.zeros((len(offset), 1)), offset, np.ones((1, 1)), np.zeros(1))
        program = program.widened(np.concatenate(allowance))
        region = feasible_region(program, 1.0, 0.0, np.zeros(1))
        self.task = Task(program, region, question.wanted & ~np.isnan(offset))

    def influence(self, solution: Solution, points: slice) -> Influence:
        question, (last, found) = self._question, self._last
        target = question.target.take(points)
        tally = Tally(question.graph.sample, len(target), most=self._most)
        if points != last:
            found = self._estimator.estimate(question, target, tally.rows)
        tally.add(slice(None), np.nan_to_num(found.influence), np.nan_to_num(found.pull))
        return tally.influence()

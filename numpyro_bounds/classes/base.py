"""The interfaces of a model class: it is fitted, poses a program, and reads the solution."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..solve.program import Solution
from ..solve.solvers import Task
from .influence import Influence
from .question import Question


class NoBounds(Exception):
    """Raised by a class that has nothing to solve. The message gives the cause and a remedy."""

    def __init__(self, status: Literal["unbounded", "rejected"], reason: str, misfit: float = 0.0):
        super().__init__(status, reason, misfit)
        self.status, self.reason, self.misfit = status, reason, misfit


class Check(NamedTuple):
    """One diagnostic: its ``value``, whether that is ``ok``, and a ``verdict`` in words."""

    value: float
    ok: bool
    verdict: str

    @classmethod
    def of(cls, value: float, ok: bool, good: str, bad: str) -> "Check":
        return cls(float(value), bool(ok), good if ok else bad)


Checks = Iterator[tuple[str, Check]]


class Population(ABC):
    """A causal model, as units with ``weights``."""

    weights: Array

    @abstractmethod
    def curves(self, chosen: Array, settings: Mapping[str, Array]) -> Array:
        """The chosen units' mean outcomes under each setting, shaped (units, settings)."""

    @abstractmethod
    def observe(
        self, chosen: Array, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Array], Array]:
        """The chosen units' rows of the data, the sites that differ there, and their means."""

    def outcomes(self, chosen: Array, rng: np.random.Generator) -> Array | None:
        """Draws of the chosen units' outcomes, if the class has a distribution for them."""
        return None

    def coefficients(self, chosen: Array) -> tuple[Array, Array]:
        """The mean and covariance of θ at the chosen units' nodes."""
        raise ValueError("Only a `Response` outcome with a built-in guide on ranks has these.")


class Posed(ABC):
    """A class's program for one question.

    :ivar task: what the solver is to do. Its values are of the outcome less ``center``, over
        ``scale``.
    :ivar slack: the slack in use.
    :ivar wald: says that its interval treats the instruments' first stage as strong, so that it
        must be extended where that is weak.
    :ivar estimated: says that its bounds lie about an estimate that knows nothing of the outcome's
        range, so that they are moved into that range and not just cut off by it.
    :ivar tests_shapes: says that it would have been rejected if the data contradicted a shape.
    """

    task: Task
    center: float
    scale: float
    slack: float
    wald = True
    estimated = False
    tests_shapes = True

    def refine(self, solution: Solution) -> Solution:
        """The solution to the question, given that to the program."""
        return solution

    @abstractmethod
    def influence(self, solution: Solution, points: slice) -> Influence:
        """How each row of the data moves the bounds at some of the points."""

    def population(self, solution: Solution, side: int, point: int) -> Population:
        """The model that attains one bound."""
        raise ValueError("This model class does not describe the units behind its bounds.")

    def why_unbounded(self) -> str:
        """The cause and a remedy, if the program turns out to have no finite optimum."""
        return "The data and assumptions do not limit it."

    def why_unwanted(self) -> str | None:
        """Why the class does not speak for some points, if not for lying outside the data."""
        return None

    def parameters(self, solution: Solution, trained: Any) -> Any:
        """What the user is given as ``params``; ``trained`` is the optimiser's, if one was used."""
        return {"mean": solution.points} if trained is None else trained


class Fitted(ABC):
    """A class's fit to the data. It does not depend on the estimand."""

    @abstractmethod
    def pose(self, question: Question) -> Posed:
        """The program. Raises :class:`NoBounds` if there is none."""

    def describe(self, question: Question) -> list[str]:
        """What the fit assumes beyond its class, a line each."""
        return []

    def checks(self, question: Question) -> Checks:
        """Quick checks of the fit. One that fails warns from the main call."""
        return iter(())

    def further_checks(self, question: Question) -> Checks:
        """Checks that only ``diagnostics()`` makes."""
        return iter(())

    def obstacle(self) -> str | None:
        """The part that makes the program non-convex, if any."""
        return None

    def predictive(self, rows: Array, draws: int, rng: np.random.Generator) -> Array | None:
        """Outcomes at the best fit, shaped (draws, rows), if the class has a distribution."""
        return None


class ModelClass(ABC):
    """A family of causal models. The answer is the hull over the classes that apply.

    :ivar name: its row in ``by_model()``.
    :ivar assumes: what it assumes, in a few words.
    :ivar alone: says that where it applies, no later class does.
    :ivar keeps_ranks, additive: whether ``RankInvariance()`` and ``AdditiveConfounding()`` keep it.
    """

    name: str
    assumes: str
    alone = False
    keeps_ranks = True
    additive = False

    @abstractmethod
    def applies(self, question: Question) -> bool:
        """Whether the class has a meaning for this graph, these data and this estimand."""

    @abstractmethod
    def fit(self, question: Question) -> Fitted:
        """Fit to the data. Raises :class:`NoBounds` if they can say nothing."""

    def __repr__(self) -> str:
        return f"<model class {self.name!r}>"

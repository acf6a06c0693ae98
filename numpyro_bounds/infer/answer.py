"""The hull over the model classes that apply: a question's answer, and all that lies behind it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..assumptions import AdditiveConfounding, NoDefiers, RankInvariance
from ..classes.base import Check, ModelClass
from ..classes.question import Question
from ..core.arrays import Array
from ..model.probing import differ
from ..solve.solvers import Climb, Solver
from .intervals import Confidence
from .limits import limits
from .part import Part, solve_part
from .rejection import after_tests

STATUSES = ("optimal", "converged", "unbounded", "not_converged", "rejected")
"""From best to worst."""


def worst(statuses: Sequence[Array] | Array) -> Array:
    """The worst status along the first axis."""
    ranks = np.argmax(np.asarray(statuses)[..., None] == np.array(STATUSES), axis=-1)
    return np.array(STATUSES)[ranks.max(axis=0)]


def choose_classes(question: Question, offered: Sequence[ModelClass]) -> list[ModelClass]:
    """Those that apply and that the assumptions allow. Nothing else decides among them."""
    loss, chosen = question.loss, []
    ranked = bool(loss.stated(RankInvariance)) or bool(loss.stated(NoDefiers))
    additive = loss.stated(AdditiveConfounding)
    for kind in offered:
        allowed = kind.additive if additive else kind.keeps_ranks or not ranked
        if allowed and kind.applies(question):
            chosen.append(kind)
            if kind.alone:
                return [kind]
    if not chosen:
        raise ValueError(
            "No model class fits this graph and these assumptions. AdditiveConfounding() needs an "
            "instrument and a `Response` outcome, and under `OptimizeBounds` it needs "
            "`classes=STANDARD_MODELS`."
        )
    return chosen


@dataclass(frozen=True)
class Method:
    """How a question is answered. ``draws`` is a posterior's chains and draws, if there is one."""

    classes: tuple[ModelClass, ...]
    solver: Solver
    confidence: Confidence
    draws: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Answer:
    """``signature`` is the model's, by which a later change to it is noticed."""

    question: Question
    method: Method
    parts: tuple[Part, ...]
    signature: list[Array]

    @classmethod
    def of(
        cls, question: Question, method: Method, starts: Sequence[Climb | None] = ()
    ) -> "Answer":
        kinds, known = choose_classes(question, method.classes), limits(question)
        starts, count = starts or [None] * len(kinds), int(np.prod(method.draws or 0))
        parts = [
            solve_part(kind, question, method.solver, method.confidence, known, start, count)
            for kind, start in zip(kinds, starts, strict=True)
        ]
        parts = after_tests(question, parts, method.solver)
        return cls(question, method, tuple(parts), question.graph.signature())

    def check_unchanged(self) -> None:
        try:
            changed = differ(self.signature, self.question.graph.signature())
        except (TypeError, ValueError, NameError):
            changed = True
        if changed:
            raise ValueError(
                "The model has changed since these bounds were found: something that it reads from "
                "its module was rebound. Run it again."
            )

    def asking(self, method: Method | None = None, **changes: Any) -> "Answer":
        """The answer with another guide, method or part of the loss, from the same first stage."""
        self.check_unchanged()
        guide = changes.pop("guide", self.question.guide)
        return Answer.of(
            replace(self.question.asking(**changes), guide=guide), method or self.method
        )

    @property
    def standing(self) -> list[Part]:
        """The classes whose assumptions the data do not reject; or all, if they reject them all."""
        return [part for part in self.parts if not part.rejected] or list(self.parts)

    def _hull(self, ends: Sequence[Array]) -> Array:
        stacked = np.array(ends)
        return np.stack([stacked[..., 0, :].min(axis=0), stacked[..., 1, :].max(axis=0)], axis=-2)

    @cached_property
    def bounds(self) -> Array:
        return self._hull([part.bounds for part in self.standing])

    @property
    def reached(self) -> Array:
        return self._hull([part.reached for part in self.standing])

    @property
    def intervals(self) -> Array:
        found = self._hull([part.intervals for part in self.standing])
        return np.full_like(found, np.nan) if self.method.confidence.level is None else found

    @property
    def draws(self) -> Array | None:
        """The bounds for each draw of the posterior, shaped (chains, draws, 2, m)."""
        if self.method.draws is None:
            return None
        shape = (int(np.prod(self.method.draws)), *self.bounds.shape)
        each = [
            np.broadcast_to(p.bounds if p.draws is None else p.draws, shape) for p in self.standing
        ]
        return self._hull(each).reshape(*self.method.draws, *self.bounds.shape)

    @cached_property
    def status(self) -> Array:
        return worst([part.status for part in self.standing])

    @property
    def slack(self) -> float:
        slacks = [part.posed.slack for part in self.standing if part.posed is not None]
        return float(max(slacks, default=self.question.stated_slack or 0.0))

    @property
    def losses(self) -> Array:
        """The Lagrangian's, for the first class that took steps."""
        return next(
            (p.run.losses for p in self.parts if len(p.run.losses)), self.parts[0].run.losses
        )

    @cached_property
    def checks(self) -> dict[str, Check]:
        """The quick checks of each class's fit."""
        fits = [part.fitted for part in self.parts if part.fitted is not None]
        return {name: check for fitted in fits for name, check in fitted.checks(self.question)}

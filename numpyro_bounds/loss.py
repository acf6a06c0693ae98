"""The loss of ``OptimizeBounds``: what to bound, and under which constraints."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from .assumptions import (
    Assumption,
    DirectEffect,
    Leak,
    RelativeCurvature,
    Shape,
    as_assumptions,
)
from .core.checks import number, one_of, whole_number
from .estimands import Estimand

Kind = TypeVar("Kind", bound=Assumption)


@dataclass(frozen=True, eq=False)
class Lagrangian:
    """Minimise and maximise ``estimand`` over the guides that fit the data within ``slack``.

    :param estimand: a :class:`Mean`, :class:`Slope` or :class:`Shift`.
    :param slack: how far the conditional mean may be from the guide's best fit, in standard
        deviations of the outcome; or ``"auto"``, the basis's misfit beyond chance.
    :param norm: ``"rms"`` limits the misfit's root mean square, and ``"max"`` its every value.
    :param assume: further assumptions.
    :param points: ``"crossed"``, or a number of random rows to constrain, as in the paper.
    :param nonparametric: says that the model's basis stands for any curve, and is no assumption.
        Nothing is then extrapolated, and ``RelativeCurvature(2)`` is the default.
    """

    estimand: Estimand
    slack: Any = field(default="auto", kw_only=True)
    norm: str = field(default="rms", kw_only=True)
    assume: Any = field(default=(), kw_only=True)
    points: Any = field(default="crossed", kw_only=True)
    nonparametric: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.estimand, Estimand):
            raise ValueError(
                f"`estimand` must be one such as Mean(site, do=...); got {self.estimand!r}."
            )
        if isinstance(self.slack, str):
            one_of("slack", self.slack, ("auto",))
        else:
            object.__setattr__(self, "slack", number("slack", self.slack, least=0))
        one_of("norm", self.norm, ("rms", "max"))
        if self.points != "crossed":
            whole_number("points", self.points, least=1)
        object.__setattr__(self, "assume", as_assumptions(self.assume))
        for kind in (RelativeCurvature, DirectEffect):
            if len(self.stated(kind)) > 1:
                raise ValueError(f"`assume` has {self.stated(kind)}. Keep one of them.")

    def stated(self, kind: type[Kind]) -> list[Kind]:
        """The assumptions of one kind."""
        return [item for item in self.assume if isinstance(item, kind)]

    @property
    def shapes(self) -> list[Shape]:
        return self.stated(Shape)

    @property
    def leaks(self) -> list[Leak]:
        """The leaks that limit anything."""
        return [leak for leak in self.stated(Leak) if np.isfinite(leak.size)]

    @property
    def direct_effect(self) -> float:
        return sum(item.size for item in self.stated(DirectEffect))

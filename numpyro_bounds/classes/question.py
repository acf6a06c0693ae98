"""One question about one data set, as every model class is asked it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..assumptions import Assumption, OutcomeRange, RelativeCurvature, Shape
from ..core.arrays import Array, level_count
from ..guides import AutoGuide, AutoSmooth
from ..loss import Lagrangian
from ..model.evidence import Evidence
from ..model.graph import Graph
from ..model.stage_error import WrittenStage
from ..model.structure import Structure
from ..model.target import Target

DEFAULT_CURVATURE = RelativeCurvature(2)


@dataclass(frozen=True, eq=False)
class Question:
    """``guide`` is ``None`` if the user named none. ``written`` is a hand-written first stage."""

    evidence: Evidence
    guide: AutoGuide | Callable[..., Any] | None
    loss: Lagrangian
    target: Target
    seed: int
    written: WrittenStage | None = None

    def asking(self, **changes: Any) -> "Question":
        """The same question with parts of the loss changed."""
        loss = replace(self.loss, **changes)
        target = Target.of(loss.estimand, self.graph) if "estimand" in changes else self.target
        return replace(self, loss=loss, target=target)

    @property
    def graph(self) -> Graph:
        return self.evidence.graph

    @property
    def auto_guide(self) -> AutoGuide | None:
        """The built-in guide in use, or ``None`` for one of the user's own."""
        return (
            AutoSmooth()
            if self.guide is None
            else self.guide
            if isinstance(self.guide, AutoGuide)
            else None
        )

    @cached_property
    def structure(self) -> Structure:
        return Structure.of(self.evidence, [leak.site for leak in self.loss.leaks])

    @cached_property
    def two_valued_treatment(self) -> bool:
        return all(level_count(x, 3) <= 2 for x in self.graph.matrix(self.graph.causes).T)

    @cached_property
    def curvature(self) -> RelativeCurvature | None:
        """The limit on curvature that is in force."""
        stated, structure = self.loss.stated(RelativeCurvature), self.structure
        if not stated and not self.loss.nonparametric:
            return None
        limit = stated[0] if stated else DEFAULT_CURVATURE
        if np.isinf(limit.ratio) or self.two_valued_treatment or not structure.relevant:
            return None
        # Values enough for a line and no more can never reveal a curve.
        return limit if stated or structure.values > structure.width + 1 else None

    @cached_property
    def assumptions(self) -> tuple[Assumption, ...]:
        """Those that were stated, and the range that a two-valued outcome implies."""
        y = self.graph.y
        implied = (OutcomeRange(y.min(), y.max()),) if self.evidence.two_valued else ()
        return (*self.loss.assume, *(item for item in implied if item not in self.loss.assume))

    @property
    def shapes(self) -> list[Shape]:
        return [item for item in self.assumptions if isinstance(item, Shape)]

    @property
    def outcome_range(self) -> tuple[float, float]:
        ranges = [item for item in self.assumptions if isinstance(item, OutcomeRange)]
        return max([-np.inf] + [r.low for r in ranges]), min([np.inf] + [r.high for r in ranges])

    def obeys(self, shape: object) -> bool:
        """Whether this is a range that every observed outcome is in, so no misfit can refute it."""
        y = self.graph.y
        return isinstance(shape, OutcomeRange) and shape.low <= y.min() and y.max() <= shape.high

    @cached_property
    def outside(self) -> Array:
        return self.target.outside(self.graph)

    @property
    def wanted(self) -> Array:
        """The objectives that the basis speaks for. Only an assumed one can extrapolate."""
        return ~self.outside | (not self.loss.nonparametric)

    @property
    def stated_slack(self) -> float | None:
        return None if isinstance(self.loss.slack, str) else self.loss.slack

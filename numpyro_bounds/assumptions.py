"""Assumptions that narrow the bounds, or that widen them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .core.arrays import Array
from .core.checks import number
from .solve.program import Limit, Program, row_norms, scale_rows


@dataclass(frozen=True)
class Grid:
    """Values of the outcome's causes, shaped (points, p), and the lines through them.

    A line lists points in rising order of the one coordinate in which they differ.
    """

    points: Array
    lines: list[Array]

    def slopes(self) -> list[Array]:
        """For each line, the matrix from a curve's values to its slopes between neighbours."""
        identity = np.eye(len(self.points))
        return [
            np.diff(identity[line], axis=0) / np.diff(self.points[line], axis=0).sum(1)[:, None]
            for line in self.lines
        ]

    def stacked(self, blocks: list[Array]) -> Array:
        return np.vstack([np.empty((0, len(self.points))), *blocks])


class Handles(ABC):
    """What a model class offers of its program, for assumptions to take hold of.

    The program measures the outcome less ``center`` and over ``scale``.
    """

    center: float
    scale: float

    @property
    @abstractmethod
    def grid(self) -> Grid:
        """Where the units' curves are constrained."""

    @abstractmethod
    def on_curves(self, shape: "Shape", matrix: Array, bound: Array) -> tuple[Any, Array]:
        """matrix @ curve ≤ bound, for every unit's curve, as inequalities on the variables."""

    def with_leak(self, program: Program, leak: "Leak") -> Program:
        """The program in which that site is confounded by no more than the leak."""
        raise ValueError("This model class has no mediator that could leak.")

    @abstractmethod
    def with_direct_effect(self, program: Program, size: float) -> Program:
        """The program in which a unit of each instrument may move the outcome by ``size``."""


class Assumption:
    """Base of everything that ``assume`` takes."""

    def extend(self, program: Program, handles: Handles) -> Program:
        """The program under this assumption. One that only chooses among classes leaves it."""
        return program

    def describe(self, outcome: str) -> str:
        """The assumption in words, for the printed result."""
        return repr(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class Shape(Assumption):
    """Base of the assumptions on each unit's mean response curve. All of them are convex."""

    def inequalities(self, grid: Grid) -> tuple[Array, Array | float]:
        """(C, b), in the user's units, such that C @ curve(grid.points) ≤ b."""
        raise NotImplementedError

    def extend(self, program: Program, handles: Handles) -> Program:
        matrix, bound = self.inequalities(handles.grid)
        level, lengths = matrix.sum(axis=1), np.linalg.norm(matrix, axis=1)
        level[np.abs(level) < 1e-9 * np.abs(matrix).sum(axis=1)] = 0
        bound = (bound - handles.center * level) / handles.scale / lengths
        if not len(matrix):
            return program
        rows, bound = handles.on_curves(self, matrix / lengths[:, None], bound)
        lengths = row_norms(rows)
        kept = np.flatnonzero(lengths > 1e-9 * lengths.max(initial=0.0))
        rows = scale_rows(rows[kept], 1 / lengths[kept])
        bound = bound[kept] / lengths[kept]
        return (
            program.with_limit(Limit("below", rows, bound, source=self)) if len(kept) else program
        )


@dataclass(frozen=True)
class OutcomeRange(Shape):
    """Every unit's mean response lies between ``low`` and ``high``. One may be infinite."""

    low: float
    high: float

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            object.__setattr__(self, name, number(name, getattr(self, name), infinite=True))
        if not self.low < self.high:
            raise ValueError(f"OutcomeRange needs `low` < `high`; got {self.low} and {self.high}.")

    def inequalities(self, grid: Grid) -> tuple[Array, Array]:
        identity = np.eye(len(grid.points))
        bound = np.repeat([self.high, -self.low], len(identity))
        return np.vstack([identity, -identity])[np.isfinite(bound)], bound[np.isfinite(bound)]


@dataclass(frozen=True)
class Increasing(Shape):
    """No unit's mean response falls as a treatment rises."""

    def inequalities(self, grid: Grid) -> tuple[Array, float]:
        return -grid.stacked(grid.slopes()), 0.0


@dataclass(frozen=True)
class Decreasing(Shape):
    """No unit's mean response rises as a treatment rises."""

    def inequalities(self, grid: Grid) -> tuple[Array, float]:
        return grid.stacked(grid.slopes()), 0.0


@dataclass(frozen=True)
class Concave(Shape):
    """Every unit's mean response is concave in each treatment."""

    def inequalities(self, grid: Grid) -> tuple[Array, float]:
        return grid.stacked([np.diff(slopes, axis=0) for slopes in grid.slopes()]), 0.0


@dataclass(frozen=True)
class Convex(Shape):
    """Every unit's mean response is convex in each treatment."""

    def inequalities(self, grid: Grid) -> tuple[Array, float]:
        return -Concave().inequalities(grid)[0], 0.0


@dataclass(frozen=True)
class Lipschitz(Shape):
    """No unit's mean response changes by more than ``max_slope`` for one unit of a treatment."""

    max_slope: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_slope", number("max_slope", self.max_slope, least=0))

    def inequalities(self, grid: Grid) -> tuple[Array, float]:
        slopes = grid.stacked(grid.slopes())
        return np.vstack([slopes, -slopes]), self.max_slope


@dataclass(frozen=True)
class NoDefiers(Assumption):
    """Units keep their rank in a discrete treatment when the instrument changes."""


@dataclass(frozen=True)
class RankInvariance(Assumption):
    """A unit that takes more of the treatment than another would do so under any instrument.

    It leaves out the model classes that let units change rank. Effects may differ with the rank.
    """


@dataclass(frozen=True)
class AdditiveConfounding(Assumption):
    """The confounder only adds to the outcome, as two-stage least squares assumes.

    It leaves the additive class alone, which allows any first stage.
    """


@dataclass(frozen=True)
class RelativeCurvature(Assumption):
    """The causal curves bend at most ``ratio`` times as much as the data visibly do.

    A ratio of 2 is the default where the instrument can reveal a curve. ``inf`` lifts the limit.
    """

    ratio: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", number("ratio", self.ratio, least=0, infinite=True))

    def __repr__(self) -> str:
        return f"RelativeCurvature({self.ratio:g})"

    def describe(self, outcome: str) -> str:
        if np.isinf(self.ratio):
            return f"{self!r}: no limit on how the curves bend"
        return (
            f"{self!r}: the causal curves bend at most {self.ratio:g} times as much as the data "
            "visibly do"
        )


@dataclass(frozen=True)
class DirectEffect(Assumption):
    """The instrument may itself move the mean outcome (Conley, Hansen and Rossi, 2012).

    It does so by at most ``size`` of the outcome's units for each of its own. With several
    instruments, or a categorical one's dummies, each column may.
    """

    size: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", number("size", self.size, least=0))

    def extend(self, program: Program, handles: Handles) -> Program:
        return handles.with_direct_effect(program, self.size / handles.scale)

    def describe(self, outcome: str) -> str:
        return (
            f"DirectEffect({self.size:g}): a unit of the instrument may itself move {outcome} by "
            "that much"
        )


@dataclass(frozen=True)
class Leak(Assumption):
    """How far the noise of the mediator ``site`` may be confounded with the outcome.

    ``size`` is the root mean square, in standard deviations of the outcome, of the part of the
    mean response that depends on that noise. Zero gives the front-door formula.
    """

    size: float
    site: str = field(kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", number("leak", self.size, least=0, infinite=True))

    def extend(self, program: Program, handles: Handles) -> Program:
        return handles.with_leak(program, self) if np.isfinite(self.size) else program

    def describe(self, outcome: str) -> str:
        return f"Leak: at most {self.size:g} standard deviations of {outcome}, through a mediator"


def as_assumptions(assume: Any) -> tuple[Assumption, ...]:
    """The distinct assumptions in a list, a single assumption or ``None``."""
    several = isinstance(assume, list | tuple | set)
    items = () if assume is None else assume if several else (assume,)
    for item in items:
        if not isinstance(item, Assumption):
            called = f" Did you mean {item.__name__}()?" if isinstance(item, type) else ""
            raise ValueError(
                f"`assume` takes assumptions, such as [Increasing()]; got {item!r}.{called}"
            )
    return tuple(item for i, item in enumerate(items) if item not in list(items)[:i])

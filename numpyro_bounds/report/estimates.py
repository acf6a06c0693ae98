"""A result's numbers and words, with nothing behind them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..infer.answer import worst
from .tables import ENDS, digits_apart


@dataclass(frozen=True)
class Source:
    """What a front end knows beyond the model: the user's ``columns``, and the ``call`` as JSON.

    ``used`` has the positions in those columns of the rows that the bounds are about.
    """

    columns: dict[str, Array]
    used: Array
    call: dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """The plain data of a :class:`Bounds`, which documents them."""

    at: Array
    lower: Array
    upper: Array
    ci_lower: Array
    ci_upper: Array
    lower_status: Array
    upper_status: Array
    estimand: str = field(kw_only=True)
    is_effect: bool = field(kw_only=True)
    is_slope: bool = field(kw_only=True)
    slack: float = field(kw_only=True)
    baseline: Array | None = field(kw_only=True)
    ci_level: float | None = field(kw_only=True)
    simultaneous: bool = field(kw_only=True)
    outcome: str = field(kw_only=True)
    treatments: tuple[str, ...] = field(kw_only=True)
    axes: tuple[str, ...] = field(kw_only=True)
    num_rows: int = field(kw_only=True)
    num_dropped: int = field(kw_only=True)
    assumptions: tuple[str, ...] = field(kw_only=True)
    notes: tuple[str, ...] = field(kw_only=True)

    @property
    def status(self) -> Array:
        return worst([self.lower_status, self.upper_status])

    @property
    def points(self) -> Array:
        """``at``, with a column for each treatment."""
        return self.at.reshape(len(self.at), -1)

    def ends(self, index: Any = slice(None)) -> list[Array]:
        return [getattr(self, name)[index] for name in ENDS]

    def point_labels(self) -> list[str]:
        if self.is_slope:
            return [f"slope in {name}" for name in self.treatments]
        digits = [digits_apart(column, 3) for column in self.points.T]
        return [
            ", ".join(f"{n} = {v:.{d}g}" for n, v, d in zip(self.axes, row, digits, strict=True))
            for row in self.points
        ]

    def columns(self, **extra: Array) -> dict[str, Any]:
        """The result as columns of a table."""
        results = dict(zip(ENDS, self.ends(), strict=True)) | {**extra, "status": self.status}
        if self.is_slope:
            return {"treatment": np.array(self.treatments)} | results
        names = [f"do({name})" if name in results else name for name in self.axes]
        return dict(zip(names, self.points.T, strict=True)) | results

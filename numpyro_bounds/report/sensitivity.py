"""Bounds along a range of one assumption's size, or up a list of assumptions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Generic, TypeVar

import numpy as np

from ..assumptions import DirectEffect, Leak, RelativeCurvature, as_assumptions
from ..core.arrays import Array
from ..core.checks import number
from ..infer.answer import Answer
from .estimates import Estimates
from .sensitivity_plot import plot_sensitivity
from .tables import as_html, as_text

Result = TypeVar("Result", bound=Estimates)

# With more points than this, a breakdown is interpolated between the values that were tried.
MOST_REFINED = 4


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Generic[Result]):
    """``results`` holds the :class:`Bounds` at each of the ``values`` of ``parameter``.

    ``lower``, ``upper``, ``ci_lower``, ``ci_upper`` and ``status`` stack them, as (values, m).

    For an effect, ``breakdown`` has the value at which each point's bounds come to include zero:
    the first value if they always do, and inf if they never do in the range tried. Up a list of
    assumptions it is the number of them needed to know the sign, or inf. ``ci_breakdown`` is the
    same for the intervals.
    """

    parameter: str
    values: Sequence[Any]
    results: list[Result]
    breakdown: Array | None
    ci_breakdown: Array | None

    def _stacked(self, name: str) -> Array:
        return np.array([getattr(bounds, name) for bounds in self.results])

    lower = property(lambda self: self._stacked("lower"))
    upper = property(lambda self: self._stacked("upper"))
    ci_lower = property(lambda self: self._stacked("ci_lower"))
    ci_upper = property(lambda self: self._stacked("ci_upper"))
    status = property(lambda self: self._stacked("status"))

    def _columns(self) -> dict[str, Any]:
        tables = [bounds.columns() for bounds in self.results]
        joined = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        return {self.parameter: np.repeat(self.values, len(self.results[0].at)), **joined}

    def _verdict(self, value: float) -> str:
        if self.parameter == "assume":
            return (
                f"is known from {self.values[int(value)]} on"
                if np.isfinite(value)
                else "is never known"
            )
        if np.isinf(value):
            return f"holds up to {self.parameter} = {self.values[-1]:.3g}"
        return f"is lost at {self.parameter} = {value:.3g}" if value >= 0 else "is not known"

    def _lines(self) -> list[str]:
        lines = []
        for point, label in enumerate(
            self.results[0].point_labels() if self.breakdown is not None else ()
        ):
            parts = [
                (self.breakdown, f"{label}: the sign"),
                (self.ci_breakdown, "; with sampling error it"),
            ]
            lines.append(
                "".join(f"{text} {self._verdict(v[point])}" for v, text in parts if v is not None)
                + "."
            )
        return lines

    def __repr__(self) -> str:
        return "\n".join([as_text(self._columns()), *self._lines()])

    def _repr_html_(self) -> str:
        return as_html(f"Sensitivity to {self.parameter}", self._columns(), self._lines())

    def plot(self, *, ax: Any = None) -> Any:
        """Draw the bounds against the parameter, or nested if there are many points."""
        return plot_sensitivity(self.parameter, self.values, self.results, self.breakdown, ax)


def _clearance(ends: Array) -> Array:
    """How far each interval is from zero: positive where its sign is known, NaN if rejected."""
    return np.maximum(ends[0], -ends[1])


def _varied(answer: Answer, parameter: str, value: float) -> Answer:
    if parameter == "slack":
        return answer.asking(slack=value)
    assume = answer.question.loss.assume
    if parameter == "leak":
        if not answer.question.loss.stated(Leak):
            raise ValueError("These bounds have no `leak` to vary. Vary another parameter.")
        return answer.asking(
            assume=[replace(a, size=value) if isinstance(a, Leak) else a for a in assume]
        )
    return _adding(
        answer, [RelativeCurvature(value) if parameter == "curvature" else DirectEffect(value)]
    )


def _adding(answer: Answer, added: Sequence[Any]) -> Answer:
    """A limit on curvature or on a direct effect takes the place of an earlier one."""
    assume = list(answer.question.loss.assume)
    for item in as_assumptions(added):
        single = isinstance(item, RelativeCurvature | DirectEffect)
        assume = [a for a in assume if not (single and type(a) is type(item))] + [item]
    return answer.asking(assume=assume)


def _breakdown(values: Array, clearance: Callable[[float], float], refine: bool) -> float:
    from scipy.optimize import brentq  # 0.1 s that `import numpyro_bounds` is spared

    found = np.array([clearance(value) for value in values])
    lost = np.flatnonzero(found <= 0)
    if not len(lost):
        return np.inf if (found > 0).any() else np.nan
    low, high = values[[max(lost[0] - 1, 0), lost[0]]]
    ends = found[[max(lost[0] - 1, 0), lost[0]]]
    if low == high or not np.isfinite([high, *ends]).all():
        return float(high)
    if refine:
        return float(brentq(clearance, low, high, xtol=1e-4 * (high - low)))
    return float(low + (high - low) * ends[0] / (ends[0] - ends[1]))


def along(
    answer: Answer, parameter: str, given: Sequence[float]
) -> tuple[Array, list[Answer], list[Array | None]]:
    """The values in order, the answer at each, and the bounds' and the intervals' breakdowns."""
    infinite, count = parameter in ("leak", "curvature"), len(answer.question.target)
    values = np.sort([number(parameter, value, least=0, infinite=infinite) for value in given])
    solve = cache(lambda value: _varied(answer, parameter, float(value)))

    def clearance(ends: str, point: int, value: float) -> float:
        return float(_clearance(getattr(solve(value), ends))[point])

    def breakdowns(ends: str) -> Array:
        each = (partial(clearance, ends, point) for point in range(count))
        return np.array([_breakdown(values, own, count <= MOST_REFINED) for own in each])

    return values, [solve(value) for value in values], _both(answer, breakdowns)


def up(answer: Answer, steps: Sequence[Any]) -> tuple[list[str], list[Answer], list[Array | None]]:
    """The same for a list of assumptions, each added to those before it."""
    names, answers = ["as given"], [answer]
    for step in steps:
        added = as_assumptions(step)
        new = [item for item in added if item not in answers[-1].question.loss.assume]
        answers.append(_adding(answers[-1], new))
        names.append("+ " + (", ".join(map(repr, new)) or "nothing"))

    def breakdowns(ends: str) -> Array:
        known = np.array([_clearance(getattr(each, ends)) > 0 for each in answers])
        return np.where(known.any(axis=0), known.argmax(axis=0), np.inf)

    return names, answers, _both(answer, breakdowns)


def _both(answer: Answer, breakdowns: Callable[[str], Array]) -> list[Array | None]:
    if answer.question.target.levels.any():
        return [None, None]
    return [
        breakdowns("bounds"),
        None if answer.method.confidence.level is None else breakdowns("intervals"),
    ]

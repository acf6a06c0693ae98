"""Checks of a result, each with a plain verdict."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..classes.base import Check, Checks
from ..core.arrays import Array
from ..infer.answer import Answer
from .tables import as_html, as_text
from .yardsticks import average_slope, textbook, textbook_line

# The usual rule of thumb (Staiger and Stock, 1997).
STRONG_F = 10
# A solution may break a constraint by this many standard deviations of the outcome.
FEASIBLE = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(Mapping[str, Check]):
    """A mapping from each check's name to its ``value``, ``ok`` and ``verdict``.

    ``reached`` has the lower and upper values the solver reached at ``points``, converged or not.
    ``two_stage`` and ``two_stage_error`` are the line of two-stage least squares at each point and
    its standard error, or ``None`` if the graph has no instrument.
    """

    checks: dict[str, Check]
    points: dict[str, Array]
    reached: Array
    two_stage: Array | None
    two_stage_error: Array | None

    def __getitem__(self, name: str) -> Check:
        return self.checks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.checks)

    def __len__(self) -> int:
        return len(self.checks)

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check.ok for check in self.values())

    def _columns(self) -> dict[str, Array]:
        columns = {
            **self.points,
            "lower reached": self.reached[0],
            "upper reached": self.reached[1],
        }
        if self.two_stage is None:
            return columns
        return columns | {"2SLS": self.two_stage, "2SLS error": self.two_stage_error}

    def __repr__(self) -> str:
        lines = [f"{'ok' if c.ok else 'WARN':4}  {name:24} {c.verdict}" for name, c in self.items()]
        wrapped = [textwrap.fill(line, 100, subsequent_indent=" " * 31) for line in lines]
        return "\n".join([*wrapped, as_text(self._columns())])

    def _repr_html_(self) -> str:
        results = ["ok" if check.ok else "WARN" for check in self.values()]
        verdicts = [check.verdict for check in self.values()]
        checks = as_html(
            "Diagnostics", {"check": list(self), "result": results, "verdict": verdicts}
        )
        return checks + as_html("At each point", self._columns())


def _instrument_checks(answer: Answer) -> Checks:
    line = textbook(answer.question, answer.method.confidence.level)
    if line is None:
        return
    strength = float(np.nan_to_num(np.min(line.first_stage_f), posinf=np.inf))
    shown = (
        "the first stage is exact"
        if strength > 1e9
        else f"the robust first-stage F is {strength:.4g}"
    )
    yield "instrument_strength", Check.of(
        strength, strength >= STRONG_F, f"Strong: {shown}.",
        f"Weak: {shown}, under {STRONG_F}. The intervals allow for that, and are wide.",
    )  # fmt: skip
    if (
        len(answer.question.target.sites) > 1
        or np.isnan([*np.ravel(line.estimate), *answer.bounds.ravel()]).any()
    ):
        return
    slope = average_slope(answer)
    lower, upper = slope.bounds if answer.method.confidence.level is None else slope.intervals
    apart = int(np.sum((lower > line.ci_upper) | (upper < line.ci_lower)))
    yield "two_stage_least_squares", Check.of(
        apart, not apart,
        "The interval of two-stage least squares meets that of the average slope.",
        "Two-stage least squares disagrees with the average slope. It weights units by how much "
        "the instrument moves them, so either effects differ, or an assumption fails.",
    )  # fmt: skip


def _solver_checks(answer: Answer) -> Checks:
    distances = [
        p.posed.task.region.distance if p.posed else p.refusal.misfit if p.refusal else 0.0
        for p in answer.standing
    ]
    opening = f"The least misfit that obeys the assumptions is {min(distances):.3g}"
    yield "assumptions", Check.of(
        min(distances), answer.status[0, 0] != "rejected",
        f"{opening}, which the data allow.", f"{opening}, more than the data allow.",
    )  # fmt: skip
    if any(part.posed for part in answer.parts):
        excess = max(part.run.solution.excess for part in answer.parts)
        yield "feasibility", Check.of(
            excess, excess < FEASIBLE,
            f"Every solution obeys its constraints, to within {excess:.1g}.",
            f"A solution breaks a constraint by {excess:.2g}.",
        )  # fmt: skip
    short = int((answer.status == "not_converged").sum())
    yield "convergence", Check.of(
        short, not short, "No bound stopped short of its optimum.",
        f"{short} bounds stopped short of the optimum; `reached` has their values.",
    )  # fmt: skip


def diagnose(answer: Answer) -> Diagnostics:
    question, checks = answer.question, dict(_instrument_checks(answer)) | answer.checks
    for part in answer.parts:
        checks.update(part.fitted.further_checks(question) if part.fitted else ())
    checks.update(_solver_checks(answer))
    names = question.graph.labels(*question.target.sites)
    points = dict(zip(names, question.target.functional.at.T, strict=True))
    line = textbook(question, answer.method.confidence.level)
    return Diagnostics(
        checks, points, answer.reached, *(textbook_line(question, line) if line else (None, None))
    )

"""The result of bounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.checks import one_of, warn
from ..estimands import Slope
from ..first_stage.two_stage import TwoStage
from ..guides import AutoFree
from ..infer.answer import Answer, worst
from ..infer.intervals import Confidence
from ..solve.solvers import Exact
from . import export, first_stage_plot, plots, printout, sensitivity, wording, yardsticks
from .diagnostics import Diagnostics, diagnose
from .estimates import Estimates, Source
from .extreme import ExtremeModel
from .sensitivity import Sensitivity
from .tables import ENDS, frame

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Bounds(Estimates):
    """The lowest and highest values that the data and the stated assumptions allow.

    :ivar at: the m points x*, shaped (m,) or (m, p). For a shift they are its amounts, and for a
        slope the treatments' means.
    :ivar lower, upper: the bounds, in the outcome's units: an estimate of the identified set.
    :ivar ci_lower, ci_upper: the interval that covers the truth; NaN if none was asked for.
    :ivar lower_status, upper_status, status: for each side, and the worse of the two.
    :ivar estimand: what is bounded, in the user's names.
    :ivar slack: the slack used, in standard deviations of the outcome.
    :ivar num_rows, num_dropped: the observations used, and the rows dropped for their gaps.
    :ivar assumptions, notes: every assumption in force, and every warning given, in words.
    :ivar snapshot: the fits, from which the methods answer follow-up questions.
    """

    snapshot: Answer = field(kw_only=True)
    source: Source | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, answer: Answer, quiet: bool = False) -> "Bounds":
        question = answer.question
        graph = answer.question.graph
        confidence = answer.method.confidence
        functional, notes = question.target.functional, tuple(wording.notes(answer))
        for note in () if quiet else notes:
            warn(note)
        at, baseline = (
            v if v is None or v.shape[1] > 1 else v[:, 0]
            for v in (functional.at, functional.baseline)
        )
        assert at is not None
        treatments = tuple(graph.labels(*question.target.sites))
        is_slope = isinstance(question.loss.estimand, Slope)
        is_shift = not (question.target.fixed or is_slope)
        return cls(
            np.array(at), *answer.bounds.copy(), *answer.intervals, *answer.status.copy(),
            estimand=wording.estimand(question),
            is_effect=not question.target.levels.any(),
            is_slope=is_slope,
            slack=answer.slack,
            baseline=baseline[0] if baseline is not None and len(baseline) == 1 else baseline,
            ci_level=confidence.level,
            simultaneous=bool(confidence.simultaneous),
            outcome=graph.labels(graph.outcome)[0],
            treatments=treatments,
            axes=tuple("shift of " * is_shift + name for name in treatments),
            num_rows=round(graph.sample.total) if graph.sample.tabulated else len(graph.positions),
            num_dropped=0,
            assumptions=wording.assumptions(answer),
            notes=notes,
            snapshot=answer,
        )  # fmt: skip

    @property
    def _answer(self) -> Answer:
        self.snapshot.check_unchanged()
        return self.snapshot

    @property
    def two_stage(self) -> TwoStage | None:
        """Textbook two-stage least squares on the same rows, weights and clusters.

        It has ``estimate``, ``ci_lower``, ``ci_upper`` and ``first_stage_f``. It is ``None`` if
        there is no instrument.
        """
        return yardsticks.textbook(self.snapshot.question, self.ci_level)

    def summary(self) -> "pd.DataFrame":
        """A pandas frame with a row for each point.

        ``free_width`` is the width with no assumption on the guide, beside the ``width`` that the
        guide in use gives. It is NaN with a finite leak or an outcome that is not a ``Response``.
        """
        answer, free = self.snapshot, np.full((2, len(self.at)), np.nan)
        if answer.question.graph.response and not answer.question.loss.leaks:
            method = replace(answer.method, solver=Exact(), confidence=Confidence(None), draws=None)
            free = answer.asking(method, guide=AutoFree()).bounds
        return frame(self.columns(width=self.upper - self.lower, free_width=free[1] - free[0]))

    def by_model(self) -> "pd.DataFrame":
        """A pandas frame of each model class's bounds and interval, whose hull the result is."""
        tables = []
        for part in self.snapshot.parts:
            intervals = part.intervals if self.ci_level else np.nan * part.intervals
            ends = dict(zip(ENDS, [*part.bounds, *intervals], strict=True))
            names = np.full(len(self.at), part.model_class.name)
            tables.append({"model": names} | self.columns() | ends | {"status": worst(part.status)})
        return frame(
            {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        )

    def diagnostics(self) -> Diagnostics:
        """Check the instrument, both stages and the solver."""
        return diagnose(self._answer)

    def sensitivity(
        self,
        *,
        slack: Sequence[float] | None = None,
        leak: Sequence[float] | None = None,
        curvature: Sequence[float] | None = None,
        direct_effect: Sequence[float] | None = None,
        assume: Sequence[Any] | None = None,
        plot: bool = False,
    ) -> "Sensitivity[Bounds]":
        """The bounds along a range of one parameter, or up a list of assumptions.

        Give one of the five. ``curvature`` is the ratio of ``RelativeCurvature``, and
        ``direct_effect`` the size of ``DirectEffect``. Each entry of ``assume`` is added to those
        before it. The first stage is not refitted. With ``plot=True`` the result is drawn as well.
        """
        options = {
            "slack": slack,
            "leak": leak,
            "curvature": curvature,
            "direct_effect": direct_effect,
            "assume": assume,
        }
        given = {name: values for name, values in options.items() if values is not None}
        if len(given) != 1 or not all(np.iterable(v) and len(v) for v in given.values()):
            raise ValueError(
                f"Give exactly one of {', '.join(f'`{n}`' for n in options)}, as a list."
            )
        ((name, values),) = given.items()
        tried, answers, breakdowns = (
            sensitivity.up(self._answer, values)
            if name == "assume"
            else sensitivity.along(self._answer, name, values)
        )
        results = [
            replace(Bounds.of(answer, quiet=True), num_dropped=self.num_dropped)
            for answer in answers
        ]
        found = Sensitivity(name, tried, results, *breakdowns)
        if plot:
            found.plot()
        return found

    def extreme_model(self, side: str, index: int = 0) -> ExtremeModel:
        """The model that attains the ``"lower"`` or ``"upper"`` bound at ``at[index]``."""
        one_of("side", side, ("lower", "upper"))
        if not isinstance(index, int | np.integer) or not -len(self.at) <= index < len(self.at):
            raise ValueError(
                f"`index` must be a position among the {len(self.at)} points; got {index!r}."
            )
        return ExtremeModel(self._answer, int(side == "upper"), index % len(self.at))

    def plot(self, posterior: Any = None, *, ax: Any = None) -> Any:
        """Draw the bounds, and return the matplotlib axes: an array of them for several treatments.

        :param posterior: draws of the estimand at ``at``, shaped (..., m), to lay over the bounds;
            or samples (a mapping, an ``MCMC`` or ArviZ data) with one variable of that shape.
        """
        return plots.plot_bounds(self, self._answer.question, posterior, ax)

    def plot_first_stage(self) -> Any:
        """Draw the first stage's fit, and return an array of axes."""
        return first_stage_plot.plot_first_stage(self._answer.question)

    def plot_traces(self, *, ax: Any = None) -> Any:
        """Draw the Lagrangian's losses step by step, and return the axes."""
        return plots.plot_traces(self.snapshot.losses, ax)

    def to_arviz(self, *, num_draws: int | None = None, rng_key: Any = None) -> Any:
        """The result as ArviZ data, whose ``to_netcdf`` is the lasting way to save it.

        ``num_draws`` is the predictive draws in each of two chains: 100, or fewer for large data.
        """
        return export.to_arviz(self, self._answer, self.source, num_draws, rng_key)

    @cached_property
    def _headline(self) -> list[tuple[str, str, str]]:
        return printout.headline(self.snapshot)

    def __repr__(self) -> str:
        return printout.as_printed(self, self._headline)

    def _repr_html_(self) -> str:
        return printout.as_page(self, self._headline)

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle  # the snapshot holds the user's model and basis, which may be local

        return {**self.__dict__, "snapshot": cloudpickle.dumps(self.snapshot)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        import cloudpickle

        self.__dict__.update(state, snapshot=cloudpickle.loads(state["snapshot"]))


def compare(results: Mapping[str, Bounds]) -> "pd.DataFrame":
    """Several results in one pandas frame, with a row for each label and point.

    Its own names need no escaping, so ``to_latex(escape=True, float_format="%.3f")`` is ready for
    a paper. The two-stage least squares columns are that line's value for the same estimand.
    """
    if (
        not isinstance(results, Mapping)
        or not results
        or not all(isinstance(b, Bounds) for b in results.values())
    ):
        raise ValueError(
            "`compare` takes a mapping from labels to results, as {'default': bounds}."
        )
    tables = []
    for label, bounds in results.items():
        line, count = bounds.two_stage, len(bounds.at)
        ends = {
            name.replace("_", " "): values for name, values in zip(ENDS, bounds.ends(), strict=True)
        }
        on_line = yardsticks.textbook_line(bounds.snapshot.question, line)[0] if line else np.nan
        tables.append({
            "result": np.full(count, str(label)), "point": bounds.point_labels(), **ends,
            "2SLS": np.broadcast_to(on_line, count),
            "first-stage F": np.full(count, np.min(line.first_stage_f) if line else np.nan),
            "observations": np.full(count, bounds.num_rows),
        })  # fmt: skip
    table = frame({name: np.concatenate([own[name] for own in tables]) for name in tables[0]})
    return table.set_index(["result", "point"])

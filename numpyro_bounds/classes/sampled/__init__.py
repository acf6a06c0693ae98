"""Any outcome, with the user's own latents: run one unit at a time, and fitted by its moments."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...bases import HarmonicBasis
from ...core.arrays import Array, gram, inverse_root, side_by_side, standardise
from ...core.chance import beyond_chance
from ...first_stage.score_tests import legendre, p_value, whitened
from ...model.consistency import check_rows
from ...model.inputs import Inputs
from ...model.sites import Points
from ..base import Checks, Fitted, ModelClass, NoBounds, Posed
from ..flow_checks import flow_checks
from ..moments.within_slack import Misfit
from ..question import Question
from ..reasons import why_unidentified
from .fitting import BestFit, fit_outcome
from .geometry import SPREAD_RADIUS, Geometry
from .guides import Guide, NormalGuide, UserGuide
from .outcome import LOG_DENSITY, MEAN, Outcome
from .posed import AtBestFit

# The fit uses at most this many rows, and the intervals allow for that.
FIT_ROWS = 40_000
# A guide cannot fit if, by a test at this level, its residuals still follow a noise or an
# instrument, and by more than this many standard deviations or the stated slack.
UNFIT_LEVEL, UNFIT_SIZE = 1e-6, 0.05


class Sampled(ModelClass):
    name = "your model"
    assumes = "units keep their rank in the treatment, and the outcome is as you wrote it"

    def applies(self, question: Question) -> bool:
        return not question.graph.response or question.auto_guide is None

    def fit(self, question: Question) -> Fitted:
        graph = question.graph
        check_rows(graph)
        if (
            graph.effects
            or any(site.automatic for site in graph.sites.values())
            or question.curvature
        ):
            raise ValueError(
                "`AutoFlow`, `absorb` and RelativeCurvature need a `Response` outcome and a "
                "built-in guide. Give the first stage a flow from `fit_flow`, and write the "
                "effects as latents."
            )
        if not question.structure.relevant:
            raise NoBounds("unbounded", why_unidentified(question))
        guide = question.auto_guide
        key = self.name, question.guide if guide is None else guide.curved
        return question.evidence.once(key, lambda: _fit(question))


def _fit(question: Question) -> "_Fit":
    graph, auto = question.graph, question.auto_guide
    rows, sample = graph.sample.thinned(most=FIT_ROWS)
    # A count of rows that no latent's shape has, so that a guide's batch cannot pass for one.
    sizes = {n for latent in graph.own.values() for n in np.shape(latent.value)}
    example = graph.inputs(Points(rows[: next(n for n in range(5, 99) if n not in sizes)]))
    guide: Guide
    if auto is None:
        assert callable(question.guide)
        guide = UserGuide(question.guide, graph, example)
    else:
        guide = NormalGuide(question.evidence, auto.curved)
    outcome, inputs = Outcome(graph, guide, example), graph.inputs(Points(rows))
    if isinstance(guide, NormalGuide) and set(graph.named("covariate")) - graph.parents:
        # Covariates that the outcome does not use must still move its level.
        slopes = outcome(outcome.start + 0.1, outcome.view(Points(rows), inputs)).slopes[
            :, MEAN, : len(guide.packing)
        ]
        steadiness = np.abs(slopes.mean(axis=0)) / (np.sqrt(np.mean(slopes**2, axis=0)) + 1e-300)
        outcome.guide = NormalGuide(question.evidence, guide.curved, int(steadiness.argmax()))
    best = fit_outcome(
        outcome, outcome.view(Points(rows), inputs), sample, question.evidence.two_valued
    )
    return _Fit(best, rows, inputs)


@dataclass(frozen=True, eq=False)
class _Fit(Fitted):
    best: BestFit
    rows: Array
    inputs: Inputs

    @cached_property
    def geometry(self) -> Geometry:
        best = self.best
        return Geometry(
            best.outcome, best.view, best.sample.weights, best.best, 1.0 * best.outcome.spread, True
        )

    @cached_property
    def _errors(self) -> Array:
        """Residuals; for a censored outcome, the scores of its level in the same units."""
        best, values = self.best, self.best.values
        if not best.outcome.by_likelihood:
            return best.errors(values)
        on_mean, on_density = values.slopes[:, MEAN], values.slopes[:, LOG_DENSITY]
        slot = np.argmax(np.abs(on_mean.mean(axis=0)) / (np.abs(on_mean).max(axis=0) + 1e-300))
        scores = on_density[:, slot] / np.where(on_mean[:, slot] == 0, np.inf, on_mean[:, slot])
        return scores / (best.sample.weights @ scores**2)

    @cached_property
    def _noises(self) -> Array:
        return side_by_side(
            [weights @ points for points, weights in self.inputs.quadrature], len(self.rows)
        )

    @cached_property
    def misfit(self) -> Misfit:
        """Against a flexible curve whose level and slope change with the noise."""
        graph = self.best.outcome.graph
        sample = self.best.sample
        jacobian = self.geometry.jacobian
        x, weights = graph.matrix(graph.causes, self.rows), sample.weights
        curves = HarmonicBasis(5).fit(x, weights=weights)(x)
        richer = [
            curves,
            *(legendre(n, 3) for n in self._noises.T),
            *(curves[:, 1:3] * n[:, None] for n in self._noises.T),
        ]
        added = whitened(side_by_side(richer, len(x)), jacobian, weights)
        own = jacobian @ inverse_root(gram(jacobian, weights), 1e-9)
        chance, variance = (
            (sample.unit_totals(f * self._errors[:, None]) ** 2).sum() for f in (added, own)
        )
        excess = beyond_chance(
            np.sum(((weights * self._errors) @ added) ** 2), chance, added.shape[1] / 3
        )
        return Misfit(excess, variance, own.shape[1])

    def _functions(self, question: Question) -> int:
        """How many functions of the treatment may differ with the noise."""
        outcome, graph = self.best.outcome, question.graph
        first = graph.inputs(Points(self.rows[:1]))
        guide = outcome.guide
        varies = np.ptp(guide.features(self.inputs), axis=0) > 0
        slots = np.unique(guide.slots[varies] if varies.any() else guide.slots[~guide.spread])

        def slopes(points: Points) -> Array:
            points = Points(np.full(len(points), self.rows[0]), points.values)
            return outcome(self.best.best, outcome.view(points, first)).slopes[:, MEAN, slots]

        return question.structure.count_functions(slopes)

    def _require_fit(self, question: Question) -> None:
        graph, sample = question.graph, self.best.sample
        instruments = standardise(
            graph.matrix(graph.named("instrument"), self.rows)[:, :8], sample.weights
        )
        features = whitened(
            np.hstack([self._noises, instruments]), np.ones((len(self.rows), 1)), sample.weights
        )
        errors = self._errors * (
            1.0 if self.best.outcome.by_likelihood else self.best.precisions[0]
        )
        errors = errors - sample.weights @ errors
        size = float(np.linalg.norm((sample.weights * errors) @ features))
        if (
            size > max(UNFIT_SIZE, question.stated_slack or 0.0)
            and p_value(errors[:, None], features, sample) < UNFIT_LEVEL
        ):
            raise NoBounds(
                "rejected",
                "The guide cannot fit the data: its residuals still follow the first stage's noise "
                f"or the instrument, by {size:.2g} standard deviations. List more latents in "
                "`confounded`, the intercept above all, or use a richer guide.",
                size,
            )

    def pose(self, question: Question) -> Posed:
        if not question.structure.identifies(self._functions(question)):
            raise NoBounds("unbounded", why_unidentified(question))
        self._require_fit(question)
        return AtBestFit(question, self.best, self.rows, self.geometry, self.misfit)

    def obstacle(self) -> str | None:
        outcome = self.best.outcome
        if isinstance(outcome.guide, UserGuide):
            return f"the guide {outcome.guide.name!r} is your own"
        if not self.geometry.linear:
            name = outcome.graph.outcome
            return f"the outcome {name!r} is not a `Response`, nor linear in its latents"
        return None

    def describe(self, question: Question) -> list[str]:
        outcome = self.best.outcome
        graph = question.graph
        guide = question.auto_guide
        own = [
            f"{name} (with the noise of {', '.join(k.noises) if k.noises else 'no site'})"
            for name, k in graph.own.items()
        ]
        lines = [f"Each unit has its own {', '.join(own)}"]
        if shared := graph.shared([*graph.sites, graph.outcome]):
            lines.append(f"All units share {', '.join(shared)}, fitted without their priors")
        if guide is None:
            lines.append("Guide: your own, which gives inner bounds")
        else:
            assert isinstance(outcome.guide, NormalGuide)
            shape = (
                guide.description
                if guide.nodewise
                else ("linear", "quadratic")[outcome.guide.degree - 1] + " in the noise"
            )
            law = (
                "normal (Gaussian) on its unconstrained scale" if outcome.guide.spreads else "fixed"
            )
            lines.append(
                f"Guide: {guide!r}. Given the noise each such latent is {law}, with a mean that "
                f"is {shape}"
            )
        if outcome.spread.any() and not self.geometry.linear:
            lines.append(
                f"Spread: the latents' standard deviations stay within a factor of "
                f"{np.exp(SPREAD_RADIUS):.1f} of their fit, so there is no hidden group, such as "
                "one that never responds"
            )
        if outcome.by_likelihood:
            lines.append(
                f"Likelihood: {graph.outcome} is fitted by its density, and its mean is that "
                "before any censoring"
            )
        if not self.geometry.linear:
            lines.append(
                "Optimum: each bound is a local one"
                + ", with shapes and leaks linearised at the best fit"
                * bool(question.loss.shapes or question.loss.leaks)
            )
        return lines

    def checks(self, question: Question) -> Checks:
        yield "mean_misfit", self.misfit.check(question, True)

    def further_checks(self, question: Question) -> Checks:
        return flow_checks(question.graph)

    def predictive(self, rows: Array, draws: int, rng: np.random.Generator) -> Array:
        outcome, points = self.best.outcome, Points(rows)
        return outcome.sample(
            self.best.best, outcome.view(points, outcome.graph.inputs(points)), draws, rng
        )

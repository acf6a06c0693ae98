"""``OptimizeBounds``: SVI's interface, with Lagrangian objectives in place of the ELBO."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.autoguide import AutoGuide as NumPyroGuide

from .assumptions import Leak
from .classes import OWN_MODEL
from .classes.base import ModelClass, NoBounds
from .classes.question import Question
from .core.arrays import Array, is_traced
from .core.checks import whole_number
from .core.runtime import generator
from .guides import AutoGuide
from .infer.answer import Answer, Method, choose_classes
from .infer.intervals import Confidence
from .infer.posterior import read_posterior
from .loss import Lagrangian
from .model.arrangement import arrange
from .model.bound_model import BoundModel
from .model.consistency import check_arrows, check_noises
from .model.evidence import Evidence
from .model.probing import differ
from .model.stage_error import WrittenStage
from .model.subgroups import restrict
from .model.target import Target
from .model.tracing import trace_graph
from .report.bounds import Bounds
from .solve.ascent import lane_losses, lane_params, step_lanes
from .solve.program import Program, Region
from .solve.solvers import Ascent, Climb, Exact, Solver


@dataclass(frozen=True, eq=False)
class _Origin:
    """What a state was made for: a question, and checksums of the model's arguments."""

    question: Question
    checksums: list[Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundsState:
    """The optimiser's state for every bound, in each class that took steps. It is a pytree."""

    climbs: tuple[Climb | None, ...]
    origin: _Origin = field(metadata={"static": True})

    @property
    def first(self) -> Climb:
        return next(climb for climb in self.climbs if climb is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # the state holds the user's model, which may be a local function

        return _restore, (cloudpickle.dumps((self.climbs, self.origin)),)


def _restore(saved: bytes) -> BoundsState:
    import cloudpickle

    return BoundsState(*cloudpickle.loads(saved))


class BoundsResult(NamedTuple):
    """What ``run`` and ``solve`` return.

    Arrays in ``params`` start with shape (2, m): the lower bounds, then the upper ones. ``losses``
    is shaped (steps, 2, m). The exact solver takes no steps, and has no ``state``.
    """

    bounds: Bounds
    params: Any
    state: BoundsState | None
    losses: Array


def _by_side(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(2, len(leaf) // 2, *leaf.shape[1:]), tree)


def _checksums(arguments: Any) -> list[Array]:
    """For each array, sums that change if its values or their order do. It may be traced."""
    found = []
    for leaf in jax.tree.leaves(arguments):
        if np.ndim(leaf) and np.dtype(leaf.dtype).kind in "fiub":
            xp = jnp if is_traced(leaf) else np
            values = xp.ravel(leaf) * 1.0
            found.append(xp.stack([values @ np.cos(np.arange(values.size)), xp.abs(values).sum()]))
    return found


class OptimizeBounds:
    """Bound an estimand of a NumPyro model, over all guides that fit the data.

    :param model: a NumPyro model. Its arguments are opaque: every array with one entry a row must
        pass through :func:`instrument`, :func:`covariate` or an observed site.
    :param guide: ``AutoLinear``, ``AutoSmooth``, ``AutoFree`` or ``AutoNeural`` of the model, or a
        function of one node's ``inputs`` that samples θ. ``None`` names no guide: it is
        ``AutoSmooth``, but does not reach units that the instrument never moves.
    :param optim: an Optax or NumPyro optimiser; ``None`` if only :meth:`solve` is used.
    :param loss: a :class:`Lagrangian`.
    :param confounded: maps each latent that differs between units to the observed sites whose
        noises it may depend on. Every other latent and parameter is shared, and is fitted.
    :param ci_level: the level of the intervals, or ``None`` to skip them.
    :param simultaneous: makes the intervals hold at all points together.
    :param posterior: an ``MCMC`` run of the model, or its samples. The first stage's latents are
        taken from it, the bounds are found for each draw, and the intervals are credible ones.
    :param classes: the model classes to take the hull over. By default the model is the only one;
        ``STANDARD_MODELS`` adds those of :func:`iv_bounds`.
    :param names: maps sites to the names of their columns, for what is printed. Under
        ``"rows"`` it may have the rows' names, and under ``"among"`` the subgroup that they are.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Any,
        optim: Any,
        loss: Lagrangian,
        *,
        confounded: Mapping[str, Sequence[str]],
        ci_level: float | None = 0.95,
        simultaneous: bool = False,
        posterior: Any = None,
        classes: Sequence[ModelClass] = OWN_MODEL,
        names: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(guide, NumPyroGuide):
            raise ValueError(
                f"NumPyro's {type(guide).__name__} ignores the first stage's noise, so it cannot "
                "express confounding. Use `numpyro_bounds.AutoSmooth(model)`."
            )
        usable = guide is None or isinstance(guide, AutoGuide) or callable(guide)
        if not usable or isinstance(guide, type):
            raise ValueError(
                f"`guide` must be a guide, as AutoSmooth(model), or a function; got {guide!r}."
            )
        if not isinstance(loss, Lagrangian):
            raise ValueError(f"`loss` must be a Lagrangian; got {loss!r}.")
        if not isinstance(confounded, Mapping) or not confounded:
            raise ValueError(f"`confounded` must be like {{'theta': ['x']}}; got {confounded!r}.")
        self.model = model
        self.guide = guide
        self.optim = optim
        self.loss = loss
        self.confounded, self.posterior = dict(confounded), posterior
        self.confidence = Confidence(ci_level, simultaneous)
        self.classes = tuple(classes)
        self.names = dict(names or {})

    def _ask(
        self, rng_key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Question, tuple[int, int] | None]:
        """The question, and the posterior's numbers of chains and draws."""
        seed, estimand = int(generator(rng_key).integers(1 << 31)), self.loss.estimand
        model = BoundModel.of(self.model, args, kwargs)
        graph = trace_graph(model, self.confounded, estimand.site, self.names)
        draws, batch = None, None
        if self.posterior is not None:
            shapes = {
                n: np.shape(k.for_rows(graph.size)) for n, k in graph.latents.items() if k.prior
            }
            draws, batch = read_posterior(self.posterior, shapes)
        if written := WrittenStage.fit(graph, draws):
            graph = graph.with_values(written.packing.values(written.best))
        if isinstance(estimand.among, Mapping):
            graph = restrict(graph, estimand.among)
        if any(site.automatic for site in graph.sites.values()):
            graph = arrange(graph)
        evidence, target = Evidence(graph), Target.of(estimand, graph)
        check_arrows(graph, target, [leak.site for leak in self.loss.stated(Leak)])
        check_noises(evidence)
        return Question(evidence, self.guide, self.loss, target, seed, written), batch

    def _ascent(
        self, question: Question, num_steps: int | None, progress_bar: bool | None
    ) -> Ascent:
        hidden = self.guide.hidden if isinstance(self.guide, AutoGuide) else None
        return Ascent(self.optim, num_steps, hidden, question.seed, progress_bar)

    def _result(self, answer: Answer, origin: _Origin | None) -> BoundsResult:
        climbs = tuple(part.run.climb for part in answer.parts)
        state = None
        trained = None
        first = next((part for part in answer.parts if part.posed is not None), None)
        if origin is not None and any(climbs):
            state = BoundsState(climbs, origin)
            trained = _by_side(lane_params(self.optim, state.first.lanes))
        params = (
            first.posed.parameters(first.run.solution, trained) if first and first.posed else {}
        )
        return BoundsResult(Bounds.of(answer), params, state, answer.losses)

    def init(self, rng_key: Any, *args: Any, **kwargs: Any) -> BoundsState:
        """Trace the model, and start every bound at the guide's best fit."""
        question = self._ask(rng_key, args, kwargs)[0]
        solver = self._ascent(question, None, False)
        kinds = choose_classes(question, self.classes)
        try:
            climbs = tuple(solver.start(kind.fit(question).pose(question).task) for kind in kinds)
        except NoBounds as refusal:
            raise ValueError(f"There is nothing to optimise. {refusal.reason}") from None
        return BoundsState(climbs, _Origin(question, _checksums((args, kwargs))))

    def _poison(self, state: BoundsState, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Array:
        """Zero if the state is for this loss and these arguments. If traced ones differ, NaN."""
        loss = state.origin.question.loss
        found = _checksums((args, kwargs))
        own = state.origin.checksums
        same = (loss.slack, loss.norm, loss.assume) == (
            self.loss.slack,
            self.loss.norm,
            self.loss.assume,
        )
        if same and not found:
            return 0.0
        if same and len(found) == len(own):
            xp = jnp if is_traced(found) else np
            first, second = (xp.sort(xp.stack(sums), axis=0) for sums in (found, own))
            same = xp.all(
                xp.abs(first - second)
                <= 1e-4 * second[:, 1].max() / np.sqrt(len(state.origin.question.graph.y))
            )
            if is_traced(found):
                return jnp.where(same, 0.0, np.nan)
        if not same or len(found) != len(own):
            raise ValueError(
                "This state was made for other data or another loss. Call `init` again."
            )
        return 0.0

    def update(self, state: BoundsState, *args: Any, **kwargs: Any) -> tuple[BoundsState, Array]:
        """One step for every bound. Returns the new state and the losses, shaped (2, m).

        The data were read by :meth:`init`. The model's arguments may be passed, as SVI takes them,
        and must be the same.
        """
        poison, climbs, losses = self._poison(state, args, kwargs), [], []
        for climb in state.climbs:
            if climb is not None:
                lanes, loss = step_lanes(self.optim, climb.problem, climb.lanes)
                climb = replace(climb, lanes=lanes._replace(average=lanes.average + poison))
                losses.append(loss + poison)
            climbs.append(climb)
        return replace(state, climbs=tuple(climbs)), _by_side(losses[0])

    def evaluate(self, state: BoundsState, *args: Any, **kwargs: Any) -> Array:
        """The augmented Lagrangian of every bound, shaped (2, m)."""
        losses = lane_losses(self.optim, state.first.problem, state.first.lanes)
        return _by_side(losses + self._poison(state, args, kwargs))

    def get_params(self, state: BoundsState) -> Any:
        """The guide's parameters for every bound."""
        question, climb = state.origin.question, state.first
        kind = choose_classes(question, self.classes)[state.climbs.index(climb)]
        trained = _by_side(lane_params(self.optim, climb.lanes))
        return (
            kind.fit(question)
            .pose(question)
            .parameters(climb.whitened.finish(climb.lanes), trained)
        )

    def run(
        self,
        rng_key: Any,
        num_steps: int | None,
        *args: Any,
        progress_bar: bool | None = None,
        init_state: BoundsState | None = None,
        **kwargs: Any,
    ) -> BoundsResult:
        """Optimise every bound for ``num_steps`` steps, from ``init_state`` if given.

        With ``num_steps=None`` it goes on until all have converged. The progress bar appears once
        the work has proved long, unless it is set on or off.
        """
        num_steps = None if num_steps is None else whole_number("num_steps", num_steps, least=1)
        question, draws = self._ask(rng_key, args, kwargs)
        if init_state is not None:
            question = self._resumed(question, init_state)
        method = Method(
            self.classes, self._ascent(question, num_steps, progress_bar), self.confidence, draws
        )
        answer = Answer.of(question, method, init_state.climbs if init_state else ())
        return self._result(answer, _Origin(question, _checksums((args, kwargs))))

    def _resumed(self, question: Question, state: BoundsState) -> Question:
        """The question with the state's seed, so long as it poses the state's programs."""
        question = replace(question, seed=state.origin.question.seed)
        kinds = choose_classes(question, self.classes)
        same = len(kinds) == len(state.climbs)
        for kind, climb in zip(kinds, state.climbs, strict=False):
            if same and climb is not None:
                try:
                    program, region, _ = kind.fit(question).pose(question).task
                    same = not differ(
                        _outline(program, region),
                        _outline(climb.whitened.program, climb.whitened.region),
                    )
                except (NoBounds, ValueError):
                    same = False
        if not same:
            raise ValueError(
                "`init_state` was made for other data, another model or another loss. Leave it out."
            )
        return question

    def solve(
        self, rng_key: Any, *args: Any, progress_bar: bool | None = None, **kwargs: Any
    ) -> BoundsResult:
        """Find the global optimum of a convex program; raise, naming the part, if it is not one."""
        if isinstance(self.guide, AutoGuide) and self.guide.hidden:
            raise ValueError(
                f"The exact solver needs a convex program, but the guide {self.guide!r} is not "
                "linear in its parameters. Use the Lagrangian: `run`, or `solver='lagrangian'`."
            )
        question, draws = self._ask(rng_key, args, kwargs)
        solver: Solver = Exact(progress_bar)
        return self._result(
            Answer.of(question, Method(self.classes, solver, self.confidence, draws)), None
        )


def _outline(program: Program, region: Region) -> list[Array]:
    """Numbers that differ between any two problems."""
    limits = [np.append(limit.bound, limit.radius) for limit in region.constraints]
    return [
        np.float32(part) for part in (program.objective, program.offset, program.allowance, *limits)
    ]

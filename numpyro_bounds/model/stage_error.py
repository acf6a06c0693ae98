"""The first stage's parameters: how each row moves them, and how they move the noises."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, gram, side_by_side, solve_gram
from ..core.sample import PILOT_ROWS
from ..distributions.margin import Margin
from ..first_stage.likelihood import Objective, likelihood, noise_jacobian
from .graph import Graph
from .kernel import Kernel
from .likelihood_fit import Density, information, maximum_likelihood
from .sites import Points
from .units import Packing, Unit, as_units, run_unit

# A hand-written first stage's slopes are differences over this step of its unconstrained latents.
STEP = 1e-6


@dataclass(frozen=True, eq=False)
class WrittenStage:
    """The shared latents of the first stages that the user wrote by hand, at ``best``.

    With a posterior, ``draws`` has their values, shaped (chains, draws, size), and ``best`` is the
    mean of those.
    """

    packing: Packing
    kernel: Kernel
    best: Array
    draws: Array = None

    @classmethod
    def fit(cls, graph: Graph, posterior: dict[str, Array] | None) -> "WrittenStage | None":
        sites = [name for name in graph.named("flow") if not graph.sites[name].automatic]
        packing = Packing(graph.shared(sites))
        if not len(packing):
            return None

        def log_density(v: Array, unit: Unit) -> Array:
            messages = run_unit(graph, unit, packing.unpack(v))
            terms = [messages[n]["fn"].log_prob(messages[n]["value"]).sum() for n in sites]
            return jnp.stack([sum(terms)])

        rows, sample = graph.working
        units = as_units(graph, Points(rows))
        stage = cls(packing, Kernel(log_density, len(packing), units), packing.start())
        sampled = [name for name, latent in packing.latents.items() if latent.prior is not None]
        if posterior is None or not sampled:
            what = f"The first stage of {', '.join(map(repr, sites))}"
            best = maximum_likelihood(stage.density(units), stage.best, sample.weights, what)
            return replace(stage, best=best)
        for name in packing.latents:
            shape = np.shape(packing.latents[name].value)
            if name not in posterior or np.shape(posterior[name])[2:] != shape:
                raise ValueError(
                    f"`posterior` must have draws of the first stage's {name!r}, each of shape "
                    f"{shape}. Give a `numpyro.param` a prior, or fix it."
                )
        draws = packing.pack(posterior, np.shape(posterior[sampled[0]])[:2])
        return replace(stage, best=draws.mean(axis=(0, 1)), draws=draws)

    def density(self, units: Unit) -> Density:
        def density(v: Array) -> tuple[Array, Array]:
            values, scores = self.kernel(v, units)
            return values[:, 0], scores[:, 0]

        return density


class Stage(ABC):
    """A first stage whose parameters were estimated from the same rows."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @property
    def shared(self) -> slice:
        """Where the latents of a hand-written first stage stand among them."""
        return slice(0)

    @abstractmethod
    def scores(self, rows: Array) -> Array:
        """The functions of each row whose mean the parameters set to zero."""

    @abstractmethod
    def loadings(self, slopes: Array) -> Array:
        """From some estimates' slopes in the parameters to their slopes in the mean scores."""


@dataclass(frozen=True, eq=False)
class StageError(Stage):
    """All the first stage's parameters in one vector: each margin's, then the written ones.

    Unless it must be ``exact``, a spline that only relabels the nodes is left out.
    """

    graph: Graph
    written: WrittenStage | None
    exact: bool = True

    def _has_spline(self, margin: Margin) -> bool:
        return self.exact or margin.shape is None or margin.terms[2].size > 1

    @cached_property
    def _margins(self) -> dict[tuple[str, int], tuple[Margin, slice]]:
        found, start = {}, 0
        for name in self.graph.named("flow"):
            for column, margin in enumerate(self.graph.sites[name].margins):
                frame = sum(map(len, margin.coefficients))
                size = len(margin.parameters) if self._has_spline(margin) else frame
                found[name, column] = margin, slice(start, start := start + size)
        return found

    @property
    def size(self) -> int:
        return self.shared.stop

    @property
    def shared(self) -> slice:
        start = max((block.stop for _, block in self._margins.values()), default=0)
        return slice(start, start + (len(self.written.packing) if self.written else 0))

    def noises(self) -> Iterator[tuple[str, int]]:
        """The site and column of each noise that some parameter moves."""
        for name in self.graph.named("flow"):
            site = self.graph.sites[name]
            if site.margins or self.graph.shared([name]):
                yield from ((name, column) for column in range(site.width))

    def scores(self, rows: Array) -> Array:
        graph, points, blocks = self.graph, Points(rows), []
        given = {name: graph.conditioners(name, points) for name, j in self._margins if j == 0}
        for (name, column), (margin, _) in self._margins.items():
            features = margin.features(given[name][column])
            x = graph.matrix([name], points.index)[:, column]
            scores = likelihood(margin, x, features, spline=self._has_spline(margin))[1]
            blocks.append(scores.dense(features))
        if self.written is not None:
            blocks.append(self.written.density(as_units(graph, points))(self.written.best)[1])
        return side_by_side(blocks, len(rows))

    @cached_property
    def _information(self) -> list[tuple[slice, Array]]:
        graph, found = self.graph, []
        rows, sample = graph.working if self.exact else graph.sample.thinned(most=PILOT_ROWS // 4)
        scores = cache(lambda: self.scores(rows))
        for (name, column), (margin, block) in self._margins.items():
            if self._has_spline(margin):
                given = graph.conditioners(name, Points(rows))[column]
                objective = Objective(margin, graph.matrix([name], rows)[:, column], given, sample)
                found.append((block, objective.derivatives(margin.parameters)[2]))
            else:
                found.append((block, gram(scores()[:, block], sample.weights)))
        if self.written is not None:
            density = self.written.density(as_units(graph, Points(rows)))
            found.append((self.shared, information(density, self.written.best, sample.weights)))
        return found

    def loadings(self, slopes: Array) -> Array:
        loadings = np.zeros_like(slopes)
        for block, matrix in self._information:
            loadings[block] = solve_gram(matrix, slopes[block], 1e-9)
        if not self.exact and any(site.fitted for site in self.graph.sites.values()):
            # An adequate margin was fitted to only some of the rows.
            loadings *= np.sqrt(max(len(self.graph.y) / PILOT_ROWS, 1))
        if self.written is not None and self.written.draws is not None:
            loadings[self.shared] = 0  # the posterior's own draws carry this error
        return loadings

    def jacobian(self, name: str, column: int, noise: Array, points: Points) -> tuple[slice, Array]:
        """How the parameters move the noise of the value that has ``noise`` at the points."""
        if (name, column) in self._margins:
            margin, block = self._margins[name, column]
            given = self.graph.conditioners(name, points)[column]
            noise = np.clip(noise, -8, 8)
            return block, noise_jacobian(margin, noise, given, self._has_spline(margin))
        return self.shared, self._written_jacobian(name, column, noise, points)

    @cached_property
    def _nudged(self) -> list[Graph]:
        assert self.written is not None
        packing, best = self.written.packing, self.written.best
        values: Any = packing.values(best + STEP * np.eye(len(best)))
        return [
            self.graph.with_values({n: v[i] for n, v in values.items()}) for i in range(len(best))
        ]

    def _written_jacobian(self, name: str, column: int, noise: Array, points: Points) -> Array:
        """The noise of a value is a function of it, so the value is found and then held fixed."""
        graph, site = self.graph, self.graph.sites[name]
        noises = np.repeat(np.clip(noise, -7, 7)[:, None], site.width, axis=1)
        values = {n: v for n, v in points.values.items() if n != name}
        # A discrete value's noise is moved as the top of its interval is.
        noises = noises - 1e-9 * site.discrete
        held = graph.settle(Points(points.rows, values, {**points.noises, name: noises}))
        base = graph.intervals([name], held)[name][1][:, column]
        moved = [other.intervals([name], held)[name][1][:, column] for other in self._nudged]
        return (np.array(moved) - base).T / STEP * (np.abs(noise) < 7)[:, None]

"""The models that attain the bounds."""

from typing import Any

import numpy as np

from ..core.arrays import Array, as_matrix, chunks
from ..core.checks import whole_number
from ..core.runtime import generator
from ..estimands import as_points
from ..infer.answer import Answer
from ..model.graph import Graph
from . import plots
from .predictive import Scatter


def named_columns(graph: Graph, values: dict[str, Array]) -> dict[str, Array]:
    """Sites' values as columns under the user's names."""
    pairs = [zip(graph.labels(name), as_matrix(v).T, strict=True) for name, v in values.items()]
    return {name: column for site in pairs for name, column in site}


class ExtremeModel:
    """A causal model that fits the data, obeys the assumptions, and attains one bound.

    It is a population of weighted units, each with a mean response curve. Get one from
    :meth:`Bounds.extreme_model`. ``at`` is shaped as in the call that made the bounds.

    :ivar model_class: the name of the class that it belongs to.
    """

    def __init__(self, answer: Answer, side: int, index: int) -> None:
        if (status := answer.status[side, index]) not in ("optimal", "converged"):
            raise ValueError(f"No model attains this bound: it is {status}.")
        attaining = [
            part
            for part in answer.standing
            if part.posed is not None and np.isfinite(part.run.solution.values[side, index])
            and part.bounds[side, index] == answer.bounds[side, index]
        ]  # fmt: skip
        if not attaining or attaining[0].posed is None:
            raise ValueError("No one model attains this bound: the assumptions alone set it.")
        self._question, self.model_class = answer.question, attaining[0].model_class.name
        self._population = attaining[0].posed.population(attaining[0].run.solution, side, index)

    def _settings(self, at: Any) -> dict[str, Array]:
        target = self._question.target
        if at is None and not target.fixed:
            raise ValueError("Give `at`: the treatment values at which to show the curves.")
        own = target.functional.at
        return self._question.graph.split(
            target.sites, own if at is None else as_points("`at`", at, own.shape[1:])
        )

    def _draw(self, size: int, rng: np.random.Generator) -> Array:
        weights = self._population.weights
        return rng.choice(len(weights), whole_number("size", size, least=1), p=weights)

    def response_curves(self, at: Any = None, *, size: int = 50, rng_key: Any = None) -> Array:
        """The mean response curves of ``size`` random units, shaped (size, points)."""
        return self._population.curves(self._draw(size, generator(rng_key)), self._settings(at))

    def mean_curve(self, at: Any = None) -> Array:
        """E[Y | do(x)] in this model, at each point."""
        weights, settings = self._population.weights, self._settings(at)
        units = np.arange(len(weights))
        return sum(
            weights[some] @ self._population.curves(units[some], settings)
            for some in chunks(len(units), 200)
        )

    def coefficients(self, *, size: int = 50, rng_key: Any = None) -> tuple[Array, Array]:
        """μ and Σ, the mean and covariance of θ, at ``size`` random nodes."""
        return self._population.coefficients(self._draw(size, generator(rng_key)))

    def simulate(self, size: int = 1000, *, rng_key: Any = None) -> dict[str, Array]:
        """Observational data from this model, as a mapping of columns."""
        rng, graph = generator(rng_key), self._question.graph
        chosen = self._draw(size, rng)
        rows, changed, means = self._population.observe(chosen, rng)
        y = self._population.outcomes(chosen, rng)
        y = Scatter.fit(self._question).around(means, rows, rng) if y is None else y
        values = {name: changed.get(name, site.value[rows]) for name, site in graph.sites.items()}
        return named_columns(graph, {**values, graph.outcome: y})

    def plot(self, *, size: int = 30, ax: Any = None) -> Any:
        """Draw some units' curves and their mean, for one treatment. Returns the axes."""
        graph, target = self._question.graph, self._question.target
        seen = graph.matrix(target.sites)
        if seen.shape[1] > 1:
            raise ValueError("`plot` draws one treatment. Use `response_curves` for several.")
        ends = np.append(
            np.quantile(seen, [0.02, 0.98]), target.functional.at if target.fixed else []
        )
        grid = np.unique(seen)
        grid = grid if len(grid) <= 32 else np.linspace(ends.min(), ends.max(), 50)
        names = graph.labels(*target.sites, graph.outcome)
        return plots.plot_curves(
            grid, self.response_curves(grid, size=size), self.mean_curve(grid), names, ax
        )

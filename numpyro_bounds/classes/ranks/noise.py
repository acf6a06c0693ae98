"""Features of a unit's node: its noises and covariates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array
from ...distributions.terms import Terms
from ...model.graph import Graph
from ...model.inputs import Inputs
from ...model.nodes import separate_nodes
from ...model.sites import Points
from ...model.stage_error import StageError
from ..flow_checks import stretching
from ..moments.equations import Nudge, UnitFeatures
from .second_moment import SecondMoment

STEP = 1e-4
# Where shapes are imposed at few nodes, they are the median unit's and these on either side.
TYPICAL_NOISE = 1.2


def residual_is_a_node(graph: Graph) -> bool:
    """Whether the linear first stage's residual should be a control.

    It should if the instruments only shift the treatment, or if ties hide the noise. If they also
    stretch it, the residual is partly a slope that differs between units, and would absorb theirs.
    A first stage that was written by hand may do either.
    """
    written = any(not graph.sites[name].margins for name in graph.named("flow"))
    return graph.tied or not (written or any(stretching(graph)))


@dataclass(frozen=True, eq=False)
class NodeUnits(UnitFeatures):
    """φ = ``features(inputs)``. ``terms`` are those in the covariates that predict the outcome."""

    graph: Graph
    features: Callable[[Inputs], Array]
    terms: Terms
    error: StageError
    frames: bool

    @property
    def stage(self) -> StageError:
        return self.error

    def __call__(self, points: Points) -> Array:
        return self.features(self.graph.inputs(points, self.frames))

    def at(self, units: Points) -> Array:
        return self.features(self.graph.node_inputs(units, self.frames))

    def nudges(self, points: Points, phi: Array) -> Iterator[Nudge]:
        """One for each noise, or for each end of its interval if it is tied."""
        graph, inputs = self.graph, self.graph.inputs(points, self.frames)
        for site, column in (
            noise for noise in self.stage.noises() if noise[0] in graph.confounded
        ):
            position, ends = graph.columns(site)[column], [(inputs.high, 1, 1)]
            if (inputs.low[:, position] < inputs.high[:, position]).any():
                ends = [(inputs.low, -1, 0), (inputs.high, 0, 1)]
            for noise, low, high in ends:
                moved = self.features(inputs.shifted(position, low * STEP, high * STEP))
                change = (moved - phi) / (STEP * (high or low))
                change[:, np.abs(change).max(axis=0) < 1e-9] = 0
                yield Nudge(change, *self.stage.jacobian(site, column, noise[:, position], points))

    def typical(self, few: bool) -> tuple[Points, Array]:
        units = separate_nodes(self.graph, self.terms).units
        phi = self.at(units)
        if not few:
            return units, phi
        # Any mean of units obeys what they all do, and a mean of many is well approximated.
        noises = self.graph.node_inputs(units).low
        sides = [np.exp(-((noise - k * TYPICAL_NOISE) ** 2)) for noise in noises.T for k in (-1, 1)]
        rows, sample = self.graph.sample.thinned(most=2000)
        means = [sample.weights @ self(Points(rows)), *(side @ phi / side.sum() for side in sides)]
        return units.take(np.zeros(len(means), int)), np.array(means)

    def covariance(self, units: Points, errors: Array, psi: Array) -> Array:
        return SecondMoment.fit(self.graph, errors, psi).covariance(units)

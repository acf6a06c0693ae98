"""What a guide may see of some rows: their noises, as intervals, and their covariates."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from ..core.arrays import Array
from ..distributions.margin import Frame, Margin, normal_mass, within

_ABSCISSAE, _QUADRATURE = np.polynomial.hermite_e.hermegauss(5)


@dataclass(frozen=True)
class Inputs:
    """The ends of the noises of some ``rows`` of the data, and their standardised covariates.

    ``frames`` has, for each noise of a flow, the margin's frame at the rows' covariates with its
    other parents at their expected values given those.
    """

    rows: Array
    low: Array
    high: Array
    covariates: Array
    frames: dict[int, Frame]

    def shifted(self, column: int, low: float, high: float) -> "Inputs":
        """With the ends of one noise's intervals moved."""
        chosen = np.arange(self.low.shape[1]) == column
        return replace(self, low=self.low + low * chosen, high=self.high + high * chosen)

    @cached_property
    def quadrature(self) -> list[tuple[Array, Array]]:
        """For each noise, points in each row's interval and the weights that average over it."""
        rules = []
        for low, high in zip(self.low.T, self.high.T, strict=True):
            if np.array_equal(low, high):
                rules.append((low[None], np.ones(1)))
            else:
                points = within(low, high, ndtr(_ABSCISSAE)[:, None])
                rules.append((points, _QUADRATURE / _QUADRATURE.sum()))
        return rules

    def usual_value(self, column: int, margin: Margin) -> Array:
        """The standardised x that each node would take under its expected instrument."""
        frame = self.frames[column]
        ties = margin.ties
        points, weights = self.quadrature[column]
        if ties is None or len(weights) == 1 or not ties.complete or len(ties.levels) > 64:
            values = weights @ margin.snap(margin.push(points, frame))
        else:
            # Quadrature would miss the few units whose level the instrument changes.
            low, high = self.low[:, column], self.high[:, column]
            steps = margin.pull(ties.high[:-1, None], frame)[0]
            above = normal_mass(np.clip(steps, low, high), high) * (steps < high)
            values = ties.levels[0] + np.diff(ties.levels) @ (above / normal_mass(low, high))
        return (values - margin.center) / margin.scale

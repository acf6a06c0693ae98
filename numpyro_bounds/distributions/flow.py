"""The first stage: a conditional normalising flow."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..core.arrays import Array, floats, namespace
from .flow_distribution import FlowDistribution
from .triangular import Triangular


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Flow:
    """An invertible map from standard normal noise to x, given other variables.

    Make one with :func:`fit_flow`.
    """

    center: Array
    scale: Array
    transform: Triangular
    given_shape: tuple[int, ...] = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Flow({len(self.transform.margins)} column(s) given {len(self.center)})"

    def __call__(self, given: Any = None, *, validate_args: bool | None = None) -> FlowDistribution:
        """The distribution of x at each row of ``given``."""
        given = self.conditioners(given)
        return FlowDistribution(self.transform, given, validate_args=validate_args)

    def noise(self, x: Any, given: Any = None) -> Array:
        """The standard normal noise behind each x; for a discrete x, the median of those."""
        return self.transform.invert(x, self.conditioners(given))[0]

    def conditioners(self, given: Any) -> Array:
        """``given`` as standardised columns."""
        width = len(self.center)
        if given is None and width == 0:
            return np.zeros(0)
        if given is None:
            raise ValueError(f"This flow is conditional on {width} column(s); pass them to it.")
        xp = namespace(self, given)
        given = floats(given, xp)
        if not self.given_shape or (width == 1 and given.shape[-1:] != (1,)):
            given = given[..., None]
        if given.shape[-1:] != (width,):
            raise ValueError(f"This flow is conditional on {width} columns; got {given.shape}.")
        return (given - self.center) / self.scale

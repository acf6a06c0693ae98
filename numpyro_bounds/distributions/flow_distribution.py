"""A flow as a NumPyro distribution, and a stand-in for one that is still to be fitted."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample
from scipy.special import ndtri

from ..core.arrays import Array, floats, is_traced, namespace, special
from .triangular import Triangular

# A flow's mean and variance are averaged over this many quantiles. Neighbouring Fibonacci numbers
# give the best lattice in two dimensions.
MOMENT_POINTS, LATTICE = 1597, 987


class FlowDistribution(Distribution):
    """What ``flow(given)`` returns.

    A column with at most six levels is discrete. One that is rounded more finely is modelled as
    it was before rounding. One that was always positive stays so, and one whose least value was
    zero has a heap there. With several columns, ``cdf`` and ``icdf`` work a column at a time, each
    given the columns before it (the Rosenblatt transform).
    """

    pytree_data_fields = ("transform", "given")
    arg_constraints: ClassVar = {"given": constraints.independent(constraints.real, 1)}

    def __init__(
        self, transform: Triangular, given: Array, *, validate_args: bool | None = None
    ) -> None:
        self.transform, self.given = transform, given
        validate_args = validate_args if given.shape[-1] else False
        super().__init__(given.shape[:-1], transform.event_shape, validate_args=validate_args)

    @property
    def reparametrized_params(self) -> list[str]:
        return [] if any(margin.discrete for margin in self.transform.margins) else ["given"]

    @property
    def _levels(self) -> Array | None:
        margin = self.transform.margins[0]
        return (
            margin.ties.levels if margin.ties and margin.discrete and not self.event_shape else None
        )

    @property
    def has_enumerate_support(self) -> bool:
        return self._levels is not None

    def enumerate_support(self, expand: bool = True) -> Array:
        if self._levels is None:
            return super().enumerate_support(expand)
        values = jnp.reshape(self._levels, (-1, *[1] * len(self.batch_shape)))
        return jnp.broadcast_to(values, (len(values), *self.batch_shape)) if expand else values

    @constraints.dependent_property
    def support(self) -> Any:
        levels, signs = self._levels, set(self.transform.signs)
        if levels is not None and not is_traced(levels) and not np.any(np.asarray(levels) % 1):
            low, high = int(levels[0]), int(levels[-1])
            return (
                constraints.boolean
                if (low, high) == (0, 1)
                else constraints.integer_interval(low, high)
            )
        widest = next(sign for sign in ("real", "nonnegative", "positive") if sign in signs)
        each = getattr(constraints, widest)
        return constraints.independent(each, 1) if self.event_shape else each

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        # Under vmap the conditioners gain an axis that the stored batch shape lacks.
        shape = (*sample_shape, *self.given.shape[:-1], *self.event_shape)
        return jnp.asarray(self.transform.push(jax.random.normal(key, shape), self.given))

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        return jnp.asarray(self.transform.invert(value, self.given)[2])

    def cdf(self, value: Any) -> Array:
        return jnp.asarray(self.transform.invert(value, self.given)[1])

    def icdf(self, q: Any) -> Array:
        xp = namespace(q)
        return jnp.asarray(self.transform.push(special(xp).ndtri(floats(q, xp)), self.given))

    def _moments(self) -> tuple[Array, Array]:
        weights: Array
        if self.has_enumerate_support:
            values = self.enumerate_support()
            weights = jnp.exp(self.log_prob(values))
        else:
            noise = ndtri((np.arange(MOMENT_POINTS) + 0.5) / MOMENT_POINTS)
            # A lattice pairs the columns' quantiles evenly.
            steps = [
                (LATTICE + 2 * j - 2) ** j % MOMENT_POINTS
                for j in range(len(self.transform.margins))
            ]
            noise = noise[
                (np.outer(np.arange(MOMENT_POINTS), steps) + MOMENT_POINTS // 2) % MOMENT_POINTS
            ]
            shape = (MOMENT_POINTS, *[1] * len(self.batch_shape), *self.event_shape)
            noise = np.broadcast_to(noise.reshape(shape), self.shape((MOMENT_POINTS,)))
            values = jnp.asarray(self.transform.push(noise, self.given))
            weights = 1 / MOMENT_POINTS
        mean = jnp.sum(weights * values, axis=0)
        return mean, jnp.sum(weights * (values - mean) ** 2, axis=0)

    @property
    def mean(self) -> Array:
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        return self._moments()[1]


class AutoFlow(Distribution):
    """A first stage that ``OptimizeBounds`` fits itself, as each model class needs it.

    It stands where ``flow(given)`` would, and takes the values that the site's causes returned.
    With none, the site is its own noise. It has no density, so NUTS and SVI cannot run it.
    """

    pytree_data_fields = ("given",)
    support = constraints.real

    def __init__(self, *given: Array) -> None:
        self.given = given
        super().__init__(validate_args=False)

"""The outcome that is linear in θ, and the law of θ given the noise."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, Normal, constraints
from numpyro.distributions.util import validate_sample

from ..core.arrays import Array, namespace


class Coefficients(Distribution):
    """θ given the first-stage noise: independent normals whose means are linear in the noise.

    Using it as θ's prior puts the confounding into the model, so that NUTS and SVI give a causal
    posterior. The noise has mean zero, so E[Y | do(x)] is ``basis(x) @ weights[0]``.

    :param noise: ``flow.noise(x, z)``, shaped (n,) or (n, p).
    :param weights: shaped (1 + p, K): θ's mean at zero noise, then its slope in each noise.
        Shaped (p, K), it multiplies ``noise`` as it is, which may then be any p features.
    :param scale: θ's standard deviation given the noise: a number, or shaped (K,).
    """

    arg_constraints: ClassVar = {
        "noise": constraints.real_vector,
        "weights": constraints.real_matrix,
        "scale": constraints.independent(constraints.nonnegative, 1),
    }
    support = constraints.real_vector
    reparametrized_params: ClassVar = ["noise", "weights", "scale"]

    def __init__(
        self, noise: Any, weights: Any, scale: Any, *, validate_args: bool | None = None
    ) -> None:
        noise, weights = jnp.asarray(noise), jnp.asarray(weights)
        noise = noise[..., None] if noise.ndim < 2 else noise
        width = noise.shape[-1]
        if weights.ndim != 2 or len(weights) not in (width, width + 1):
            raise ValueError(
                f"With {width} noise(s), `weights` must have shape ({width + 1}, K); "
                f"got {weights.shape}."
            )
        self.noise, self.weights = noise, weights
        self.scale = jnp.broadcast_to(scale, (*noise.shape[:-1], weights.shape[1]))
        super().__init__(noise.shape[:-1], weights.shape[1:], validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.mean + self.scale * jax.random.normal(key, self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        return jnp.sum(Normal(self.mean, self.scale, validate_args=False).log_prob(value), axis=-1)

    @property
    def mean(self) -> Array:
        width = self.noise.shape[-1]
        intercept = self.weights[0] if len(self.weights) > width else 0.0
        return self.noise @ self.weights[-width:] + intercept

    @property
    def variance(self) -> Array:
        return self.scale**2


class Response(Distribution):
    """A normal outcome with mean ``features · theta``, whose bounds need no Monte Carlo.

    :param features: ψ(x), shaped (..., K).
    :param theta: the unit's coefficients, shaped (..., K). A :class:`Coefficients` distribution
        in their place is integrated out, which spares NUTS one latent vector a row.
    :param scale: the standard deviation of the outcome given θ.
    """

    arg_constraints: ClassVar = {
        "features": constraints.real_vector,
        "theta": constraints.real_vector,
        "scale": constraints.nonnegative,
    }
    support = constraints.real
    reparametrized_params: ClassVar = ["features", "theta", "scale"]

    def __init__(
        self, features: Any, theta: Any, scale: Any = 1.0, *, validate_args: bool | None = None
    ) -> None:
        if isinstance(theta, Coefficients):
            spread = jnp.sqrt(scale**2 + jnp.sum(features**2 * theta.variance, axis=-1))
            scale = jnp.where(jnp.asarray(scale) < 0, scale, spread)
            theta = theta.mean
        if np.shape(features)[-1:] != np.shape(theta)[-1:] or not np.ndim(features):
            raise ValueError(
                "`features` and `theta` must have the same last axis; got shapes "
                f"{np.shape(features)} and {np.shape(theta)}."
            )
        if isinstance(scale, int | float) and scale < 0:
            raise ValueError(f"Response's `scale` must be zero or more; got {scale}.")
        self.features, self.theta, self.scale = features, theta, scale
        batch = np.broadcast_shapes(np.shape(features)[:-1], np.shape(theta)[:-1], np.shape(scale))
        super().__init__(batch, validate_args=validate_args)

    def _normal(self) -> Normal:
        return Normal(self.mean, self.scale, validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._normal().sample(key, sample_shape)

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        return self._normal().log_prob(value)

    def cdf(self, value: Any) -> Array:
        return self._normal().cdf(value)

    def icdf(self, q: Any) -> Array:
        return self._normal().icdf(q)

    @property
    def mean(self) -> Array:
        xp = namespace(self)
        total = xp.sum(xp.asarray(self.features) * xp.asarray(self.theta), axis=-1)
        return xp.broadcast_to(total, self.batch_shape)

    @property
    def variance(self) -> Array:
        xp = namespace(self)
        return xp.broadcast_to(xp.asarray(self.scale) ** 2, self.batch_shape)

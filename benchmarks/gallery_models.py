"""Models as they would be written for NUTS, changed only by the tags, with data to suit them.

The tests run each once. `gallery.py` measures their coverage and their speed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpyro import deterministic, param, plate, sample
from scipy.special import expit

import numpyro_bounds as nb

ADAM = optax.adam(0.02)


def first_stage(z, x):
    gamma = sample("gamma", dist.Normal(0, 5).expand([2]).to_event(1))
    tau = sample("tau", dist.HalfNormal(3))
    with plate("rows", len(z)):
        return sample("x", dist.Normal(gamma[0] + gamma[1] * nb.instrument("z", z), tau), obs=x)


def index(z, x):
    x = first_stage(z, x)
    return sample("a", dist.Normal(0, 5)) + sample("b", dist.Normal(0, 5)) * x


def observe(distribution, y):
    with plate("rows", len(y)):
        sample("y", distribution, obs=y)


def linear(z, x, y):
    observe(dist.Normal(index(z, x), sample("sigma", dist.HalfNormal(3))), y)


def design_matrix(z, w, x, y):
    w = nb.covariate("w", w)
    gamma = sample("gamma", dist.Normal(0, 5).expand([4]).to_event(1))
    given = jnp.column_stack([jnp.ones(len(z)), nb.instrument("z", z), w])
    x = sample("x", dist.Normal(given @ gamma, sample("tau", dist.HalfNormal(3))), obs=x)
    with plate("coefficients", 3):
        beta = sample("beta", dist.Normal(0, 5))
    delta = sample("delta", dist.Normal(0, 5).expand([2]).to_event(1))
    mean = deterministic("mean", jnp.column_stack([jnp.ones(len(z)), x, x**2]) @ beta + w @ delta)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(3))), obs=y)


def robust(z, x, y):
    nu = sample("nu", dist.Gamma(4, 0.5)) + 2
    observe(dist.StudentT(nu, index(z, x), sample("sigma", dist.HalfCauchy(1))), y)


def logit(z, x, y):
    observe(dist.Bernoulli(logits=index(z, x)), y)


def poisson(z, x, y):
    observe(dist.Poisson(jnp.exp(index(z, x))), y)


def negative_binomial(z, x, y):
    observe(dist.NegativeBinomial2(jnp.exp(index(z, x)), sample("phi", dist.Exponential(0.2))), y)


def gamma_costs(z, x, y):
    shape = sample("shape", dist.LogNormal(1, 1))
    observe(dist.Gamma(shape, shape / jnp.exp(index(z, x))), y)


def censored(z, x, y, capped):
    whole = dist.Normal(index(z, x), sample("sigma", dist.HalfNormal(3)))
    observe(dist.RightCensoredDistribution(whole, capped), y)


def emax(z, x, y):
    gamma = sample("gamma", dist.Normal(0, 5).expand([2]).to_event(1))
    dose = dist.LogNormal(
        gamma[0] + gamma[1] * nb.instrument("z", z), sample("tau", dist.HalfNormal())
    )
    x = sample("x", dose, obs=x)
    e0, top = sample("e0", dist.Normal(0, 5)), sample("emax", dist.Normal(0, 5))
    mean = e0 + top * x / (sample("ed50", dist.LogNormal()) + x)
    observe(dist.Normal(mean, sample("sigma", dist.HalfNormal(3))), y)


def network(z, x, y):
    x = first_stage(z, x)
    w1, b1, w2 = (
        sample(name, dist.Normal().expand([4]).to_event(1)) for name in ("w1", "b1", "w2")
    )
    mean = jnp.tanh(x[:, None] * w1 + b1) @ w2 + sample("b2", dist.Normal(0, 5))
    observe(dist.Normal(mean, sample("sigma", dist.HalfNormal(3))), y)


def hierarchical(z, group, x, y):
    group, spread = nb.covariate("group", group), sample("spread", dist.HalfNormal(2))
    with plate("groups", 8):
        usual, level = sample("usual", dist.Normal(0, 2)), sample("level", dist.Normal(0, spread))
    mean = usual[group] + sample("gamma", dist.Normal(0, 5)) * nb.instrument("z", z)
    x = sample("x", dist.Normal(mean, sample("tau", dist.HalfNormal(3))), obs=x)
    mean = sample("a", dist.Normal(0, 5)) + level[group] + sample("b", dist.Normal(0, 5)) * x
    observe(dist.Normal(mean, sample("sigma", dist.HalfNormal(3))), y)


def two_periods(z1, z2, x1, x, y):
    gamma = sample("gamma", dist.Normal(0, 5).expand([3]).to_event(1))
    tau = sample("tau", dist.HalfNormal(3).expand([2]).to_event(1))
    z1, z2 = nb.instrument("z1", z1), nb.instrument("z2", z2)
    x1 = sample("x1", dist.Normal(gamma[0] * z1, tau[0]), obs=x1)
    x = sample("x", dist.Normal(gamma[1] * z1 + gamma[2] * z2, tau[1]), obs=x)
    beta = sample("beta", dist.Normal(0, 5).expand([3]).to_event(1))
    mean = beta[0] + beta[1] * x1 + beta[2] * x
    observe(dist.Normal(mean, sample("sigma", dist.HalfNormal(3))), y)


def latent_first_stage(z, x, y):
    """A binary treatment, chosen by a latent index."""
    gamma = sample("gamma", dist.Normal(0, 5).expand([2]).to_event(1))
    chance = jax.scipy.special.ndtr(gamma[0] + gamma[1] * nb.instrument("z", z))
    x = sample("x", dist.Bernoulli(jnp.clip(chance, 1e-6, 1 - 1e-6)), obs=x)
    mean = sample("a", dist.Normal(0, 5)) + sample("b", dist.Normal(0, 5)) * x
    observe(dist.Normal(mean, sample("sigma", dist.HalfNormal(3))), y)


def random_slopes(z, x, y):
    x = sample("x", dist.Normal(param("gamma", 0.1) * nb.instrument("z", z), 1.1), obs=x)
    with plate("rows", len(z)):
        a, b = sample("a", dist.Normal(0, 2)), sample("b", dist.Normal(0, 2))
        sample("y", dist.Normal(a + b * x, sample("sigma", dist.HalfNormal(3))), obs=y)


@dataclass(frozen=True)
class Example:
    """`mean(x, u)` is the outcome's true mean, and `noise(rng, mean)` draws around it."""

    model: Callable
    mean: Callable
    confounded: dict = field(default_factory=lambda: {"a": ["x"], "b": ["x"]})
    noise: Callable = lambda rng, mean: mean + rng.normal(size=len(mean))
    at: tuple = (-1.0, 0.0, 1.0)

    def data(self, size, seed):
        rng = np.random.default_rng(seed)
        z, u, v, other = rng.normal(size=(4, size))
        x, extra, level = z + u + 0.46 * v, {"z": z}, 0.0
        if self.model is design_matrix:
            w = extra["w"] = rng.normal(size=(size, 2))
            x, level = x + w[:, 0], w @ [1, -1]
        elif self.model is hierarchical:
            group = extra["group"] = rng.integers(8, size=size)
            x, level = x + np.cos(group), (group - 3.5) / 3
        elif self.model is two_periods:
            first = other + u
            extra = {"z1": other, "z2": z, "x1": first}
            x, level = x + 0.5 * first, first
        elif self.model is emax:
            x = np.exp(0.6 * x)
        elif self.model is latent_first_stage:
            x = 1.0 * (x > 0)
        y = self.noise(rng, self.mean(x, u) + level)
        if self.model is censored:
            y, extra["capped"] = np.minimum(y, 1.5), y > 1.5
        return extra | {"x": x, "y": y}

    def truth(self):
        u, weights = np.polynomial.hermite_e.hermegauss(40)
        return self.mean(np.array(self.at)[:, None], u) @ weights / weights.sum()

    def routine(self, points=None, slack="auto", **options):
        at = np.linspace(self.at[0], self.at[-1], points) if points else np.array(self.at)
        loss = nb.Lagrangian(nb.Mean("y", do={"x": at}), slack=slack)
        guide = nb.AutoSmooth(self.model)
        return nb.OptimizeBounds(
            self.model, guide, ADAM, loss, confounded=self.confounded, **options
        )


def line(x, u):
    return 1 + x - u


def rate(x, u):
    return np.exp(0.3 + 0.4 * x - 0.5 * u)


EXAMPLES = [
    Example(linear, line),
    Example(design_matrix, lambda x, u: x + 0.2 * x**2 - u, {"beta": ["x"]}),
    Example(robust, line, noise=lambda rng, mean: mean + rng.standard_t(5, len(mean))),
    Example(logit, lambda x, u: expit(x - u), noise=lambda rng, mean: rng.binomial(1, mean)),
    Example(poisson, rate, noise=lambda rng, mean: rng.poisson(mean)),
    Example(
        negative_binomial, rate, noise=lambda rng, mean: rng.negative_binomial(3, 3 / (3 + mean))
    ),
    Example(gamma_costs, rate, noise=lambda rng, mean: rng.gamma(4, mean / 4)),
    Example(censored, line),
    Example(
        emax,
        lambda x, u: 4 * x / (1.5 + x) - u,
        {"e0": ["x"], "emax": ["x"], "ed50": ["x"]},
        at=(0.5, 1.0, 2.5),
    ),
    Example(network, lambda x, u: 2 * np.tanh(x) - u, {"w2": ["x"], "b2": ["x"]}),
    Example(hierarchical, line),
    Example(two_periods, line, {"beta": ["x1", "x"]}),
    Example(latent_first_stage, line, at=(0.0, 1.0)),
    Example(random_slopes, lambda x, u: (1 + 0.4 * u) * x - u),
]
GALLERY = {example.model.__name__: example for example in EXAMPLES}

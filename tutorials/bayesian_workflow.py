# %% [markdown]
# # From an ordinary model and its MCMC run to a posterior of the bounds
#
# In this simulation the true curve is 1 + x, and a hidden confounder pulls a regression below it.

# %%
import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import numpyro_bounds as nb

z, hidden, own, error = np.random.default_rng(1).normal(size=(4, 2000))
x = z + hidden + 0.5 * own
y = 1 + x - hidden + error

# %% [markdown]
# The model is as you would write it for NUTS, but for the tag on the instrument.


# %%
def model(z, x, y):
    gamma = numpyro.sample("gamma", dist.Normal(0, 5).expand([2]).to_event(1))
    tau = numpyro.sample("tau", dist.HalfNormal(3))
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(3))
    with numpyro.plate("rows", len(z)):
        z = nb.instrument("z", z)
        x = numpyro.sample("x", dist.Normal(gamma[0] + gamma[1] * z, tau), obs=x)
        numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


key = jax.random.key(0)
lengths = {"num_warmup": 400, "num_samples": 400, "num_chains": 2}
mcmc = MCMC(NUTS(model), chain_method="vectorized", progress_bar=False, **lengths)
mcmc.run(key, z, x, y)
beta = mcmc.get_samples()["beta"]
print(f"Posterior slope: {beta[:, 1].mean():.2f} ± {beta[:, 1].std():.2f}")

# %% [markdown]
# That posterior is sure, and wrong: the model takes x to be unconfounded. `confounded` gives each
# unit its own `beta`, which may depend on the noise in its x. `posterior` supplies the first stage,
# draw by draw. The slack lets the mean be off the line by 0.05 standard deviations.

# %%
grid = np.linspace(-2, 2, 5)
loss = nb.Lagrangian(nb.Mean("y", do={"x": grid}), slack=0.05)
routine = nb.OptimizeBounds(
    model, nb.AutoSmooth(model), None, loss, confounded={"beta": ["x"]}, posterior=mcmc
)
bounds = routine.solve(key, z, x, y).bounds
print(bounds)

# %% [markdown]
# `ci_lower` and `ci_upper` hold both bounds in 95% of the draws. Here they are under the confounded
# posterior of the same curve.

# %%
bounds.plot(posterior=beta[:, :1] + beta[:, 1:] * grid)

# %% [markdown]
# In ArviZ, the bounds have chains and draws like any other quantity.

# %%
saved = bounds.to_arviz()
summary = az.summary(saved)
print(summary)
az.plot_forest(saved, combined=True)

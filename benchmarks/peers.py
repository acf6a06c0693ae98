"""The peers that the timings are ratios to."""

import numpy as np


def two_stage(table, covariates):
    from linearmodels.iv import IV2SLS

    return IV2SLS(table.y, table[["one", *covariates]], table.x, table.z).fit().conf_int()


def fixest(table, covariates, effects="unit"):
    """The slope's interval, with fixed effects absorbed and errors clustered by unit."""
    import pyfixest

    formula = f"y ~ {' + '.join(covariates) or 1} | {effects} | x ~ z"
    return pyfixest.feols(formula, table, vcov={"CRV1": "unit"}).confint().loc["x"].to_numpy()


def npiv_band(data, at):
    """Chen, Christensen and Kankanala's adaptive uniform band, at its defaults."""
    import npiv

    y, x, z = (np.asarray(data[name])[:, None] for name in "yxz")
    fit = npiv.npiv(y, x, z, X_eval=np.asarray(at)[:, None], progress=False, ucb_deriv=False)
    return np.ravel(fit["h_lower"]), np.ravel(fit["h_upper"])


def flowjax_fit(x, z):
    """One masked autoregressive spline layer of 8 knots, with FlowJAX's default early stopping.

    Returns the log density, in the data's units.
    """
    import jax
    import jax.numpy as jnp
    from flowjax.bijections import RationalQuadraticSpline
    from flowjax.distributions import Normal
    from flowjax.flows import masked_autoregressive_flow
    from flowjax.train import fit_to_data

    def scaled(values, like):
        return jnp.asarray((values - like.mean()) / like.std())[:, None]

    first, second = jax.random.split(jax.random.key(0))
    flow = masked_autoregressive_flow(
        first,
        base_dist=Normal(jnp.zeros(1)),
        cond_dim=1,
        flow_layers=1,
        transformer=RationalQuadraticSpline(knots=8, interval=4),
    )
    data = scaled(x, x), scaled(z, z)
    flow, _ = fit_to_data(
        second, flow, data, learning_rate=0.005, batch_size=256, show_progress=False
    )
    return lambda a, b: np.asarray(flow.log_prob(scaled(a, x), scaled(b, z))) - np.log(x.std())


def svi_loop(count, steps):
    """``count`` calls of ``SVI.run`` in turn, each with a guide the size of ``AutoNeural``'s."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    import optax
    from numpyro.infer import SVI, Trace_ELBO

    rng = np.random.default_rng(0)
    nodes, y = rng.normal(size=(48, 1)), rng.normal(size=48)
    sizes = [(1, 24), (24, 24), (24, 3)]

    def model():
        theta = numpyro.sample("theta", dist.Normal().expand([48, 3]).to_event(2))
        numpyro.sample("y", dist.Normal(theta.sum(-1)), obs=y)

    def guide():
        values = nodes
        for i, size in enumerate(sizes):
            weights = numpyro.param(f"weights{i}", np.full(size, 0.01, "float32"))
            values = jnp.tanh(values @ weights + numpyro.param(f"bias{i}", jnp.zeros(size[1])))
        numpyro.sample("theta", dist.Delta(values).to_event(2))

    svi = SVI(model, guide, optax.adam(0.02), Trace_ELBO())
    for seed in range(count):
        jax.block_until_ready(svi.run(jax.random.key(seed), steps, progress_bar=False).losses)


def cvxpy_bounds(program, region):
    """A program through CVXPY, parametrised so that it is compiled once."""
    import cvxpy

    v, aim = cvxpy.Variable(program.size), cvxpy.Parameter(program.size)
    constraints = [
        cvxpy.norm(k.matrix @ v - k.bound) <= k.radius
        if k.kind == "ball"
        else k.matrix @ v <= k.bound
        for k in region.constraints
    ]
    problem, values = cvxpy.Problem(cvxpy.Maximize(aim @ v), constraints), []
    for side in (-1, 1):
        for objective in program.objective:
            aim.value = side * objective
            values.append(side * problem.solve(solver="CLARABEL"))
    return program.offset + np.reshape(values, (2, -1))

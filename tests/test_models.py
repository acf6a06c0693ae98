"""Models, graphs, outcomes and guides that users write."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    ADAM,
    GRID,
    KEY,
    RANKS,
    assert_same,
    clean,
    covers,
    expand,
    iv,
    make_model,
    normals,
    routine,
    simulate,
    width,
)
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide

import numpyro_bounds as nb

DATA = clean(3000)
TRUTH = GRID + 0.2 * GRID**2


def linear_guide(inputs):
    weights = numpyro.param("weights", jnp.zeros((2, 3)))
    scale = numpyro.param("scale", jnp.full(3, 0.1), constraint=dist.constraints.positive)
    numpyro.sample(
        "theta", dist.Normal(weights[0] + inputs["x"][:, None] * weights[1], scale).to_event(1)
    )


def single_node_guide(inputs):
    weights = numpyro.param("weights", jnp.zeros((2, 3)))
    numpyro.sample("theta", dist.Delta(weights[0] + inputs["x"] * weights[1]).to_event(1))


def plain_normal(features, theta):
    return dist.Normal((features * theta).sum(-1), 1.0)


def test_a_model_gives_what_the_front_end_gives():
    result = routine(make_model(DATA)).solve(KEY, **DATA)
    assert_same(
        result.bounds,
        iv(DATA, at=GRID, basis=nb.PolynomialBasis(2), slack=0.1, assume=RANKS),
    )
    assert result.state is None


def test_a_model_can_have_the_front_ends_whole_default():
    basis = nb.HarmonicBasis().fit(DATA["x"])

    def model(z, x, y):
        x = numpyro.sample("x", nb.AutoFlow(nb.instrument("z", z)), obs=x)
        theta = numpyro.sample("theta", dist.Normal().expand([basis.size]).to_event(1))
        numpyro.sample("y", nb.Response(basis(x), theta), obs=y)

    loss = nb.Lagrangian(nb.Mean("y", do={"x": GRID}), nonparametric=True)
    options = {"confounded": {"theta": ["x"]}, "classes": nb.STANDARD_MODELS}
    bounds = nb.OptimizeBounds(model, None, None, loss, **options).solve(KEY, **DATA).bounds
    assert_same(bounds, iv(DATA, at=GRID))


def test_the_same_model_runs_under_numpyros_routines():
    data = {name: jnp.asarray(values) for name, values in clean(60).items()}
    model = make_model(data)
    assert Predictive(model, num_samples=5)(KEY, data["z"])["y"].shape == (5, 60)
    losses = (
        SVI(model, autoguide.AutoNormal(model), ADAM, Trace_ELBO())
        .run(KEY, 300, progress_bar=False, **data)
        .losses
    )
    assert losses[-20:].mean() < losses[:20].mean()
    mcmc = MCMC(NUTS(model), num_warmup=30, num_samples=30, progress_bar=False)
    mcmc.run(KEY, **data)
    assert np.all(mcmc.get_samples()["theta"].std(axis=0) > 0)


def test_stepping_by_hand_matches_run():
    optimiser = routine(make_model(DATA), nb.AutoNeural)
    result, state = optimiser.run(KEY, 300, **DATA), optimiser.init(KEY, **DATA)
    update = jax.jit(optimiser.update)
    for step in range(5):
        before = optimiser.evaluate(state, **DATA)
        state, loss = update(state)
        np.testing.assert_allclose([loss, before], [result.losses[step]] * 2, atol=1e-4)
    assert result.losses.shape == (300, 2, 3) and covers(result.bounds, TRUTH) == 1
    assert jax.tree.map(jnp.shape, optimiser.get_params(state)) == jax.tree.map(
        jnp.shape, result.params
    )
    resumed = optimiser.run(KEY, 295, init_state=state, **DATA)
    assert_same(resumed.bounds, pickle.loads(pickle.dumps(result)).bounds, 1e-2)


@pytest.mark.parametrize(
    ("outcome", "guide", "exact"),
    [
        (plain_normal, nb.AutoSmooth, nb.AutoSmooth),
        (plain_normal, nb.AutoNeural, nb.AutoFree),
        (plain_normal, single_node_guide, nb.AutoLinear),
        (nb.Response, linear_guide, nb.AutoLinear),
    ],
)
def test_the_sampled_class_agrees_with_the_closed_form(outcome, guide, exact):
    result = routine(make_model(DATA, outcome), guide).run(KEY, 500, **DATA)
    expected = routine(make_model(DATA), exact).solve(KEY, **DATA).bounds
    assert_same(result.bounds, expected, 0.02 * width(expected).min())
    if guide is linear_guide:
        assert result.params["weights"].shape == (2, 3, 2, 3) and "inner bounds" in repr(
            result.bounds
        )


def test_the_sampled_class_obeys_an_assumption():
    options = {"assume": [nb.Lipschitz(2.9)], "slack": 0.3}
    sampled = (
        routine(make_model(DATA, plain_normal), nb.AutoLinear, **options)
        .run(KEY, 1000, **DATA)
        .bounds
    )
    expected = routine(make_model(DATA), nb.AutoLinear, **options).solve(KEY, **DATA).bounds
    assert np.any(
        width(expected)
        < 0.95
        * width(routine(make_model(DATA), nb.AutoLinear, slack=0.3).solve(KEY, **DATA).bounds)
    )
    assert_same(sampled, expected, 0.05 * width(expected).min())


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "log-normal"])
def test_outcomes_with_a_link(family):
    z, c, e, error = normals(4, 4000)
    x, rng = 2 * z + c + 0.5 * e, np.random.default_rng(0)
    outcome, y, mean = {
        "bernoulli": (
            dist.BernoulliLogits,
            1.0 * (rng.logistic(size=4000) < 0.3 * x - c),
            jax.nn.sigmoid,
        ),
        "poisson": (
            lambda eta: dist.Poisson(jnp.exp(eta)),
            rng.poisson(np.exp(0.3 * x - c)),
            np.exp,
        ),
        "log-normal": (
            lambda eta: dist.LogNormal(eta, 0.2),
            np.exp(0.3 * x - c + 0.2 * error),
            np.exp,
        ),
    }[family]
    data = {"z": z, "x": x, "y": y}
    model = make_model(data, lambda features, theta: outcome((features * theta).sum(-1)))
    bounds = routine(model).run(KEY, 2500, **data).bounds
    assert covers(bounds, np.asarray(mean(0.3 * GRID[:, None] - c)).mean(axis=1)) == 1
    assert np.all(width(bounds) < 0.6 * y.std())
    with pytest.raises(ValueError, match="outcome 'y' is not a `Response`"):
        routine(model).solve(KEY, **data)


@pytest.mark.parametrize(
    ("guide", "part"), [(nb.AutoNeural, "AutoNeural"), (linear_guide, "linear_guide")]
)
def test_solve_names_the_part_that_is_not_convex(guide, part):
    with pytest.raises(ValueError, match=part):
        routine(make_model(DATA), guide).solve(KEY, **DATA)


def chain(leaky):
    """z → x → m → y and x → y. E[y | do(x)] = 2.1 x and E[y | do(x, m)] = 0.5 x + 2 m."""
    z, c, d, e, error = normals(5, 8000)
    x = 2 * z + c + 0.5 * e
    m = 0.8 * x + d
    data = {"z": z, "x": x, "m": m, "y": 0.5 * x + 2 * m - 2 * c + leaky * d + error}
    first, second = nb.fit_flow(KEY, x, given=z), nb.fit_flow(KEY, m, given=x)
    basis = nb.PolynomialBasis(1).fit(np.c_[x, m])

    def model(z, x, m, y):
        with numpyro.plate("rows", len(z)):
            x = numpyro.sample("x", first(nb.instrument("z", z)), obs=x)
            m = numpyro.sample("m", second(x), obs=m)
            theta = numpyro.sample("theta", dist.Normal().expand([3]).to_event(1))
            numpyro.sample("y", nb.Response(basis(jnp.stack([x, m], -1)), theta, 1.0), obs=y)

    return model, data


@pytest.mark.parametrize(
    ("do", "truth"),
    [
        ({"x": GRID}, 2.1 * GRID),
        ({"m": GRID}, 2 * GRID),
        ({"x": 1.0, "m": GRID / 2}, 0.5 + GRID),
        ({"z": GRID / 2}, 2.1 * GRID),
    ],
)
def test_do_on_any_upstream_site(do, truth):
    model, data = chain(leaky=0)
    bounds = routine(model, do=do, slack=0.03).solve(KEY, **data).bounds
    assert covers(bounds, truth) == 1 and np.all(width(bounds) < 1.6)


def test_an_instrument_with_a_leaky_mediator():
    model, data = chain(leaky=1)
    options = {"do": {"m": GRID}, "confounded": ["x", "m"], "slack": 0.03}
    with pytest.warns(nb.BoundsWarning, match="Unbounded"):
        routine(model, **options).solve(KEY, **data)
    leak = nb.Leak(1.05 / data["y"].std(), site="m")
    assert covers(routine(model, assume=[leak], **options).solve(KEY, **data).bounds, 2 * GRID) == 1


def test_covariates_and_weights_in_a_model():
    study, weights = simulate("conditional-instrument", 3000), 1.0 + np.arange(3000) % 3
    z, w, x, y = (study.data[name] for name in "zwxy")
    flow, basis = (
        nb.fit_flow(KEY, x, given=np.c_[z, w], weights=weights),
        nb.PolynomialBasis(2).fit(x),
    )

    def model():
        with numpyro.plate("rows", len(z)):
            given = jnp.stack([nb.instrument("z", z), nb.covariate("w", w)], -1)
            treatment = numpyro.sample("x", flow(given), obs=x)
            theta = numpyro.sample("theta", dist.Normal().expand([3]).to_event(1))
            with numpyro.handlers.scale(scale=weights):
                numpyro.sample("y", nb.Response(basis(treatment), theta, 1.0), obs=y)

    expected = iv(
        study.data | {"n": weights},
        covariates="w",
        weights="n",
        at=GRID,
        basis=basis,
        slack=0.1,
        assume=RANKS,
    )
    assert_same(routine(model).solve(KEY).bounds, expected, 0.02, ["lower", "upper"])


def test_a_discrete_model_gets_the_sharp_bounds():
    data = expand([[158, 14, 0, 0], [52, 12, 23, 78]])
    model = make_model(data, degree=1)
    loss = nb.Lagrangian(nb.Mean("y", do={"x": [1]}, baseline={"x": 0}), slack=0)
    bounds = (
        nb.OptimizeBounds(model, nb.AutoFree(model), None, loss, confounded={"theta": ["x"]})
        .solve(KEY, **data)
        .bounds
    )
    assert (bounds.lower[0], bounds.upper[0]) == pytest.approx((0.391332, 0.779211), abs=1e-5)


def test_the_papers_random_points_warn():
    model = make_model(DATA)
    with pytest.warns(nb.BoundsWarning, match="random constraint points"):
        assert covers(routine(model, points=100, norm="max").solve(KEY, **DATA).bounds, TRUTH) == 1
    with pytest.warns(nb.BoundsWarning, match="spike"):
        assert set(
            routine(model, nb.AutoNeural, points=100).run(KEY, 10, **DATA).bounds.status
        ) == {"unbounded"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do": {"xx": GRID}}, "`do` sets 'xx'.*Did you mean 'x'"),
        ({"confounded": ["X"]}, "`confounded` lists 'X'"),
        ({"assume": [nb.Leak(0.1, site="q")]}, "Leak names 'q'"),
        ({"do": {"x": np.zeros((3, 2))}}, r"`do` must have shape \(m,\)"),
    ],
)
def test_misspelt_sites_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        routine(make_model(DATA), **options).solve(KEY, **DATA)


def test_a_latent_that_moves_nothing_changes_nothing():
    inner = make_model(DATA)

    def model(**data):
        numpyro.sample("sigma", dist.HalfNormal())
        inner(**data)

    assert_same(routine(model).solve(KEY, **DATA).bounds, routine(inner).solve(KEY, **DATA).bounds)
    assert (
        covers(
            routine(numpyro.handlers.condition(model, {"sigma": 1.0})).solve(KEY, **DATA).bounds,
            TRUTH,
        )
        == 1
    )
    with pytest.raises(ValueError, match="'y' has 1 non-finite"):
        routine(inner).solve(KEY, **{**DATA, "y": np.r_[np.nan, DATA["y"][1:]]})


def test_an_untagged_array_is_an_error():
    model = make_model(
        DATA, lambda features, theta: nb.Response(features + DATA["z"][:, None], theta, 1.0)
    )
    with pytest.raises(ValueError, match=r"nb\.instrument"):
        routine(model).solve(KEY, **DATA)


def test_coefficients_give_a_causal_posterior():
    z, x, y = (simulate("lin1", 3000).data[name] for name in "zxy")
    noise = nb.fit_flow(KEY, x, given=z).noise(x, z)

    def model():
        weights = numpyro.sample("weights", dist.Normal(0, 10).expand([2, 2]).to_event(2))
        theta = nb.Coefficients(noise, weights, jnp.array([2.0, 0.01]))
        numpyro.sample("y", nb.Response(np.c_[np.ones_like(x), x], theta, 1.0), obs=y)

    mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=200, num_samples=200, progress_bar=False)
    mcmc.run(KEY)
    two_stage = np.cov(z, y)[0, 1] / np.cov(z, x)[0, 1]
    assert abs(mcmc.get_samples()["weights"][:, 0, 1].mean() - two_stage) < 0.05
    assert np.polyfit(x, y, 1)[0] < two_stage - 1


def test_rows_scaled_to_nothing_do_not_count():
    kept = np.arange(3000) % 4 > 0
    model = make_model(DATA)

    def scaled(**data):
        with numpyro.handlers.scale(scale=kept + 1e-30):
            model(**data)

    spoilt = DATA | {"y": np.where(kept, DATA["y"], 30 * DATA["x"])}
    expected = routine(model).solve(KEY, **{name: values[kept] for name, values in DATA.items()})
    assert_same(routine(scaled).solve(KEY, **spoilt).bounds, expected.bounds, 0.02)
    with pytest.raises(ValueError, match="masked"):
        routine(numpyro.handlers.mask(model, mask=kept)).solve(KEY, **DATA)


def test_a_first_stage_written_by_hand():
    basis = nb.PolynomialBasis(2).fit(DATA["x"])

    def model(z, x, y):
        x = numpyro.sample("x", dist.Normal(2 * nb.instrument("z", z), 1.25**0.5), obs=x)
        theta = numpyro.sample("theta", dist.Normal().expand([3]).to_event(1))
        numpyro.sample("y", nb.Response(basis(x), theta, 1.0), obs=y)

    for guide in (nb.AutoSmooth, nb.AutoFree):
        expected = routine(make_model(DATA), guide).solve(KEY, **DATA).bounds
        assert_same(routine(model, guide).solve(KEY, **DATA).bounds, expected, 0.06)


@pytest.mark.parametrize(
    ("outcome", "guide"), [(nb.Response, linear_guide), (plain_normal, nb.AutoSmooth)]
)
def test_the_sampled_class_cannot_hide_that_a_curve_is_unidentified(outcome, guide):
    data = DATA | {"z": 1.0 * (DATA["z"] > 0)}
    with pytest.warns(nb.BoundsWarning, match="takes 2 values"):
        bounds = routine(make_model(data, outcome), guide).run(KEY, 20, **data).bounds
    assert set(bounds.status) == {"unbounded"}

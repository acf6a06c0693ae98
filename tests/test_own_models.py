"""Models as a Bayesian modeller writes them: shared latents, supports, refusals and posteriors."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gallery_models import GALLERY, first_stage, index, linear, observe
from helpers import (
    ADAM,
    GRID,
    KEY,
    assert_same,
    ci_width,
    clean,
    compilations,
    covers,
    middle,
    normals,
    quietly,
    width,
)
from linearmodels.iv import IV2SLS
from numpyro import sample
from numpyro.infer import MCMC, NUTS, autoguide
from scipy.special import expit

import numpyro_bounds as nb

LINEAR = GALLERY["linear"]
DATA = LINEAR.data(3000, 1)
BOTH = {"a": ["x"], "b": ["x"]}


def bounding(model, confounded=BOTH, guide=nb.AutoSmooth, estimand=None, slack="auto", **options):
    loss = nb.Lagrangian(estimand or nb.Mean("y", do={"x": GRID}), slack=slack)
    guide = guide(model) if isinstance(guide, type) else guide
    return nb.OptimizeBounds(model, guide, ADAM, loss, confounded=confounded, **options)


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery(name):
    example = GALLERY[name]
    data = example.data(3000, 1)
    bounds = example.routine(ci_level=0.99).run(KEY, 300, **data).bounds
    assert set(bounds.status) == {"converged"} and covers(bounds, example.truth()) == 1
    assert ci_width(bounds).max() < 0.4 * data["y"].std()


def test_a_second_data_set_compiles_nothing():
    example = GALLERY["poisson"]
    example.routine().run(KEY, 100, **example.data(1000, 0))
    with compilations() as compiled:
        example.routine().run(KEY, 200, **example.data(1000, 1))
    assert not compiled


def test_a_linear_model_is_two_stage_least_squares_with_both_stages_error():
    optimiser = bounding(linear, {"a": ["x"]}, nb.AutoLinear, nb.Slope("y", wrt="x"), slack=0)
    result = optimiser.solve(KEY, **DATA)
    fit = IV2SLS(DATA["y"], np.ones(3000), DATA["x"], DATA["z"]).fit()
    assert result.bounds.lower[0] == pytest.approx(fit.params.iloc[1], abs=1e-3)
    assert ci_width(result.bounds)[0] == pytest.approx(np.ptp(fit.conf_int().iloc[1]), rel=0.02)
    assert result.params["gamma"][0, 0] == pytest.approx(
        np.polyfit(DATA["z"], DATA["x"], 1)[::-1], abs=1e-3
    )


def test_after_nuts_on_the_same_arrays():
    data = clean(300)

    def model(z, x, y):
        x = first_stage(z, x)
        theta = sample("theta", dist.Normal().expand([3]).to_event(1))
        observe(nb.Response(jnp.stack([x**0, x, jnp.tanh(x)], -1), theta), y)

    copies = {name: values.copy() for name, values in data.items()}
    expected = bounding(model, {"theta": ["x"]}).solve(KEY, **copies).bounds
    MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False).run(KEY, **data)
    assert_same(bounding(model, {"theta": ["x"]}).solve(KEY, **data).bounds, expected)


def test_a_confounded_arrow_between_treatments_is_named():
    z1, z2, u, v, e = normals(5, 5000)
    x1 = z1 + u
    x2 = z2 + 0.5 * x1 + u + 0.5 * v
    first, second = nb.fit_flow(KEY, x1, given=z1), nb.fit_flow(KEY, x2, given=np.c_[z2, x1])

    def model():
        a = sample("x1", first(nb.instrument("z1", z1)), obs=x1)
        b = sample("x2", second(jnp.stack([nb.instrument("z2", z2), a], -1)), obs=x2)
        theta = sample("theta", dist.Normal().expand([3]).to_event(1))
        outcome = nb.Response(jnp.stack([a**0, a, b], -1), theta)
        sample("y", outcome, obs=x1 + 2 * x2 - 2 * u + 0.5 * e)

    with pytest.raises(ValueError, match="arrow 'x1' → 'x2'"):
        bounding(model, {"theta": ["x1", "x2"]}, estimand=nb.Mean("y", do={"x1": 1.0})).solve(KEY)


def test_a_first_stage_that_does_not_fit_is_an_error():
    def model(z, x, y):
        x = sample("x", dist.Normal(0.3 * nb.instrument("z", z), 1.0), obs=x)
        observe(dist.Normal(sample("a", dist.Normal()) + sample("b", dist.Normal()) * x), y)

    with pytest.raises(ValueError, match="noise of 'x' depends on the instrument 'z'"):
        bounding(model).solve(KEY, **DATA)


def centred(z, x, y):
    x = first_stage(z, x)
    observe(
        dist.Normal(sample("a", dist.Normal()) + sample("b", dist.Normal()) * (x - x.mean())), y
    )


def with_factor(z, x, y):
    mean = index(z, x)
    numpyro.factor("capped", jnp.where(y > 1, dist.Normal(mean).cdf(1.0), 0.0))
    observe(dist.Normal(mean), y)


def with_numpy(z, x, y):
    x = np.tanh(first_stage(z, x))
    observe(dist.Normal(sample("a", dist.Normal()) + sample("b", dist.Normal()) * x), y)


def with_a_class(z, x, y):
    observe(dist.Normal(index(z, x) + sample("kind", dist.Bernoulli(0.5))), y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (centred, "Rows must not depend on each other"),
        (with_factor, r"numpyro\.factor\('capped'\).*RightCensoredDistribution"),
        (with_numpy, r"use `jax\.numpy`"),
        (with_a_class, "'kind' is a discrete latent"),
        (numpyro.handlers.mask(linear, mask=DATA["y"] > 0), "masked"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, message):
    with pytest.raises(ValueError, match=message):
        bounding(model).run(KEY, 100, **DATA)


def test_a_guide_that_cannot_fit_gives_no_bound():
    def mean_field(inputs):
        for name in "ab":
            sample(name, dist.Normal(numpyro.param(f"{name} mean", 0.0), 0.1))

    with pytest.raises(ValueError, match="ignores the noise of 'x'"):
        bounding(linear, guide=mean_field).run(KEY, 100, **DATA)
    with pytest.raises(ValueError, match=r"AutoNormal ignores.*AutoSmooth"):
        bounding(linear, guide=autoguide.AutoNormal(linear))
    with pytest.warns(nb.BoundsWarning, match="guide cannot fit"):
        assert bounding(linear, {"b": ["x"]}).run(KEY, 100, **DATA).bounds.status[0] == "rejected"


def test_the_assumption_that_excludes_a_hidden_group_is_printed():
    z, u, group = normals(3, 3000)
    y = np.random.default_rng(1).binomial(1, expit(2 * (z + u) - u) * (group > 0))
    with quietly():
        bounds = bounding(GALLERY["logit"].model).run(KEY, 200, z=z, x=z + u, y=y).bounds
    assert all(words in " ".join(repr(bounds).split()) for words in ("Gaussian", "never responds"))


def test_each_latent_has_its_own_entry_in_confounded():
    both, one = (
        bounding(linear, {"a": ["x"], "b": noises}, slack=0.1).solve(KEY, **DATA).bounds
        for noises in (["x"], [])
    )
    assert np.all(width(one) <= width(both)) and width(one).sum() < 0.95 * width(both).sum()


def test_substituted_latents_are_constants():
    fixed = numpyro.handlers.substitute(
        linear, {"gamma": jnp.array([0.0, 1.0]), "tau": 1.1, "sigma": 1.0}
    )
    bounds = bounding(fixed).solve(KEY, **DATA).bounds
    assert covers(bounds, 1 + GRID) == 1
    assert_same(bounds, bounding(linear).solve(KEY, **DATA).bounds, 0.1)
    everything = numpyro.handlers.substitute(fixed, {"a": 0.0, "b": 0.3})
    assert_same(bounding(everything).solve(KEY, **DATA).bounds, bounds, 1e-3)


@pytest.mark.parametrize("guide", [nb.AutoSmooth, nb.AutoNeural])
def test_slack_widens_a_nonlinear_model_and_the_network_moves_both_moments(guide):
    example = GALLERY["logit"]
    data = example.data(2000, 1)
    tight = bounding(example.model, slack=0).run(KEY, 100, **data).bounds
    result = bounding(example.model, guide=guide, slack=0.1).run(KEY, None, **data)
    bounds = result.bounds
    assert np.all(bounds.lower < tight.lower - 0.01) and np.all(bounds.upper > tight.upper + 0.01)
    assert bounds.lower.min() > 0 and bounds.upper.max() < 1
    if guide is nb.AutoNeural:
        assert all(
            np.ptp(result.params[k][1, 0], axis=0).max() > 0.01 for k in ("mean", "log_scale")
        )
    model = bounds.extreme_model("upper", 1)
    assert model.mean_curve()[1] == pytest.approx(bounds.upper[1], abs=0.01)
    assert set(model.simulate(200)["y"]) == {0, 1}


def test_slopes_and_shifts_of_a_nonlinear_model():
    example = GALLERY["poisson"]
    data = example.data(4000, 1)
    slope = bounding(example.model, estimand=nb.Slope("y", wrt="x")).run(KEY, 100, **data).bounds
    shift = (
        bounding(example.model, estimand=nb.Shift("y", by={"x": 1.0})).run(KEY, 100, **data).bounds
    )
    assert covers(slope, 0.4 * data["y"].mean()) == 1 and ci_width(slope) < 0.25
    assert covers(shift, np.expm1(0.4) * data["y"].mean()) == 1 and ci_width(shift) < 0.35


@pytest.fixture(scope="module")
def mcmc():
    lengths = {"num_warmup": 300, "num_samples": 400, "num_chains": 2}
    found = MCMC(NUTS(linear), chain_method="vectorized", progress_bar=False, **lengths)
    found.run(KEY, **LINEAR.data(800, 1))
    return found


def test_a_posterior_of_the_bounds(mcmc):
    data = LINEAR.data(800, 1)
    plain = bounding(linear, slack=0.05).solve(KEY, **data).bounds
    bounds = bounding(linear, slack=0.05, posterior=mcmc).solve(KEY, **data).bounds
    saved = bounds.to_arviz(num_draws=2)
    lower, upper = (saved.posterior[side].values for side in ("lower", "upper"))
    assert lower.shape == (2, 400, 3) and len(az.summary(saved)) == 6
    assert float(az.rhat(saved)["upper"].max()) < 1.05 and az.plot_forest(saved) is not None
    held = ((bounds.ci_lower <= lower) & (upper <= bounds.ci_upper)).mean(axis=(0, 1))
    np.testing.assert_allclose(held, 0.95, atol=0.003)
    # Both stages' error: NUTS alone would be sure of a confounded slope.
    np.testing.assert_allclose(
        upper.std(axis=(0, 1)) * 1.96, plain.ci_upper - plain.upper, rtol=0.2
    )
    np.testing.assert_allclose(middle(bounds), middle(plain), atol=0.02)
    assert not hasattr(plain.to_arviz(num_draws=2), "posterior")


def test_samples_serve_as_a_posterior(mcmc):
    data = LINEAR.data(800, 1)
    whole = bounding(linear, posterior=mcmc).run(KEY, 100, **data).bounds
    for samples in (mcmc.get_samples(), mcmc.get_samples(group_by_chain=True)):
        assert_same(bounding(linear, posterior=samples).run(KEY, 100, **data).bounds, whole)
    with pytest.raises(ValueError, match="draws of the first stage's 'tau'"):
        bounding(linear, posterior={"gamma": mcmc.get_samples()["gamma"]}).solve(KEY, **data)

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import KEY, normals
from numpyro.infer import Predictive
from scipy import stats

import numpyro_bounds as nb
from numpyro_bounds.first_stage.likelihood import likelihood

NORMAL = stats.norm


def draw(name, size, seed):
    """x, z and the true log density."""
    rng = np.random.default_rng(seed)
    z, e = rng.normal(size=(2, size))
    if name == "skew":
        e = rng.gamma(2, size=size)
        return 2 * z + e, z, stats.gamma.logpdf(e, 2)
    if name == "heavy tails":
        e = rng.standard_t(1.5, size)
        return z + e, z, stats.t.logpdf(e, 1.5)
    if name == "two modes":
        e = 0.5 * e + rng.choice([-2, 2], size)
        return z + e, z, np.log((NORMAL.pdf(e, 2, 0.5) + NORMAL.pdf(e, -2, 0.5)) / 2)
    if name == "changing spread":
        return z + np.exp(z / 2) * e, z, NORMAL.logpdf(e) - z / 2
    if name == "log-normal":
        x = np.exp(0.7 * (z + e))
        return x, z, NORMAL.logpdf(e) - np.log(0.7 * x)
    if name == "changing shape":
        apart = 1.5 + np.tanh(z)
        x = 0.4 * e + apart * rng.choice([-1, 1], size)
        return x, z, np.log((NORMAL.pdf(x, apart, 0.4) + NORMAL.pdf(x, -apart, 0.4)) / 2)
    if name == "rounded":
        x = np.round(2 * (z + e)) / 2
        return x, z, NORMAL.logpdf(x - z)
    if name == "binary":
        x = 1.0 * (z + e > 0)
        return x, z, NORMAL.logcdf(z * (2 * x - 1))
    return 0.5 * z + 3 * e, z, NORMAL.logpdf(e) - np.log(3)


CONTINUOUS = ["normal", "skew", "heavy tails", "two modes", "changing spread", "log-normal"]


def fitted(name, size=6000):
    x, z, _ = draw(name, size, 0)
    return nb.fit_flow(KEY, x, given=z), x, z


@pytest.mark.parametrize("name", [*CONTINUOUS, "rounded", "binary"])
@pytest.mark.parametrize(("size", "gap"), [(400, 0.07), (10_000, 0.012)])
def test_held_out_density_is_near_the_truth(name, size, gap):
    flow = fitted(name, size)[0]
    x, z, truth = draw(name, 20_000, 1)
    assert abs(np.mean(truth - flow(z).log_prob(x))) < gap


def test_a_shape_that_changes_with_the_instrument():
    x, z, truth = draw("changing shape", 20_000, 1)
    assert np.mean(truth - fitted("changing shape", 10_000)[0](z).log_prob(x)) < 0.025


@pytest.mark.parametrize("name", [*CONTINUOUS, "changing shape"])
def test_density_is_the_slope_of_the_cdf_and_icdf_inverts_it(name):
    flow, x, z = fitted(name)
    x, z = x[:50], z[:50]
    with jax.enable_x64(True):
        slope = jax.jit(jax.vmap(jax.grad(lambda x, z: flow(z).cdf(x))))(x, z)
        np.testing.assert_allclose(np.log(slope), flow(z).log_prob(x), atol=1e-6)
        np.testing.assert_allclose(flow(z).icdf(flow(z).cdf(x)), x, atol=1e-6)


@pytest.mark.parametrize("name", ["skew", "changing shape", "log-normal", "rounded", "binary"])
def test_written_out_scores_match_autodiff(name):
    flow, x, z = fitted(name)
    margin, x = flow.transform.margins[0], x[:200]
    features = margin.features(flow.conditioners(z[:200]))
    written = likelihood(margin, x, features)[1].dense(features).sum(axis=0)
    with jax.enable_x64(True):
        total = jax.grad(lambda m: likelihood(m, x, features, False)[0].sum(), allow_int=True)
        slopes = jax.jit(total)(margin)
    spline = [] if margin.shape is None else [slopes.shape.log_slopes, slopes.shape.index_slopes]
    spline = [part for part in spline if part is not None]
    np.testing.assert_allclose(written, np.concatenate([*slopes.coefficients, *spline]), atol=1e-6)


def test_it_is_a_numpyro_distribution():
    flow, x, z = fitted("skew")
    expected = flow(z[:9]).log_prob(x[:9])
    score = jax.jit(lambda d, x: d.log_prob(x))
    np.testing.assert_allclose(score(flow(z[:9]), x[:9]), expected, atol=1e-3)
    np.testing.assert_allclose(
        jax.vmap(lambda z, x: flow(z).log_prob(x))(z[:9], x[:9]), expected, atol=1e-3
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(flow))(z[:9]).log_prob(x[:9]), expected)
    assert abs(jax.grad(lambda z: flow(z).icdf(0.5))(0.3) - 2) < 0.1

    def model(z):
        with numpyro.plate("copies", 4, dim=-2), numpyro.plate("rows", len(z), dim=-1):
            numpyro.sample("x", flow(z))

    draws = Predictive(model, num_samples=2000)(KEY, jnp.array([-1.0, 1.0]))["x"]
    assert draws.shape == (2000, 4, 2)
    np.testing.assert_allclose(draws.mean(axis=(0, 1)), [0, 4], atol=0.12)


def test_a_binary_treatment_is_discrete():
    flow = fitted("binary")[0]
    draws = np.asarray(flow(np.full(4000, 0.5)).sample(KEY))
    assert set(draws) == {0, 1}
    assert abs(draws.mean() - NORMAL.cdf(0.5)) < 0.03
    np.testing.assert_allclose(
        flow(0.5).cdf(np.array([-1, 0, 0.5, 1])), [0, 0.31, 0.31, 1], atol=0.02
    )


def test_dependent_noises_come_out_independent():
    z1, z2, c, e = normals(4, 8000)
    z, x = np.column_stack([z1, z2]), np.column_stack([z1 + c, z2 + 0.8 * c + 0.6 * e])
    flow = nb.fit_flow(KEY, x, given=z)
    np.testing.assert_allclose(np.cov(flow.noise(x, z).T), np.eye(2), atol=0.04)
    truth = stats.multivariate_normal(cov=[[1, 0.8], [0.8, 1]]).logpdf(x - z)
    assert abs(np.mean(truth - flow(z).log_prob(x))) < 0.01
    assert abs(np.corrcoef((flow(z).sample(KEY) - z).T)[0, 1] - 0.8) < 0.02


@pytest.mark.parametrize(
    ("x", "given", "message"),
    [
        (np.ones(50), np.arange(50), "constant"),
        (np.r_[np.nan, np.arange(49)], np.arange(50), "`x` has 1 non-finite"),
        (np.arange(50), np.arange(40), "`given` must have shape"),
    ],
)
def test_bad_input_is_named(x, given, message):
    with pytest.raises(ValueError, match=message):
        nb.fit_flow(KEY, x, given=given)


@pytest.mark.parametrize("name", ["normal", "skew"])
def test_the_cdf_at_infinity(name):
    np.testing.assert_allclose(
        fitted(name)[0](0.0).cdf(np.array([-np.inf, np.inf])), [0, 1], atol=1e-9
    )


def positive_flow():
    z, e = normals(2, 3000)
    return nb.fit_flow(KEY, np.abs(0.5 * z + e) + 1e-3, given=z)


def joint_flow():
    z, c, e = normals(3, 3000)
    return nb.fit_flow(KEY, np.c_[z + c, np.exp(0.3 * (c + e))], given=z)


GIVEN = np.array([-1.0, 0.0, 1.0])
DISTRIBUTIONS = {
    "skew": lambda: fitted("skew")[0](GIVEN),
    "binary": lambda: fitted("binary")[0](GIVEN),
    "positive": lambda: positive_flow()(GIVEN),
    "joint": lambda: joint_flow()(GIVEN),
    "response": lambda: nb.Response(jnp.ones((3, 2)), jnp.array([1.0, 2.0]), 0.5),
    "coefficients": lambda: nb.Coefficients(GIVEN, jnp.eye(2), 0.5),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_numpyros_protocol(name):
    d = DISTRIBUTIONS[name]()
    draws = d.sample(KEY, (20_000,))
    assert draws.shape == (20_000, 3, *d.event_shape) and d.support(draws).all()
    assert d.log_prob(draws[:7]).shape == (7, 3) and np.isfinite(d.log_prob(draws)).all()
    assert d.support.event_dim == len(d.event_shape) and d.support.is_discrete == (name == "binary")
    np.testing.assert_allclose(d.mean, draws.mean(axis=0), atol=0.04)
    np.testing.assert_allclose(d.variance, draws.var(axis=0), rtol=0.08)
    assert d.has_rsample == (name != "binary")
    if d.has_rsample:
        np.testing.assert_allclose(d.rsample(KEY, (20_000,)), draws)
    assert d.expand((4, 3)).sample(KEY).shape == (4, 3, *d.event_shape)
    rebuilt = jax.jit(lambda d: d)(d)
    np.testing.assert_allclose(rebuilt.log_prob(draws[0]), d.log_prob(draws[0]), atol=1e-3)
    assert all(constraint(getattr(d, name)).all() for name, constraint in d.arg_constraints.items())


def test_no_mass_lies_outside_the_support():
    with numpyro.validation_enabled(False):
        binary, positive = fitted("binary")[0](0.0), positive_flow()(-2.0)
    assert np.exp(binary.log_prob(np.array([0, 1, 7, 0.5]))) == pytest.approx(
        [0.5, 0.5, 0, 0], abs=0.02
    )
    grid = np.linspace(1e-6, 9, 9000)
    assert np.trapezoid(np.exp(positive.log_prob(grid)), grid) == pytest.approx(1, abs=0.005)
    assert positive.log_prob(-0.1) == -np.inf


def test_a_negative_scale_is_refused():
    for scale in (-1, jnp.array(-1.0)):
        with pytest.raises(ValueError, match="scale"):
            nb.Response(jnp.ones(2), jnp.ones(2), scale, validate_args=True)

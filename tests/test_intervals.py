"""The linearised intervals against robust two-stage least squares and against real resampling."""

import numpy as np
import pytest
from helpers import (
    ADDITIVE,
    EFFECT,
    GRID,
    LINE,
    RANKS,
    SLOPE,
    assert_same,
    bound,
    ci_width,
    clean,
    covers,
    expand,
    iv,
    mediator,
    middle,
    normals,
    quietly,
    simulate,
)
from linearmodels.iv import IV2SLS
from scipy.stats import norm

import numpyro_bounds as nb


@pytest.mark.parametrize("name", ["weak-line", "lin2"])
@pytest.mark.parametrize("extra", [{}, {"weights": "w"}, {"cluster": "g"}])
def test_the_linear_case_is_two_stage_least_squares(name, extra):
    z, c, e = normals(3, 10_000)
    weak = {"y": 0.2 * z - c + e, "x": 0.2 * z + c, "z": z}
    data = (simulate(name).data if name == "lin2" else weak) | {
        "w": 1.5 + np.cos(np.arange(10_000)),
        "g": np.arange(10_000) // 20,
    }
    model = IV2SLS(
        data["y"],
        np.ones(10_000),
        data["x"],
        data["z"],
        weights=data["w"] if "weights" in extra else None,
    )
    fit = model.fit(
        **({"cov_type": "clustered", "clusters": data["g"]} if "cluster" in extra else {})
    )
    bounds, (low, high) = iv(data, **EFFECT, **LINE, **extra), fit.conf_int().to_numpy()[1]
    assert (bounds.ci_lower[0], bounds.ci_upper[0]) == pytest.approx(
        (low, high), abs=0.03 * (high - low)
    )
    assert bounds.diagnostics().two_stage[0] == pytest.approx(fit.params.iloc[1])


@pytest.mark.parametrize("decimals", [9, 2])
def test_clustered_copies_are_one_copy_and_plain_copies_are_not(decimals):
    data = {name: values.round(decimals) for name, values in clean(800).items()}
    copies = {name: np.tile(values, 5) for name, values in data.items()}
    copies["g"] = np.tile(np.arange(800), 5)
    assert_same(iv(copies, at=GRID, cluster="g"), iv(data, at=GRID), 0.03)
    one, plain = iv(data, **FIXED), iv(copies, **FIXED)
    margins = [bounds.ci_upper - bounds.upper for bounds in (one, plain)]
    np.testing.assert_allclose(margins[0] / margins[1], 5**0.5, rtol=0.02)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_identical_rows_in_a_heap_are_separate_units(cluster):
    """A third of the rows take no dose and earn nothing. A speck of noise makes them all differ."""
    u, e, speck = normals(3, 30_000)
    g = np.arange(30_000) % 60
    x = np.maximum(0, 0.6 * (g % 4) + u - 0.8)
    data = {"y": np.maximum(0, x - 0.2 * x**2 + 0.5 * u + e - 0.3), "x": x, "z": g % 4, "g": g}
    with quietly():
        tied, apart = (
            iv(data | {"y": data["y"] + size * np.abs(speck)}, at=[0.5, 1, 2], cluster=cluster)
            for size in (0, 1e-9)
        )
    np.testing.assert_allclose(ci_width(tied), ci_width(apart), rtol=0.25)


def test_a_trial_in_which_half_the_rows_are_one_row():
    u, v, e = normals(3, 2000)
    z = np.arange(2000) % 2
    x = z * np.maximum(0, 1 + u + v)
    data = {"y": 1.0 * (0.3 * x - 0.5 * u + e > 1.8), "x": x, "z": z}
    with quietly():
        bounds = iv(data, assume=[*ADDITIVE, nb.RelativeCurvature(0)], **SLOPE)
    wald = np.cov(z, data["y"])[0, 1] / np.cov(z, x)[0, 1]
    assert bounds.lower[0] == pytest.approx(wald, abs=1e-3)


def two_valued_instrument(seed):
    _, c, e, error = normals(4, 1500, seed)
    z = np.arange(1500) % 2
    return {"y": np.tanh((z + e) / 2 + error / 3), "x": 1.5 * z + c + e, "z": z}


def coarse(seed):
    return nb.datasets.simulate("five-levels", 1500, seed=seed).data


def table(seed):
    rng = np.random.default_rng(seed)
    return expand(
        [rng.multinomial(700, p) for p in ([0.5, 0.25, 0.15, 0.1], [0.1, 0.1, 0.25, 0.55])]
    )


def front_door(seed):
    z, u, e, error = normals(4, 1500, seed)
    return {"x": z + u, "m": 0.7 * (z + u) + e, "y": 1.4 * (z + u) + 2 * e - 2 * u + error}


FIXED = {"basis": nb.PolynomialBasis(2), "slack": 0.1, "at": [1.0], "assume": RANKS}


@pytest.mark.parametrize(
    ("draw", "call", "most"),
    [
        (lambda seed: clean(1500, seed), lambda data: iv(data, **FIXED), 1.3),
        (lambda seed: clean(1500, seed), lambda data: iv(data, guide=nb.AutoFree, **FIXED), 1.5),
        (coarse, lambda data: iv(data, **FIXED), 1.3),
        (
            two_valued_instrument,
            lambda data: iv(data, **FIXED | {"assume": [*RANKS, nb.OutcomeRange(-1, 1)]}),
            2.0,
        ),
        (table, lambda data: iv(data, at=[1], baseline=0), 1.5),
        (front_door, lambda data: mediator(data, leak=0.1, baseline=0, **FIXED), 1.4),
    ],
    ids=["smooth", "free", "coarse", "unidentified", "table", "mediator"],
)
def test_standard_errors_match_the_spread_over_samples(draw, call, most):
    with quietly():
        results = [call(draw(seed)) for seed in range(50)]
    claimed = np.mean([r.ci_upper[0] - r.upper[0] for r in results]) / norm.ppf(0.975)
    assert 0.75 < claimed / np.std([r.upper[0] for r in results], ddof=1) < most


def test_the_level_sets_the_margin():
    low, high = (iv(clean(), ci_level=level, **FIXED) for level in (0.8, 0.99))
    np.testing.assert_allclose(
        (high.ci_upper - high.upper) / (low.ci_upper - low.upper),
        norm.ppf(0.995) / norm.ppf(0.9),
        rtol=0.01,
    )
    assert np.isnan(iv(clean(), ci_level=None).ci_lower).all()


@pytest.mark.parametrize("estimand", ["mean", "slope", "shift"])
@pytest.mark.parametrize("kind", ["ranks", "additive", "exponential", "random slope"])
def test_each_class_has_the_standard_error_that_it_claims(kind, estimand):
    def estimate(seed):
        z, u, v = normals(3, 1500, seed)
        x = (1 + 0.4 * u * (kind == "random slope")) * z + u + 0.5 * v
        y = np.random.default_rng(seed).poisson(np.exp(0.3 * x - 0.3 * u))
        at = None if estimand == "slope" else [1.0]
        straight = [nb.RelativeCurvature(0)]
        table = iv({"y": y, "x": x, "z": z}, estimand=estimand, at=at, assume=straight).by_model()
        return table.loc[table.model == kind, ["upper", "ci_upper"]].to_numpy()

    with quietly():
        upper, end = np.vstack([estimate(seed) for seed in range(40)]).T
    assert len(upper) > 30 and 0.75 < np.mean(end - upper) / 1.96 / np.std(upper, ddof=1) < 1.45


def test_a_simultaneous_band_is_between_pointwise_and_bonferroni():
    options = {"basis": nb.PolynomialBasis(2), "slack": 0, "assume": ADDITIVE}
    band, each = iv(clean(), simultaneous=True, **options), iv(clean(), **options)
    critical = 1.96 * ci_width(band) / ci_width(each)
    # Three coefficients: Scheffé's 2.80 holds every point of the plane.
    assert np.all((critical > 2.4) & (critical < 2.8)) and "simultaneous" in repr(band)
    assert_same(
        iv(clean(), at=[1.0], simultaneous=True, **options), iv(clean(), at=[1.0], **options)
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_instrument_gets_the_anderson_rubin_interval(seed):
    z, u, e = normals(3, 2000, seed)
    x = 0.11 * z + u
    y, slopes = x + u + 0.5 * e, np.linspace(-6, 6, 2401)
    z, errors = z - z.mean(), (y - y.mean()) - slopes[:, None] * (x - x.mean())
    errors, moments = errors - np.outer(errors @ z / (z @ z), z), errors @ z
    kept = slopes[moments**2 < 1.96**2 * (errors**2 @ z**2)]
    bounds = iv({"y": y, "x": x, "z": z}, basis=nb.PolynomialBasis(1), assume=ADDITIVE, **SLOPE)
    assert (
        bounds.ci_lower[0] == pytest.approx(kept[0], abs=0.02)
        and kept[0] < bounds.two_stage.ci_lower - 0.3
    )
    # On the side where that test is the shorter, Wald's end is kept.
    assert kept[-1] < bounds.ci_upper[0] == pytest.approx(bounds.two_stage.ci_upper, abs=0.01)


def test_an_f_near_two_covers_or_is_unbounded():
    covered = []
    for seed in range(60):
        z, u, e = normals(3, 500, seed)
        x = z / 500**0.5 + u
        with quietly():
            covered.append(covers(iv({"y": u + 0.2 * e, "x": x, "z": z}, **SLOPE), 0))
    assert np.mean(covered) >= 0.95


def test_many_weak_instruments_are_not_pulled_to_the_naive_regression():
    slopes = [bound(simulate("genotypes", 5000, seed=seed), **SLOPE) for seed in range(5)]
    assert sum(covers(slope, 0) for slope in slopes) >= 4 and max(map(ci_width, slopes)) < 0.35
    assert abs(np.mean([middle(slope) for slope in slopes])) < 0.06
    assert np.mean([slope.two_stage.estimate for slope in slopes]) > 0.1

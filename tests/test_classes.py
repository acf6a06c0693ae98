"""The hull over model classes, the curvature limit, and the average slope and shift."""

import numpy as np
import pytest
from helpers import (
    ADDITIVE,
    EFFECT,
    GRID,
    RANKS,
    SLOPE,
    assert_same,
    bound,
    ci_width,
    clean,
    covers,
    iv,
    normals,
    quietly,
    simulate,
)
from scipy.special import ndtr

import numpyro_bounds as nb

CURVES = nb.datasets.PITFALLS[: nb.datasets.PITFALLS.index("genotypes")]


@pytest.mark.parametrize("name", CURVES)
def test_designs_in_which_one_textbook_method_is_wrong(name):
    shares = []
    for size, seed in [*((1000, seed) for seed in range(10, 20)), (20_000, 0)]:
        study = nb.datasets.simulate(name, size, seed=seed)
        with quietly():
            bounds = bound(study)
        assert np.isfinite(ci_width(bounds)).all()
        shares.append(covers(bounds, study.truth(bounds.at)))
    assert np.mean(shares) >= 0.9


@pytest.mark.parametrize("name", ["own-optimum", "hidden-by-level", "poisson"])
def test_two_values_never_reveal_a_curve(name):
    data = simulate(name, 2000).data
    with pytest.warns(nb.BoundsWarning, match="takes 2 values"):
        assert set(iv(data | {"z": np.sign(data["z"])}).status) == {"unbounded"}


def test_random_studies():
    found = []
    for seed in range(5000, 5040):
        study = nb.datasets.random_study(seed, 2000)
        with quietly():
            bounds = bound(study, assume=[nb.RelativeCurvature(2)])
        spread = study.data["y"].std()
        found.append((covers(bounds, study.truth(bounds.at)), np.median(ci_width(bounds)) / spread))
    assert np.mean(found, axis=0)[0] >= 0.95 and np.median(found, axis=0)[1] < 1


def test_a_random_studys_truth_is_what_an_experiment_would_find():
    study = nb.datasets.random_study(
        3, 200_000, first_stage="shift", curve="line", effects="equal", outcome="continuous"
    )
    x, y, z = (study.data[name] for name in "xyz")
    assert np.cov(z, y)[0, 1] / np.cov(z, x)[0, 1] == pytest.approx(study.slope, abs=0.02)
    assert np.diff(study.truth([0, 1]))[0] == pytest.approx(study.slope)
    assert np.corrcoef(z, x)[0, 1] ** 2 == pytest.approx(study.traits["r2"], abs=0.01)


def test_the_answer_is_the_hull_and_assumptions_choose_among_the_classes():
    study = simulate("varying-response", 20_000)
    bounds = bound(study)
    table = bounds.by_model().groupby("x")
    np.testing.assert_array_equal(
        [table.lower.min(), table.ci_upper.max()], [bounds.lower, bounds.ci_upper]
    )
    assert {"ranks", "additive", "random slope"} <= set(bounds.by_model().model)
    ranked, additive = (bound(study, assume=assume) for assume in (RANKS, ADDITIVE))
    assert set(additive.by_model().model) == {"additive"}
    assert not {"additive", "random slope"} & set(ranked.by_model().model)
    assert covers(additive, bounds.at) >= 0.9 > 0.6 > covers(ranked, bounds.at)


def test_the_probit_class_is_iv_probit():
    study = simulate("probit", 50_000)
    table = bound(study, at=GRID).by_model().query("model == 'probit'")
    np.testing.assert_allclose(table.lower, ndtr(0.9 * GRID), atol=0.012)


def test_the_exponential_class_ignores_the_outcomes_origin():
    data = simulate("poisson", 20_000).data
    first, second = (
        iv(data | {"y": data["y"] + origin}, at=GRID).by_model().query("model == 'exponential'")
        for origin in (0, 100)
    )
    np.testing.assert_allclose(first.upper, np.exp(0.5 * GRID + 0.245), rtol=0.06)
    np.testing.assert_allclose(second.upper - 100, first.upper, atol=1e-6)


def test_the_random_slope_class_is_garens():
    table = bound(simulate("random-slope", 50_000), **SLOPE).by_model().set_index("model")
    assert table.ci_lower["random slope"] < 1 < table.ci_upper["random slope"] < 1.1
    assert table.ci_lower["additive"] > 1.3


def test_a_floor_and_a_ceiling_are_no_random_slope():
    shares = []
    for seed in range(6):
        study = nb.datasets.simulate("five-levels", 50_000, seed=seed)
        bounds = bound(study)
        assert set(bounds.by_model().model) == {"ranks", "additive"}
        shares.append(covers(bounds, study.truth(bounds.at)))
    assert np.mean(shares) >= 0.9


def test_no_curvature_is_two_stage_least_squares_and_no_limit_is_wider():
    study = simulate("lin2")
    straight = bound(study, assume=[*ADDITIVE, nb.RelativeCurvature(0)], **SLOPE)
    assert (
        straight.lower[0]
        == straight.upper[0]
        == pytest.approx(straight.two_stage.estimate, abs=0.003)
    )
    steps = bound(study, **EFFECT).sensitivity(curvature=[0, 2, 50, np.inf])
    assert np.all(np.diff(steps.ci_upper - steps.ci_lower, axis=0) > 0)
    assert_same(steps.results[1], bound(study, **EFFECT))


def test_the_limit_at_which_a_sign_is_lost():
    data, options = clean() | {"z": 1 * (clean()["z"] > 0)}, {"at": [3], "baseline": 1}
    steps = iv(data, assume=[nb.RelativeCurvature(2)], **options).sensitivity(curvature=[0, 2, 40])
    there = iv(data, assume=[nb.RelativeCurvature(steps.breakdown[0])], **options)
    assert abs(there.lower[0]) < 0.01 and "sign is lost at curvature" in repr(steps)


def test_a_shape_narrows_the_default():
    study = simulate("saturating", 1000)
    plain, shaped = bound(study), bound(study, assume=[nb.Increasing()], at=None)
    assert covers(shaped, study.truth(shaped.at)) >= 0.9
    assert ci_width(shaped).sum() <= ci_width(plain).sum()


def test_the_average_slope_and_shift_of_a_parabola():
    data = clean(20_000)
    data["x"] = data["x"] + 1
    slope, shift = iv(data, **SLOPE), iv(data, estimand="shift", at=[-1, 3])
    assert covers(slope, 1) == 1 and ci_width(slope) < 0.07
    assert covers(shift, np.array([-1 + 0.2, 3 + 1.8])) == 1 and ci_width(shift).max() < 0.6


def test_a_coarse_treatments_slope_is_a_step_to_the_next_level():
    study = simulate("five-levels", 20_000)
    x = study.data["x"]
    above, below = np.minimum(x + 1, 4), np.maximum(x - 1, 0)
    expected = np.mean((study.truth(above) - study.truth(below)) / (above - below))
    bounds = bound(study, **SLOPE)
    assert covers(bounds, expected) == 1 and ci_width(bounds) < 0.2


def test_a_slope_for_each_treatment():
    bounds = bound(simulate("lin2-2d"), **SLOPE)
    assert covers(bounds, np.array([5, 6])) == 1 and ci_width(bounds).max() < 0.4
    assert bounds.summary()["treatment"].tolist() == ["x1", "x2"]


@pytest.mark.parametrize("instrument", ["normal", "two-valued"])
@pytest.mark.parametrize("outcome", ["continuous", "binary", "count"])
def test_a_sign_that_the_instrument_contradicts_is_rejected_in_every_class(instrument, outcome):
    traits = {"curve": "line", "first_stage": "shift", "effects": "equal"}
    study = nb.datasets.random_study(2, 3000, instrument=instrument, outcome=outcome, **traits)
    right, wrong = (nb.Increasing(), nb.Decreasing())[:: 1 if study.slope > 0 else -1]
    with pytest.warns(
        nb.BoundsWarning, match=f"Rejected. The data contradict {type(wrong).__name__}"
    ):
        assert set(bound(study, assume=[nb.RelativeCurvature(2), wrong]).status) == {"rejected"}
    assert covers(bound(study, assume=[nb.RelativeCurvature(2), right], **SLOPE), study.slope) == 1


@pytest.mark.parametrize("seed", [4, 10])
def test_a_power_law_in_a_large_sample(seed):
    study = simulate("power-law", 200_000, seed=seed)
    bounds = bound(study)
    assert covers(bounds, study.truth(bounds.at)) >= 0.9


def test_a_skewed_treatment_is_not_taken_for_a_random_slope():
    z, u, v, e = normals(4, 5000)
    x = np.exp(0.25 * z + 0.25 * u + 0.15 * v)
    bounds = iv({"y": x + u + e, "x": x, "z": z}, **SLOPE)
    assert list(bounds.by_model().model) == ["ranks", "additive"] and covers(bounds, 1) == 1

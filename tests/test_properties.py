from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ADDITIVE, GRID, RANKS, assert_same, ci_width, clean, iv, normals, quietly, width
from hypothesis import given
from hypothesis import strategies as st

import numpyro_bounds as nb

SEEDS = st.integers(0, 10**6)
FIXED = {"basis": nb.PolynomialBasis(2), "slack": 0.1, "at": GRID, "assume": RANKS}
GUIDES = st.sampled_from([nb.AutoLinear, nb.AutoSmooth, nb.AutoFree])
DESIGNS = st.sampled_from(["lin1", "kinked", "skewed", "five-levels", "binary-outcome", "weak"])


def inside(inner, outer):
    return np.all(inner.lower >= outer.lower - 1e-5) and np.all(inner.upper <= outer.upper + 1e-5)


@given(SEEDS, DESIGNS, st.integers(30, 600), GUIDES)
def test_the_two_solutions_are_ordered_before_anything_sorts_them(seed, name, size, guide):
    with quietly():
        bounds = iv(nb.datasets.simulate(name, size, seed=seed).data, guide=guide)
    for part in bounds.snapshot.parts:
        lower, upper = part.run.solution.values
        assert np.all(lower <= upper + 1e-9)
    assert np.all(bounds.ci_lower <= bounds.lower) and np.all(bounds.upper <= bounds.ci_upper)
    assert set(bounds.status) <= {"optimal", "unbounded"}


@given(SEEDS, GUIDES, st.sampled_from([nb.Convex(), nb.Lipschitz(8), nb.OutcomeRange(-25, 40)]))
def test_an_assumption_that_holds_with_room_to_spare_narrows(seed, guide, assumption):
    data, options = clean(20_000, seed), {**FIXED, "guide": guide, "slack": 1.5}
    assumed, plain = iv(data, **options | {"assume": [*RANKS, assumption]}), iv(data, **options)
    assert inside(assumed, plain) and width(assumed).sum() < 0.999 * width(plain).sum()


@given(SEEDS, st.sampled_from(["lin1", "kinked", "skewed"]), st.floats(0, 3), st.floats(0.5, 3))
def test_a_higher_limit_on_curvature_lengthens_each_class_interval(seed, name, ratio, more):
    data = nb.datasets.simulate(name, 3000, seed=seed).data
    with quietly():
        tight, loose = (
            iv(data, assume=[*ADDITIVE, nb.RelativeCurvature(r)]) for r in (ratio, ratio + more)
        )
    assert np.all(ci_width(tight) <= 1.03 * ci_width(loose))


@given(SEEDS, st.integers(2, 4), st.integers(0, 10**6))
def test_recoding_a_table_changes_only_the_units(seed, count, labels):
    rng, (u, e) = np.random.default_rng(labels), normals(2, 900, seed)
    z = np.arange(900) % 2
    x = np.digitize(2 * z + u, np.linspace(0.5, 1.5, count - 1))
    y = 1 * (0.7 * x - u + e > 0.5)
    doses, (low, high) = rng.normal(size=count).round(3) * 7.3, np.sort(rng.normal(size=2)) * 1e3
    before = iv({"z": z, "x": x, "y": y})
    after = iv({"z": np.array(["b", "a"])[z], "x": doses[x], "y": np.where(y, high, low)}, at=doses)
    assert_same(before, replace_units(after, low, high - low), 1e-5, ["lower", "upper"])


def replace_units(bounds, origin, unit):
    return SimpleNamespace(
        lower=(bounds.lower - origin) / unit, upper=(bounds.upper - origin) / unit
    )


@given(SEEDS, st.sampled_from(["kinked", "poisson", "probit", "five-levels"]))
def test_reversing_the_outcome_and_the_treatment_mirrors_the_answer(seed, name):
    data, at = nb.datasets.simulate(name, 2000, seed=seed).data, np.array([0.0, 1.0])
    with quietly():
        before, outcome = iv(data, at=at), iv(data | {"y": 3 - data["y"]}, at=at)
        treatment = iv(data | {"x": -data["x"]}, at=-at)
    np.testing.assert_allclose(3 - np.array(outcome.ends())[[1, 0, 3, 2]], before.ends(), atol=1e-5)
    # Knots at quantiles move by a row.
    assert_same(treatment, before, 0.1 * ci_width(before).max())


@pytest.mark.filterwarnings("ignore::numpyro_bounds.BoundsWarning")
@given(SEEDS, GUIDES, st.floats(0, 0.5), st.floats(0, 0.5), st.sampled_from(["rms", "max"]))
def test_more_slack_never_narrows(seed, guide, slack, more, norm):
    tight, loose = (
        iv(clean(500, seed), **{**FIXED, "slack": s}, guide=guide, norm=norm)
        for s in (slack, slack + more)
    )
    assert inside(tight, loose)


@pytest.mark.filterwarnings("ignore::numpyro_bounds.BoundsWarning")
@given(SEEDS, st.sampled_from(["quad2", "skewed", "five-levels", "curved-covariate"]))
def test_integer_weights_are_repeated_rows(seed, name):
    study, counts = (
        nb.datasets.simulate(name, 600, seed=seed),
        np.random.default_rng(seed).integers(0, 4, 600),
    )
    options = {**FIXED, **study.roles, "at": [1.0, 2.0]}
    repeated = iv({k: np.repeat(v, counts) for k, v in study.data.items()}, **options)
    assert_same(
        iv(study.data | {"n": counts}, weights="n", **options), repeated, names=["lower", "upper"]
    )


@given(SEEDS, GUIDES)
def test_a_contrast_lies_within_the_difference_of_the_intervals(seed, guide):
    data = clean(800, seed)
    levels, contrast = iv(data, guide=guide, **FIXED), iv(data, guide=guide, baseline=0.0, **FIXED)
    assert np.all(contrast.lower >= levels.lower - levels.upper[1] - 1e-6)
    assert np.all(contrast.upper <= levels.upper - levels.lower[1] + 1e-6)


SCALES = st.sampled_from([1e-9, 0.3, 1e9])


@given(
    SEEDS,
    st.sampled_from(["kinked", "skewed", "five-levels"]),
    SCALES,
    SCALES,
    st.sampled_from([1e-9, -2, 1e9]),
    st.floats(-50, 50),
)
def test_units_and_order_do_not_matter(seed, name, by_x, by_y, by_z, shift):
    data, at = nb.datasets.simulate(name, 700, seed=seed).data, np.array([1.0, 2.0])
    order = np.random.default_rng(seed).permutation(700)
    changed = {
        k: (data[k][order] + shift) * by for k, by in zip("xyz", (by_x, by_y, by_z), strict=True)
    }
    before, after = iv(data, at=at), iv(changed, at=(at + shift) * by_x)
    # Reversing the instrument moves knots that sit at its quantiles by a row.
    tolerance = 1e-4 if by_z > 0 else 0.05
    for name in ("lower", "upper", "ci_upper"):
        np.testing.assert_allclose(
            getattr(after, name) / by_y - shift, getattr(before, name), atol=tolerance
        )

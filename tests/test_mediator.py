import numpy as np
import pytest
from helpers import LINE, bound, covers, normals, simulate, width

import numpyro_bounds as nb

AT = np.array([[0.0, 0.0], [1.0, 0.0]])
ROLES = {"outcome": "y", "treatment": "x", "mediator": "m"}


@pytest.mark.parametrize("name", ["mediator1", "mediator2"])
def test_the_papers_settings_cover_at_the_true_leak(name):
    study = simulate(name)
    assert (
        covers(bound(study, at=AT, basis=nb.PolynomialBasis(1), slack=0.05), study.truth(AT)) == 1
    )


def test_bounds_widen_with_the_leak_until_they_are_unbounded():
    study = simulate("mediator1")
    widths = [width(bound(study, at=AT, leak=leak)) for leak in (0, 0.1, 0.4, 1)]
    assert np.all(np.diff(widths, axis=0) > 0)
    with pytest.warns(nb.BoundsWarning, match="finite `leak`"):
        assert set(bound(study, at=AT, leak=np.inf).status) == {"unbounded"}


def test_no_leak_is_the_linear_front_door_formula():
    z, u, e, error = normals(4, 20_000)
    x = z + u
    m = 0.7 * x + e
    y = 2 * m - 2 * u + error
    expected = np.polyfit(x, m, 1)[0] * np.linalg.lstsq(np.c_[m, x, np.ones_like(x)], y)[0][0]
    for options in (LINE, {"slack": 0}):
        bounds = nb.mediator_bounds(
            {"x": x, "m": m, "y": y}, leak=0, at=[1], baseline=0, **ROLES, **options
        )
        assert (bounds.lower[0], bounds.upper[0]) == pytest.approx((expected, expected), abs=0.03)
    assert abs(np.polyfit(x, y, 1)[0] - expected) > 0.8


def test_no_leak_is_the_discrete_front_door_formula():
    z, u, e, error = normals(4, 20_000)
    x = 1 * (z + u > 0)
    m = 1 * (1.5 * x - 0.7 + e > 0)
    y = 1 * (m - u + error > 0)
    by_m = [sum(y[(x == a) & (m == b)].mean() * np.mean(x == a) for a in (0, 1)) for b in (0, 1)]
    expected = [sum(np.mean(m[x == a] == b) * by_m[b] for b in (0, 1)) for a in (0, 1)]
    bounds = nb.mediator_bounds({"x": x, "m": m, "y": y}, leak=0, slack=0, **ROLES)
    np.testing.assert_allclose([bounds.lower, bounds.upper], [expected, expected], atol=0.005)


@pytest.mark.parametrize(
    "options", [{"solver": "lagrangian"}, {"guide": nb.AutoFree}, {"guide": nb.AutoNeural}]
)
def test_other_guides_and_solvers_are_no_narrower(options):
    study, shared = simulate("mediator1"), {"at": AT, "basis": nb.PolynomialBasis(1), "slack": 0.05}
    ratio = width(bound(study, **shared, **options)) / width(bound(study, **shared))
    assert np.all((ratio > 0.95) & (ratio < 3))


@pytest.mark.parametrize("leak", [-1, np.nan, "0.3"])
def test_a_bad_leak_is_named(leak):
    with pytest.raises(ValueError, match="`leak`"):
        bound(simulate("mediator1"), leak=leak)


@pytest.mark.parametrize("seed", [269, 404])
def test_noise_in_a_rich_basis_does_not_use_up_the_leak(seed):
    study = simulate("mediator1", 1500, seed=seed)
    bounds = bound(study, basis=nb.SplineBasis(4))
    assert covers(bounds, study.truth(bounds.at)) == 1
    assert width(bounds).min() > 0.4 * study.data["y"].std()

"""Both solvers against closed forms, a second solver, and each other."""

import numpy as np
import pytest
from helpers import (
    GRID,
    LINE,
    RANKS,
    assert_same,
    bound,
    ci_width,
    clean,
    covers,
    iv,
    normals,
    simulate,
    width,
)
from scipy.optimize import minimize

import numpyro_bounds as nb

QUADRATIC = {"basis": nb.PolynomialBasis(2), "slack": 0.1, "ci_level": None, "assume": RANKS}


@pytest.mark.parametrize(("name", "a", "s"), [("lin1", 0.5, 10**0.5), ("lin2", 3, 1.25**0.5)])
@pytest.mark.parametrize("degree", [1, 2])
def test_free_guide_matches_the_closed_form(name, a, s, degree):
    """For x = az + sn, the half-width is slack · sd(y) · sqrt(E[1 + d² + (d² − 1)²/2])."""
    study = simulate(name, 50_000)
    bounds = bound(
        study, at=GRID, guide=nb.AutoFree, **{**QUADRATIC, "basis": nb.PolynomialBasis(degree)}
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(10)
    d = (GRID[:, None] - s * nodes) / a
    expected = np.sqrt((1 + d**2 + (degree - 1) * (d**2 - 1) ** 2 / 2) @ weights / weights.sum())
    np.testing.assert_allclose(width(bounds) / 2, 0.1 * study.data["y"].std() * expected, rtol=0.1)


def test_smooth_guide_matches_a_control_function_regression():
    data = clean(5000)
    x, y, z = data["x"], data["y"], data["z"]
    noise = x - np.polyval(np.polyfit(z, x, 1), z)
    features = np.column_stack([np.ones_like(x), x, noise, x * noise])
    aims = np.column_stack([np.ones(3), GRID, np.zeros((3, 2))])
    center = aims @ np.linalg.lstsq(features, y)[0]
    half = (
        0.1
        * y.std()
        * np.sqrt(np.diag(aims @ np.linalg.inv(features.T @ features / len(x)) @ aims.T))
    )
    with pytest.warns(nb.BoundsWarning, match="curve does not fit"):
        bounds = iv(data, at=GRID, assume=RANKS, **LINE | {"slack": 0.1})
    np.testing.assert_allclose(
        [bounds.lower, bounds.upper], [center - half, center + half], atol=1e-6
    )


def test_cone_program_matches_sequential_quadratic_programming():
    assume = [*RANKS, nb.Concave(), nb.Lipschitz(1.3)]
    bounds = bound(simulate("lin2", 2000), at=[1.0], **QUADRATIC | {"assume": assume})
    posed = bounds.snapshot.parts[0].posed
    study = posed.task
    ball, *walls = study.region.constraints
    constraints = [
        {
            "type": "ineq",
            "fun": lambda v: ball.radius**2 - np.sum((ball.matrix @ v - ball.bound) ** 2),
        }
    ]
    constraints += [{"type": "ineq", "fun": lambda v, k=k: k.bound - k.matrix @ v} for k in walls]
    aim = study.program.objective[0]
    found = [
        side
        * minimize(
            lambda v, s=side: s * aim @ v, study.region.anchor, constraints=constraints, tol=1e-12
        ).fun
        for side in (1, -1)
    ]
    expected = posed.center + posed.scale * (study.program.offset + np.array(found)[:, None])
    np.testing.assert_allclose([bounds.lower, bounds.upper], expected, atol=1e-3)


@pytest.mark.parametrize("guide", [nb.AutoLinear, nb.AutoSmooth, nb.AutoFree])
@pytest.mark.parametrize("options", [{}, {"norm": "max"}, {"assume": [*RANKS, nb.Concave()]}])
def test_lagrangian_comes_far_closer_than_converged_requires(guide, options):
    study, options = simulate("lin1"), {"at": GRID, "guide": guide, **QUADRATIC, **options}
    exact = bound(study, **options)
    stepped = bound(study, solver="lagrangian", num_steps=2000, **options)
    gaps = np.array([stepped.lower - exact.lower, exact.upper - stepped.upper]) / width(exact)
    assert gaps.min() > -1e-5 and gaps.max() < 0.006


@pytest.mark.parametrize("assume", [[], [nb.Convex()]])
def test_both_solvers_find_the_bias_within_the_curvature_limit(assume):
    exact, stepped = (iv(clean(), assume=assume, solver=s) for s in ("exact", "lagrangian"))
    assert_same(stepped, exact, 0.02 * ci_width(exact).min())
    assert not np.array_equal(stepped.upper, exact.upper)


@pytest.mark.parametrize("norm", ["rms", "max"])
def test_neural_guide_reaches_the_free_guide_and_stays(norm):
    study, options = simulate("lin1"), {"at": GRID, "norm": norm, **QUADRATIC}
    short, long = (
        width(bound(study, guide=nb.AutoNeural, num_steps=n, **options)) for n in (1000, 4000)
    )
    assert np.all(short >= 0.95 * width(bound(study, guide=nb.AutoFree, **options)))
    np.testing.assert_allclose(short, long, rtol=0.03)


def test_a_run_stopped_short_gives_no_bound():
    with pytest.warns(nb.BoundsWarning, match="Not converged.*num_steps") as caught:
        bounds = bound(simulate("lin1"), at=GRID, guide=nb.AutoNeural, num_steps=3, **QUADRATIC)
    assert len(caught) == 1
    assert set(bounds.status) == {"not_converged"} and np.isnan([bounds.lower, bounds.upper]).all()
    assert (
        np.isfinite(bounds.diagnostics().reached).all()
        and not bounds.diagnostics()["convergence"].ok
    )


def test_richer_guides_and_the_weaker_norm_are_wider():
    study, options = simulate("lin1"), {"at": GRID, **QUADRATIC}
    linear, smooth, free = (
        bound(study, guide=g, **options) for g in (nb.AutoLinear, nb.AutoSmooth, nb.AutoFree)
    )
    assert np.all(width(linear) < width(smooth)) and np.all(width(smooth) < width(free))
    assert np.all(width(bound(study, norm="max", **options)) < width(smooth))
    np.testing.assert_allclose(smooth.summary()["free_width"], width(free))


def test_a_doubtful_assumption_does_not_shrink_the_bounds_to_a_point():
    data = clean(2000)
    options = {"at": [0.0], "basis": nb.PolynomialBasis(2), "slack": 0.05}
    data["y"] = data["y"] - 0.185 * data["x"] ** 2
    plain, bent = (iv(data, assume=RANKS + more, **options) for more in ([], [nb.Concave()]))
    assert bent.diagnostics()["assumptions"].value > 0.02 and bent.status[0] == "optimal"
    assert width(bent) > 0.6 * width(plain)


def test_free_guide_takes_over_where_an_assumption_supplies_the_bound():
    _, c, e, error = normals(4, 4000)
    z = np.arange(4000) % 2
    x = z + c + e
    data, grid = {"y": np.tanh(x - c / 2 + error / 4), "x": x, "z": z}, np.linspace(-1, 2, 5)
    bounds = iv(data, at=grid, assume=[nb.OutcomeRange(-1, 1), nb.Increasing()])
    assert covers(bounds, np.tanh(grid[:, None] - c / 2 + error / 4).mean(axis=1)) == 1
    assert np.all(width(bounds) < 1.7) and "any function of the noise" in repr(bounds)


def test_a_large_program_is_not_mistaken_for_an_unbounded_one(monkeypatch):
    expected = iv(clean(), at=GRID)
    monkeypatch.setattr("numpyro_bounds.solve.exact.LARGEST_DENSE_BLOCK", 2)
    np.testing.assert_array_equal(iv(clean(), at=GRID).upper, expected.upper)

import itertools

import numpy as np
import pytest
from helpers import EFFECT, as_counts, covers, expand, iv, normals
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import numpyro_bounds as nb

# Balke and Pearl (1997): the vitamin A and cholestyramine trials; then one that beats Manski.
TABLES = [
    ([[74, 11514, 0, 0], [34, 2385, 12, 9663]], (-0.194623, 0.005394)),
    ([[158, 14, 0, 0], [52, 12, 23, 78]], (0.391332, 0.779211)),
    ([[528, 122, 22, 328], [85, 465, 315, 135], [113, 187, 387, 313]], (-0.016, 0.148)),
]
FALSIFIED = [[90, 5, 3, 2], [5, 90, 3, 2]]


def ends(bounds):
    return bounds.lower[0], bounds.upper[0]


@pytest.mark.parametrize(("table", "sharp"), TABLES)
@pytest.mark.parametrize("coding", [[0, 1, 2], [2, 1, 70], ["b", "a", "c"]])
def test_published_tables(table, sharp, coding):
    data = expand(table)
    bounds = iv({**data, "z": np.array(coding)[data["z"]]}, **EFFECT)
    assert ends(bounds) == pytest.approx(sharp, abs=1e-5)
    assert bounds.slack == 0 and "Response types" in repr(bounds)


@pytest.mark.parametrize(("table", "sharp"), TABLES)
def test_counts_are_rows(table, sharp):
    counted, rows = iv(as_counts(table), weights="count", **EFFECT), iv(expand(table), **EFFECT)
    assert ends(counted) == pytest.approx(sharp, abs=1e-5)
    assert counted.ci_upper == pytest.approx(rows.ci_upper)


@pytest.mark.parametrize(
    ("data", "options"), [(expand(FALSIFIED), {}), (as_counts(FALSIFIED), {"weights": "count"})]
)
def test_the_instrument_inequality_rejects(data, options):
    with pytest.warns(nb.BoundsWarning, match="instrument inequality"):
        assert iv(data, **EFFECT, **options).status[0] == "rejected"


def test_mogstad_santos_and_torgovitsky():
    def integral(coefficients, low, high):
        a, b, c = coefficients
        curve = np.polynomial.Polynomial([a, 2 * (b - a), a - 2 * b + c]).integ()
        return curve(high) - curve(low)

    table = []
    for share, p in zip([0.5, 0.4, 0.1], [0.35, 0.6, 0.7], strict=True):
        untreated, treated = integral([0.6, 0.4, 0.3], p, 1), integral([0.75, 0.5, 0.25], 0, p)
        table.append(share * np.array([1 - p - untreated, untreated, p - treated, treated]))
    bounds = iv(as_counts(table), weights="count", assume=[nb.NoDefiers()], **EFFECT)
    assert ends(bounds) == pytest.approx((-0.193904, 0.456096), abs=1e-5)


def full_linear_program(shares, kinds, levels):
    """Bounds on E[Y(last) − Y(0)] over joint response types of the treatment and the outcome."""
    matrix = [
        [float(takes[z] == x and gives[x] == y) for takes, gives in kinds]
        for z, x, y in np.ndindex(shares.shape)
    ]
    effect = np.array([gives[levels - 1] - gives[0] for _, gives in kinds])
    return tuple(s * linprog(s * effect, A_eq=matrix, b_eq=shares.ravel()).fun for s in (1, -1))


@given(st.integers(0, 10**6), st.sampled_from([(2, 2), (3, 2), (2, 4), (3, 3)]), st.booleans())
def test_random_tables_match_the_full_linear_program(seed, shape, increasing):
    levels, arms = shape
    outcomes = [
        g
        for g in itertools.product([0, 1], repeat=levels)
        if not increasing or list(g) == sorted(g)
    ]
    kinds = list(itertools.product(itertools.product(range(levels), repeat=arms), outcomes))
    shares = np.zeros((arms, levels, 2))
    for (takes, gives), mass in zip(
        kinds, np.random.default_rng(seed).dirichlet(np.full(len(kinds), 0.2)), strict=True
    ):
        for z in range(arms):
            shares[z, takes[z], gives[takes[z]]] += mass
    z, x, y = np.indices(shares.shape).reshape(3, -1)
    data = {"z": z, "x": x, "y": y, "count": 1e6 * shares.ravel()}
    bounds = iv(
        data, weights="count", at=[levels - 1], baseline=0, assume=[nb.Increasing()] * increasing
    )
    assert ends(bounds) == pytest.approx(full_linear_program(shares, kinds, levels), abs=1e-5)


def test_discrete_covariates_average_the_strata():
    first, second = expand(TABLES[1][0]), expand([[50, 10, 20, 20], [20, 60, 120, 200]])
    sizes = len(first["y"]), len(second["y"])
    data = {name: np.concatenate([first[name], second[name]]) for name in "zxy"}
    bounds = iv(data | {"w": np.repeat(["a", "b"], sizes)}, covariates="w", **EFFECT)
    expected = np.average([ends(iv(part, **EFFECT)) for part in (first, second)], 0, sizes)
    assert ends(bounds) == pytest.approx(expected, abs=1e-6)


def test_a_continuous_covariate_that_the_instrument_needs():
    w, c, e, error = normals(4, 20_000)
    z = w + e > 0
    x = z & (c > -0.5)
    data = {"y": x + 2 * w + 0.5 * w**2 + c + error, "x": x, "z": z, "w": w}
    with pytest.warns(nb.BoundsWarning, match="never seen at that level.*OutcomeRange"):
        bounds = iv(data, covariates="w")
    assert list(bounds.status) == ["optimal", "unbounded"]
    assert bounds.ci_lower[0] < 0.5 < bounds.ci_upper[0] < 0.9


def test_a_continuous_outcome_has_manskis_bounds_under_one_sided_compliance():
    rng = np.random.default_rng(0)
    z = rng.integers(2, size=3000)
    x, y = z * (rng.random(3000) < 0.6), rng.uniform(2, 5, 3000)
    bounds = iv({"y": y, "x": x, "z": z}, at=[1], assume=[nb.OutcomeRange(2, 5)])
    seen, unseen = np.mean((x * y)[z == 1]), 1 - x[z == 1].mean()
    assert ends(bounds) == pytest.approx((seen + 2 * unseen, seen + 5 * unseen))


def test_a_point_between_levels_has_only_the_range():
    assert ends(iv(expand(TABLES[1][0]), at=[0.5])) == (0, 1)


def test_too_many_types_bring_ranks_back():
    _, c, error = normals(3, 6000)
    z = np.arange(6000) % 8
    x = np.digitize(0.6 * z + c, [0.5, 2, 3.5])
    bounds = iv({"y": x - c + error, "x": x, "z": z})
    assert "keep their rank" in repr(bounds)
    assert covers(bounds, bounds.at) == 1


def test_the_lagrangian_solves_a_table_too():
    table, sharp = TABLES[1]
    assert ends(iv(expand(table), solver="lagrangian", **EFFECT)) == pytest.approx(sharp, abs=0.01)

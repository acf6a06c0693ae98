"""The set of curves that the curvature limit allows."""

import numpy as np
import pytest
from helpers import ADDITIVE, RANKS, bound, ci_width, covers, quietly, simulate
from hypothesis import given
from hypothesis import strategies as st

import numpyro_bounds as nb
from numpyro_bounds.classes.moments.bends import measure_bends
from numpyro_bounds.classes.moments.visible import Ellipsoid, visible_curvature


def bending(limit, curve):
    """The shortest combination of the limit's amplitudes and held curves that gives a curve."""
    bent = np.isfinite(limit.amplitudes)
    parts = np.vstack([np.diag(limit.amplitudes[bent]), limit.curves[:, bent]])
    return np.linalg.norm(np.linalg.lstsq(parts.T, curve[bent])[0])


@given(st.integers(0, 10**6), st.integers(1, 8))
def test_a_limit_stretches_just_to_a_curve_and_loses_nothing(seed, size):
    rng = np.random.default_rng(seed)
    limit = Ellipsoid(np.r_[np.inf, rng.uniform(0.1, 2, size)], np.empty((0, size + 1)), None)
    for curve, other in rng.normal(size=(3, 2, size + 1)):
        before, limit = limit, limit.holding(curve)
        assert bending(limit, curve) == pytest.approx(min(bending(before, curve), 1))
        assert bending(limit, other) <= bending(before, other) + 1e-9
        edge = limit.axes() @ other[1:] / np.linalg.norm(other[1:])
        assert bending(limit, edge) == pytest.approx(1)


@pytest.mark.parametrize("name", ["quad2", "kinked", "curved", "skewed", "hidden-by-level"])
def test_at_a_ratio_of_one_the_limit_holds_the_visible_curves(name):
    structure = bound(simulate(name)).snapshot.question.structure
    bends, limit = measure_bends(structure), visible_curvature(structure).limit
    sizes = [bending(limit, curve) for curve in (*bends.shown, bends.instrumented)]
    assert 0.5 < max(sizes) <= 1 + 1e-9


def test_a_parabola_that_only_the_instrument_shows_is_within_the_additive_limit():
    study = simulate("hidden-by-level", 50_000)
    bounds = bound(study, assume=ADDITIVE)
    assert covers(bounds, study.truth(bounds.at)) == 1


def test_a_kink_is_covered_when_the_splines_own_error_exceeds_the_noise():
    for seed in range(3):
        study = nb.datasets.simulate("kinked", 200_000, seed=seed)
        with quietly():
            bounds = bound(study, assume=RANKS)
        assert covers(bounds, study.truth(bounds.at)) >= 0.9
        assert np.median(ci_width(bounds)) < 0.1 * study.data["y"].std()


def test_a_large_sample_of_smooth_curves_is_narrow():
    study = simulate("quad1-2d", 200_000)
    bounds = bound(study)
    assert covers(bounds, study.truth(bounds.at)) >= 0.95
    assert np.median(ci_width(bounds)) < 0.06 * study.data["y"].std()

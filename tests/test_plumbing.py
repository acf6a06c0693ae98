"""Inputs on which the handling of data, state or failure could change an answer."""

import json
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import clarabel
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import (
    EFFECT,
    GRID,
    KEY,
    LINE,
    as_counts,
    assert_same,
    ci_width,
    clean,
    covers,
    expand,
    iv,
    make_model,
    mediator,
    middle,
    normals,
    quietly,
    routine,
    width,
)

import numpyro_bounds as nb
from numpyro_bounds.classes.influence import Influence, Tally
from numpyro_bounds.core.sample import Totals


def dosed(count):
    rng = np.random.default_rng(0)
    z, u = rng.integers(2, size=4000), rng.normal(size=4000)
    codes = np.digitize(2 * z + u, np.linspace(0.3, 1.7, count - 1))
    return z, codes, 1 * (0.6 * codes - u + rng.normal(size=4000) > 0.5)


@pytest.mark.parametrize("levels", [[0.1, 0.3, 0.9], [0.1, 1.7], [0, 1, 2, 12], [-1e9, 0.7, 1e9]])
def test_the_labels_of_a_discrete_treatment_change_nothing(levels):
    z, codes, y = dosed(len(levels))
    expected = iv({"z": z, "x": codes, "y": y})
    assert width(expected).max() > 0.1
    assert_same(iv({"z": z, "x": np.array(levels)[codes], "y": y}), expected)


def test_a_basis_may_test_the_treatment_for_equality():
    data = clean(3000)
    codes = np.digitize(data["x"], [-1, 1])
    data["y"] = (codes == 1) + data["y"] - data["x"] - 0.2 * data["x"] ** 2

    def by_level(levels):
        def basis(x):
            return np.c_[x == levels[1], x == levels[2]]

        return iv(
            data | {"x": np.array(levels)[codes]}, basis=basis, at=[levels[1]], baseline=levels[0]
        )

    assert_same(by_level([0.1, 0.3, 0.5]), by_level([0, 1, 2]), 1e-4)
    assert covers(by_level([0.1, 0.3, 0.9]), 1) == 1


@pytest.mark.parametrize("binary", [False, True])
def test_a_treatment_that_changes_only_how_mediators_depend_on_each_other(binary):
    u, v, s, t, e = normals(5, 20_000)
    x = 1 * (u + v > 0)

    def mediators(x):
        first, second = x + s, np.where(x, 0.8 * s + 0.6 * t, t)
        return (1.0 * (s > 0), 1.0 * (second > 0)) if binary else (first, second)

    effect = np.mean(np.prod(mediators(1), axis=0) - np.prod(mediators(0), axis=0))
    a, b = mediators(x)
    data = {"x": x, "a": a, "b": b, "y": a * b + u + 0.5 * e}
    bounds = mediator(data, mediator=["a", "b"], leak=0, **EFFECT)
    assert effect == pytest.approx(np.arcsin(0.8) / 2 / np.pi if binary else 0.8, abs=0.03)
    assert covers(bounds, effect) == 1 and ci_width(bounds) < 0.5 * effect


BROKEN = np.array([[499, 199, 34, 244], [253, 39, 191, 541]])


def test_an_assumption_that_a_table_breaks_is_rejected_or_left_wide():
    options = {"weights": "count", "assume": [nb.Decreasing()], **EFFECT}
    with pytest.warns(nb.BoundsWarning, match="contradict Decreasing"):
        assert iv(as_counts(BROKEN), **options).status[0] == "rejected"
    doubted = iv(as_counts(BROKEN // 6), **options)
    assert doubted.status[0] == "optimal" and width(doubted) > 0.05


def test_no_events_in_an_arm_is_not_certainty():
    bounds = iv(expand([[500, 0, 0, 0], [0, 0, 480, 20]]))
    # Clopper and Pearson's upper end for none in 500.
    assert bounds.ci_upper[0] == pytest.approx(1 - 0.025 ** (1 / 500), rel=0.05)
    assert bounds.lower[0] == bounds.upper[0] == 0


def test_a_solver_that_stops_early_has_not_converged(monkeypatch):
    settings = clarabel.DefaultSettings

    def impatient():
        made = settings()
        made.max_iter = 2
        return made

    monkeypatch.setattr(clarabel, "DefaultSettings", impatient)
    data = nb.datasets.simulate("lin2", 1000).data
    for options in ({}, {"basis": nb.PolynomialBasis(3), "slack": 0.1}):
        with pytest.warns(nb.BoundsWarning, match="Not converged"):
            bounds = iv(data, assume=[nb.Concave(), nb.Lipschitz(1.0)], **options)
        failed = bounds.upper_status == "not_converged"
        assert failed.any() and np.isnan([bounds.upper[failed], bounds.ci_upper[failed]]).all()
        assert "rejected" not in bounds.status


def test_a_standard_error_that_is_nan_is_no_margin_of_zero(monkeypatch):
    def unknown(tally, bias=0.0):
        return Influence(Totals([np.nan * way for way in tally.totals().ways]), bias)

    monkeypatch.setattr(Tally, "influence", unknown)
    with pytest.warns(nb.BoundsWarning, match="standard error could not be computed"):
        bounds = iv(clean(), at=GRID)
    assert np.isnan(bounds.ci_lower).all() and np.isfinite(bounds.lower).all()


@pytest.mark.parametrize("factor", [1e200, 1e-200])
def test_an_outcome_whose_square_is_not_a_float(factor):
    data = clean()
    expected, found = iv(data, at=GRID), iv(data | {"y": data["y"] * factor}, at=GRID)
    np.testing.assert_allclose(np.array(found.ends()) / factor, expected.ends(), atol=1e-6)
    assert found.two_stage.estimate / factor == pytest.approx(expected.two_stage.estimate)
    assert "nan" not in repr(found)


def test_a_state_serves_only_the_problem_that_made_it():
    data, other = clean(), clean(seed=1)
    model = make_model(data)
    first, looser = routine(model), routine(model, slack=0.3)
    state = first.init(KEY, **data)
    for attempt in (
        lambda: first.run(KEY, 10, init_state=state, **other),
        lambda: looser.run(KEY, 10, init_state=state, **data),
        lambda: first.update(state, **other),
        lambda: looser.update(state, **data),
    ):
        with pytest.raises(ValueError, match="made for other data"):
            attempt()
    assert np.isnan(jax.jit(first.update)(state, **other)[1]).all()
    assert np.isfinite(jax.jit(first.update)(state, **data)[1]).all()


BASIS = None


def model_with_a_global(z, x, y):
    x = numpyro.sample("x", dist.Normal(2 * nb.instrument("z", z), 1.25**0.5), obs=x)
    theta = numpyro.sample("theta", dist.Normal().expand([3]).to_event(1))
    numpyro.sample("y", nb.Response(BASIS(x), theta), obs=y)


def test_a_rebound_global_cannot_change_an_old_result(monkeypatch):
    data = clean()
    monkeypatch.setitem(globals(), "BASIS", nb.PolynomialBasis(2).fit(data["x"]))
    # A notebook's function is copied with its globals. A module's cannot be.
    names = dict(globals(), __name__="__main__")
    in_notebook = type(model_with_a_global)(model_with_a_global.__code__, names)
    copied, shared = (
        routine(m).solve(KEY, **data).bounds for m in (in_notebook, model_with_a_global)
    )
    names["BASIS"] = globals()["BASIS"] = nb.SplineBasis(3).fit(data["x"])
    assert_same(copied.sensitivity(slack=[0.1]).results[0], copied)
    with pytest.raises(ValueError, match="model has changed"):
        shared.sensitivity(slack=[0.1])


@pytest.mark.parametrize(
    "holder", [pl.DataFrame, pa.table, lambda d: pd.DataFrame(d, dtype=object)]
)
def test_huge_cluster_ids_with_a_gap(holder):
    data, group = clean(), np.arange(2000) % 200
    data["y"] = data["y"] + normals(1, 200)[0, group]
    ids = [None, *(2**60 + int(g) for g in group[1:])]
    with pytest.warns(nb.BoundsWarning, match="Dropped 1 "):
        found = iv(holder(data | {"g": ids}), cluster="g", at=GRID)
    kept = {name: values[1:] for name, values in (data | {"g": group}).items()}
    assert_same(found, iv(kept, cluster="g", at=GRID))


def test_an_arrow_dictionary_of_integers_is_categorical():
    data, codes = clean(), np.arange(2000) % 12
    data["y"] = data["y"] + 3 * (codes % 3 == 1)
    expected = iv(data | {"w": pd.Categorical(codes)}, covariates="w", at=GRID)
    table = pa.table(data | {"w": pa.array(codes).dictionary_encode()})
    for holder in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_same(iv(holder, covariates="w", at=GRID), expected)


def test_series_in_different_orders_are_refused():
    frame = pd.DataFrame(clean())
    with pytest.raises(ValueError, match="different indexes"):
        iv({"y": frame.y, "x": frame.x.sort_values(), "z": frame.z})


@pytest.mark.parametrize("convert", [lambda d: d, lambda d: d.date, lambda d: d.tz_localize("UTC")])
def test_dates_are_amounts(convert):
    data, days = clean(), np.arange(2000) % 90
    dates = convert(pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))
    options = {"covariates": "w", "at": GRID}
    assert_same(iv(data | {"w": dates}, **options), iv(data | {"w": days}, **options))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1", "2.5", "3", "."], r"numbers as text, with '\.'"),
        (["north", "North", "south"], "'north' and 'North'"),
        (["north", "north ", "south"], "'north' and 'north '"),
        ([unicodedata.normalize(form, "São") for form in ("NFC", "NFD")], "Unicode form"),
    ],
)
def test_labels_that_are_probably_mistakes_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        iv(clean(600) | {"w": np.resize(labels, 600)}, covariates="w")


def test_stata_labels_as_the_treatment_and_the_outcome():
    data = expand([[158, 14, 0, 0], [52, 12, 23, 78]])
    labelled = {
        k: pd.Categorical.from_codes(v, ["No", "Yes"], ordered=True) for k, v in data.items()
    }
    assert_same(iv(labelled, **EFFECT), iv(data, **EFFECT))
    column = pd.Series(pd.Categorical.from_codes(data["x"], ["placebo", "drug"]))
    with pytest.raises(ValueError, match=r"column\.map") as caught:
        iv(data | {"x": column})
    advised = eval(str(caught.value).split("`")[1], {"column": column})
    assert_same(iv(data | {"x": advised}, **EFFECT), iv(data, **EFFECT))


def test_a_copy_of_the_treatment_is_no_instrument_outside_a_trial():
    data = clean()
    with pytest.raises(ValueError, match="'copy' is a copy of the treatment 'x'"):
        iv(data | {"copy": 3 - 2 * data["x"]}, instrument=["z", "copy"])
    arm = 1 * (data["z"] > 0)
    trial = iv({"z": arm, "x": arm, "y": data["y"]}, **EFFECT)
    difference = data["y"][arm == 1].mean() - data["y"][arm == 0].mean()
    assert (trial.lower[0], trial.upper[0]) == pytest.approx((difference, difference))


def test_threads_get_the_same_answers():
    jobs = [
        (seed, options) for seed in range(4) for options in ({}, LINE, {"solver": "lagrangian"})
    ]

    def run(job):
        return iv(clean(800, job[0]), at=GRID, **{**job[1], "slack": 0.6})

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, jobs))
    for found, job in zip(together, jobs, strict=True):
        assert_same(found, run(job))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda attrs: attrs.pop("call"), "lacks 'call'"),
        (lambda attrs: attrs.update(call=attrs["call"][:40]), "cut short"),
        (lambda attrs: attrs.update(call=attrs["call"].replace("iv_b", "ivb")), "'ivbounds'"),
        (lambda attrs: attrs.update(call=attrs["call"].replace("slack", "slak")), "'slak'"),
        (lambda attrs: attrs.update(call=json.dumps([1])), "malformed"),
    ],
)
def test_a_damaged_file_says_what_is_wrong(damage, message):
    saved = iv(clean(300), at=GRID).to_arviz(num_draws=1)
    damage(saved.bounds.attrs)
    with pytest.raises(ValueError, match=message):
        nb.rerun(saved)


@pytest.mark.parametrize("seed", range(12))
def test_on_a_table_an_assumption_never_widens_and_slack_never_narrows(seed):
    rng = np.random.default_rng(seed)
    shares = ([0.4, 0.2, 0.15, 0.25], [0.22, 0.2, 0.15, 0.43])
    data = expand([rng.multinomial(150, p) for p in shares])
    plain, ranked = iv(data, **EFFECT), iv(data, assume=[nb.NoDefiers()], **EFFECT)
    assert plain.lower <= ranked.lower + 1e-6 and ranked.upper <= plain.upper + 1e-6
    with quietly():
        steps = plain.sensitivity(slack=[0, 0.01, 0.05, 0.2])
    assert (
        np.diff(steps.ci_lower, axis=0).max() < 1e-6 < np.diff(steps.ci_upper, axis=0).min() + 2e-6
    )


def test_a_table_of_counts_reports_its_people():
    bounds = iv(as_counts(BROKEN), weights="count", **EFFECT)
    assert "2,000 observations" in repr(bounds) and -1 < middle(bounds) < 1

"""New bases, assumptions and estimands, against the built-in parts that they imitate."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import ADAM, GRID, KEY, assert_same, clean, iv, make_model

import numpyro_bounds as nb


class Square(nb.Basis):
    def curves(self, scaled, xp):
        return [scaled**2]


class SlopeAtLeast(nb.Shape):
    def __init__(self, least):
        self.least = least

    def inequalities(self, grid):
        return -grid.stacked(grid.slopes()), -self.least


class AverageOverPoints(nb.Mean):
    def functional(self, data):
        each = super().functional(data)
        weights, at = each.weights.mean(axis=0)[None], each.at.mean(axis=0)[None]
        return replace(each, weights=weights, at=at, label="the mean of {outcome} over the points")


class WithHighInstrument(nb.Mean):
    def functional(self, data):
        return replace(super().functional(data), among=lambda own: 1.0 * (own["z"] > 0))


def test_a_new_basis():
    assert_same(iv(clean(), basis=Square()), iv(clean(), basis=nb.PolynomialBasis(2)))


def test_a_new_assumption():
    data = nb.datasets.simulate("lin2", 1000).data
    assert_same(iv(data, assume=[SlopeAtLeast(0.0)]), iv(data, assume=[nb.Increasing()]))
    assert iv(data, assume=[SlopeAtLeast(0.9)], at=[1], baseline=0).lower[0] >= 0.9 - 1e-6


def test_a_new_estimand():
    data = clean()
    model = make_model(data)

    def solve(estimand):
        loss = nb.Lagrangian(estimand("y", do={"x": GRID}), slack=0)
        return (
            nb.OptimizeBounds(model, nb.AutoSmooth(model), ADAM, loss, confounded={"theta": ["x"]})
            .solve(KEY, **data)
            .bounds
        )

    average = solve(AverageOverPoints)
    np.testing.assert_allclose(average.upper, [solve(nb.Mean).upper.mean()])
    assert average.estimand == "the mean of y over the points" and average.baseline is None
    # The instrument is as good as random, so its groups have everyone's curve.
    assert_same(solve(WithHighInstrument), solve(nb.Mean), 0.15)


def test_an_estimand_that_overrides_the_wrong_method_is_told_so():
    with pytest.raises(TypeError, match="Override `functional`"):
        type("Old", (nb.Mean,), {"terms": None})

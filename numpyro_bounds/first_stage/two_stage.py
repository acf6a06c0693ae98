"""Textbook two-stage least squares: a line, linear controls, and the usual robust errors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..core.arrays import Array, chunks, floats, inverse_root, location_scale, side_by_side
from ..core.sample import Sample, Totals, leave_out
from .adjustment import Adjustment
from .partialling import Controls


class TwoStage(NamedTuple):
    """The slope, with its interval. Each is a number, or an array with one for each treatment.

    ``first_stage_f`` is the robust F statistic of the instruments in that treatment's regression.
    """

    estimate: Array
    ci_lower: Array
    ci_upper: Array
    first_stage_f: Array
    standard_error: Array

    @classmethod
    def of(cls, fields: Array) -> "TwoStage":
        return cls(*(fields[:, 0].tolist() if fields.shape[1] == 1 else fields))


def _covariance(scores: Iterator[tuple[slice, Array]], sample: Sample) -> tuple[Array, Array]:
    """The robust covariance of the means of some chunks' columns, and their variances."""
    parts = (Totals.of(sample, own, rows) for rows, own in scores)
    if sample.groupings:
        totals = reduce(lambda *pair: Totals.summed(list(pair)), parts)
        return totals.covariance(), totals.variances()
    covariance = sum(part.covariance() for part in parts)
    return covariance, np.diag(covariance)


def _f_statistic(slopes: Array, covariance: Array) -> float:
    if np.trace(covariance) < 1e-20:
        return np.inf
    return float(slopes @ np.linalg.pinv(covariance, 1e-10) @ slopes / len(slopes))


def two_stage(x: Array, y: Array, z: Array, adjustment: Adjustment, level: float) -> TwoStage:
    sample, width = adjustment.sample.counting_copies, x.shape[1]
    center, scale = location_scale(side_by_side([x, y], len(y)), sample.weights)
    origin = floats(z[0])
    unit = np.maximum(floats(z.max(axis=0)) - z.min(axis=0), 1e-300)

    def load(rows: slice) -> Array:
        own = (side_by_side([x[rows], y[rows]], len(y[rows])) - center) / scale
        return side_by_side([own, (z[rows] - origin) / unit], len(own))

    controls = Controls.of(sample, adjustment.covariates, adjustment.effects)
    partialled = controls.partial(load, width + 1 + z.shape[1])
    root = inverse_root(partialled.gram[width + 1 :, width + 1 :], 1e-9)
    first, reduced = np.split(root.T @ partialled.gram[width + 1 :, : width + 1], [width], axis=1)
    if not root.size or np.linalg.matrix_rank(first, 1e-9) < width:
        return TwoStage.of(np.full((5, width), np.nan))
    pull, count = np.linalg.pinv(first), root.shape[1]
    slopes = pull @ reduced[:, 0]

    def scores(rows: slice) -> tuple[slice, Array]:
        """Those of the slopes, and then those of each treatment's first stage."""
        treatments, outcome, raw = np.split(
            partialled.residuals(rows, load(rows)), [width, width + 1], axis=1
        )
        instruments = raw @ root
        blocks = [instruments @ pull.T * (outcome - treatments @ slopes[:, None])]
        blocks += [instruments * own[:, None] for own in (treatments - instruments @ first).T]
        found = side_by_side(blocks, len(outcome))
        if adjustment.effects is not None:
            leverage = adjustment.leverage(np.arange(rows.start, rows.stop))
            found *= np.sqrt(leave_out(1.0, leverage))[:, None]
        return rows, found

    every = list(chunks(len(y), width * (count + 1) + controls.width))
    covariance, variances = _covariance(map(scores, every), sample)
    if sample.groupings and sample.units < 2 * count:
        # Clusters that each have an instrument to themselves, as judges do, show no error in it.
        covariance = _covariance(map(scores, every), replace(sample, groupings=()))[0]
    stages = np.split(np.arange(width, len(covariance)), width)
    strength = [_f_statistic(first[:, j], covariance[np.ix_(k, k)]) for j, k in enumerate(stages)]
    estimate, error = np.array([slopes, np.sqrt(variances[:width])]) * scale[-1] / scale[:-1]
    margin = ndtri((1 + level) / 2) * error
    return TwoStage.of(np.array([estimate, estimate - margin, estimate + margin, strength, error]))

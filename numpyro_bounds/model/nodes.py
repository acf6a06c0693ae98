"""Nodes, and the constraint points that cross them with redrawn instruments."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from ..core.arrays import (
    Array,
    few_levels,
    fingerprint,
    level_count,
    location_scale,
    quantile_rows,
    quantile_sample,
    regress,
    side_by_side,
)
from ..distributions.terms import Terms
from ..first_stage.instruments import MOST_COUNTED_LEVELS
from .evidence import exogenous_values
from .graph import Graph
from .sites import Points
from .structure import Structure

# With at most this many combinations of covariates, each gets nodes of its own.
MOST_EXACT_PROFILES = 12


def normal_strata(count: int, reach: float) -> tuple[Array, Array]:
    """The middle probability and the mass of strata that are equally wide on the normal scale.

    They get a fourth moment right with far fewer points than strata of equal mass do.
    """
    edges = np.concatenate([[0], ndtr(np.linspace(-reach, reach, count - 1)), [1]])
    return (edges[:-1] + edges[1:]) / 2, np.diff(edges)


@dataclass(frozen=True)
class Nodes:
    """Weighted units, in runs of ``inner`` that differ only in the inner noises.

    ``sampled`` says that the inner noises of a run are a small random sample.
    """

    units: Points
    weights: Array
    inner: int = 1
    sampled: bool = False

    def __len__(self) -> int:
        return len(self.weights)


def place_nodes(
    graph: Graph,
    terms: Terms,
    inner_sites: list[str],
    *,
    profiles: int,
    inner: int,
    exact: int,
    crossed: bool,
) -> Nodes:
    """Pair profiles (covariates and the other confounded noises) with draws of the inner noises.

    A few distinct profiles are each crossed with ``exact`` draws. Otherwise there are ``profiles``
    of them, with ``inner`` draws each: the same draws if ``crossed``, and fresh ones if not.
    ``terms`` are those in the covariates that predict the outcome.
    """
    rows, sample = graph.working
    pool = graph.units(rows)
    inputs = graph.node_inputs(pool)
    columns = [column for name in inner_sites for column in graph.columns(name)]
    noise = inputs.low[:, columns]
    outer = np.hstack([np.delete(inputs.low, columns, axis=1), inputs.covariates])
    levels = few_levels(outer, MOST_EXACT_PROFILES)
    if levels is not None:
        chosen, mass = levels[0], np.bincount(levels[1], sample.weights)
        inner, crossed = exact if columns else 1, True
        inner = inner if len(chosen) < 4 else max(inner // 2, 1)
    else:
        # Spreading profiles along the fitted outcome keeps their average close to the rows'.
        features = np.hstack([outer, terms(inputs.covariates)])
        y = (graph.y[rows] - graph.outcome_scale[0]) / graph.outcome_scale[1]
        key = features @ regress(features, y, sample.weights) + 1e-6 * fingerprint(outer)
        chosen = quantile_sample(key, sample.weights, profiles)
        mass = np.full(profiles, 1 / profiles)

    count = inner if crossed else inner * len(chosen)
    shares = np.full(count, 1 / count)
    if len(columns) == 1 and crossed:
        middles, shares = normal_strata(count, 2.5)
        draws = ndtri(middles)[:, None]
    else:
        draws = noise[quantile_sample(fingerprint(noise), sample.weights, count)]
        center, scale = location_scale(noise, sample.weights)
        if count > 8:
            draws = center + scale * (draws - draws.mean(axis=0)) / location_scale(draws)[1]
    if crossed:
        draws = np.tile(draws, (len(chosen), 1))
        weights = np.outer(mass, shares).ravel()
    else:
        draws, weights = np.random.default_rng(0).permutation(draws), shares
    units = pool.take(np.repeat(chosen, inner))
    drawn = {
        name: draws[:, [columns.index(c) for c in graph.columns(name)]] for name in inner_sites
    }
    return Nodes(replace(units, noises={**units.noises, **drawn}), weights, inner, not crossed)


def leak_deviations(nodes: Nodes, values: Array) -> Array:
    """Values less their mean over the inner noise, scaled to square to their variance."""
    weights = nodes.weights.reshape(-1, nodes.inner, 1)
    values = values.reshape(*weights.shape[:2], -1)
    means = (values * weights).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    correction = nodes.inner / (nodes.inner - 1) if nodes.sampled else 1.0
    return ((values - means) * np.sqrt(weights * correction)).reshape(len(nodes), -1)


def confounded_flows(graph: Graph) -> list[str]:
    return [name for name in graph.confounded if graph.sites[name].role == "flow"]


def separate_nodes(graph: Graph, terms: Terms, count: int = 128) -> Nodes:
    """Nodes that need no grouping."""
    sites = confounded_flows(graph)
    single = sum(graph.sites[name].width for name in sites) == 1
    exact = min(48, count) if single else count
    return replace(
        place_nodes(graph, terms, sites, profiles=count, inner=1, exact=exact, crossed=False),
        inner=1,
    )


@dataclass(frozen=True)
class Crossing:
    """Each node under J draws of the exogenous sites, whose weights are ``shares`` (nodes, J).

    ``units`` has the draws and the noises, and ``points`` the values that they give.
    """

    nodes: Nodes
    units: Points
    points: Points
    shares: Array

    @property
    def weights(self) -> Array:
        return (self.nodes.weights[:, None] * self.shares).ravel()


def _redraw(graph: Graph, terms: Terms, profiles: Array) -> tuple[Array, Array]:
    """Draws of the exogenous values given each profile's covariates, and their weights.

    They come from the rows whose covariates predict the most similar values.
    """
    rows, sample = graph.working
    values, weights = exogenous_values(graph, rows), sample.weights
    levels = few_levels(values, MOST_COUNTED_LEVELS)
    middles, mass = normal_strata(64, 3.0)
    if values.shape[1] > 1:
        count = min(max(128, 8 * sum(np.size(k.value) for k in graph.own.values())), 512)
        middles, mass = (np.arange(count) + 0.5) / count, np.full(count, 1 / count)

    def draw(donors: slice | Array, shift: Array | float) -> tuple[Array, Array]:
        if levels is not None:
            shares = np.bincount(levels[1][donors], weights[donors], len(levels[0]))
            return values[levels[0]], shares / shares.sum()
        moved = values[donors] + shift
        return moved[quantile_rows(fingerprint(moved), middles, weights[donors])], mass

    if not graph.named("covariate") or not values.shape[1]:
        draws, shares = draw(slice(None), 0.0)
        return np.tile(draws, (len(profiles), 1, 1)), np.tile(shares, (len(profiles), 1))
    distinct, positions = np.unique(profiles, return_inverse=True)
    features = terms(graph.covariates(rows))
    slopes = regress(features, values, weights)
    fitted, scale = features @ slopes, location_scale(values, weights)[1]
    smooth = np.array([levels is None and level_count(c, 13) > 12 for c in values.T])
    found = []
    for own in terms(graph.covariates(distinct)) @ slopes:
        distance = (((fitted - own) / scale) ** 2).sum(axis=1)
        nearest = min(max(len(rows) // 8, 200), len(rows) - 1)
        donors = np.flatnonzero(distance <= np.partition(distance, nearest)[nearest] + 1e-12)
        found.append(draw(donors, (own - fitted[donors]) * smooth))
    draws, shares = (np.array(part)[positions] for part in zip(*found, strict=True))
    return draws, shares


def cross(graph: Graph, terms: Terms, nodes: Nodes, structure: Structure) -> Crossing:
    """Rerun the model at each node with everything exogenous redrawn."""
    draws, shares = _redraw(graph, terms, nodes.units.rows)
    count = shares.shape[1]
    units = nodes.units.take(np.repeat(np.arange(len(nodes)), count))
    values, noises = {}, dict(units.noises)
    for name, drawn in graph.split(graph.exogenous, draws.reshape(len(units), -1)).items():
        if name in noises:
            noises[name] = drawn.reshape(len(units), -1)
        else:
            values[name] = drawn
    units = Points(units.rows, values, noises)
    points = graph.settle(units)
    if structure.instruments and not structure.relevant:
        # What the flow fitted in these directions is noise, which must not pass for information.
        causes = side_by_side([points.values[name] for name in structure.sites], len(points))
        causes = causes.reshape(len(nodes), count, -1)
        middle = causes[np.arange(len(nodes)), np.argmax(shares.cumsum(axis=1) >= 0.5, axis=1)][
            :, None
        ]
        causes = (middle + (causes - middle) @ structure.projector).reshape(len(points), -1)
        points = replace(points, values={**points.values, **graph.split(structure.sites, causes)})
    return Crossing(nodes, units, points, shares)

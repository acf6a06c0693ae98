"""The nodes and constraint points of a guide that is free at every node."""

from typing import Any

import numpy as np
import scipy.sparse

from ..core.arrays import Array, fingerprint, side_by_side
from ..distributions.terms import Terms
from .graph import Graph
from .nodes import Crossing, Nodes, confounded_flows, cross, place_nodes, separate_nodes
from .sites import Points
from .structure import Structure
from .target import Target

# Nodes that take the same levels under every instrument value are merged if this many are left.
MOST_MERGED = 64
# That is tried for an instrument of up to this many values.
MOST_MERGED_VALUES = 16


def _causes(graph: Graph, points: Points) -> Array:
    return fingerprint(side_by_side([points.values[n] for n in graph.causes], len(points)))


def _merged(graph: Graph, crossing: Crossing) -> Nodes | None:
    """One node for each set that takes the same levels under every instrument value, if few do."""
    nodes = crossing.nodes
    reach = fingerprint(_causes(graph, crossing.points).reshape(len(nodes), -1)).reshape(
        -1, nodes.inner
    )
    sets = [np.unique(run, return_index=True, return_inverse=True)[1:] for run in reach]
    most = max(len(first) for first, _ in sets)
    if most > MOST_MERGED:
        return None
    chosen, weights = [], []
    for run, (first, codes) in enumerate(sets):
        # Runs must be equally long, so short ones split some of their nodes in two.
        slots = np.arange(most) % len(first)
        mass = np.bincount(codes, nodes.weights.reshape(-1, nodes.inner)[run])
        chosen.append(run * nodes.inner + first[slots])
        weights.append((mass / np.bincount(slots))[slots])
    return Nodes(nodes.units.take(np.concatenate(chosen)), np.concatenate(weights), most)


def crossing_for(
    graph: Graph,
    terms: Terms,
    structure: Structure,
    target: Target,
    leaks: list[str],
    rows: Array | None = None,
    heavy: bool = False,
) -> Crossing:
    """Nodes are grouped by profile wherever a constraint averages over a noise.

    With ``rows``, those are the only points, as in the paper. ``heavy`` says that each node will
    carry many constraints.
    """
    if rows is not None:
        units, count = graph.units(rows), len(rows)
        nodes = Nodes(units, np.full(count, 1 / count))
        return Crossing(nodes, units, graph.settle(Points(units.rows)), np.ones((count, 1)))
    if len(leaks) > 1:
        raise ValueError("A free or neural guide takes one Leak. Use AutoSmooth for several.")
    if not leaks and not graph.tied:
        few = heavy and graph.matrix(graph.causes, slice(1)).size > 1
        return cross(graph, terms, separate_nodes(graph, terms, 32 if few else 128), structure)
    sites = leaks or confounded_flows(graph)
    if not leaks and target.uniform and structure.values <= MOST_MERGED_VALUES:
        fine = place_nodes(graph, terms, sites, profiles=12, inner=400, exact=800, crossed=True)
        if (merged := _merged(graph, cross(graph, terms, fine, structure))) is not None:
            return cross(graph, terms, merged, structure)
    nodes = place_nodes(graph, terms, sites, profiles=16, inner=24, exact=48, crossed=True)
    return cross(graph, terms, nodes, structure)


def cell_averages(graph: Graph, crossing: Crossing) -> tuple[Any, Array]:
    """The matrix from values at the points to their means in the cells, and the cells' mass."""
    weights, (count, draws) = crossing.weights, crossing.shares.shape
    points = np.flatnonzero(weights)
    cells = np.arange(len(points))
    if graph.tied:
        run = np.repeat(np.arange(count) // crossing.nodes.inner, draws)
        level = np.unique(_causes(graph, crossing.points), return_inverse=True)[1]
        keys = (run * draws + np.tile(np.arange(draws), count)) * len(weights) + level
        cells = np.unique(keys[points], return_inverse=True)[1]
    mass = np.bincount(cells, weights[points])
    entries = (weights[points] / mass[cells], (cells, points))
    return scipy.sparse.csr_array(entries, shape=(len(mass), len(weights))), mass

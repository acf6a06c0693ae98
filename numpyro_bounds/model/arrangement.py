"""Rows in one standard order, with identical ones merged, so that how they came is irrelevant."""

from dataclasses import replace

import numpy as np

from ..core.arrays import Array, few_levels, fingerprint, level_count
from ..core.sample import Sample
from ..first_stage.coding import code_instruments
from .graph import Graph

# A cross-tabulation has at most this many levels of each column, and this many rows.
MOST_TABLE_LEVELS = 12
MOST_TABLE_ROWS = 100_000
# A row that comes this many times as often as the rarest tenth is a heap, such as all who took no
# dose and had no event. Those are separate units, and no copies.
HEAP_RATIO = 10


def _is_table_of_counts(matrix: Array, weights: Array, marks: Array) -> bool:
    """Whether each row is its own cell of a cross-tabulation, so that its weight is its count."""
    if weights.sum() < 2 * len(weights) or len(np.unique(marks)) < len(marks):
        return False
    levels = [level_count(column, MOST_TABLE_LEVELS + 1) for column in matrix.T]
    cells = np.prod(levels, dtype=float)
    # One category's dummies have as many cells as columns, not two to that power.
    cells /= max(1, 2.0 ** (levels.count(2) - 2) / max(levels.count(2), 1))
    return bool(max(levels) <= MOST_TABLE_LEVELS and len(marks) >= cells / 4)


def _blocks(graph: Graph) -> list[Array]:
    """The columns that tell rows apart, with the instruments free of their coding."""
    first, *later = graph.named("root", "flow")
    treatment = graph.matrix([first])
    instruments = [graph.sites[name].value for name in graph.named("instrument")]
    coded = [code_instruments(z.reshape(len(z), -1), treatment[:, 0]) for z in instruments]
    covariates = [graph.matrix([name]) for name in graph.named("covariate")]
    return [*covariates, *coded, *(graph.matrix([n]) for n in later), graph.y[:, None], treatment]


def _are_copies(blocks: list[Array], distinct: Array, clustered: bool) -> bool:
    """Identical rows are copies if they share a cluster, or a column that seldom ties otherwise."""
    some = distinct[:: -(-len(distinct) // 50_000)]
    variety = (len(np.unique(column[some])) / len(some) for b in blocks for column in b.T)
    return len(some) >= 30 and (clustered or any(share > 0.5 for share in variety))


def _in_heaps(new: Array) -> Array:
    """The rows of heaps, where ``new`` marks the first of each run of identical rows."""
    sizes = np.diff(np.flatnonzero(new), append=len(new))
    return np.repeat(sizes > HEAP_RATIO * np.quantile(sizes, 0.1), sizes)


def arrange(graph: Graph) -> Graph:
    """Merge rows that are copies, or that a table of counts describes as well."""
    blocks, sample = _blocks(graph), graph.sample
    marks, start, counts = np.zeros(len(sample)), 0, sample.counts
    for block in blocks:
        marks, start = marks + fingerprint(block, start), start + block.shape[1]
    weights = sample.weights * sample.total
    if len(marks) <= MOST_TABLE_ROWS and weights.max() > 1 + 1e-9:
        counts = weights if _is_table_of_counts(np.hstack(blocks), weights, marks) else counts
    groups, order = [*sample.groupings, *graph.effects.values()], np.argsort(marks)
    new = np.concatenate([[True], np.diff(marks[order]) != 0])
    if new.all():
        merged = Sample(sample.weights[order], counts[order])
    else:
        order = np.lexsort((*groups, marks)) if groups else order
        alike = np.flatnonzero(~new)
        for block in [*blocks, *(codes[:, None] for codes in groups)]:
            new[alike] |= (block[order[alike]] != block[order[alike - 1]]).any(axis=1)
        few = [few_levels(block, MOST_TABLE_LEVELS) is not None for block in blocks[-3:]]
        # With a discrete treatment and outcome, rows of one cluster are alike by chance.
        table, clustered = all(few), bool(groups) and not all(few[-2:])
        copied = not new.all() and _are_copies(blocks, order[new], clustered)
        new |= _in_heaps(new) if copied else not table
        starts = np.flatnonzero(new)
        total = np.add.reduceat(sample.weights[order], starts)
        draws = total**2 / np.add.reduceat((sample.weights**2 / counts)[order], starts)
        merged = Sample(total, np.ones(len(total)), draws) if copied else Sample(total, draws)
    positions = np.empty(len(order), int)
    positions[order] = np.cumsum(new) - 1
    groupings = tuple(_by_appearance(codes[order[new]]) for codes in sample.groupings)
    if len(groupings) == 1 and groupings[0].max() + 1 == len(merged) == merged.draws:
        merged, groupings = replace(merged, copies=1.0), ()  # each cluster is one row
    merged = replace(merged, groupings=groupings, total=sample.total, tabulated=counts is weights)
    return graph.take(order[new], positions[graph.positions], merged)


def _by_appearance(codes: Array) -> Array:
    """Numbered in order of appearance, so that the labels make no difference."""
    first = np.empty(codes.max() + 1, int)
    first[codes[::-1]] = np.arange(len(codes))[::-1]
    return np.argsort(np.argsort(first))[codes]

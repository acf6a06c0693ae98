"""A subgroup's own rows, from which alone its effect is found."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.checks import suggest
from ..estimands import matching
from .graph import Graph


def restrict(graph: Graph, among: Mapping[str, Any]) -> Graph:
    """The graph on the rows whose covariates have the values asked for."""
    names, kept = graph.named("covariate"), np.ones(len(graph.y), bool)
    columns = dict(zip(graph.labels(*names), graph.matrix(names).T, strict=True))
    for name, wanted in among.items():
        if name not in columns:
            raise ValueError(
                f"`among` names {name!r}, which is not a covariate. {suggest(name, columns)}"
            )
        kept &= matching(columns[name], wanted)
    if kept.sum() < 3:
        raise ValueError(f"Only {kept.sum()} rows match `among={among!r}`.")
    rows = np.flatnonzero(kept)
    return graph.take(rows, np.arange(len(rows)), graph.sample.take(rows))

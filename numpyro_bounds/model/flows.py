"""Fitting the flows that a model leaves to the routine with ``AutoFlow``."""

from dataclasses import replace

import numpy as np

from ..core.arrays import Array, floats, side_by_side
from ..first_stage.fit import MarginFitter, adequate_margins, best_margins, fit_ranks
from ..first_stage.partialling import Controls
from .evidence import Evidence
from .graph import Graph
from .sites import Site
from .structure import Structure

INDEX, ADJUSTED = "first stage", "adjusted for"


def _with_derived(graph: Graph, name: str, role: str, value: Array, replacing: list[str]) -> Graph:
    """The graph with a site of our own making, in place of some of the model's."""
    sites = {name: Site(role, value, derived=True)} if value.size else {}
    sites |= {n: site for n, site in graph.sites.items() if n not in replacing}
    others = graph.others | {n: graph.sites[n].value for n in replacing}
    return replace(graph, sites=sites, others=others)


def _fitted(graph: Graph, fit: MarginFitter) -> Graph:
    """Give each automatic site its flow. Instruments come first in what it is given."""
    for name in [name for name, site in graph.sites.items() if site.automatic]:
        site = graph.sites[name]
        earlier = list(graph.sites)[: list(graph.sites).index(name)]
        parents = [n for n in earlier if n in site.parents or graph.sites[n].derived]
        parents.sort(key=lambda n: (graph.sites[n].role == "covariate", n == ADJUSTED))
        # Ranks that follow a treatment are carried to other values of it.
        carried = any(graph.sites[n].role in ("root", "flow") for n in parents)
        flow = fit_ranks(site.value, graph.matrix(parents), graph.sample, fit, joint=carried)
        graph = graph.with_flow(name, flow, parents)
    return graph


def _automatic(graph: Graph) -> list[str]:
    return [name for name, site in graph.sites.items() if site.automatic]


def with_full_flows(structure: Structure) -> Graph:
    """Flows that are given every instrument and covariate, and fit as well as any can."""
    evidence, instruments = structure.evidence, structure.instruments

    def fit() -> Graph:
        graph, adjustment = evidence.graph, evidence.adjustment
        if not _automatic(graph):
            return graph
        extra = [adjustment.learned]
        if instruments is not None and graph.instrumented:
            coded = instruments.index if instruments.overfits else evidence.coded
            if coded is not evidence.raw:
                graph = _with_derived(graph, INDEX, "instrument", floats(coded), graph.exogenous)
        if adjustment.effects is not None:
            # Each group's usual causes stand for its effects, as in Mundlak (1978).
            usual = graph.matrix(graph.named("instrument", "root", "flow")[-8:])
            extra.append(
                usual - Controls.of(graph.sample, None, adjustment.effects).residuals(usual)
            )
            extra[-1] = extra[-1][:, np.std(extra[-1], axis=0) > 1e-6 * np.std(usual, axis=0)]
        derived = side_by_side(extra, len(graph.y))
        return _fitted(_with_derived(graph, ADJUSTED, "covariate", derived, []), best_margins)

    return evidence.once(("full flows", structure.sites), fit)


def _location(evidence: Evidence) -> Array:
    """What the controls explain of the automatic sites, and of a treatment before them."""
    graph = evidence.graph
    if evidence.adjustment.empty:
        return np.empty((len(graph.y), 0))
    return evidence.instruments((*graph.named("root"), *_automatic(graph))).location


def with_brief_flows(structure: Structure) -> Graph:
    """Flows that are given only the instruments' index, the controls' and a few modifiers."""
    evidence, instruments = structure.evidence, structure.instruments

    def fit() -> Graph:
        graph = evidence.graph
        if not _automatic(graph):
            return graph
        if instruments is not None and graph.instrumented:
            graph = _with_derived(graph, INDEX, "instrument", instruments.drivers, graph.exogenous)
        modifiers = structure.overlap.modifiers[:, :2]
        derived = side_by_side([_location(evidence), modifiers], len(graph.y))
        derived = derived[:, derived.std(axis=0) > 1e-6]
        covariates = [name for name in graph.named("covariate") if name not in graph.parents]
        graph = _with_derived(graph, ADJUSTED, "covariate", derived, covariates)
        return _fitted(graph, adequate_margins)

    return evidence.once(("brief flows", structure.sites), fit)

"""φ under the curvature limit: the features of a unit that its curve may change with."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...bases import MOST_PAIRED
from ...bases.harmonic import Harmonics, find_harmonics
from ...core.arrays import Array, side_by_side, standardise
from ...core.sample import PILOT_ROWS
from ...guides import AutoGuide
from ...model.graph import Graph
from ...model.inputs import Inputs
from ...model.sites import Points
from ..moments.bends import normal_harmonics, smoothness
from ..question import Question

# With one treatment, a product of ψ and φ is kept if their degrees sum to at most this.
MOST_DEGREE = 6
# A noise's harmonics beyond its line: under a free guide, for one treatment, and for several.
FREE_CURVES, CURVES, CURVES_OF_SEVERAL = 5, 3, 2
# The controls' index of a treatment joins the node if it holds this share of its variance.
NOTABLE_LOCATION = 0.01
NO_TREATMENT, EVERY_TREATMENT = -1, -2


class Feature(NamedTuple):
    """What a column of φ is.

    ``degree`` counts towards that of a product. ``level`` and ``slope`` are how much those of the
    curve may change with it, beside a parabola's amplitude. ``owner`` is the treatment that it
    belongs to, and ``leak`` the mediator whose leak it is a part of.
    """

    degree: int
    level: float = np.inf
    slope: float = np.inf
    owner: int = NO_TREATMENT
    leak: str | None = None


class _Noise(NamedTuple):
    """One of the node's noises, with the curves in it and their amplitudes."""

    column: int
    curves: Harmonics | None
    bends: Array
    owner: int
    leak: str | None

    def features(self) -> Iterator[Feature]:
        yield Feature(1, owner=self.owner, leak=self.leak)
        for k, bend in enumerate(self.bends):
            slope = bend if self.owner != NO_TREATMENT else min(bend, 1)
            yield Feature(2 + k, bend, slope, self.owner, self.leak)


@dataclass(frozen=True, eq=False)
class Node:
    """The constant, each noise with its curves, the rows' ``fixed`` columns, and some products.

    ``with_fixed`` pairs a noise with a fixed column, and ``pairs`` with another noise.
    """

    noises: list[_Noise]
    fixed: Array
    with_fixed: list[tuple[int, int]]
    pairs: list[tuple[int, int]]
    features: list[Feature]

    def __call__(self, inputs: Inputs) -> Array:
        blocks, means = [np.ones(len(inputs.low))], {}
        for column, curves, *_ in self.noises:
            points, weights = inputs.quadrature[column]
            exact = len(weights) == 1
            means[column] = points[0] if exact else weights @ points
            blocks.append(means[column])
            if curves is not None:
                blocks.append(
                    curves(points[0]) if exact else np.tensordot(weights, curves(points), 1)
                )
        blocks.append(fixed := self.fixed[Points(inputs.rows).index])
        blocks += [means[noise] * fixed[:, position] for noise, position in self.with_fixed]
        blocks += [means[first] * means[second] for first, second in self.pairs]
        return side_by_side(blocks, len(inputs.low))


def _noises(question: Question, graph: Graph, guide: AutoGuide) -> Iterator[_Noise]:
    rows, sample = graph.sample.thinned(most=PILOT_ROWS)
    leaking = {leak.site for leak in question.loss.leaks}
    causes = [(name, j) for name in graph.causes for j in range(graph.sites[name].width)]
    most = (
        FREE_CURVES
        if guide.nodewise
        else CURVES_OF_SEVERAL
        if question.structure.width > 1
        else CURVES
    )
    most *= guide.curved
    for name in graph.confounded:
        site, leak = graph.sites[name], name if name in leaking else None
        for j, column in enumerate(graph.columns(name)):
            if site.margins and site.margins[j].deterministic:
                continue
            curves: Harmonics | None = normal_harmonics()
            bends = smoothness(normal_harmonics())[: min(most, 1) if leak else most]
            if site.role == "root":
                values = standardise(graph.matrix([name])[:, j], graph.sample.weights)
                curves = find_harmonics(values[rows], sample.weights, 2 + max(most, 1))
                bends = np.full(min(len(curves.roughness), most) if curves else 0, np.inf)
            elif guide.nodewise:
                bends = np.ones(len(bends))
            owner = causes.index((name, j)) if name in graph.causes else NO_TREATMENT
            yield _Noise(column, curves.first(len(bends)) if curves else None, bends, owner, leak)


def make_node(question: Question, graph: Graph, guide: AutoGuide) -> Node:
    """Covariates that move the treatment must not stand in for the instrument.

    So the curve may change with their index, as it may with the noise. Its slope may also change
    with any covariate along which the instrument's pull does.
    """
    structure = question.structure
    evidence = question.evidence
    weights = graph.sample.weights
    noises = list(_noises(question, graph, guide))
    features = [Feature(0), *(feature for noise in noises for feature in noise.features())]
    fixed = list(structure.overlap.modifiers.T)
    features += [Feature(MOST_DEGREE - 1, owner=EVERY_TREATMENT)] * len(fixed)
    sound = [noise for noise in noises if not noise.leak]
    with_fixed = []
    products = []
    adjusted = not evidence.adjustment.empty
    locations = evidence.instruments(tuple(graph.causes)).location.T if adjusted else ()
    for owner, location in enumerate(locations):
        if weights @ location**2 > NOTABLE_LOCATION:
            level_only = Feature(MOST_DEGREE, 1.0, 1.0, owner)
            own = [(noise.column, len(fixed)) for noise in sound if noise.owner == owner]
            with_fixed += own
            products += [level_only] * len(own)
            location = standardise(location, weights)
            fixed += [location, normal_harmonics().first(1)(location)[:, 0]]
            features += [Feature(MOST_DEGREE - 2 - (structure.width > 1), owner=owner), level_only]
    paired = [noise.column for noise in sound] if guide.curved and len(sound) <= MOST_PAIRED else []
    pairs = list(itertools.combinations(paired, 2))
    products += [Feature(MOST_DEGREE, 1.0, 1.0)] * len(pairs)
    return Node(noises, side_by_side(fixed, len(graph.y)), with_fixed, pairs, features + products)

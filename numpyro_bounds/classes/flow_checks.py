"""Checks of the first stage, for the classes that rest on its noise."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from ..core.arrays import Array, side_by_side, standardise
from ..core.sample import PILOT_ROWS
from ..first_stage.score_tests import dependence, probes
from ..model.graph import Graph
from .base import Check, Checks

# The main call warns of a noise that depends on its causes beyond doubt, and by this much.
INDEPENDENCE_LEVEL, NOTABLE_DEPENDENCE = 1e-4, 0.15


def _noises(graph: Graph) -> Iterator[tuple[Array, Array]]:
    """Each flow's noises, drawn in their intervals, and what it is given besides covariates."""
    rows, sample = graph.sample.unmerged(PILOT_ROWS)
    shares = np.random.default_rng(0).random(len(rows))
    for name, noises in graph.units(rows, shares).noises.items():
        parents = [n for n in graph.sites[name].parents if graph.sites[n].role != "covariate"]
        given = standardise(graph.matrix(parents, rows)[:, :8], sample.weights)
        yield noises.T, given


def independence_check(graph: Graph) -> Checks:
    rows, sample = graph.sample.unmerged(PILOT_ROWS)
    controls = side_by_side([np.ones(len(rows)), graph.covariates(rows)], len(rows))
    found = []
    for noises, given in _noises(graph):
        curves = probes(given, sample.weights, controls)
        found += [dependence(noise, curves, sample.weights) for noise in noises]
    if not found:
        return
    size = min(sample.effective, 10 * sample.freedom)
    p_value = min(min(each.p_value(size) for each in found) * len(found), 1.0)
    share = max(each.shares.sum() - 4 * each.freedom / size for each in found)
    yield "noise_independence", Check.of(
        p_value, p_value > INDEPENDENCE_LEVEL or share < NOTABLE_DEPENDENCE**2,
        f"The first stage's noise is independent of its causes, or nearly (p = {p_value:.2g}).",
        f"The flow does not fit: its noise still depends on what it is given (p = {p_value:.2g}). "
        "The ranks class may be off, and stays in the hull. Transforming the treatment may help; "
        "see `plot_first_stage()`.",
    )  # fmt: skip


def stretching(graph: Graph) -> list[bool]:
    """For each flow of the instruments, whether they change more of it than its location."""
    width = graph.matrix(graph.named("instrument"), slice(1)).size
    margins = [margin for name in graph.named("flow") for margin in graph.sites[name].margins]
    return [
        bool(m.shape_index) or any(j < width for terms in m.terms[1:] for j in terms.linear)
        for m in margins * bool(width)
    ]


def flow_checks(graph: Graph) -> Checks:
    sample, distance = graph.sample.unmerged(PILOT_ROWS)[1], 0.0
    for noise in (noise for noises, _ in _noises(graph) for noise in noises):
        order = np.argsort(noise)
        distance = max(
            distance, np.abs(np.cumsum(sample.weights[order]) - ndtr(noise[order])).max()
        )
    if not graph.named("flow"):
        return
    yield "flow_calibration", Check.of(
        distance, distance < max(0.02, 1.63 / np.sqrt(sample.effective)),
        f"The flow fits: its noise is within {distance:.3f} of normal, by Kolmogorov's distance.",
        f"The flow fits poorly: its noise is {distance:.3f} from normal. See `plot_first_stage()`.",
    )  # fmt: skip
    if found := stretching(graph):
        changing = sum(found)
        yield "ranks", Check.of(
            changing, not changing,
            "The flow shows no sign of a random slope, which would make units change rank.",
            "The treatment's spread changes with the instrument. If that is because units respond "
            "to it differently they change rank, which no test can tell, and only the classes that "
            "allow it are right. See `by_model()`.",
        )  # fmt: skip

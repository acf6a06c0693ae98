"""The plot of the first stage."""

import numpy as np
from scipy.special import ndtri

from ..classes.question import Question
from ..core.arrays import Array, as_matrix, few_levels, floats, quantile_rows, quantiles
from ..model.flows import with_brief_flows
from ..model.sites import Points
from .drawing import BOUNDS, DATA, axes_or_new, label_axes, new_panels, scatter
from .wording import counted

MOST_SCATTERED = 3000
NOISES = ndtri([0.05, 0.5, 0.95])
# A treatment of up to this many levels is drawn as shares, in up to this many bars.
MOST_LEVELS, MOST_BARS = 3, 10


def _horizontal(question: Question, site: str, column: int) -> tuple[Array, Array, str]:
    """What to draw a column against, the part of it that the controls explain, and a label."""
    graph, instruments = question.graph, question.structure.instruments
    parents = [
        n
        for n in graph.sites[site].parents or graph.exogenous
        if graph.sites[n].role != "covariate"
    ]
    values, adjustment = graph.matrix([site])[:, column], question.evidence.adjustment
    explained = (
        values
        - adjustment.controls.residuals((values - values[0])[:, None] / values.std())[:, 0]
        * values.std()
    )
    explained -= graph.sample.weights @ explained
    names = graph.columns_given(*parents)
    if len(graph.labels(*parents)) == 1 and (adjustment.empty or not instruments):
        return graph.matrix(parents)[:, 0], explained, names[0]
    if instruments is None or question.structure.sites != (site,):
        given = graph.matrix(parents)
        best = int(np.argmax(np.nan_to_num(np.abs(np.corrcoef(values, given.T)[0, 1:]))))
        return given[:, best], explained, graph.labels(*parents)[best]
    label = f"part explained by {counted(names, 'instruments')}"
    return instruments.fitted()[:, column] * values.std(), explained, label


def _shares(question: Question, site: str, levels: Array, codes: Array) -> Array:
    graph = question.graph
    ax = axes_or_new(None)
    weights = question.graph.sample.weights
    against, _, label = _horizontal(question, site, 0)
    raw = floats(question.evidence.raw[:, :2])
    if raw.shape[1] == 1 and few_levels(raw, MOST_BARS):
        against, label = raw[:, 0], graph.labels(*graph.named("instrument"))[0]
    if found := few_levels(against[:, None], MOST_BARS):
        bars = found[1]
    else:
        bars = np.searchsorted(
            np.unique(quantiles(against, np.arange(1, MOST_BARS) / MOST_BARS, weights)), against
        )
    mass = np.maximum(np.bincount(bars, weights), 1e-300)
    floor = np.zeros(bars.max() + 1)
    for code, level in enumerate(levels):
        shares = np.bincount(bars, weights * (codes == code)) / mass
        ax.bar(np.arange(len(mass)), shares, bottom=floor, label=f"{level:g}")
        floor = floor + shares
    ax.set_xticks(
        np.arange(len(mass)),
        [f"{v:.2f}".removesuffix(".00") for v in np.bincount(bars, weights * against) / mass],
    )
    label_axes(ax, label, f"share at each level of {graph.labels(site)[0]}")
    return np.array([[ax]])


def plot_first_stage(question: Question) -> Array:
    graph, sites = question.graph, question.graph.named("flow")
    if not sites:
        raise ValueError("This model has no first stage to draw.")
    values = graph.matrix(sites)
    if values.shape[1] == 1 and (found := few_levels(values, MOST_LEVELS)):
        return _shares(question, sites[0], values[found[0], 0], found[1])
    fitted, adjusted = with_brief_flows(question.structure), not question.evidence.adjustment.empty
    rows = np.random.default_rng(0).permutation(graph.working[0])[:MOST_SCATTERED]
    columns = [
        (site, j, n)
        for site, noises in fitted.units(rows).noises.items()
        for j, n in enumerate(noises.T)
    ]
    axes = new_panels(len(columns), 3, (4.0, 3.4))
    for (site, column, noise), (fit, independent, normal) in zip(columns, axes, strict=True):
        against, explained, label = _horizontal(question, site, column)
        name = graph.labels(site)[column]
        scatter(fit, against[rows], graph.matrix([site], rows)[:, column] - explained[rows])
        along = rows[
            quantile_rows(against[rows], np.linspace(0.005, 0.995, 400), np.ones(len(rows)))
        ]
        for level in NOISES:
            noises = {site: np.full((len(along), graph.sites[site].width), level)}
            curve = (
                as_matrix(fitted.settle(Points(along, {}, noises)).values[site])[:, column]
                - explained[along]
            )
            # Each point averages over its neighbours' other causes.
            means = [part.reshape(20, -1).mean(axis=1) for part in (against[along], curve)]
            fit.plot(*means, color=BOUNDS, label=None if level else "flow: 5%, 50%, 95%")
            independent.axhline(level, color=BOUNDS, lw=1)
        scatter(independent, against[rows], noise)
        normal.plot(
            ndtri((np.arange(len(noise)) + 0.5) / len(noise)), np.sort(noise), ".", color=DATA, ms=4
        )
        normal.axline((0, 0), slope=1, color=BOUNDS, lw=1)
        label_axes(fit, label, name + ", adjusted" * adjusted)
        label_axes(independent, label, f"noise of {name}")
        label_axes(normal, "normal quantile", f"noise of {name}")
    return axes

"""Checking a user's model against the data, and against what can be identified."""

import numpy as np

from ..core.arrays import standardise
from ..core.checks import listed, suggest
from ..core.sample import PILOT_ROWS
from ..first_stage.score_tests import curves_in, dependence, probes
from .evidence import Evidence
from .graph import Graph
from .target import Target

# A noise fails if a test at this level finds that an instrument moves its location by the first
# of these standard deviations, or its whole distribution by the second.
LEVEL, NOTABLE_SHIFT, NOTABLE_CHANGE = 1e-5, 0.03, 0.25
FEWEST_ROWS = 20


def check_noises(evidence: Evidence) -> None:
    """Every noise of a first stage that the user gave must be independent of every instrument."""
    graph = evidence.graph
    given = [name for name in graph.named("flow") if not graph.sites[name].automatic]
    if not given or len(given) < len(graph.named("flow")) or not graph.named("instrument"):
        return
    rows, sample = graph.sample.unmerged(PILOT_ROWS)
    noises = graph.units(rows, np.random.default_rng(0).random(len(rows))).noises
    controls = np.column_stack([np.ones(len(rows)), curves_in(graph.covariates(rows), sample, 4)])
    size = min(sample.effective, 10 * sample.freedom)
    for name, instrument in ((name, z) for name in given for z in graph.named("instrument")):
        values = standardise(graph.matrix([instrument], rows)[:, :8], sample.weights)
        for noise in noises[name].T:
            found = dependence(noise, probes(values, sample.weights, controls), sample.weights)
            shifts = found.p_value(size, slice(1)) < LEVEL and found.shares[0] > NOTABLE_SHIFT**2
            if not shifts and (
                found.p_value(size) > LEVEL or found.shares.sum() < NOTABLE_CHANGE**2
            ):
                continue
            through = [p for p in graph.sites[name].parents if p in graph.confounded]
            cause = "Its first stage does not fit the data: give it a flow from `fit_flow`."
            if through and instrument not in graph.sites[name].parents:
                cause = (
                    f"The arrow {through[0]!r} → {name!r} is confounded, so its slope in the first "
                    f"stage is not causal. Give {name!r} the instruments alone, and set both."
                )
            raise ValueError(
                f"The noise of {name!r} depends on the instrument {instrument!r}: its "
                f"{'location' if shifts else 'spread or shape'} changes with it. {cause}"
            )


def check_arrows(graph: Graph, target: Target, leaking: list[str]) -> None:
    """An effect may pass from one confounded site to another only if that arrow is identified."""
    flows = [name for name in graph.confounded if graph.sites[name].role == "flow"]
    for site in leaking:
        if site not in flows:
            raise ValueError(
                f"Leak names {site!r}, which is not a flow site listed in `confounded`. "
                + suggest(site, flows)
            )
    for name in set(target.following) & set(flows) - set(leaking):
        parents = graph.sites[name].parents
        for parent in set(parents) & set(graph.confounded) & {*target.sites, *target.following}:
            own = set(graph.sites[parent].parents) & set(graph.named("instrument"))
            if own and own <= set(parents):
                raise ValueError(
                    f"The arrow {parent!r} → {name!r} is not identified: both are confounded, and "
                    f"{listed(own)} acts on both. Set {name!r} as well, or state a `Leak` for it."
                )


def check_rows(graph: Graph) -> None:
    """Enough rows to fit a flow and a curve."""
    sample = graph.sample
    if sample.draws < FEWEST_ROWS:
        raise ValueError(
            f"Too few rows: there are {sample.draws:.0f} distinct ones, of {FEWEST_ROWS} needed."
        )
    if sample.effective < FEWEST_ROWS / 4:
        raise ValueError(
            f"The `weights` leave the worth of only {sample.effective:.1f} rows. Trim the largest."
        )

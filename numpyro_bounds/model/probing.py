"""Finding a model's arrows, by rerunning it on a few rows with one thing changed at a time."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints

from ..core.arrays import Array, floats
from ..core.checks import listed
from ..distributions.flow_distribution import AutoFlow, FlowDistribution
from ..distributions.response import Response
from .graph import Graph
from .sites import Latent, Points, Site, unwrapped

Distributions = dict[str, Any]

CENSORED = tuple(
    getattr(dist, name)
    for name in ("LeftCensoredDistribution", "RightCensoredDistribution")
    if hasattr(dist, name)
)
UNTAGGED = (
    "Pass every array that has one entry a row through `nb.instrument`, `nb.covariate` or an "
    "observed site, and use the value that the call returns."
)


def uncensored(fn: Any) -> Any:
    """The distribution of the outcome as it would be if it were always seen."""
    fn = unwrapped(fn)
    return unwrapped(fn.base_dist) if isinstance(fn, CENSORED) else fn


def differ(first: Any, second: Any) -> bool:
    """Whether two pytrees of one structure hold different numbers."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any(a is not b and not np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _distributions(graph: Graph, points: Points) -> Distributions:
    messages = graph.run(points, whole=True)
    return {
        name: uncensored(messages[name]["fn"]) for name in [*graph.named("root"), graph.outcome]
    }


def _changed(base: Distributions, other: Distributions) -> frozenset[str]:
    return frozenset(name for name in base if differ(base[name], other[name]))


def _nudged(latent: Latent, step: float) -> Any:
    """A value at which no product with the latent vanishes."""

    def nudged(value: Array) -> Array:
        real = getattr(latent.support, "base_constraint", latent.support) is constraints.real
        with jax.enable_x64(True):
            free = value if real else floats(biject_to(latent.support).inv(value))
            free = free + step * (3 + np.cos(np.arange(np.size(free)))).reshape(np.shape(free))
            return free if real else floats(biject_to(latent.support)(free))

    return jax.tree.map(nudged, latent.value)


def _rerunnable(graph: Graph, rows: Array) -> tuple[Graph, Distributions]:
    """The graph, with the model's arguments cut down to the rows as well if it needs that."""
    failure = None
    for model in (graph.model, replace(graph.model, size=graph.size)):
        try:
            base = _distributions(graph := replace(graph, model=model), Points(rows))
            shape = (
                graph.outcome_at(Points(rows)).batch_shape
                if model.size or not isinstance(base[graph.outcome], Response)
                else ()
            )
            for found in [shape, *(fn.batch_shape[:1] for fn in base.values())]:
                if np.broadcast_shapes(found, rows.shape) != rows.shape:
                    raise ValueError(f"a distribution has shape {found} on {len(rows)} rows")
        except (TypeError, ValueError, IndexError) as error:
            failure = failure or error
            continue
        same_sites = Points(rows[::-1], {name: s.value[rows] for name, s in graph.sites.items()})
        if model.size and (moved := _changed(base, _distributions(graph, same_sites))):
            raise ValueError(f"{listed(moved)} depends on an array that has no tag. {UNTAGGED}")
        return graph, base
    raise ValueError(
        f"The model cannot be rerun on other rows. {UNTAGGED} The rerun failed with: {failure}"
    )


def _check_rows_apart(graph: Graph, rows: Array, base: Distributions) -> None:
    """Keep the middle row, put one other in the place of all the rest, and see if it notices."""
    middle = len(rows) // 2
    other = _distributions(graph, Points(np.where(np.arange(len(rows)) == middle, rows, rows[0])))
    for name in base:
        for first, second in zip(*map(jax.tree.leaves, (base[name], other[name])), strict=True):
            if first is second:
                continue
            own = middle if np.shape(first)[:1] == rows.shape else ()
            if not np.allclose(floats(first)[own], floats(second)[own], equal_nan=True):
                raise ValueError(
                    f"One row's {name!r} depends on the other rows, as it does with `x - x.mean()` "
                    "inside the model. Rows must not depend on each other: compute such "
                    "statistics outside the model, and use them as constants."
                )


def _is_response(graph: Graph, base: Distributions, others: list[Distributions]) -> bool:
    """Whether the outcome is a ``Response`` of the units' latents, with one list of noises."""
    fn, own = base[graph.outcome], graph.own.values()
    if not isinstance(fn, Response) or any(
        set(k.noises or ()) != set(graph.confounded) for k in own
    ):
        return False
    theta = np.concatenate([np.ravel(latent.value) for latent in own])
    steady = not any(differ(fn.features, other[graph.outcome].features) for other in others)
    return (
        steady
        and np.shape(fn.theta)[-1:] == theta.shape
        and bool(np.all(np.asarray(fn.theta) == theta))
    )


def _flow_site(site: Site, fn: Any, parents: tuple[str, ...]) -> Site:
    if isinstance(fn, AutoFlow):
        return Site("flow", site.value, parents, automatic=True)
    if isinstance(fn, FlowDistribution):
        return Site("flow", site.value, parents, fn.transform.margins)
    return Site("flow", site.value, parents, discrete=bool(fn.support.is_discrete))


def find_arrows(traced: Graph) -> Graph:
    """Give each site its parents, and each latent the sites that it moves."""
    sizes = {len(traced.y), *(n for k in traced.latents.values() for n in np.shape(k.value))}
    sizes |= {site.width for site in traced.sites.values()}
    # No other axis may have this length, or a wrong shape could pass for the right one.
    count = next(count for count in range(7, 99, 2) if count not in sizes)
    rows = np.linspace(0, len(traced.y) - 1, count).astype(int)
    graph = traced.with_values({name: _nudged(k, 0.03) for name, k in traced.latents.items()})
    graph, base = _rerunnable(graph, rows)
    _check_rows_apart(graph, rows, base)

    children = {}
    for name, site in graph.sites.items():
        ends = np.array([site.value.min(axis=0), site.value.max(axis=0)])[np.arange(count) % 2]
        ends = ends[
            1 - np.arange(count) % 2 if np.array_equal(ends, site.value[rows]) else slice(None)
        ]
        children[name] = _changed(base, _distributions(graph, Points(rows, {name: ends})))
    moved = {
        name: _distributions(graph.with_values({name: _nudged(latent, 0.02)}), Points(rows))
        for name, latent in graph.latents.items()
    }
    latents = {n: replace(k, moves=_changed(base, moved[n])) for n, k in traced.latents.items()}
    for name, latent in latents.items():
        upstream = latent.moves - {graph.outcome}
        if upstream and latent.noises is not None:
            raise ValueError(
                f"Site {listed(upstream)} depends on {name!r}, which each unit has its own value "
                "of; only the outcome may. Leave it out of the first stage, whose noise stands for "
                "the confounder."
            )
        if upstream and graph.outcome in latent.moves:
            raise ValueError(
                f"{name!r} moves both {listed(upstream)} and the outcome. Give each stage its own "
                "latents; `confounded` takes the place of a hand-written control function."
            )
    if not any(latents[name].moves for name in graph.own):
        raise ValueError(f"The outcome {graph.outcome!r} does not depend on {listed(graph.own)}.")

    parents = {name: tuple(n for n in graph.sites if name in children[n]) for name in base}
    needed = {*parents[graph.outcome], *graph.confounded, *graph.named("covariate", "instrument")}
    for name in reversed(graph.sites):
        needed |= set(parents.get(name, ())) if name in needed else set()
    sites = {
        name: _flow_site(site, base[name], parents[name]) if parents.get(name) else site
        for name, site in graph.sites.items()
        if name in needed
    }
    found = replace(
        graph,
        sites=sites,
        others=graph.others | {n: s.value for n, s in graph.sites.items() if n not in needed},
        latents=latents,
        parents=frozenset(parents[graph.outcome]),
        response=_is_response(graph, base, list(moved.values())),
    )
    if not found.causes:
        raise ValueError(f"The outcome {graph.outcome!r} depends on no observed sample site.")
    return found

"""Results as ArviZ data, in a form that netCDF stores whole."""

import json
from importlib.metadata import version
from typing import Any

import numpy as np

from ..core.checks import whole_number
from ..core.runtime import generator
from ..infer.answer import Answer
from .estimates import Estimates, Source
from .extreme import named_columns
from .predictive import predictive

FORMAT_VERSION = 2
# The draws are independent, but ArviZ's summaries want at least two chains.
CHAINS = 2
RESERVED = ("chain", "draw", "row", "sample")


def storable_names(names: list[str]) -> dict[str, str]:
    """For each column, a distinct name that netCDF and ArviZ both accept."""
    found: dict[str, str] = {}
    for name in names:
        safe = "".join(c if c.isprintable() and c != "/" else "_" for c in name).strip() or "_"
        while safe in (*RESERVED, ".", *found.values()) or (safe != name and safe in names):
            safe += "_"
        found[name] = safe
    return found


def to_arviz(
    bounds: Estimates, answer: Answer, source: Source | None, num_draws: int | None, rng_key: Any
) -> Any:
    import arviz  # takes two seconds, so only on first use
    import xarray

    graph, count = answer.question.graph, len(bounds.at)
    if num_draws is None:
        num_draws = int(np.clip(2e6 / len(graph.positions), 4, 100))
    num_draws = whole_number("num_draws", num_draws, least=1)
    draws = predictive(answer, CHAINS * num_draws, generator(rng_key))
    values = {name: site.value for name, site in graph.sites.items()} | {graph.outcome: graph.y}
    observed = (
        source.columns
        if source
        else named_columns(graph, {n: v[graph.positions] for n, v in values.items()})
    )
    if source and len(source.used) < (size := len(observed[bounds.outcome])):
        # Rows outside the subgroup are kept, so that `rerun` can ask about another.
        draws, own = np.full((len(draws), size), np.nan), draws
        draws[:, source.used] = own
    names = storable_names(list(observed))
    attrs = {
        "format_version": FORMAT_VERSION,
        "inference_library": "numpyro_bounds",
        "inference_library_version": version("numpyro_bounds"),
        "estimand": bounds.estimand,
        "slack": bounds.slack,
        "ci_level": bounds.ci_level or np.nan,
        "num_dropped": bounds.num_dropped,
        "assumptions": json.dumps(bounds.assumptions),
        "notes": json.dumps(bounds.notes),
        "columns": json.dumps(names),
        "call": json.dumps(source and source.call),
    }
    fields = ["lower", "upper", "ci_lower", "ci_upper", "lower_status", "upper_status", "status"]
    results: dict[str, Any] = {name: ("point", getattr(bounds, name)) for name in fields}
    coords: dict[str, Any] = {"point": np.arange(count)}
    dims: tuple[str, ...] = ("point",)
    if bounds.at.ndim == 2:
        dims, coords["treatment"] = ("point", "treatment"), list(bounds.treatments)
    results["at"] = (dims, bounds.at)
    if bounds.baseline is not None:
        results["baseline"] = (dims, np.broadcast_to(bounds.baseline, bounds.at.shape))
    optimization: dict[str, Any] = {"reached": (("side", "point"), answer.reached)}
    if len(answer.losses):
        optimization["loss"] = (("step", "side", "point"), answer.losses)
    rows, outcome = {"row": np.arange(draws.shape[1])}, names[bounds.outcome]
    columns = xarray.Dataset({names[n]: ("row", np.array(v)) for n, v in observed.items()}, rows)
    groups: dict[str, Any] = {
        "bounds": xarray.Dataset(results, coords, attrs),
        "optimization": xarray.Dataset(
            optimization, {"side": ["lower", "upper"], "point": np.arange(count)}
        ),
        "observed_data": columns[[outcome]],
        "constant_data": columns.drop_vars(outcome),
        "posterior_predictive": xarray.Dataset(
            {outcome: (("chain", "draw", "row"), draws.reshape(CHAINS, num_draws, -1))},
            {"chain": np.arange(CHAINS), "draw": np.arange(num_draws), **rows},
        ),
    }
    if (posterior := answer.draws) is not None:
        groups["posterior"] = xarray.Dataset(
            {
                side: (("chain", "draw", "point"), posterior[:, :, k])
                for k, side in enumerate(("lower", "upper"))
            },
            {
                "chain": np.arange(len(posterior)),
                "draw": np.arange(posterior.shape[1]),
                "point": np.arange(count),
            },
        )
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(attrs=attrs, **groups)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **groups})

"""The two front ends' graphs, as NumPyro models."""

from contextlib import nullcontext

import numpyro
import numpyro.distributions as dist

from ..bases import Basis
from ..core.arrays import Array
from ..distributions.flow_distribution import AutoFlow
from ..distributions.response import Response
from ..model.handlers import absorb, cluster, covariate, instrument

Data = dict[str, Array]
"""The sites' values. Clusters and fixed effects are named "cluster 0", "absorb 0" and so on."""


def _adjust(data: Data) -> list[Array]:
    for name, codes in data.items():
        if name.startswith(("cluster", "absorb")):
            (cluster if name.startswith("cluster") else absorb)(name, codes)
    return [covariate("w", data["w"])] if "w" in data else []


def _respond(basis: Basis, cause: Array, data: Data) -> None:
    features = basis(cause)
    theta = numpyro.sample(
        "theta", dist.ImproperUniform(dist.constraints.real, (), features.shape[-1:])
    )
    with numpyro.handlers.scale(scale=data["weights"]) if "weights" in data else nullcontext():
        numpyro.sample("y", Response(features, theta), obs=data["y"])


def instrument_model(basis: Basis, data: Data) -> None:
    """Z → X → Y, with X and Y confounded."""
    x = numpyro.sample("x", AutoFlow(instrument("z", data["z"]), *_adjust(data)), obs=data["x"])
    _respond(basis, x, data)


def mediator_model(basis: Basis, data: Data) -> None:
    """X → M → Y, with X and M each confounded with Y."""
    x = numpyro.sample("x", AutoFlow(), obs=data["x"])
    _respond(basis, numpyro.sample("m", AutoFlow(x, *_adjust(data)), obs=data["m"]), data)

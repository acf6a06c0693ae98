"""Reading a NumPyro model's sites and data, and refusing by name what cannot be honoured."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints

from ..core.arrays import Array, floats
from ..core.checks import finite, listed, suggest, valid_weights
from ..core.sample import Sample, renumbered
from .bound_model import BoundModel
from .graph import Graph
from .handlers import ROLE, Message, rerun
from .probing import find_arrows
from .sites import Latent, Site, unwrapped

# With more rows than this, the first run hands the model only a few, to spare computing on all.
MOST_RUN_ROWS, FEW_ROWS = 5_000, 7


def _refuse(msg: Message) -> None:
    name, fn = msg["name"], unwrapped(msg.get("fn"))
    if isinstance(fn, dist.MaskedDistribution):
        raise ValueError(f"Site {name!r} is masked. Drop those rows from the data instead.")
    if isinstance(fn, dist.Unit):
        raise ValueError(
            f"The model has `numpyro.factor({name!r})`, which the bounds cannot honour. Put it in "
            "the outcome's distribution; for censoring, NumPyro has `RightCensoredDistribution`."
        )


def _feasible(name: str, fn: Any) -> Array:
    """A value of a latent site's shape within its support."""
    support = getattr(fn.support, "base_constraint", fn.support)
    if support is constraints.real:
        return np.broadcast_to(0.0, fn.shape())
    if fn.support.is_discrete:
        raise ValueError(f"Site {name!r} is a discrete latent. Sum it out, or make it continuous.")
    transform = biject_to(fn.support)
    return floats(transform(np.zeros(transform.inverse_shape(fn.shape()))))


def _observe(model: BoundModel, own: Mapping[str, Any], brief: bool) -> dict[str, Message]:
    """Each message, with its ``data`` if it is observed, or ``None`` if it is latent."""

    def decide(msg: Message) -> Array:
        _refuse(msg)
        name, msg["data"] = msg["name"], msg["value"]
        if name in own and msg.get("is_observed"):
            raise ValueError(f"{name!r} is observed, but the keys of `confounded` must be latent.")
        if msg["type"] == "param":
            return msg["value"]
        if msg["value"] is None or name in own:
            msg["data"] = None
            return _feasible(name, msg["fn"])
        value = np.asarray(msg["value"])
        whole = ROLE in msg and value.dtype.kind in "iub"
        msg["data"] = value = value if whole else finite(f"Site {name!r}", value)
        return value[:FEW_ROWS] if brief and value.shape[:1] > (MOST_RUN_ROWS,) else value

    return rerun(
        model, decide, lambda n: np.arange(FEW_ROWS) if brief and n > MOST_RUN_ROWS else None
    )


def _latent(msg: Message, rows: str | None, noises: tuple[str, ...] | None) -> Latent:
    """``rows`` is the name of the rows' plate."""
    if msg["type"] == "param":
        return Latent.of_param(msg, noises)
    frames, value = msg["cond_indep_stack"], msg["value"]
    in_rows = [frame for frame in frames if frame.name == rows]
    if in_rows and -in_rows[0].dim != len(msg["fn"].batch_shape):
        raise ValueError(
            f"Put the rows' plate outermost for {msg['name']!r}, or use `.to_event(1)`."
        )
    if in_rows:
        return Latent(value[0], msg["fn"].support, noises or (), True, msg["fn"])
    return Latent(value, msg["fn"].support, noises, False, msg["fn"])


def _codes(name: str, values: Array) -> Array:
    if values.ndim != 1:
        raise ValueError(f"Site {name!r} must have one label for each row; got {values.shape}.")
    small = values.dtype.kind in "iu" and 0 <= values.min() <= values.max() < 4 * len(values)
    return renumbered(values) if small else np.unique(values, return_inverse=True)[1]


def _sample(messages: dict[str, Message], outcome: str) -> Sample:
    size, scale = len(messages[outcome]["data"]), messages[outcome]["scale"]
    weights = None
    if np.ndim(scale):
        weights = valid_weights(f"The scale of {outcome!r}", scale, size)
    groupings = [_codes(n, m["data"]) for n, m in messages.items() if m.get(ROLE) == "cluster"]
    if len(groupings) > 2:
        raise ValueError(f"There are {len(groupings)} ways of clustering. Keep one or two.")
    return Sample.of(size, weights, tuple(sorted(groupings, key=np.max)))


def trace_graph(
    model: BoundModel,
    confounded: Mapping[str, Sequence[str]],
    outcome: str,
    names: Mapping[str, Sequence[str]],
) -> Graph:
    """Run the model and return its graph. Rows are weighted by the outcome site's scale."""
    own = {name: (v,) if isinstance(v, str) else tuple(v) for name, v in confounded.items()}
    try:
        messages = _observe(model, own, brief=True)
    except (TypeError, ValueError, IndexError):
        # The model uses an array that has not passed through a site, or it is at fault itself.
        messages = _observe(model, own, brief=False)
    for name in [outcome, *own]:
        if name not in messages:
            raise ValueError(f"The model has no site {name!r}. {suggest(name, messages)}")
    y = messages[outcome]["data"]
    if y is None:
        raise ValueError(f"The outcome {outcome!r} is latent: pass its observations.")
    if y.ndim != 1 or np.ptp(y) == 0:
        raise ValueError(f"The outcome {outcome!r} must be one number a row, and not constant.")
    rows = next((f.name for f in messages[outcome]["cond_indep_stack"] if f.dim == -1), None)
    sites, others, latents = {}, {outcome: y}, {}
    effects: dict[str, Array] = {}
    for name in list(messages)[: list(messages).index(outcome)]:
        msg, data = messages[name], messages[name]["data"]
        role = msg.get(ROLE, "root")
        if data is None or name in own:
            latents[name] = _latent(msg, rows, own.get(name))
        elif np.shape(data)[:1] != y.shape or msg["type"] == "param":
            if ROLE in msg:
                raise ValueError(f"Site {name!r} must have {len(y)} rows; got {data.shape}.")
        elif role in ("cluster", "absorb"):
            others[name] = data
            effects |= {name: _codes(name, data)} if role == "absorb" else {}
        elif role != "covariate" and (data == data[0]).all():
            raise ValueError(f"Site {name!r} is constant, so it can tell nothing.")
        else:
            sites[name] = Site(role, data)

    observed = [name for name, site in sites.items() if site.role == "root"]
    partners = {name for noises in own.values() for name in noises}
    for name in sorted(partners - set(observed)):
        raise ValueError(
            f"`confounded` lists {name!r}, which is not an observed sample site before the "
            f"outcome. {suggest(name, observed)}"
        )
    for name in own.keys() - latents.keys():
        raise ValueError(f"The outcome {outcome!r} does not depend on {listed([name])}.")
    every = np.arange(len(y))
    ordered = tuple(name for name in sites if name in partners)
    sample = _sample(messages, outcome)
    graph = Graph(model, sites, others, latents, ordered, outcome, y, sample, len(y), every, every)
    return find_arrows(replace(graph, effects=effects, names=names))

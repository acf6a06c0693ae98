"""Tags for a model's inputs, and the handler that reruns a model at other values."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.primitives import Messenger, apply_stack

from ..core.arrays import Array, is_traced

ROLE = "bounds_role"
Message = dict[str, Any]

# NumPyro has one stack of handlers for the whole process.
_ONE_AT_A_TIME = threading.RLock()


def _tag(role: str, name: str, value: Array) -> Array:
    message = {"type": "deterministic", "name": name, "value": value, "cond_indep_stack": []}
    return apply_stack({**message, ROLE: role})["value"]


def instrument(name: str, value: Array) -> Array:
    """Mark ``value``, one entry a row, as independent of the confounding given the covariates.

    Use the returned value in the rest of the model: the bounds redraw it.
    """
    return _tag("instrument", name, value)


def covariate(name: str, value: Array) -> Array:
    """Mark ``value``, one entry a row, as something to adjust for. Use the returned value."""
    return _tag("covariate", name, value)


def cluster(name: str, value: Array) -> Array:
    """Mark ``value`` as the number of each row's cluster. A model may have two such tags."""
    return _tag("cluster", name, value)


def absorb(name: str, value: Array) -> Array:
    """Mark ``value`` as the number of each row's level in a set of fixed effects.

    They adjust an ``AutoFlow`` first stage and a ``Response`` outcome.
    """
    return _tag("absorb", name, value)


class _Finished(Exception):
    """The sites that were wanted have all been reached."""


class _Rerun(Messenger):
    def __init__(
        self, decide: Callable[[Message], Array], plate: Callable[[int], Array], until: str | None
    ) -> None:
        super().__init__()
        self.decide, self.plate, self.until = decide, plate, until
        self.sites: dict[str, Message] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and (rows := self.plate(msg["args"][0])) is not None:
            msg["value"] = rows if is_traced(rows) else jax.device_put(np.array(rows))
        elif msg["type"] == "prng_key":
            msg["value"] = jax.random.key(len(self.sites))
        elif msg["type"] == "control_flow":
            raise ValueError("The model uses NumPyro's `scan` or `cond`. Write it for one row.")
        elif msg["type"] in ("sample", "param") or ROLE in msg:
            if msg["name"] in self.sites and msg["type"] != "param":
                raise ValueError(f"The model has two sites named {msg['name']!r}. Rename one.")
            self.sites[msg["name"]] = msg
            msg["value"] = self.decide(msg)
            if msg["name"] == self.until:
                raise _Finished


def rerun(
    model: Callable[[], Any],
    decide: Callable[[Message], Array],
    plate: Callable[[int], Array] = lambda size: None,
    until: str | None = None,
) -> dict[str, Message]:
    """Run a model in double precision, as far as the site ``until``, and return its messages.

    ``decide`` gives the value of every sample site, parameter and tag. ``plate`` gives the rows
    that a plate of some size is to hold, or ``None`` to leave it.
    """
    handler = _Rerun(decide, plate, until)
    with (
        _ONE_AT_A_TIME,
        jax.enable_x64(True),
        numpyro.validation_enabled(False),
        suppress(_Finished),
        handler,
    ):
        model()
    return handler.sites

"""Features that a small network learns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core.arrays import Array, location_scale, quantile_sample
from ..core.checks import finite, whole_number, within_limit
from ..core.devices import on_devices
from .base import Basis


def _hidden(layers: list[Any], values: Array, xp: Any) -> Array:
    for matrix, bias in layers:
        values = xp.tanh(values @ matrix + bias)
    return values


@jax.jit
def _train(layers: list[Any], head: Array, x: Array, y: Array) -> list[Any]:
    def loss(params: Any) -> Array:
        hidden = jnp.concatenate([jnp.ones((len(x), 1)), x, _hidden(params[0], x, jnp)], axis=1)
        return jnp.mean((hidden @ params[1] - y) ** 2)

    def step(_: Array, carry: Any) -> Any:
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    optimiser = optax.adamw(0.01, weight_decay=0.01)
    start = (layers, head)
    return jax.lax.fori_loop(0, 400, step, (start, optimiser.init(start)))[0][0]


class NeuralBasis(Basis):
    """The last hidden layer of a small network fitted to x → y, beside the linear functions.

    ``size`` counts all the functions, but the layer always has at least one unit.
    """

    def __init__(self, size: int) -> None:
        self.options = {"size": whole_number("size", size, least=2)}
        within_limit("basis functions", size, "Lower the size.")

    def adapt(self, scaled: Array, y: Any, weights: Array) -> None:
        if y is None:
            raise ValueError(f"{self!r} learns from the outcome. Use `.fit(x, y)`.")
        y, width = finite("`y`", y), scaled.shape[1]
        units = max(self.options["size"] - 1 - width, 1)
        rng = np.random.default_rng(0)
        layers = [
            (rng.normal(size=(ins, outs)) / np.sqrt(ins), rng.normal(size=outs) / 2)
            for ins, outs in [(width, 32), (32, units)]
        ]
        rows = quantile_sample(scaled[:, 0], weights, 2048)
        center, scale = location_scale(y, weights)
        head = np.zeros(1 + width + units)
        with on_devices():
            trained = _train(layers, head, scaled[rows], (y[rows] - center) / scale)
            self.fitted["layers"] = jax.tree.map(np.asarray, trained)

    def curves(self, scaled: Array, xp: Any) -> list[Array]:
        return [_hidden(self.fitted["layers"], scaled, xp)]

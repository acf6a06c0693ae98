"""The network of a neural guide."""

import itertools

import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array

Layers = list[tuple[Array, Array]]

# A sharp first layer, with its steps spread out, can follow a weak instrument's reach.
FIRST_GAIN = 4.0


def first_layers(
    rng: np.random.Generator, inputs: int, hidden: tuple[int, ...], outputs: int
) -> Layers:
    """Weights and biases of a network whose output starts at zero."""
    gains = [(FIRST_GAIN, FIRST_GAIN), *[(1.0, 0.5)] * (len(hidden) - 1)]
    shapes = itertools.pairwise((inputs, *hidden))
    layers = [
        (rng.normal(size=(ins, outs)) * gain / np.sqrt(ins), rng.normal(size=outs) * spread)
        for (ins, outs), (gain, spread) in zip(shapes, gains, strict=True)
    ]
    return [*layers, (np.zeros((hidden[-1], outputs)), np.zeros(outputs))]


def network(layers: Layers, inputs: Array) -> Array:
    for matrix, bias in layers[:-1]:
        inputs = jnp.tanh(inputs @ matrix + bias)
    matrix, bias = layers[-1]
    # Keeps one step of Adam from moving the output by as much as the layer is wide.
    return (inputs @ matrix + bias) * (2 / jnp.sqrt(len(matrix)))

"""The augmented Lagrangian: every objective and both directions in one compiled loop.

A lane is one objective in one direction. Each step moves the guide's parameters by the optimiser,
and the multipliers a little towards their classical update.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.optim import optax_to_numpyro
from tqdm import tqdm

from ..core.arrays import Array
from ..core.devices import fetch, on_devices, place

# Steps between returns to Python, where Ctrl-C and the progress bar are served.
CHUNK = 100
# The multipliers move slowly, so that the optimiser can follow them.
MULTIPLIER_RATE = 0.05
# Lanes are padded to a multiple of this, so that similar counts share one compilation.
LANE_MULTIPLE = 8


class Problem(NamedTuple):
    """A program in whitened coordinates u, as pytrees of functions.

    ``position(params)`` gives u. ``evaluate(u, lane)`` gives the objective, to be maximised, and
    the constraints, which hold at zero or below. ``stiffness`` is the penalty on each of those.
    """

    position: Any
    evaluate: Any
    stiffness: Array


class Lanes(NamedTuple):
    """The state of every lane. ``average`` is a running mean of u that forgets its early steps."""

    data: Any
    optim_state: Any
    multipliers: Array
    average: Array


def _optimiser(optim: Any) -> Any:
    return optax_to_numpyro(optim) if isinstance(optim, optax.GradientTransformation) else optim


@partial(jax.jit, static_argnums=0)
def start_lanes(optim: Any, problem: Problem, params: Any, data: Any) -> Lanes:
    def start(data: Any) -> Lanes:
        multipliers = jnp.zeros_like(problem.stiffness)
        return Lanes(data, _optimiser(optim).init(params), multipliers, problem.position(params))

    return jax.vmap(start)(data)


def lane_params(optim: Any, lanes: Lanes) -> Any:
    return _optimiser(optim).get_params(lanes.optim_state)


def _loss(params: Any, problem: Problem, lane: Lanes) -> tuple[Array, tuple[Array, Array]]:
    u = problem.position(params)
    objective, constraints = problem.evaluate(u, lane.data)
    pressure = jnp.maximum(lane.multipliers + problem.stiffness * constraints, 0)
    penalty = jnp.sum((pressure**2 - lane.multipliers**2) / (2 * problem.stiffness))
    return penalty - objective, (u, pressure)


@partial(jax.jit, static_argnums=0)
def lane_losses(optim: Any, problem: Problem, lanes: Lanes) -> Array:
    return jax.vmap(lambda lane: _loss(lane_params(optim, lane), problem, lane)[0])(lanes)


@partial(jax.jit, static_argnums=0)
def step_lanes(optim: Any, problem: Problem, lanes: Lanes) -> tuple[Lanes, Array]:
    def step(lane: Lanes) -> tuple[Lanes, Array]:
        gradient = jax.value_and_grad(_loss, has_aux=True)
        (loss, (u, pressure)), slopes = gradient(lane_params(optim, lane), problem, lane)
        multipliers = lane.multipliers + MULTIPLIER_RATE * (pressure - lane.multipliers)
        # A constant learning rate leaves the iterates jittering about the optimum, not their mean.
        average = lane.average + (u - lane.average) / (1 + lane.optim_state[0] / 15)
        moved = Lanes(
            lane.data,
            _optimiser(optim).update(slopes, lane.optim_state, loss),
            multipliers,
            average,
        )
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, lane), loss

    return jax.vmap(step)(lanes)


@partial(jax.jit, static_argnums=0)
def _advance(optim: Any, problem: Problem, lanes: Lanes, steps: Array) -> tuple[Lanes, Array]:
    """Up to ``CHUNK`` steps. The count is not static, so all runs share one compilation."""

    def body(index: Array, carry: tuple[Lanes, Array]) -> tuple[Lanes, Array]:
        lanes, loss = step_lanes(optim, problem, carry[0])
        return lanes, carry[1].at[:, index].set(loss.astype(carry[1].dtype))

    losses = jnp.zeros_like(lanes.average, shape=(len(lanes.average), CHUNK))
    return jax.lax.fori_loop(0, steps, body, (lanes, losses))


def padded_lanes(tree: Any, count: int, multiple: int) -> Any:
    """Repeat the last lane up to a multiple."""
    index = np.minimum(np.arange(-(-count // multiple) * multiple), count - 1)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def advance(
    optim: Any, problem: Problem, lanes: Lanes, steps: int, bar: tqdm
) -> tuple[Lanes, Array]:
    """Take ``steps`` steps, with the lanes spread over the devices. Losses are (steps, lanes)."""

    def lengths() -> Iterator[int]:
        # Short chunks come first, so that a slow problem still answers Ctrl-C promptly.
        done, length = 0, 10
        while done < steps:
            began, length = time.perf_counter(), min(length, steps - done)
            yield length
            done, taken = done + length, time.perf_counter() - began
            length = (
                CHUNK if mesh.is_multi_process else int(np.clip(length * 0.3 / taken, 1, CHUNK))
            )

    count, losses = len(lanes.average), []
    with on_devices() as mesh:
        problem = place(problem, mesh, split=False)
        lanes = place(
            padded_lanes(lanes, count, int(np.lcm(LANE_MULTIPLE, mesh.size))), mesh, split=True
        )
        for length in lengths():
            lanes, chunk = _advance(optim, problem, lanes, length)
            losses.append(fetch(chunk, mesh)[:count, :length].T)
            bar.update(length)
        return jax.tree.map(lambda leaf: leaf[:count], fetch(lanes, mesh)), np.concatenate(losses)

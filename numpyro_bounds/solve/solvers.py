"""The two solvers, behind one interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.arrays import Array
from ..core.runtime import generator, progress
from .ascent import LANE_MULTIPLE, Lanes, Problem, advance, padded_lanes, start_lanes
from .exact import solve_exactly
from .program import Program, Region, Solution
from .whitened import Whitened

# Left to itself, the Lagrangian doubles its steps from the first of these up to the second.
FIRST_STEPS, MOST_STEPS = 400, 12_800


class Task(NamedTuple):
    """Bound the objectives of ``program`` that are ``wanted``, within ``region``."""

    program: Program
    region: Region
    wanted: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Climb:
    """A program, and the optimiser's state for each of its bounds. It is a pytree."""

    problem: Problem
    lanes: Lanes
    whitened: Whitened = field(metadata={"static": True})


class Run(NamedTuple):
    """A solution, with the losses on the way, shaped (steps, 2, m), and where the steps ended."""

    solution: Solution
    losses: Array
    climb: Climb | None = None

    @classmethod
    def without_steps(cls, solution: Solution) -> "Run":
        return cls(solution, np.empty((0, *solution.values.shape)))


class Solver(ABC):
    solved: str
    """The status of a bound that this solver has found."""
    takes_steps: bool

    @abstractmethod
    def __call__(self, task: Task, start: Climb | None = None) -> Run:
        """Solve the task, going on from ``start`` if the solver takes steps."""


@dataclass(frozen=True)
class Exact(Solver):
    """A closed form where there is one, and a cone program otherwise."""

    progress_bar: bool | None = False
    solved, takes_steps = "optimal", False

    def __call__(self, task: Task, start: Climb | None = None) -> Run:
        return Run.without_steps(solve_exactly(*task, partial(progress, self.progress_bar)))


@dataclass(frozen=True)
class Ascent(Solver):
    """The augmented Lagrangian. With ``num_steps=None`` it goes on until all have converged."""

    optim: Any
    num_steps: int | None
    hidden: tuple[int, ...] | None
    seed: int
    progress_bar: bool | None = False
    solved, takes_steps = "converged", True

    def __post_init__(self) -> None:
        if not hasattr(self.optim, "init") or not hasattr(self.optim, "update"):
            raise ValueError(
                f"The Lagrangian needs an optimiser, as optax.adam(0.02); got {self.optim!r}."
            )

    def start(self, task: Task) -> Climb:
        """Every bound at the best fit."""
        whitened = Whitened(task.program, task.region, solve_exactly(*task), self.hidden)
        problem, params, aims = whitened.build(generator(self.seed))
        with jax.enable_x64(True):
            padded = padded_lanes(aims, len(aims), LANE_MULTIPLE)
            lanes = start_lanes(self.optim, problem, params, padded)
        lanes = jax.tree.map(lambda leaf: np.asarray(leaf)[: len(aims)], lanes)
        return Climb(problem, lanes, whitened)

    def __call__(self, task: Task, start: Climb | None = None) -> Run:
        climb, steps = start or self.start(task), self.num_steps or FIRST_STEPS
        losses = np.empty((0, 2 * len(task.wanted)))
        with progress(self.progress_bar, total=steps, desc="bounds") as bar:
            while True:
                lanes, new = advance(self.optim, climb.problem, climb.lanes, steps, bar)
                climb = Climb(climb.problem, lanes, climb.whitened)
                solution = climb.whitened.finish(lanes)
                losses = np.vstack([losses, new])
                done = "not_converged" not in solution.status
                if self.num_steps or done or len(losses) >= MOST_STEPS:
                    return Run(solution, losses.reshape(len(losses), 2, -1), climb)
                steps, bar.total = len(losses), 2 * len(losses)

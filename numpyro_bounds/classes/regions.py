"""From a program to its feasible region: adding the assumptions, and testing them."""

from dataclasses import replace

import numpy as np

from ..assumptions import Handles
from ..core.arrays import Array, floats
from ..core.checks import listed
from ..solve.exact import least_misfit
from ..solve.program import Program
from .base import NoBounds
from .question import Question


def with_assumptions(question: Question, program: Program, handles: Handles) -> Program:
    for assumption in question.assumptions:
        program = assumption.extend(program, handles)
    return program


def direct_misfit(question: Question, scale: float) -> float:
    """The largest misfit that the instruments' direct effects could cause."""
    size, instruments = question.loss.direct_effect, question.structure.instruments
    if not size or instruments is None:
        return 0.0
    spreads = np.sqrt(question.graph.sample.weights @ floats(instruments.direct) ** 2)
    return float(size / scale * spreads.sum())


def rejection(program: Program, distance: float, tolerated: float) -> NoBounds:
    """Name the assumptions that need more misfit than is ``tolerated``."""
    sources = list(dict.fromkeys(k.source for k in program.limits if k.source is not None))
    alone = [source for source in sources if least_misfit(program.only(source))[0] > tolerated]
    culprits = listed(alone or sources) + (" together" if not alone and len(sources) > 1 else "")
    if np.isinf(distance):
        return NoBounds("rejected", f"No curve obeys {culprits}. Drop or weaken one.", distance)
    return NoBounds(
        "rejected",
        f"The data contradict {culprits}. The least misfit is {distance:.3g}, and slack and "
        f"sampling error allow {tolerated:.3g}. Drop or weaken the assumption.",
        distance,
    )


def closest_fit(question: Question, program: Program, tolerated: float) -> tuple[float, Array]:
    """The least misfit that obeys the assumptions, and where it is. Raises if that is too large."""
    distance, anchor = least_misfit(program)
    if anchor is not None and distance > tolerated:
        # The misfit that a range needs, when every outcome is in it, is the basis's own.
        obeyed = [k for k in program.limits if question.obeys(k.source)]
        if len(obeyed) == len(program.limits):
            return distance, anchor
        tolerated += least_misfit(replace(program, limits=obeyed))[0] if obeyed else 0.0
    if anchor is None or distance > tolerated:
        raise rejection(program, distance, tolerated)
    return distance, anchor

"""Polynomials."""

import itertools
import math
from typing import Any

import numpy as np

from ..core.arrays import Array, level_count
from ..core.checks import whole_number, within_limit
from .base import Basis

# Up to this many treatments, a flexible basis can afford the product of each pair.
MOST_PAIRED = 6


def pairs_of(width: int) -> Array:
    """The pairs of columns whose products a flexible basis has."""
    pairs = list(itertools.combinations(range(width), 2)) if width <= MOST_PAIRED else []
    return np.array(pairs, int).reshape(-1, 2)


def monomials(scaled: Array, indices: Array) -> Array:
    result = scaled[..., indices[:, 0]]
    for column in range(1, indices.shape[1]):
        result = result * scaled[..., indices[:, column]]
    return result


class PolynomialBasis(Basis):
    """All monomials up to a total degree, less those that the levels of x cannot tell apart."""

    def __init__(self, degree: int, *, interactions: bool = True) -> None:
        additive = {} if interactions else {"interactions": False}
        self.options = {"degree": whole_number("degree", degree, least=1), **additive}

    def adapt(self, scaled: Array, y: Any, weights: Array) -> None:
        width = scaled.shape[1]
        degree = self.options["degree"]
        additive = "interactions" in self.options
        count = width * degree + 1 if additive else math.comb(width + degree, degree)
        within_limit("basis functions", count, "Lower the degree, or use SplineBasis.")
        levels = [level_count(column, degree + 1) for column in scaled.T]
        found = []
        for order in range(2, degree + 1):
            powers = [(column,) * order for column in range(width)]
            mixed = itertools.combinations_with_replacement(range(width), order)
            terms = powers if additive else list(mixed)
            kept = [term for term in terms if all(term.count(j) < levels[j] for j in term)]
            found += [np.array(kept)] if kept else []
        self.fitted["monomials"] = found

    def curves(self, scaled: Array, xp: Any) -> list[Array]:
        return [monomials(scaled, indices) for indices in self.fitted["monomials"]]

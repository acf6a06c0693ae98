"""The guide's features φ for a named basis, and their products with ψ."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...bases import MOST_PAIRED, Basis
from ...core.arrays import Array, gram, orthonormalise
from ...distributions.margin import Margin
from ...distributions.terms import Terms
from ...model.inputs import Inputs
from ..moments.features import ALL, CONSTANT, TreatmentFeatures


@dataclass(frozen=True)
class NodeFeatures:
    """φ(node), averaged over the noise's interval where the treatment is tied.

    ``curves`` maps each noise in use to its basis, or to ``None`` if it enters linearly.
    ``margins`` holds the flows whose usual value at the node is a feature too. Without it,
    a flow's bends in the noise and the covariates would pass for the instrument's doing.
    ``modifiers`` are the covariates that may change the response's shape as well as its level.
    """

    curves: dict[int, Basis | None]
    margins: dict[int, Margin]
    covariates: Terms
    modifiers: tuple[int, ...]
    linear_tier: int = ALL
    curve_tier: int = ALL
    covariate_tier: int = CONSTANT
    transform: Array = None
    tiers: Array = None

    def fitted(self, inputs: Inputs, weights: Array) -> tuple["NodeFeatures", Array]:
        """An orthonormal copy, and its values at ``inputs``."""
        raw, tiers = self._raw(inputs)
        order = np.argsort(-tiers, kind="stable")
        turn, kept = orthonormalise(gram(raw, weights)[np.ix_(order, order)])
        transform = np.empty_like(turn)
        transform[order] = turn
        return replace(self, transform=transform, tiers=tiers[order][kept]), raw @ transform

    def __call__(self, inputs: Inputs) -> Array:
        return self._raw(inputs)[0] @ self.transform

    def _raw(self, inputs: Inputs) -> tuple[Array, Array]:
        blocks, means = [(np.ones(len(inputs.low)), ALL)], []
        for column, curve in self.curves.items():
            points, weights = inputs.quadrature[column]
            means.append(weights @ points)
            blocks.append((means[-1], self.linear_tier))
            if margin := self.margins.get(column):
                usual = inputs.usual_value(column, margin)
                alone = margin.ties is None and not inputs.covariates.size
                blocks.append((usual, self.linear_tier if alone else CONSTANT))
                blocks += [] if curve is None else [(usual**2, CONSTANT)]
            if curve is not None:
                blocks.append((np.tensordot(weights, curve(points)[..., 2:], 1), self.curve_tier))
        if any(self.curves.values()) and len(means) <= MOST_PAIRED:
            blocks += [(a * b, self.curve_tier) for a, b in itertools.combinations(means, 2)]
        blocks.append((self.covariates(inputs.covariates)[:, 1:], CONSTANT))
        if self.covariate_tier > CONSTANT:
            modifiers = inputs.covariates[:, self.modifiers]
            blocks.append((modifiers, self.covariate_tier))
            blocks += [(modifiers * mean[:, None], CONSTANT) for mean in means]
        tiers = [np.full(block.shape[1:] or 1, tier) for block, tier in blocks]
        return np.column_stack([block for block, _ in blocks]), np.concatenate(tiers)


@dataclass(frozen=True)
class Design:
    """E[Y | x, node] = ψ(x)ᵀμ(node) as a regression, with a coefficient for each of ``pairs``."""

    treatment: TreatmentFeatures
    node: NodeFeatures

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        first, second = np.nonzero(self.treatment.tiers[:, None] <= self.node.tiers)
        return first, second

    @property
    def size(self) -> int:
        return len(self.pairs[0])

    def table(self, coefficients: Array) -> Array:
        """Coefficients, shaped (..., size), laid out as (..., φ, ψ), so that μ = φ @ table."""
        shape = (*coefficients.shape[:-1], len(self.node.tiers), len(self.treatment.tiers))
        table = np.zeros(shape)
        table[..., self.pairs[1], self.pairs[0]] = coefficients
        return table

"""A named basis, ready to fit: orthonormal, with the constant and the lines first."""

from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, gram, orthonormalise, regress, standardise

CONSTANT, LINEAR, ALL = 0, 1, 2
"""Tiers of ψ. A feature of the node multiplies ψ's functions up to its own tier."""


@dataclass(frozen=True)
class TreatmentFeatures:
    """Orthonormal combinations of a model's features: the constant, linear ones, then the rest."""

    transform: Array
    tiers: Array
    has_constant: bool

    @classmethod
    def of(cls, features: Array, causes: Array, weights: Array) -> "TreatmentFeatures":
        # Centring first keeps the precision of features that lie far from zero.
        constant = np.flatnonzero((np.ptp(features, axis=0) == 0) & (features[0] != 0))[:1]
        transform = np.eye(features.shape[1])
        for column in constant:
            transform[column] -= weights @ features / features[0, column]
            transform[column, column] = 1 / features[0, column]
        features = features @ transform
        features = features / (size := np.sqrt(weights @ features**2 + 1e-300))
        simple = np.column_stack([np.ones(len(causes)), standardise(causes, weights)])
        nearest = regress(features, simple, weights)
        mixes = np.hstack([nearest, np.eye(features.shape[1])])
        tiers = np.repeat([CONSTANT, LINEAR, ALL], [1, causes.shape[1], features.shape[1]])
        turn, kept = orthonormalise(mixes.T @ gram(features, weights) @ mixes)
        has_constant = weights @ (features @ nearest[:, 0] - 1) ** 2 < 1e-12
        return cls(transform / size @ mixes @ turn, tiers[kept], bool(has_constant))

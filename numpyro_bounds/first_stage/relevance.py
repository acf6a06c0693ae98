"""Which directions of the treatment the instruments move, by tests at 1% in all."""

from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import Array, gram, inverse_root, residuals, standardise
from ..core.sample import Sample
from .score_tests import curves_in, normal_scores, p_value, whitened

LEVEL = 0.01


@dataclass(frozen=True)
class Relevance:
    """Combinations of the standardised treatments, as orthonormal columns.

    The instruments change nothing about those in ``unmoved``, and not the mean of those in
    ``mean_unmoved``.
    """

    unmoved: Array
    mean_unmoved: Array

    @classmethod
    def all_or_nothing(cls, width: int, moved: bool) -> "Relevance":
        unmoved = np.eye(width)[:, : 0 if moved else width]
        return cls(unmoved, unmoved)


def _complement(moved: Array, values: Array, sample: Sample) -> Array:
    """The combinations that are uncorrelated with the ``moved`` ones."""
    paths = gram(values, sample.weights) @ moved
    rest = np.linalg.svd(paths.T)[2][paths.shape[1] :].T if moved.size else np.eye(len(moved))
    # A treatment that takes no real part in an unmoved direction is left out of it altogether.
    alone = np.linalg.norm(rest, axis=1) < min(4 / np.sqrt(sample.effective), 0.3)
    return np.linalg.qr(rest * ~alone[:, None])[0] if alone.any() and rest.size else rest


def relevance(treatments: Array, instruments: Array, controls: Array, sample: Sample) -> Relevance:
    """Peel off the best-moved direction for as long as its mean, or else its spread, is moved.

    Half the level goes to a linear effect on the mean, and a quarter each to a curved one and to
    the spread.
    """
    weights, width = sample.weights, treatments.shape[1]
    # Ranks make the test safe under heavy tails, but would bend a relation between treatments.
    values = normal_scores(treatments[:, 0], weights)[:, None] if width == 1 else treatments
    values = residuals(standardise(values, weights), controls, weights)
    directions = inverse_root(gram(values, weights), 1e-9)
    directions = directions[:, np.linalg.norm(directions, axis=0) < 1e5]
    instruments, moved = standardise(instruments, weights), np.empty((width, 0))
    if instruments.shape[1] == 1:
        instruments = normal_scores(instruments[:, 0], weights)[:, None]
    linear = whitened(instruments, controls, weights)
    if sample.units < 3 * linear.shape[1]:
        # So few clusters could reject nothing, as when each is one value of the instrument.
        sample = replace(sample, groupings=())
    curved = (
        whitened(curves_in(instruments, sample, 6), controls, weights) if linear.size else linear
    )
    for features, level in [(linear, LEVEL / 2), (curved, LEVEL / 4)]:
        used = features @ ((features.T * weights) @ (values @ moved))
        features = whitened(features, used, weights) if moved.size else features
        while directions.size and p_value(values @ directions, features, sample) < level:
            left, _, right = np.linalg.svd((values @ directions).T * weights @ features)
            directions, features = directions @ left, (features @ right.T)[:, 1:]
            moved, directions = np.hstack([moved, directions[:, :1]]), directions[:, 1:]
    mean_unmoved = _complement(moved, values, sample)
    for direction in directions.T:
        spread = np.abs(values @ direction)
        spread = residuals(normal_scores(spread, weights)[:, None], controls, weights)
        if p_value(spread, curved, sample) < LEVEL / 4 / directions.shape[1]:
            moved = np.column_stack([moved, direction])
    return Relevance(_complement(moved, values, sample), mean_unmoved)

"""Maximum likelihood for any rows' log densities, given their slopes."""

from collections.abc import Callable

import numpy as np

from ..core.arrays import Array, gram, inverse_root

Density = Callable[[Array], tuple[Array, Array]]
"""From parameters to each row's log density and score."""

# Each round rescales the parameters by their scores, which mends a start in the wrong units.
ROUNDS = 4


def maximum_likelihood(density: Density, start: Array, weights: Array, what: str) -> Array:
    from scipy.optimize import minimize  # 0.1 s that `import numpyro_bounds` is spared

    def loss(step: Array, origin: Array, root: Array) -> tuple[float, Array]:
        values, scores = density(origin + root @ step)
        value, gradient = -weights @ values, -(weights @ scores) @ root
        return (value, gradient) if np.isfinite(value + gradient.sum()) else (1e30, 0 * step)

    best = start
    for _ in range(ROUNDS):
        values, scores = density(best)
        if not (np.isfinite(values).all() and np.isfinite(scores).all()):
            raise ValueError(
                f"{what} has no finite density at some rows, with its latents at their priors' "
                "means. Check its support, or centre the priors nearer the data."
            )
        root = inverse_root(gram(scores, weights), 1e-9)
        if np.linalg.norm((weights @ scores) @ root) < 1e-3 / np.sqrt(len(weights)):
            break
        found = minimize(loss, np.zeros(root.shape[1]), (best, root), "BFGS", True, tol=1e-6)
        best = best + root @ found.x
    return best


def information(density: Density, best: Array, weights: Array) -> Array:
    """Minus the Hessian of the mean log density, by differences of the scores."""
    scores = density(best)[1]
    steps = 1e-5 / np.sqrt(weights @ scores**2 + 1e-12)
    moved = np.array([weights @ density(best + step)[1] for step in np.diag(steps)])
    hessian = (moved - weights @ scores) / steps[:, None]
    return -(hessian + hessian.T) / 2

"""Every ridge estimate of a fit at once, from one eigendecomposition."""

from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, inverse_root

# The marginal likelihood chooses a prior variance among these multiples of the amplitudes' squares.
PRIORS = np.logspace(-3, 4, 71)


@dataclass(frozen=True, eq=False)
class Ridges:
    """Directions, the columns of ``turn``, in which the Gram matrix and the penalty are diagonal.

    Along the first ``free`` directions the penalty is zero, and the Gram matrix one. Along the
    others it is one, and the Gram matrix is ``seen``.
    """

    turn: Array
    free: int
    seen: Array
    moment: Array

    @classmethod
    def of(cls, gram: Array, moment: Array, is_free: Array, limited: Array) -> "Ridges":
        """The penalty is the squared length of the combination of the ``limited`` columns."""
        free = np.eye(len(gram))[:, is_free] @ inverse_root(gram[np.ix_(is_free, is_free)], 1e-9)
        limited = limited - free @ (free.T @ gram @ limited)
        seen, vectors = np.linalg.eigh(limited.T @ gram @ limited)
        turn = np.hstack([free, limited @ vectors])
        return cls(turn, free.shape[1], np.maximum(seen, 0), moment @ turn)

    def gains(self, ridge: Array) -> Array:
        """1 / (Gram + ridge · penalty) along each direction, on a new last axis."""
        limited = 1 / (self.seen + np.asarray(ridge)[..., None])
        return np.concatenate([np.ones((*np.shape(ridge), self.free)), limited], axis=-1)

    def likeliest(self, noise: float) -> float:
        """The ridge of greatest marginal likelihood, if each unit moment has variance ``noise``."""
        visible = self.seen > 1e-9 * noise
        seen, moment = self.seen[visible], self.moment[self.free :][visible]
        spread = 1 + PRIORS[:, None] * seen / noise
        deviance = (np.log(spread) + moment**2 / seen / noise / spread).sum(axis=1)
        return float(noise / PRIORS[np.argmin(deviance)])

    def coefficients(self, ridge: float) -> Array:
        return self.turn @ (self.moment * self.gains(ridge))

    def size(self, ridge: float) -> float:
        """The root of the penalty at that ridge's estimate."""
        return float(np.linalg.norm((self.moment * self.gains(ridge))[self.free :]))

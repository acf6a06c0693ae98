"""The base of all bases, and a user's function as one."""

import copy
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
import numpy as np

from ..core.arrays import Array, as_matrix, floats, gram, location_scale, namespace, orthonormalise
from ..core.checks import finite, within_limit


class Basis:
    """Functions of the treatment. ``fit`` returns a fitted copy, which is callable.

    Every basis starts with the constant and the standardised columns of x. A subclass overrides
    :meth:`curves`, and :meth:`adapt` if it learns from the data. ``options`` holds the
    constructor's arguments.
    """

    options: Mapping[str, Any] = MappingProxyType({})
    arrays: dict[str, Any] | None = None
    vector: bool = False

    def __init_subclass__(cls) -> None:
        def flatten(basis: Basis) -> tuple[Any, Any]:
            return (basis.arrays,), (tuple(basis.options.items()), basis.vector)

        def unflatten(static: Any, children: Any) -> Basis:
            basis = object.__new__(cls)
            basis.options = dict(static[0])
            basis.vector = static[1]
            basis.arrays = children[0]
            return basis

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __repr__(self) -> str:
        shown = [f"{k}={v!r}" if i else repr(v) for i, (k, v) in enumerate(self.options.items())]
        return f"{type(self).__name__}({', '.join(shown)})"

    def fit(self, x: Any, y: Any = None, *, weights: Any = None) -> Self:
        """Adapt to treatments ``x``, shaped (n,) or (n, p). Only ``NeuralBasis`` reads ``y``."""
        x = finite("`x`", x)
        if x.ndim not in (1, 2) or not x.size:
            raise ValueError(f"`x` must have shape (n,) or (n, p); got {x.shape}.")
        weights = np.ones(len(x)) if weights is None else floats(weights)
        center, scale = location_scale(as_matrix(x), weights)
        fitted = copy.copy(self)
        fitted.vector, fitted.arrays = x.ndim == 2, {"center": center, "scale": scale}
        fitted.adapt((as_matrix(x) - center) / scale, y, weights / weights.sum())
        return fitted

    @property
    def fitted(self) -> dict[str, Any]:
        if self.arrays is None:
            raise ValueError(f"{self!r} is not fitted. Use `basis = {self!r}.fit(x)`.")
        return self.arrays

    @property
    def size(self) -> int:
        """The number of functions, K, counting the constant."""
        center = self.fitted["center"]
        return int(self(center if self.vector else center[0]).shape[-1])

    def __call__(self, x: Any) -> Array:
        """ψ(x), with the functions along a new last axis."""
        xp = namespace(self, x)
        x, width = floats(x, xp), len(self.fitted["center"])
        if not self.vector or (width == 1 and x.shape[-1:] != (1,)):
            x = x[..., None]
        if x.shape[-1:] != (width,):
            raise ValueError(f"{self!r} was fitted to {width} columns; got shape {x.shape}.")
        scaled = (x - self.fitted["center"]) / self.fitted["scale"]
        return xp.concatenate([xp.ones_like(scaled[..., :1]), scaled, *self.curves(scaled, xp)], -1)

    def adapt(self, scaled: Array, y: Any, weights: Array) -> None:
        """Learn from standardised x, shaped (n, p), and store any arrays in ``self.fitted``."""

    def curves(self, scaled: Array, xp: Any) -> list[Array]:
        """Blocks of the functions beyond the constant and the linear ones, at standardised x.

        ``xp`` is NumPy, or ``jax.numpy`` if x is being traced.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `curves(self, scaled, xp)`.")


class FunctionBasis(Basis):
    """A user's function of x, in the user's units, with a constant added if it lacks one."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self.options = {"function": function}

    def __repr__(self) -> str:
        return f"the function {getattr(self.options['function'], '__name__', 'given')}"

    def fit(self, x: Any, y: Any = None, *, weights: Any = None) -> Self:
        # The function gets x itself: rescaling it and back would break a test such as x == 0.3.
        basis, x = super().fit(x, y, weights=weights), floats(x)
        weights = np.full(len(x), 1 / len(x)) if weights is None else weights / np.sum(weights)
        raw = finite("The result of `basis`", self._raw(x))
        within_limit("basis functions", raw.shape[1], "Return fewer columns from `basis`.")
        center, scale = location_scale(raw, weights)
        columns = np.column_stack([np.ones(len(raw)), (raw - center) / scale])
        kept = orthonormalise(gram(columns, weights))[1][1:] - 1
        basis.fitted.update(kept=kept, shift=center[kept], spread=scale[kept])
        return basis

    def _raw(self, x: Array) -> Array:
        with jax.enable_x64(True):
            raw = floats(self.options["function"](x.copy()))
        if raw.shape[:1] != x.shape[:1] or raw.ndim > 3:
            raise ValueError(
                f"`basis` must return a row of features for each of the {len(x)} rows of x; "
                f"got shape {raw.shape}."
            )
        return as_matrix(raw)

    def __call__(self, x: Any) -> Array:
        x = floats(x)
        rows = x.shape[:-1] if self.vector else x.shape
        raw = self._raw(x.reshape(-1, *x.shape[len(rows) :]))[:, self.fitted["kept"]]
        scaled = (raw - self.fitted["shift"]) / self.fitted["spread"]
        return np.column_stack([np.ones(len(raw)), scaled]).reshape(*rows, -1)

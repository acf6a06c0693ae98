"""Linear objectives over limits, handed to HiGHS if all are linear and to Clarabel otherwise."""

from typing import Any, Literal, NamedTuple

import clarabel
import numpy as np
import scipy.sparse

from ..core.arrays import Array
from .program import Limit

# Where an objective of unit length grows without limit, the solver often stalls beyond this.
BOUNDLESS = 1e5


class Answer(NamedTuple):
    """The maximiser, and the slope of the maximum in each limit's bound; or why there is none."""

    point: Array | None
    duals: list[Array]
    status: Literal["optimal", "infeasible", "unbounded", "failed"] = "optimal"


def _stack(blocks: list[Any], size: int) -> Any:
    if all(isinstance(block, np.ndarray) for block in blocks):
        # SciPy's own conversion takes as long as solving one of these small programs.
        columns = np.vstack([np.empty((0, size)), *blocks]).T
        kept = columns != 0
        layout = columns[kept], np.nonzero(kept)[1], np.append(0, kept.sum(axis=1).cumsum())
        return scipy.sparse.csc_matrix(layout, shape=columns.T.shape)
    return scipy.sparse.csc_matrix(scipy.sparse.vstack([scipy.sparse.csr_array(b) for b in blocks]))


def _is_cone(limit: Limit) -> bool:
    return limit.kind == "ball" and limit.radius > 0


class Maximiser:
    """Maximises any number of objectives over the same limits. ``box`` bounds every variable."""

    def __init__(self, limits: list[Limit], size: int, box: float | None = None) -> None:
        self.limits, self.size, self.box = limits, size, box
        self.linear = box is not None or not any(map(_is_cone, limits))
        self._prepared: Any = None

    def __call__(self, objective: Array) -> Answer:
        scale = np.linalg.norm(objective) or 1.0
        answer = (self._simplex if self.linear else self._interior)(objective / scale)
        return answer._replace(duals=[dual * scale for dual in answer.duals])

    def _simplex(self, objective: Array) -> Answer:
        from scipy.optimize import linprog  # 0.1 s that `import numpyro_bounds` is spared

        groups = [[k for k in self.limits if (k.kind == "below") == side] for side in (True, False)]
        if self._prepared is None:
            self._prepared = []
            for group in groups:
                self._prepared.append(_stack([k.matrix for k in group], self.size))
                self._prepared.append(np.concatenate([np.empty(0), *(k.bound for k in group)]))
        box = (None, None) if self.box is None else (-self.box, self.box)
        result = linprog(-objective, *self._prepared, bounds=box)
        if result.status in (2, 3):
            return Answer(None, [], "infeasible" if result.status == 2 else "unbounded")
        if result.status != 0:
            return Answer(None, [], "failed")
        duals: dict[int, Array] = {}
        for group, rows in zip(groups, (result.ineqlin, result.eqlin), strict=True):
            parts = np.split(-rows.marginals, np.cumsum([len(k.bound) for k in group], dtype=int))
            duals.update(zip(map(id, group), parts, strict=False))
        return Answer(result.x, [duals[id(limit)] for limit in self.limits])

    def _interior(self, objective: Array) -> Answer:
        if self._prepared is None:
            self._prepared = cone_solver(self.limits, objective)
        else:
            self._prepared.update(q=-objective)
        return read_answer(self._prepared.solve(), self.limits)


def cone_solver(
    limits: list[Limit],
    objective: Array,
    growth: dict[int, float] | None = None,
    curvature: Any = None,
    rescale: bool = True,
) -> Any:
    """Clarabel, set to maximise ``objective``, less half the quadratic form ``curvature``.

    With ``growth``, the last variable is not in the limits' matrices; it widens the limit at each
    position given.
    """
    size = len(objective) - (growth is not None)
    blocks: list[Any] = []
    bounds: list[Any] = []
    widening: list[Any] = []
    cones = []
    for position, limit in enumerate(limits):
        rows, grows = len(limit.bound), (growth or {}).get(position, 0.0)
        if _is_cone(limit) or (limit.kind == "ball" and grows):
            blocks += [np.zeros((1, size)), limit.matrix]
            bounds += [[limit.radius], limit.bound]
            cones.append(clarabel.SecondOrderConeT(rows + 1))
            widening += [[-grows], np.zeros(rows)]
        elif rows:
            blocks.append(limit.matrix)
            bounds.append(limit.bound)
            cones.append(
                (clarabel.NonnegativeConeT if limit.kind == "below" else clarabel.ZeroConeT)(rows)
            )
            widening.append(np.full(rows, -grows))
    matrix = _stack(blocks, size)
    if growth is not None:
        matrix = scipy.sparse.hstack([matrix, np.concatenate(widening)[:, None]], format="csc")
    settings = clarabel.DefaultSettings()
    settings.verbose = settings.presolve_enable = False
    settings.equilibrate_enable = rescale
    settings.direct_solve_method = "qdldl"
    # At the default of 1e-8, the last steps along a cone's edge often lose the solution again.
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-7
    if curvature is None:
        quadratic = scipy.sparse.csc_matrix((len(objective),) * 2)
    else:
        quadratic = scipy.sparse.csc_matrix(scipy.sparse.triu(curvature))
    return clarabel.DefaultSolver(
        quadratic, -objective, matrix, np.concatenate(bounds), cones, settings
    )


def read_answer(result: Any, limits: list[Limit], cones: frozenset[int] = frozenset()) -> Answer:
    # A feasible dual with no gap proves the value whatever the status; callers check the point.
    gap = abs(result.obj_val - result.obj_val_dual) / (1 + abs(result.obj_val))
    proved = result.r_dual < 1e-6 and gap < 1e-6 and result.r_prim < 1e-3
    if result.status != clarabel.SolverStatus.Solved and not proved:
        if "PrimalInfeasible" in str(result.status):
            return Answer(None, [], "infeasible")
        endless = "DualInfeasible" in str(result.status) or -result.obj_val > BOUNDLESS
        return Answer(None, [], "unbounded" if endless else "failed")
    duals, multipliers, start = [], np.array(result.z), 0
    for position, limit in enumerate(limits):
        start += _is_cone(limit) or position in cones
        duals.append(multipliers[start : start + len(limit.bound)])
        start += len(limit.bound)
    return Answer(np.array(result.x), duals)

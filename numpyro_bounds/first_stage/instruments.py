"""What the instruments do to the treatments, once the controls are taken out of both."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import fdtrc

from ..bases import HarmonicBasis
from ..core.arrays import (
    Array,
    as_matrix,
    chunks,
    few_levels,
    floats,
    inverse_root,
    level_count,
    regress,
    row_sums,
    side_by_side,
    standardise,
)
from ..core.sample import PILOT_ROWS, Sample, group_totals
from .adjustment import Adjustment
from .coding import MOST_CODED_LEVELS
from .linear_iv import LinearIV
from .partialling import Partialled, Rows
from .relevance import LEVEL, Relevance, relevance
from .score_tests import score_test, whitened

# Beyond this many values an instrument counts as continuous.
MOST_COUNTED_LEVELS = 64
# The first stage curves if a test at this level says so, and the curves add this much to its fit.
CURVE_LEVEL, CURVE_GAIN = 1e-3, 0.1
# Rows are left out of their own first stage once overfitting could move the slope by this many
# standard errors.
TOLERATED_BIAS = 0.15
# With a robust first-stage F this large, the finer tests of relevance could only agree.
PLAINLY_RELEVANT = 40
# Rows of a fixed effect's group are left out together if groups are smaller than this.
SMALL_GROUP = 20


@dataclass(frozen=True, eq=False)
class FirstStage:
    """The regression of the standardised treatments on the instruments' ``coded`` columns.

    ``curves`` holds a basis for each column that also enters by curves, and ``products`` says that
    the columns' products do.
    """

    coded: Array
    center: Array
    scale: Array
    curves: dict[int, HarmonicBasis]
    products: bool

    def __call__(self, rows: Rows) -> Array:
        columns = (floats(self.coded[rows]) - self.center) / self.scale
        blocks = [columns, *(basis(columns[:, j])[:, 2:] for j, basis in self.curves.items())]
        if self.products:
            blocks += [a * b for a, b in itertools.combinations(columns.T, 2)]
        return side_by_side(blocks, len(columns))


def _first_stage(coded: Array, x: Array, adjustment: Adjustment) -> FirstStage:
    """The instruments as they are, unless curves in them clearly predict more."""
    rows, sample = adjustment.sample.thinned(coded.shape[1], PILOT_ROWS)
    some, weights = floats(coded[rows]), sample.weights
    center = weights @ some
    scale = np.where(np.ptp(some, axis=0) > 0, np.abs(some - center).max(axis=0), 1.0)
    linear = FirstStage(coded, center, scale, {}, False)
    columns, width = linear(rows), coded.shape[1]
    curvable = [j for j in range(width) if width <= 3 and level_count(columns[:, j], 3) > 2]
    if not curvable or sample.draws < 100:
        return linear
    curves = {j: HarmonicBasis(6).fit(columns[:, j], weights=weights) for j in curvable}
    curved = FirstStage(coded, center, scale, curves, True)
    controls = adjustment.with_constant(rows)
    lines = whitened(columns, controls, weights)
    controls = side_by_side([controls, lines], len(rows))
    added = whitened(curved(rows)[:, width:], controls, weights)
    weighted = x[rows].T * weights
    gains = [((weighted @ part) ** 2).sum(axis=1) for part in (lines, added)]
    worthwhile = gains[1] > np.maximum(
        CURVE_GAIN * gains[0], 10 * x[rows].var(axis=0) / sample.draws
    )
    clear = worthwhile.any() and score_test(x[rows], added, controls, sample) < CURVE_LEVEL
    return curved if clear else linear


@dataclass(frozen=True, eq=False)
class Instruments:
    """The standardised treatments ``x`` and outcome ``y``, less what the controls explain.

    ``location`` is that explained part of the treatments. The instruments are ``raw`` as the user
    gave them, and ``coded`` as they enter the first stage.
    """

    adjustment: Adjustment
    raw: Array
    coded: Array
    x: Array
    y: Array
    location: Array

    @classmethod
    def of(
        cls, adjustment: Adjustment, raw: Array, coded: Array, x: Array, y: Array
    ) -> "Instruments":
        whole = standardise(side_by_side([x, y], len(y)), adjustment.sample.weights)
        rest = whole if adjustment.empty else adjustment.controls.residuals(whole)
        # The difference's rounding error follows x, and a spline in it would find that out.
        location = np.round(whole[:, :-1] - rest[:, :-1], 9)
        return cls(adjustment, raw, coded, rest[:, :-1], rest[:, -1], location)

    @property
    def sample(self) -> Sample:
        return self.adjustment.sample

    @cached_property
    def levels(self) -> float:
        """How many values the instruments take together."""
        found = few_levels(self.coded, MOST_COUNTED_LEVELS)
        return np.inf if found is None else len(found[0])

    @cached_property
    def _stage(self) -> FirstStage:
        return _first_stage(self.coded, self.x, self.adjustment)

    def _load(self, rows: Rows) -> Array:
        own = self.x[rows]
        return side_by_side([own, self._stage(rows)], len(own))

    @cached_property
    def _regression(self) -> tuple[Partialled, Array, Array]:
        """The partialled columns, the map that makes them orthonormal, and x's slopes in those."""
        width = self.x.shape[1]
        partialled = self.adjustment.controls.partial(self._load, self._load(slice(1)).shape[1])
        root = inverse_root(partialled.gram[width:, width:], 1e-9)
        return partialled, root, root.T @ partialled.gram[width:, :width]

    @property
    def count(self) -> int:
        """How many independent columns the first stage has, beyond the controls."""
        return self._regression[1].shape[1]

    def columns(self, rows: Rows, combined: Array = None) -> Array:
        """Those columns, orthonormal, at some rows; or ``combined`` into fewer."""
        partialled, root, _ = self._regression
        rest = partialled.residuals(rows, self._load(rows))[:, self.x.shape[1] :]
        return rest @ (root if combined is None else root @ combined)

    def _by_chunks(self) -> list[slice]:
        return list(chunks(len(self.x), self.count + self.adjustment.controls.width + 8))

    @cached_property
    def overfits(self) -> bool:
        """Whether the fitted first stage carries so much of the rows' own noise that it matters."""
        explained = np.linalg.svd(self._regression[2], compute_uv=False) ** 2 if self.count else [0]
        noise = max(self.sample.weights @ self.x**2) * self.count / self.sample.effective
        concentration = max(min(explained) / noise - 1, 1e-9) * self.count
        return self.count - self.x.shape[1] - 1 > TOLERATED_BIAS * np.sqrt(concentration)

    @property
    def dependent_groups(self) -> Array | None:
        """Groups whose rows share their errors, unless each has an instrument to itself."""
        groups, effects = self.sample.clusters, self.adjustment.effects
        if groups is None and effects and len(self.x) < SMALL_GROUP * effects.codes[0].max():
            groups = effects.codes[0]
        return None if groups is None or groups.max() < 3 * self.count else groups

    def held_out(self, groups: Array | None) -> Array:
        """The first stage's fit at each row, with that row or its group left out of it."""
        slopes, weights, parts = self._regression[2], self.sample.weights, []
        own = None if groups is None else self._by_group(groups)
        for rows in self._by_chunks():
            columns = self.columns(rows)
            if own is None or groups is None:
                share = weights[rows] / self.sample.counts[rows] * row_sums(columns, columns)
                parts.append(columns @ slopes - share[:, None] * self.x[rows])
            else:
                parts.append(np.einsum("ik,ikp->ip", columns, slopes - own[groups[rows]]))
        return np.vstack(parts)

    def _by_group(self, groups: Array) -> Array:
        """Each group's part in the first stage's slopes."""
        count, totals = groups.max() + 1, 0.0
        for rows in self._by_chunks():
            products = as_matrix(self.columns(rows)[:, :, None] * self.x[rows, None])
            totals += group_totals(groups[rows], self.sample.weights[rows], products, count)
        return np.reshape(totals, (count, self.count, -1))

    def fitted(self) -> Array:
        """The first stage's fit at each row, which is the same wherever its instruments are."""
        parts = [self.columns(rows, self._regression[2]) for rows in self._by_chunks()]
        return np.asfortranarray(np.vstack(parts))

    @cached_property
    def index(self) -> Array:
        """The part of each treatment that the instruments explain."""
        if not self.overfits:
            return self.fitted()
        index = self.adjustment.controls.residuals(self.held_out(self.dependent_groups))
        slopes = regress(index, self.x, self.sample.weights)
        # Held-out predictions that point the wrong way show that there is no first stage.
        return index @ slopes * (np.diag(slopes) > 0)

    @cached_property
    def residual(self) -> Array:
        return self.x - self.index

    @cached_property
    def drivers(self) -> Array:
        """A few columns that carry what the instruments do, to the spread as well as the mean."""
        curved, width = bool(self._stage.curves), self.coded.shape[1]
        if self.overfits or width > MOST_CODED_LEVELS or (self.strong and not curved):
            return self.index
        lines = self.adjustment.controls.residuals(self._stage(slice(None))[:, :width])
        return side_by_side([self.index, lines], len(lines)) if curved else lines

    @cached_property
    def linear(self) -> LinearIV:
        return LinearIV.of(self.index, self.x, self.y, self.count * self.overfits, self.adjustment)

    @cached_property
    def strong(self) -> bool:
        """Whether every treatment's mean is moved beyond any doubt."""
        if self.count < self.x.shape[1]:
            return False
        strength = self.linear.strength / (1 if self.overfits else self.count)
        return bool(fdtrc(1, self.sample.freedom, strength.min()) < fdtrc(1, 1e9, PLAINLY_RELEVANT))

    @cached_property
    def relevance(self) -> Relevance:
        width = self.x.shape[1]
        if self.adjustment.determined or not self.count or self.strong:
            return Relevance.all_or_nothing(
                width, not self.adjustment.determined and self.count > 0
            )
        if self.overfits and width == 1:
            tail = fdtrc(1, self.sample.freedom, self.linear.strength[0]) / 2
            return Relevance.all_or_nothing(width, tail < LEVEL / 2)
        rows, sample = self.sample.thinned(self.coded.shape[1] + self.adjustment.controls.width)
        x, z = self.x + self.location, self.index if self.overfits else floats(self.coded[rows])
        if self.adjustment.effects is not None:
            x, z = self.x, self.index if self.overfits else self.columns(rows)
        z = z[rows] if self.overfits else z
        return relevance(x[rows], z, self.adjustment.with_constant(rows), sample)

    @cached_property
    def direct(self) -> Array:
        """The raw instruments after the controls, through which a direct effect acts."""
        raw = floats(self.raw)
        center, scale = raw[0], np.ptp(raw, axis=0) + 1e-300
        return self.adjustment.controls.residuals((raw - center) / scale) * scale

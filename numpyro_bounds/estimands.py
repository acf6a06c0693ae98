"""What to bound."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from .core.arrays import Array, as_matrix, few_levels, location_scale, side_by_side
from .core.checks import finite, listed, one_of, suggest, within_limit

Values = Mapping[str, Array]
"""Sites' values by name, with the rows along the first axis."""

POPULATIONS = ("treated", "untreated", "compliers")
# A derivative is a central difference over this many standard deviations each way.
DERIVATIVE_STEP = 1e-4
# A treatment with more levels than this is continuous, for a step between them.
MOST_STEPPED_LEVELS = 200


@dataclass(frozen=True)
class Functional:
    """m weighted sums, over some settings, of the mean outcome that units have under each.

    :ivar settings: maps each site that is set to its S values.
    :ivar weights: shaped (m, S), dense or sparse.
    :ivar at: what labels each sum, shaped (m, columns of the sites).
    :ivar label: what is bounded, in words; ``{outcome}`` and ``{treatment}`` are filled in.
    :ivar baseline: the setting that the sums are contrasts with, if they are.
    :ivar move: for settings that depend on the unit. From some units' own values it gives theirs,
        shaped (S, units, ...), and factors on the weights, shaped (m, units).
    :ivar among: from some units' own values, the weights that they have in the mean.
    """

    settings: Values
    weights: Array
    at: Array
    label: str
    baseline: Array | None = None
    move: Callable[[Values], tuple[Values, Array]] | None = None
    among: Callable[[Values], Array] | None = None


def matching(values: Array, wanted: Any) -> Array:
    """Which of a covariate's values are the ``wanted`` one, or one in a list of them."""
    options = [wanted] if isinstance(wanted, str) or not np.iterable(wanted) else list(wanted)
    if values.dtype.kind == "f":
        # A value that was stored in single precision is still the number that was typed.
        return np.isclose(values[:, None], finite("`among`", options), 1e-7, 0).any(axis=1)
    return np.isin(values, np.array(options, values.dtype if values.dtype == object else None))


class Estimand(ABC):
    """Base of the estimands. A subclass overrides :meth:`functional`.

    :param site: the name of the outcome's site.
    :param among: whose mean it is: everyone's by default; ``"treated"`` or ``"untreated"``, for a
        two-valued treatment; ``"compliers"``; or a mapping from covariates to a value or a list.
    """

    def __init__(self, site: str, *, among: Any = None) -> None:
        if among is not None and not (isinstance(among, Mapping) and among):
            one_of("among", among, POPULATIONS)
        self.site, self.among = site, dict(among) if isinstance(among, Mapping) else among

    @abstractmethod
    def functional(self, data: Values) -> Functional:
        """The estimand for everyone, given the values of the sites upstream of the outcome."""

    def within_population(self, data: Values) -> Functional:
        """:meth:`functional`, weighted to the treated or the untreated if they are meant."""
        functional = self.functional(data)
        if self.among not in ("treated", "untreated"):
            return functional
        name, *others = functional.settings
        levels = np.unique(data[name])
        if others or as_matrix(data[name][:1]).size > 1 or len(levels) != 2:
            raise ValueError(
                f"`among={self.among!r}` needs one treatment with two values. For others, use "
                "`among='compliers'` with the slope, or a mapping of covariates."
            )
        level = levels[int(self.among == "treated")]
        return replace(functional, among=partial(_has_level, name, level))


def _has_level(name: str, level: float, own: Values) -> Array:
    return 1.0 * (np.ravel(own[name]) == level)


def _events(label: str, names: Any, data: Values) -> dict[str, tuple[int, ...]]:
    for name in names:
        if name not in data:
            raise ValueError(
                f"{label} sets {name!r}, which is not a treatment, mediator or instrument "
                f"upstream of the outcome. {suggest(name, data)}"
            )
    return {name: values.shape[1:] for name, values in data.items()}


def as_points(label: str, values: Any, event: tuple[int, ...]) -> Array:
    """``values`` with one leading axis over the points."""
    within_limit("points in `at`", operator.length_hint(values, 1), "Ask for fewer at a time.")
    values = finite(label, values)
    if values.shape == event or (event == (1,) and values.ndim == 0):
        return values.reshape(1, *event)
    if values.size and (values.shape[1:] == event or {values.shape[1:], event} == {(), (1,)}):
        return values.reshape(-1, *event)
    wanted = f"(m, {event[0]})" if event else "(m,)"
    raise ValueError(f"{label} must have shape {wanted} for m ≥ 1 points; got {values.shape}.")


def _equally_many(
    label: str, given: Values, events: Mapping[str, tuple[int, ...]], count: int | None = None
) -> dict[str, Array]:
    """Each site's values as points. One value stands for all ``count``, or for the most given."""
    points = {name: as_points(label, values, events[name]) for name, values in given.items()}
    most = max(map(len, points.values()))
    count = most if count is None or most == 1 else count
    for name, values in points.items():
        if len(values) not in (1, count):
            raise ValueError(f"{label} has {len(values)} values of {name!r}; give 1 or {count}.")
    return {name: np.broadcast_to(v, (count, *v.shape[1:])) for name, v in points.items()}


def _by_site(label: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given:
        raise ValueError(
            f"{label} must map site names to values, as in {{'x': grid}}; got {given!r}."
        )
    return dict(given)


def _as_rows(settings: Values) -> Array:
    return side_by_side(list(settings.values()), len(next(iter(settings.values()))))


def _less_last(count: int) -> Array:
    """Weights that take the last of count + 1 settings from each of the others."""
    return scipy.sparse.hstack([scipy.sparse.eye_array(count), -np.ones((count, 1))], "csr")


class Mean(Estimand):
    """E[site | do(...)] at each of m settings, less its value at ``baseline`` if there is one.

    :param do: maps each site to set to its m values, or to one value for all m.
    :param baseline: such a mapping; or just the value, if ``do`` has one site.
    """

    def __init_subclass__(cls) -> None:
        if "terms" in vars(cls):
            raise TypeError(f"{cls.__name__}.terms would never be called. Override `functional`.")

    def __init__(
        self, site: str, *, do: Mapping[str, Any], baseline: Any = None, among: Any = None
    ) -> None:
        super().__init__(site, among=among)
        do = _by_site("`do`", do)
        if baseline is not None and not isinstance(baseline, Mapping):
            if len(do) > 1:
                raise ValueError(f"`baseline` must map each of {listed(do)} to its value.")
            baseline = dict.fromkeys(do, baseline)
        if baseline is not None and set(baseline) != set(do):
            raise ValueError(f"`baseline` sets {listed(baseline)}, but `do` sets {listed(do)}.")
        self.do, self.baseline = do, baseline

    def functional(self, data: Values) -> Functional:
        events, label = _events("`do`", self.do, data), "E[{outcome} | do({treatment})]"
        points = _equally_many("`do`", self.do, events)
        at = _as_rows(points)
        each = scipy.sparse.eye_array(len(at), format="csr")
        if self.baseline is None:
            return Functional(points, each, at, label)
        base = _equally_many("`baseline`", {n: self.baseline[n] for n in points}, events, len(at))
        settings = {name: np.concatenate([points[name], base[name]]) for name in points}
        baseline = _as_rows(base)
        if len(baseline) > 1:
            weights, shown = scipy.sparse.hstack([each, -each], "csr"), "baseline"
        else:
            weights = _less_last(len(at))
            shown = ", ".join(f"{v:.10g}" for v in baseline[0])
        return Functional(
            settings, weights, at, f"{label} − E[{{outcome}} | do({shown})]", baseline
        )


class Shift(Estimand):
    """E[Y(X + δ) − Y(X)]: the effect of moving every unit's own value by each of m amounts.

    :param by: maps each site to move to its m amounts, or to one amount for all m.
    """

    def __init__(self, site: str, *, by: Mapping[str, Any], among: Any = None) -> None:
        super().__init__(site, among=among)
        self.by = _by_site("`by`", by)

    def functional(self, data: Values) -> Functional:
        amounts = _equally_many("`by`", self.by, _events("`by`", self.by, data))
        at = _as_rows(amounts)
        settings = {name: np.concatenate([v, 0 * v[:1]]) for name, v in amounts.items()}
        label = "the mean change in {outcome} when {treatment} is shifted"
        return Functional(
            settings, _less_last(len(at)), at, label, move=partial(_shifted, settings)
        )


def _shifted(amounts: Values, own: Values) -> tuple[Values, Array]:
    return {name: own[name] + by[:, None] for name, by in amounts.items()}, np.ones((1, 1))


class Slope(Estimand):
    """The mean over units of the outcome's derivative, at their own value of the site ``wrt``.

    There is one result for each column of that site, and ``at`` holds the site's mean. For a
    column with few levels it is the slope between the levels on either side of the unit's own.
    """

    def __init__(self, site: str, *, wrt: str, among: Any = None) -> None:
        super().__init__(site, among=among)
        self.wrt = wrt

    def functional(self, data: Values) -> Functional:
        event = _events("`wrt`", [self.wrt], data)[self.wrt]
        values, label = as_matrix(data[self.wrt]), "the average slope of {outcome} in {treatment}"
        (center, scale), width = location_scale(values), values.shape[1]
        found = [few_levels(column[:, None], MOST_STEPPED_LEVELS) for column in values.T]
        # In a small sample every value may be a level of its own.
        levels = [
            np.sort(column[own[0]]) if own and len(own[0]) <= max(len(values) / 3, 12) else None
            for column, own in zip(values.T, found, strict=True)
        ]
        at, weights = np.tile(center, (width, 1)), np.kron(np.eye(width), [1.0, -1.0])
        if width == 1 and levels[0] is not None and len(levels[0]) == 2:
            settings = {self.wrt: levels[0][::-1].reshape(2, *event)}
            return Functional(settings, weights / np.ptp(levels[0]), at, label)
        move = partial(_stepped, self.wrt, levels, DERIVATIVE_STEP * scale)
        return Functional({self.wrt: np.zeros((2 * width, *event))}, weights, at, label, move=move)


def _stepped(
    name: str, levels: list[Array | None], steps: Array, own: Values
) -> tuple[Values, Array]:
    values = as_matrix(own[name])
    moved = np.repeat(values[None], 2 * len(levels), axis=0)
    for j, known in enumerate(levels):
        for setting, sign in ((2 * j, 1), (2 * j + 1, -1)):
            if known is None:
                moved[setting, :, j] += sign * steps[j]
            else:
                place = np.searchsorted((known[:-1] + known[1:]) / 2, values[:, j])
                moved[setting, :, j] = known[np.clip(place + sign, 0, len(known) - 1)]
    gaps = (moved[::2] - moved[1::2]).sum(axis=2)
    return {name: moved.reshape(len(moved), *own[name].shape)}, 1 / gaps

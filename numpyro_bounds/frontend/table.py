"""From a table to arrays: roles, gaps, subgroups, dummies and weights."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import Array, chunks, location_scale, orthonormalise, side_by_side
from ..core.checks import listed, suggest, valid_weights, warn, within_limit
from ..estimands import matching
from ..first_stage.coding import MOST_CODED_LEVELS, level_order
from .columns import GROUPINGS, Column, check_aligned, column_names, read_column

SINGLE_ROLES = ("outcome", "weights")
OPTIONAL_ROLES = ("covariates", "weights", *GROUPINGS)
NUMBER_ROLES = ("outcome", "treatment", "mediator", "weights")
# A category with more levels than this is absorbed, which is the same fit without the dummies.
MOST_DUMMIES = 50


@dataclass(frozen=True)
class Table:
    """``blocks`` has a matrix for each role, and ``names`` the name of each of its columns.

    ``groups`` has, for clusters and fixed effects, each column's codes. ``observed`` keeps the
    user's columns, less the dropped rows. ``used`` has the positions there of the blocks' rows,
    and ``row_names`` their names.
    """

    blocks: dict[str, Array]
    names: dict[str, list[str]]
    groups: dict[str, dict[str, Array]]
    weights: Array | None
    observed: dict[str, Column]
    used: Array
    row_names: Array
    dropped: int


def as_names(role: str, given: Any) -> list[Any]:
    several = not isinstance(given, str) and np.iterable(given)
    names = [] if given is None else list(given) if several else [given]
    most = 1 if role in SINGLE_ROLES else 2 if role == "cluster" else 1000
    if len(names) > most or not all(isinstance(name, Hashable) for name in names):
        kind = {1: "a column's name", 2: "one or two columns' names"}.get(
            most, "a column's name or a list of names"
        )
        raise ValueError(f"`{role}` must be {kind}, not the values themselves.")
    if not names and role not in OPTIONAL_ROLES:
        raise ValueError(f"`{role}` must name a column.")
    return names


def _read(data: Any, roles: dict[str, Any]) -> dict[str, list[Column]]:
    known = column_names(data)
    names = {role: as_names(role, given) for role, given in roles.items()}
    seen: dict[Any, str] = {}
    for role, name in ((role, name) for role, own in names.items() for name in own):
        # Clustering by a covariate, an instrument or a fixed effect is ordinary.
        if name in seen and not (
            role == "cluster" and seen[name] in ("covariates", "instrument", "absorb")
        ):
            raise ValueError(
                f"Column {name!r} is given twice, in `{seen[name]}` and in `{role}`. Keep one."
            )
        seen[name] = role
    for role in ("treatment", "mediator"):
        within_limit(role + "s", len(names.get(role, ())), "Bound fewer at a time.")
    columns = {
        role: [read_column(data, name, known, role, len(seen)) for name in own]
        for role, own in names.items()
    }
    lengths = {column.name: len(column.values) for own in columns.values() for column in own}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}.")
    check_aligned(data, list(seen))
    return columns


def _complete_rows(columns: dict[str, list[Column]]) -> tuple[Array, int]:
    every = [column for own in columns.values() for column in own]
    gaps = np.logical_or.reduce([column.missing for column in every])
    gappy = listed(dict.fromkeys(column.name for column in every if column.missing.any()))
    if gaps.all():
        raise ValueError(
            "Too few rows: "
            + (f"every row has a gap in {gappy}." if len(gaps) else "`data` is empty.")
        )
    if gaps.any():
        warn(f"Dropped {gaps.sum():,} of {len(gaps):,} rows, which have gaps in {gappy}.")
    kept = ~gaps
    for column in columns["weights"]:
        weights = column.take(kept).as_numbers("weights").values
        kept[kept] = (
            valid_weights(f"The `weights` column {column.name!r}", weights, len(weights)) > 0
        )
    return np.flatnonzero(kept), int(gaps.sum())


def _subgroup(columns: dict[str, list[Column]], among: Mapping[Any, Any]) -> Array:
    known = {column.name: column for column in [*columns["covariates"], *columns["absorb"]]}
    kept = np.ones(len(columns["outcome"][0].values), bool)
    for name, wanted in among.items():
        if str(name) not in known:
            advice = suggest(name, known) if known else "Add it to `covariates`."
            raise ValueError(f"`among` names {name!r}, which is not a covariate. {advice}")
        column = known[str(name)]
        if not (own := matching(column.values, wanted)).any():
            raise ValueError(
                f"No row has {name!r} equal to {wanted!r}. It has {listed(column.coded()[1], 6)}."
            )
        kept &= own
    return np.flatnonzero(kept)


def _levels(column: Column, role: str) -> tuple[Array, Array] | None:
    """A category's codes and labels, or ``None`` for a column of amounts."""
    if column.numeric and not column.categorical and role not in GROUPINGS:
        return None
    (codes, labels), size = column.coded(), len(column.values)
    if not column.numeric:
        column.check_labels(role, labels)
    if role in GROUPINGS:
        return codes, labels
    many = column.numeric and len(labels) > max(size / 5, MOST_CODED_LEVELS)
    if many and (role == "instrument" or (column.values % 1).any()):
        return None
    remedy = "pass it as `absorb`" if role == "covariates" else "use each level's mean treatment"
    # A table of counts has only four rows for each judge.
    if len(labels) > max(size / (3 if role == "instrument" else 5), MOST_CODED_LEVELS):
        raise ValueError(
            f"Column {column.name!r} in `{role}` is categorical or text, with {len(labels):,} "
            f"levels in {size:,} rows, such as {listed(labels[:1])}. If it is an ID, {remedy}; if "
            "it holds numbers, convert it with `pandas.to_numeric`."
        )
    within_limit(
        f"{role.rstrip('s')} columns",
        len(labels) - 1,
        f"{column.name!r} has too many levels: {remedy}.",
    )
    return codes, labels


def _dummies(
    column: Column, codes: Array, labels: Array, treatment: Array
) -> tuple[Array, list[str]]:
    within_limit("cells", len(codes) * len(labels), f"Merge levels of {column.name!r}.")
    order = level_order(codes, treatment)[1:]
    names = [
        f"{column.name}={label:g}" if column.numeric else f"{column.name}={label}"
        for label in labels[order]
    ]
    return (order[:, None] == codes).T, names


def _independent_columns(matrix: Array) -> Array:
    """The columns that are not combinations of a constant and those before them."""
    center, scale = location_scale(matrix[: 1 << 16])
    moments: Array = 0.0
    for rows in chunks(*matrix.shape):
        part = side_by_side(
            [np.ones(rows.stop - rows.start), (matrix[rows] - center) / scale],
            rows.stop - rows.start,
        )
        moments = moments + part.T @ part
    return orthonormalise(moments / len(matrix))[1][1:] - 1


def _check_varied(columns: dict[str, list[Column]], subgroup: bool) -> None:
    """In a subgroup, a covariate or a set of fixed effects that has become constant is left out."""
    if (size := len(columns["outcome"][0].values)) < 3:
        raise ValueError(f"Too few rows: `data` has only {size} that can be used.")
    for role, own in columns.items():
        for column in [c for c in own if role != "weights" and (c.values == c.values[0]).all()]:
            if not (subgroup and role in ("covariates", "absorb")):
                raise ValueError(
                    f"Column {column.name!r} in `{role}` is constant. Drop it or choose another."
                )
            own[:] = [other for other in own if other is not column]


def load(data: Any, roles: dict[str, Any], among: Any) -> Table:
    """Read the columns named in ``roles``. If ``among`` is a mapping, keep that subgroup's rows."""
    columns = _read(data, roles)
    size, (rows, dropped) = len(columns["outcome"][0].values), _complete_rows(columns)
    for role, own in columns.items():
        own[:] = [column.take(rows) if len(rows) < size else column for column in own]
        own[:] = [column.as_numbers(role) if role in NUMBER_ROLES else column for column in own]
    observed = {column.name: column for role in reversed(columns) for column in columns[role]}
    used = _subgroup(columns, among) if isinstance(among, Mapping) else np.arange(len(rows))
    if len(used) < len(rows):
        columns = {role: [column.take(used) for column in own] for role, own in columns.items()}
    _check_varied(columns, isinstance(among, Mapping))

    weights, treatment = columns.pop("weights"), columns["treatment"][0].values
    groups: dict[str, dict[str, Array]] = {role: {} for role in GROUPINGS}
    blocks, names = {}, {}
    for role, own in columns.items():
        parts = []
        for column in own:
            levels = _levels(column, role)
            if levels is None:
                parts.append((column.values, [column.name]))
            elif role in GROUPINGS or (role == "covariates" and len(levels[1]) > MOST_DUMMIES):
                groups[role if role in GROUPINGS else "absorb"][column.name] = levels[0]
            else:
                parts.append(_dummies(column, *levels, treatment))
        names[role] = [name for _, each in parts for name in each]
        if role in ("instrument", "covariates"):
            within_limit(f"{role.rstrip('s')} columns", len(names[role]), "Use fewer, or `absorb`.")
        # A category's dummies stay as booleans, which take an eighth of the memory.
        alone = role == "instrument" and len(parts) == 1 and parts[0][0].ndim == 2
        blocks[role] = (
            parts[0][0] if alone else side_by_side([block for block, _ in parts], len(used))
        )
    if blocks["covariates"].shape[1] > 1:
        kept = _independent_columns(blocks["covariates"])
        if len(kept) < len(names["covariates"]):
            blocks["covariates"] = blocks["covariates"][:, kept]
            names["covariates"] = [names["covariates"][column] for column in kept]
    index = getattr(data, "index", None)
    row_names = rows[used] if index is None or len(index) != size else np.asarray(index)[rows[used]]
    return Table(
        blocks,
        names,
        groups,
        weights[0].values if weights else None,
        observed,
        used,
        row_names,
        dropped,
    )

"""Columns as people hold them, checked and copied. The caller's table is never changed."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.checks import listed, suggest, within_limit

NUMERIC = {"floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"}
DATES = {"datetime64", "datetime", "date", "timedelta64", "timedelta"}
GROUPINGS = ("cluster", "absorb")
# Pairs of labels whose order is plain.
ORDERED_PAIRS = [
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("untreated", "treated"),
    ("control", "treated"),
]
GAP_MARKS = {"", ".", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none", "missing"}
GAP_MARKS |= {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"}


@dataclass(frozen=True)
class Column:
    """``values`` holds floats, or else labels. ``categorical`` says that they name categories."""

    name: str
    values: Array
    missing: Array
    categorical: bool

    @property
    def numeric(self) -> bool:
        return bool(self.values.dtype == float)

    def take(self, rows: Array) -> "Column":
        return replace(self, values=self.values[rows], missing=self.missing[rows])

    def storable(self) -> Array:
        return self.values if self.values.dtype.kind in "fiu" else self.values.astype(str)

    def coded(self) -> tuple[Array, Array]:
        """Each row's level, and the levels' labels."""
        import pandas as pd

        return pd.factorize(self.values)

    def as_numbers(self, role: str) -> "Column":
        """The column of a role that needs numbers. Labels such as no and yes become 0 and 1."""
        if self.numeric:
            return replace(self, categorical=False)
        codes, labels = self.coded()
        texts = [str(label).strip().casefold() for label in labels]
        for pair in ORDERED_PAIRS:
            if set(texts) <= set(pair):
                return Column(
                    self.name, 1.0 * (np.array(texts) == pair[1])[codes], self.missing, False
                )
        words = _words(labels)
        remedy = "`pandas.to_numeric(column, errors='coerce')`"
        if len(words) == len(labels) <= 8:
            numbers = {str(label): k for k, label in enumerate(labels)}
            remedy = f"`column.map({numbers}).astype(float)`, in the order that you mean"
        raise ValueError(
            f"Column {self.name!r} is the {role}, so it must hold numbers, but it has "
            f"{listed([*words, *labels][:1])}. Convert it first, with {remedy}."
        )

    def check_labels(self, role: str, labels: Array) -> None:
        """Refuse text that is numbers with gaps, and labels that are one label spelt two ways."""
        texts = [label for label in labels if isinstance(label, str)]
        words = [] if role in GROUPINGS else _words(labels)
        if (
            words
            and len(labels) - len(words) >= 2
            and {str(w).strip().lower() for w in words} <= GAP_MARKS
        ):
            raise ValueError(
                f"Column {self.name!r} in `{role}` holds numbers as text, with {listed(words)} for "
                "gaps. Convert it with `pandas.to_numeric(column, errors='coerce')`."
            )
        seen: dict[str, str] = {}
        for text in texts:
            plain = " ".join(unicodedata.normalize("NFKC", text).split())
            # Identifiers often do differ by case alone.
            first = seen.setdefault(plain if role in GROUPINGS else plain.casefold(), text)
            if first != text:
                raise ValueError(
                    f"Column {self.name!r} in `{role}` has the labels {first!a} and {text!a}. "
                    "They differ only in case, spaces or Unicode form: spell them alike, or apart."
                )


def _words(labels: Array) -> list[Any]:
    """The labels that are not numbers."""
    import pandas as pd

    numbers = pd.to_numeric(np.array(list(map(str, labels)), object), errors="coerce")
    return list(labels[np.isnan(numbers.astype(float))])


def column_names(data: Any) -> list[Any]:
    if isinstance(data, Mapping):
        return list(data)
    if not hasattr(data, "shape") or not hasattr(data, "columns"):
        raise ValueError(
            "`data` must be a pandas, Polars or PyArrow table, or a mapping of columns; got "
            f"{type(data).__name__}. Read a file with pandas first, and collect a lazy frame."
        )
    return list(data.column_names if hasattr(type(data), "column_names") else data.columns)


def check_aligned(data: Any, names: list[Any]) -> None:
    """Columns are matched by position, which is wrong for Series that are in different orders."""
    import pandas as pd

    series = {
        name: data[name]
        for name in names
        if isinstance(data, Mapping) and isinstance(data[name], pd.Series)
    }
    first = next(iter(series), None)
    for name, column in series.items():
        if not column.index.equals(series[first].index):
            raise ValueError(
                f"Columns {first!r} and {name!r} are pandas Series with different indexes. Pass "
                "`pandas.DataFrame(data)`, which aligns them."
            )


def _present(held: Any) -> tuple[Array, Array, bool]:
    """A column's values without its gaps, where those are, and whether its type is categorical."""
    import narwhals as nw
    import pandas as pd  # takes a third of a second, so only on first use

    series = nw.from_native(held, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        listed_values = isinstance(held, list | tuple)
        plain = (
            held
            if listed_values or isinstance(held, pd.Categorical | np.ma.MaskedArray)
            else np.asarray(held)
        )
        series = nw.from_native(
            pd.Series(plain, dtype=object if listed_values else None, copy=False), series_only=True
        )
    missing = series.is_null().to_numpy()
    present = series.drop_nulls() if missing.any() else series
    return np.asarray(present.to_numpy()), missing, series.dtype in (nw.Categorical, nw.Enum)


def read_column(data: Any, name: Any, known: list[Any], role: str, width: int) -> Column:
    """Copy one of the ``width`` columns in use, if they would all fit."""
    import pandas as pd

    if name not in known:
        raise ValueError(
            f"`data` has no column {name!r}, given as the {role}. {suggest(name, known)}"
        )
    if known.count(name) > 1:
        raise ValueError(
            f"`data` has {known.count(name)} columns named {name!r}. Rename or drop one."
        )
    held = data[name]
    if (
        not hasattr(held, "__len__")
        or isinstance(held, str | dict)
        or len(getattr(held, "shape", "1")) != 1
    ):
        raise ValueError(f"Column {name!r} must have one value for each row.")
    within_limit("rows", len(held), "Take a random sample of them.")
    within_limit("cells", len(held) * width, "Use fewer rows or columns.")
    present, missing, categorical = _present(held)
    kind = pd.api.types.infer_dtype(present)
    if kind in DATES and role in ("covariates", "instrument") and not categorical:
        spans = (
            present
            if "timedelta" in kind
            else pd.to_datetime(present, utc=True) - pd.Timestamp(0, tz="UTC")
        )
        present, kind = np.asarray(pd.to_timedelta(spans) / pd.Timedelta(days=1)), "floating"
    if kind == "integer" and (categorical or role in GROUPINGS) and np.abs(present).max() > 2**53:
        kind = "identifier"  # it has more digits than a float keeps
    values = np.full(len(missing), np.nan) if kind in NUMERIC else np.full(len(missing), None)
    values[~missing if missing.any() else slice(None)] = (
        present if kind not in DATES else pd.Series(present).astype(str)
    )
    if kind not in NUMERIC:
        return Column(str(name), values, missing, True)
    if np.isinf(values).any():
        raise ValueError(
            f"Column {name!r} has {np.isinf(values).sum():,} infinite value(s), the first in row "
            f"{np.isinf(values).argmax()}. Replace them, or set them to NaN to drop those rows."
        )
    return Column(str(name), values, np.isnan(values), categorical)

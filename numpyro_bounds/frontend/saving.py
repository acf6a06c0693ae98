"""A front end's call as JSON, and back, so that a saved result can be rerun."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import assumptions, bases, guides
from ..report.export import FORMAT_VERSION
from .table import Table, as_names

_CLASSES = {
    cls.__name__: cls
    for cls in (
        bases.PolynomialBasis, bases.SplineBasis, bases.NeuralBasis, bases.HarmonicBasis,
        guides.AutoLinear, guides.AutoSmooth, guides.AutoFree, guides.AutoNeural,
        assumptions.OutcomeRange, assumptions.Increasing, assumptions.Decreasing,
        assumptions.Concave, assumptions.Convex, assumptions.Lipschitz, assumptions.NoDefiers,
        assumptions.RelativeCurvature, assumptions.RankInvariance, assumptions.DirectEffect,
        assumptions.AdditiveConfounding,
    )
}  # fmt: skip


def _encode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {"mapping": {str(name): _encode(item) for name, item in value.items()}}
    if hasattr(value, "__array__") or isinstance(value, set | range):
        return np.array(list(value) if isinstance(value, set) else value).tolist()
    if _CLASSES.get(type(value).__name__) is not type(value):
        return {"code": getattr(value, "__name__", type(value).__name__)}
    options = vars(value) if isinstance(value, assumptions.Assumption) else value.options
    return {"class": type(value).__name__, "options": dict(options)}


def _decode(keyword: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(keyword, item) for item in value]
    if not isinstance(value, dict):
        return value
    if "mapping" in value:
        return value["mapping"]
    if "code" in value:
        raise ValueError(
            f"The saved call's `{keyword}` was your own {value['code']}, and code is not saved. "
            f"Pass it again: `rerun(saved, {keyword}=...)`."
        )
    return _CLASSES[value["class"]](**value["options"])


def describe_call(
    roles: dict[str, Any], options: dict[str, Any], leak: Any, table: Table
) -> dict[str, Any]:
    keywords: dict[str, Any] = {
        role: [str(n) for n in as_names(role, given)] or None for role, given in roles.items()
    }
    keywords |= {name: _encode(value) for name, value in options.items()}
    return {
        "function": "mediator_bounds" if leak else "iv_bounds",
        "keywords": keywords | ({"leak": leak.size} if leak else {}),
        "categorical": [name for name, column in table.observed.items() if column.categorical],
    }


def _migrated(keywords: dict[str, Any], version: int) -> dict[str, Any]:
    """Format 1 wrote the default guide as AutoSmooth, which now counts as named."""
    default = version == 1 and keywords.get("guide") == {"class": "AutoSmooth", "options": {}}
    return keywords | ({"guide": None} if default else {})


def read_call(saved: Any, changes: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The front end's name, its data and its keywords, from what ``to_arviz`` returned."""
    import pandas as pd

    attrs = getattr(getattr(saved, "bounds", None), "attrs", {})
    if "format_version" not in attrs:
        raise ValueError(
            "`saved` must come from `Bounds.to_arviz()`, or from `arviz.from_netcdf` of that."
        )
    if attrs["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This result has format {attrs['format_version']}. Upgrade numpyro_bounds to read it."
        )
    if attrs.get("call") == "null":
        raise ValueError(
            "This result came from your own model, and code is not saved. Run the model again."
        )
    try:
        call, stored = json.loads(attrs["call"]), json.loads(attrs["columns"])
        columns = {**saved.observed_data.data_vars, **saved.constant_data.data_vars}
        data = {name: columns[own].values for name, own in stored.items()}
        data |= {name: pd.Categorical(data[name]) for name in call["categorical"]}
        function = call["function"]
        keywords = _migrated(call["keywords"], attrs["format_version"])
        keywords = {name: _decode(name, v) for name, v in keywords.items() if name not in changes}
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        problem = (
            f"it lacks {error}"
            if isinstance(error, KeyError)
            else f"it is cut short or malformed ({error})"
        )
        raise ValueError(f"This file's saved `call` cannot be read: {problem}.") from None
    return function, data, keywords

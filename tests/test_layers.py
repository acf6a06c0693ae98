"""`lint-imports` checks what modules import. This checks what their objects hold at run time."""

import functools
import tomllib
from pathlib import Path

import pytest
from gallery_models import GALLERY
from helpers import KEY, bound, quietly, simulate

import numpyro_bounds as nb

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
LAYERS = PROJECT["tool"]["importlinter"]["contracts"][0]["layers"][::-1]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names.split(" | ")}
# The model that is being analysed, and a cache and a label that are only ever handed back.
OPAQUE = {("BoundModel", "function"), ("Evidence", "_found"), ("Limit", "source")}


def height(value):
    value = value.func if isinstance(value, functools.partial) else value
    package, *rest = str(getattr(value, "__module__", "")).split(".")
    return HEIGHTS[rest[0]] if package == "numpyro_bounds" and rest else None


def reaching_up(value, holder=None, seen=None):
    """The objects and functions that something of a lower layer holds."""
    seen, own = {} if seen is None else seen, height(value)
    if own is not None and holder is not None and own > height(holder):
        yield type(holder).__name__, value
    if seen.setdefault(id(value), value) is not value or isinstance(value, type):
        return
    seen[id(value)] = object(), value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from reaching_up(item, holder if own is None else value, seen)
    elif own is not None:
        for name, item in getattr(value, "__dict__", {}).items():
            yield from reaching_up(
                item, None if (type(value).__name__, name) in OPAQUE else value, seen
            )


@pytest.mark.parametrize("name", ["poisson", "judges", "mediator1", "panel", "own"])
def test_no_object_holds_one_from_a_layer_above(name):
    example = GALLERY["logit"]
    with quietly():
        if name == "own":
            bounds = example.routine().run(KEY, 10, **example.data(500, 0)).bounds
        else:
            bounds = bound(simulate(name, 1500), estimand="slope")
    assert not list(reaching_up(bounds))


def test_that_check_finds_a_callback():
    bounds = bound(simulate("lin2", 500))
    vars(bounds.snapshot.question.graph)["again"] = nb.rerun
    assert list(reaching_up(bounds)) == [("Graph", nb.rerun)]

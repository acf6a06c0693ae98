"""Every example in the manual and every tutorial runs, and says what it claims to."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import covers, quietly

import numpyro_bounds as nb
from numpyro_bounds.core.checks import LIMITS

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


def holds(bounds, value):
    return covers(bounds, value) == 1


CLAIMS = {
    "engel": lambda n: (
        n["bounds"].ci_lower[0] > n["bounds"].ci_upper[-1] and Path("engel.png").exists()
    ),
    "card": lambda n: (
        n["steps"].status[0, 0] == "unbounded"
        and n["limited"].ci_lower[0] > 0
        and holds(n["line"], 4 * n["line"].two_stage.estimate)
    ),
    "pensions": lambda n: holds(n["treated"], 13.6) and n["steps"].lower[-1, 0] > 0,
    "panel": lambda n: (
        n["within"].two_stage.estimate == pytest.approx(n["fit"].params["lfare"])
        and n["pooled"].ci_upper[0] < 0 < n["within"].ci_upper[0]
    ),
    "judges": lambda n: (
        holds(n["everyone"], 0.03)
        and holds(n["compliers"], 0.15)
        and not holds(n["extrapolated"], 0.03)
    ),
    "mendelian_randomisation": lambda n: holds(n["allowed"], 0.3) and not holds(n["valid"], 0.3),
    "mediator": lambda n: (
        holds(n["effect"], 2) and holds(n["curves"], n["study"].truth(n["curves"].at))
    ),
    "own_graph": lambda n: holds(n["result"].bounds, 2.1),
    "bayesian_workflow": lambda n: (
        n["beta"][:, 1].max() < 0.7
        and holds(n["bounds"], 1 + n["grid"])
        and len(n["summary"]) == 10
    ),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert any(isinstance(value, nb.Bounds | nb.BoundsResult) for value in names.values())


@pytest.mark.parametrize(
    "tutorial", sorted(ROOT.glob("tutorials/*.py")), ids=lambda path: path.stem
)
def test_tutorials(tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with quietly():
        assert CLAIMS[tutorial.stem](runpy.run_path(str(tutorial)))


def test_the_reference_and_the_limits_are_complete():
    reference, data = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("reference.md", "data.md")
    )
    assert set(re.findall(r"::: numpyro_bounds\.(\w+)", reference)) == set(nb.__all__)
    assert all(f"| {limit:,}" in data for limit in LIMITS.values())

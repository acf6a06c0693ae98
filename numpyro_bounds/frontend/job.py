"""What the two front ends share: checking the options, and running a model on a table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import optax

from ..assumptions import Leak, as_assumptions
from ..bases import Basis, FunctionBasis, HarmonicBasis
from ..classes import STANDARD_MODELS
from ..core.arrays import Array
from ..core.checks import confidence_level, one_of, whole_number
from ..core.runtime import generator
from ..estimands import Slope
from ..guides import AutoGuide
from ..loss import Lagrangian
from ..report.bounds import Bounds
from ..report.estimates import Source
from ..routine import OptimizeBounds
from .mistakes import check_relations
from .models import instrument_model, mediator_model
from .points import make_estimand
from .saving import describe_call
from .table import Table, load

SITES = {"x": "treatment", "y": "outcome", "z": "instrument", "m": "mediator", "w": "covariates"}


@cache
def _adam() -> Any:
    """One optimiser for every call, so that the compiled loop is reused."""
    return optax.adam(0.02)


def _is_auto(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


@dataclass
class Options:
    """The keywords of both front ends, checked before any work is done."""

    estimand: str
    at: Any
    baseline: Any
    among: Any
    basis: Any
    guide: Any
    slack: Any
    norm: str
    assume: Any
    solver: str
    num_steps: Any
    ci_level: float | None
    simultaneous: bool
    rng_key: Any
    progress_bar: bool | None

    def __post_init__(self) -> None:
        one_of("estimand", self.estimand, ("mean", "slope", "shift"))
        if isinstance(self.basis, str):
            one_of("basis", self.basis, ("auto",))
        elif isinstance(self.basis, type) or not callable(self.basis):
            raise ValueError(
                "`basis` must be 'auto', a basis such as PolynomialBasis(2), or a function of x; "
                f"got {self.basis!r}."
            )
        if isinstance(self.guide, type) and issubclass(self.guide, AutoGuide):
            self.guide = self.guide()
        self.guide = None if _is_auto(self.guide) else self.guide
        if self.guide is not None and not isinstance(self.guide, AutoGuide):
            raise ValueError(
                "`guide` must be 'auto', AutoLinear, AutoSmooth, AutoFree or AutoNeural; got "
                f"{self.guide!r}. A guide of your own goes to `OptimizeBounds`."
            )
        one_of("solver", self.solver, ("auto", "exact", "lagrangian"))
        self.num_steps = (
            None if _is_auto(self.num_steps) else whole_number("num_steps", self.num_steps, least=1)
        )
        self.ci_level = confidence_level(self.ci_level)
        self.assume = as_assumptions(self.assume)
        if any(isinstance(item, Leak) for item in self.assume):
            raise ValueError(
                "`assume` takes no Leak here; `mediator_bounds` has the `leak` keyword."
            )
        if not isinstance(self.rng_key, int):
            self.rng_key = int(generator(self.rng_key).integers(1 << 31))
        Lagrangian(
            Slope("y", wrt="x", among=self.among),
            slack=self.slack,
            norm=self.norm,
            assume=self.assume,
        )


def _sites(table: Table) -> tuple[dict[str, Array], dict[str, Any]]:
    """The model's data, and the names of its columns."""
    data, names = {}, {"rows": table.row_names}
    for site, role in SITES.items():
        if table.names.get(role):
            block, names[site] = table.blocks[role], table.names[role]
            data[site] = block[:, 0] if block.shape[1] == 1 and site not in "zw" else block
    for role, columns in table.groups.items():
        for position, (name, codes) in enumerate(columns.items()):
            data[f"{role} {position}"], names[f"{role} {position}"] = codes, [name]
    data |= {} if table.weights is None else {"weights": table.weights}
    for values in data.values():
        values.flags.writeable = False  # they are our own copies, so the routine need make none
    return data, names


def run_job(
    table_like: Any, roles: dict[str, Any], options: Options, leak: Leak | None = None
) -> Bounds:
    table = load(table_like, roles, options.among)
    check_relations(table)
    estimand, options.at, options.baseline = make_estimand(
        options.estimand,
        options.at,
        options.baseline,
        None if isinstance(options.among, Mapping) else options.among,
        table,
    )
    (data, names), automatic = _sites(table), isinstance(options.basis, str)
    basis = HarmonicBasis() if automatic else options.basis
    basis = basis if isinstance(basis, Basis) else FunctionBasis(basis)
    basis = basis.fit(data["m" if leak else "x"], data["y"], weights=table.weights)
    assume = (*([leak] if leak else []), *options.assume)
    routine = OptimizeBounds(
        mediator_model if leak else instrument_model,
        options.guide,
        _adam(),
        Lagrangian(
            estimand, slack=options.slack, norm=options.norm, assume=assume, nonparametric=automatic
        ),
        confounded={"theta": ["x", "m"] if leak else ["x"]},
        ci_level=options.ci_level,
        simultaneous=options.simultaneous,
        classes=STANDARD_MODELS,
        names=names
        | {"theta": [repr(basis)]}
        | ({"among": options.among} if isinstance(options.among, Mapping) else {}),
    )
    if options.solver == "lagrangian" or (
        options.solver == "auto" and options.guide and options.guide.hidden
    ):
        result = routine.run(
            options.rng_key, options.num_steps, basis, data, progress_bar=options.progress_bar
        )
    else:
        result = routine.solve(options.rng_key, basis, data, progress_bar=options.progress_bar)
    columns = {name: column.storable() for name, column in table.observed.items()}
    source = Source(columns, table.used, describe_call(roles, vars(options), leak, table))
    return replace(result.bounds, num_dropped=table.dropped, source=source)

"""A NumPyro model on its data, as a causal graph that can be rerun at any values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from ..core.arrays import Array, as_matrix, evenly, floats, location_scale, regress, side_by_side
from ..core.sample import Sample, renumbered
from ..distributions.flow import Flow
from ..distributions.margin import Frame, Margin, within
from .bound_model import BoundModel
from .handlers import Message, rerun
from .inputs import Inputs
from .sites import Latent, Points, Site, from_noise, noise_interval, unwrapped


@dataclass(frozen=True, eq=False)
class Graph:
    """A model with its data. Make one with :func:`numpyro_bounds.model.tracing.trace_graph`.

    :ivar sites: the outcome's ancestors, in the model's order.
    :ivar others: the values of the model's other observed sites and tags.
    :ivar confounded: the sites whose noises some latent depends on.
    :ivar parents: the sites that the outcome depends on directly.
    :ivar response: says that the outcome is a ``Response`` of the units' latents themselves.
    :ivar origin: each row's position in the model's own ``size`` rows.
    :ivar positions: for each of those that is in use, its row here; identical ones share a row.
    :ivar effects: each row's level in each set of fixed effects.
    :ivar names: the user's names for a site's columns.
    """

    model: BoundModel
    sites: dict[str, Site]
    others: dict[str, Array]
    latents: dict[str, Latent]
    confounded: tuple[str, ...]
    outcome: str
    y: Array
    sample: Sample
    size: int
    origin: Array
    positions: Array
    parents: frozenset[str] = frozenset()
    response: bool = True
    effects: dict[str, Array] = field(default_factory=dict)
    names: Mapping[str, Any] = field(default_factory=dict)

    def named(self, *roles: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.role in roles]

    def labels(self, *sites: str) -> list[str]:
        """The names of the sites' columns."""
        found: list[str] = []
        for name in sites:
            width = self.sites[name].width if name in self.sites else 1
            found += self.names.get(
                name, [name] if width == 1 else [f"{name}[{j}]" for j in range(width)]
            )
        return found

    def columns_given(self, *sites: str) -> list[str]:
        """The same, with a category's dummies, named "column=level", as their one column."""
        return list(dict.fromkeys(name.partition("=")[0] for name in self.labels(*sites)))

    @property
    def causes(self) -> list[str]:
        """The treatments or mediators that the outcome depends on directly."""
        return [name for name in self.named("root", "flow") if name in self.parents]

    @property
    def exogenous(self) -> list[str]:
        """The sites that vary at a fixed node."""
        return [n for n in self.named("instrument", "root", "flow") if n not in self.confounded]

    @property
    def instrumented(self) -> bool:
        """Whether it is the plain instrument graph: Z → X → Y, with X and Y confounded."""
        instruments = self.named("instrument")
        plain = list(self.confounded) == self.causes and self.exogenous == instruments
        return plain and bool(instruments) and self.parents.isdisjoint(instruments)

    @property
    def own(self) -> dict[str, Latent]:
        """The latents that each unit has its own value of: θ."""
        return {name: latent for name, latent in self.latents.items() if latent.noises is not None}

    def shared(self, sites: Sequence[str]) -> dict[str, Latent]:
        """The latents of all units that move any of these sites."""
        shared = {name: k for name, k in self.latents.items() if k.noises is None}
        return {name: latent for name, latent in shared.items() if latent.moves & set(sites)}

    @property
    def tied(self) -> bool:
        return any(self.sites[name].tied for name in self.confounded)

    @cached_property
    def outcome_scale(self) -> tuple[float, float]:
        """The outcome's mean and standard deviation."""
        center, scale = location_scale(self.y, self.sample.weights)
        return float(center), float(scale)

    @cached_property
    def working(self) -> tuple[Array, Sample]:
        """The rows on which models are chosen and nodes are placed."""
        return self.sample.thinned(sum(site.width for site in self.sites.values()))

    def descendants(self, names: Sequence[str]) -> list[str]:
        found = set(names)
        for name, site in self.sites.items():
            found |= {name} if found.intersection(site.parents) else set()
        return [name for name in self.sites if name in found and name not in names]

    def matrix(self, names: Sequence[str], rows: slice | Array = slice(None)) -> Array:
        return side_by_side([self.sites[name].value[rows] for name in names], len(self.y[rows]))

    def split(self, names: Sequence[str], matrix: Array) -> dict[str, Array]:
        """The inverse of :meth:`matrix`. A site of whole numbers keeps to them."""
        ends, values = np.cumsum([self.sites[name].width for name in names], dtype=int), {}
        for name, part in zip(names, np.split(matrix, ends, axis=1), strict=False):
            whole = self.sites[name].value.dtype.kind in "iu"
            part = np.rint(part).astype(int) if whole else part
            values[name] = part.reshape(-1, *self.sites[name].event)
        return values

    def columns(self, name: str) -> list[int]:
        """Where a confounded site's noises stand among the node's."""
        owners = [n for n in self.confounded for _ in range(self.sites[n].width)]
        return [column for column, owner in enumerate(owners) if owner == name]

    @property
    def flows(self) -> dict[int, Margin]:
        """The margin behind each of the node's noises that has one."""
        pairs = [zip(self.columns(n), self.sites[n].margins, strict=False) for n in self.confounded]
        return {column: margin for site in pairs for column, margin in site}

    def take(self, rows: Array, positions: Array, sample: Sample) -> "Graph":
        """The graph on some of its rows."""

        def taken(values: Array) -> Array:
            return np.take(values.T, rows, axis=-1).T

        return replace(
            self,
            sites={name: replace(s, value=taken(s.value)) for name, s in self.sites.items()},
            others={name: taken(values) for name, values in self.others.items()},
            effects={name: renumbered(codes[rows]) for name, codes in self.effects.items()},
            y=self.y[rows],
            origin=self.origin[rows],
            positions=positions,
            sample=sample,
        )

    def with_values(self, values: Mapping[str, Any]) -> "Graph":
        """The graph with other values of some shared latents."""
        changed = {name: replace(self.latents[name], value=v) for name, v in values.items()}
        return replace(self, latents=self.latents | changed)

    def with_flow(self, name: str, flow: Flow, parents: Sequence[str]) -> "Graph":
        """The graph with an ``AutoFlow`` site's flow in place."""
        site = replace(
            self.sites[name], parents=tuple(parents), margins=flow.transform.margins, fitted=flow
        )
        return replace(self, sites=self.sites | {name: site})

    def run(self, points: Points, whole: bool = False) -> dict[str, Message]:
        """The message of each site before the outcome; with ``whole``, of the outcome too."""
        values = {
            name: points.values[name] if name in points.values else site.value[points.index]
            for name, site in self.sites.items()
            if site.derived
        }
        derived = {name: {"value": value} for name, value in values.items()}

        def decide(msg: Message) -> Array:
            name, site = msg["name"], self.sites.get(msg["name"])
            if name in self.latents:
                return self.latents[name].for_rows(len(points))
            if site is None:
                return self.others[name][points.index] if name in self.others else msg["value"]
            if site.fitted is not None and not (whole and name not in points.noises):
                given = side_by_side([values[parent] for parent in site.parents], len(points))
                msg["fn"] = site.fitted(given)
            if name in points.values:
                values[name] = points.values[name]
            elif name in points.noises:
                values[name] = from_noise(unwrapped(msg["fn"]), points.noises[name], site.event)
            else:
                values[name] = site.value[points.index]
            return values[name]

        def plate(size: int) -> Array:
            return self.origin[points.index] if size == self.size else None

        by_row = self.model.by_row(self.origin[points.index]) if self.model.size else None
        last = self.outcome if whole else list(self.sites)[-1]
        return derived | rerun(partial(self.model, by_row), decide, plate, last)

    def settle(self, points: Points) -> Points:
        """The same points with the value of every site spelt out."""
        messages = self.run(points)
        return Points(points.rows, {n: np.asarray(messages[n]["value"]) for n in self.sites})

    def outcome_at(self, points: Points) -> Any:
        """The outcome's distribution, with the latents at their values."""
        return unwrapped(self.run(points, whole=True)[self.outcome]["fn"])

    def features(self, points: Points) -> Array:
        """ψ at the points, for a ``Response`` outcome."""
        features = floats(self.outcome_at(points).features)
        return np.broadcast_to(features, (len(points), features.shape[-1]))

    def signature(self) -> list[Array]:
        """The model's distributions at a few rows, which change if the model does."""
        messages = self.run(Points(np.arange(min(len(self.y), 3))), whole=True)
        observed = [messages[n]["fn"] for n in [*self.named("root", "flow"), self.outcome]]
        return [np.array(leaf) for leaf in jax.tree.leaves(observed)]

    @cached_property
    def _scales(self) -> dict[str, tuple[Array, Array]]:
        names = self.named("covariate", "root")
        return {n: location_scale(self.matrix([n]), self.sample.weights) for n in names}

    def _standardised(self, name: str, value: Array) -> Array:
        return (as_matrix(value) - self._scales[name][0]) / self._scales[name][1]

    def intervals(self, names: Sequence[str], points: Points) -> dict[str, tuple[Array, Array]]:
        """The noises of some sites, as the ends of their intervals."""
        messages, found = self.run(points), {}
        with jax.enable_x64(True):
            for name in names:
                value = messages[name]["value"]
                if self.sites[name].role == "flow":
                    found[name] = noise_interval(name, unwrapped(messages[name]["fn"]), value)
                else:
                    found[name] = (self._standardised(name, value),) * 2
        return found

    def conditioners(self, name: str, points: Points) -> list[Array]:
        """What each of a flow site's margins is given at the points."""
        msg = self.run(points)[name]
        fn = unwrapped(msg["fn"])
        columns = fn.transform.columns(msg["value"])
        return [
            fn.transform.conditioners(floats(fn.given), columns[:j]) for j in range(len(columns))
        ]

    def covariates(self, rows: slice | Array) -> Array:
        """The standardised covariates."""
        blocks = [self._standardised(n, self.sites[n].value[rows]) for n in self.named("covariate")]
        return side_by_side(blocks, len(self.y[rows]))

    def _with_constant(self, rows: Array) -> Array:
        return np.column_stack([np.ones(len(rows)), self.covariates(rows)])

    @cached_property
    def _expectations(self) -> Array:
        """The linear regression of the other sites on the covariates."""
        rows, sample = self.working
        values = self.matrix(self.named("instrument", "root", "flow"), rows)
        return regress(self._with_constant(rows), values, sample.weights)

    def _frames(self, rows: Array) -> dict[int, Frame]:
        rows = rows if self.named("covariate") else rows[:1]
        expected = self._with_constant(rows) @ self._expectations
        points = Points(rows, self.split(self.named("instrument", "root", "flow"), expected))
        frames = {}
        for name in (name for name in self.confounded if self.sites[name].margins):
            parts = zip(self.sites[name].margins, self.conditioners(name, points), strict=True)
            for column, (margin, given) in zip(self.columns(name), parts, strict=True):
                frames[column] = margin.frame(margin.features(given))
        return frames

    def inputs(self, points: Points, frames: bool = False) -> Inputs:
        """The node of each point, found by inverting its confounded sites."""
        found = self.intervals(self.confounded, points).values()
        low, high = (side_by_side([ends[i] for ends in found], len(points)) for i in (0, 1))
        return self._inputs(points, low, high, frames)

    def node_inputs(self, units: Points, frames: bool = False) -> Inputs:
        """The node of each unit, whose noises are known exactly."""

        def scaled(name: str) -> Array:
            return self._standardised(name, self.sites[name].value[units.index])

        parts = [units.noises[n] if n in units.noises else scaled(n) for n in self.confounded]
        noise = side_by_side(parts, len(units))
        return self._inputs(units, noise, noise, frames)

    def _inputs(self, points: Points, low: Array, high: Array, frames: bool) -> Inputs:
        found = self._frames(points.rows) if frames else {}
        return Inputs(points.rows, low, high, self.covariates(points.index), found)

    def units(self, rows: Array, shares: Array = None) -> Points:
        """Rows as units: with the noise of each flow site, drawn in its interval if it is tied."""
        shares = evenly(rows) if shares is None else shares
        noises = {}
        for name, (low, high) in self.intervals(self.named("flow"), Points(rows)).items():
            noises[name] = low.copy()
            for column in np.flatnonzero((high > low).any(axis=0)):
                noises[name][:, column] = within(low[:, column], high[:, column], shares)
                shares = np.random.default_rng(0).permutation(shares)
        return Points(rows, {}, noises)

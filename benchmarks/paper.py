"""The paper's figures: all 13 instrument designs and both mediator designs.

    python benchmarks/paper.py [figure's path]

The first treatment varies over its central range, with the others at zero.
"""

import sys
import time
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import bound, header, row

import numpyro_bounds as nb
from numpyro_bounds.report.yardsticks import naive_regression


def block(study, role):
    names = study.roles[role]
    return np.column_stack([study.data[name] for name in np.atleast_1d(names)])


def at_the_papers_settings(study, at):
    """A quadratic basis, and the misfit limited at each of 100 random rows."""
    mediated = "leak" in study.roles
    roles = ("treatment", "mediator") if mediated else ("instrument", "treatment")
    source, cause = (block(study, role) for role in roles)
    flow, basis = nb.fit_flow(None, cause, given=source), nb.PolynomialBasis(2).fit(cause)

    def model():
        if mediated:
            given = numpyro.sample("x", dist.Normal().expand([2]).to_event(1), obs=source)
        else:
            given = nb.instrument("z", source)
        value = numpyro.sample("m" if mediated else "x", flow(given), obs=cause)
        theta = numpyro.sample("theta", dist.Normal().expand([basis.size]).to_event(1))
        numpyro.sample("y", nb.Response(basis(value), theta), obs=study.data["y"])

    assume = [nb.Leak(study.roles["leak"], site="m")] if mediated else []
    loss = nb.Lagrangian(
        nb.Mean("y", do={"x": at}),
        slack=0.3 if mediated else 0.2,
        norm="max",
        points=100,
        assume=assume,
    )
    confounded = {"theta": ["x", "m"] if mediated else ["x"]}
    return (
        nb.OptimizeBounds(model, nb.AutoSmooth(model), None, loss, confounded=confounded)
        .solve(0)
        .bounds
    )


def draw(name, ax):
    study = nb.datasets.simulate(name)
    x = block(study, "treatment")
    grid = np.linspace(*np.quantile(x[:, 0], [0.05, 0.95]), 20)
    at = np.outer(grid, np.eye(x.shape[1])[0])
    truth, cells = study.truth(at), []
    runs = [
        ("the paper's settings", at_the_papers_settings, "#d9a441"),
        ("our defaults", lambda s, at: bound(s, at=at), "#1f6fb2"),
    ]
    for label, solve, colour in runs:
        began = time.perf_counter()
        bounds = solve(study, at)
        seconds, covered = (
            time.perf_counter() - began,
            (bounds.ci_lower <= truth) & (truth <= bounds.ci_upper),
        )
        width = np.mean(bounds.ci_upper - bounds.ci_lower) / study.data["y"].std()
        cells += [f"{covered.mean():.0%}", f"{width:.2f}", f"{seconds:.1f}"]
        ax.fill_between(
            grid, bounds.ci_lower, bounds.ci_upper, color=colour, alpha=0.4, lw=0, label=label
        )
    row(name, *cells)
    ax.plot(grid, truth, "k", label="truth")
    ax.plot(
        grid,
        naive_regression(bounds.snapshot.question),
        "--",
        color="#666666",
        label="naive regression",
    )
    if (two_stage := bounds.diagnostics().two_stage) is not None:
        ax.plot(grid, two_stage, ":", color="#b2221f", label="two-stage least squares")
    ax.set_title(name, size="medium")


if __name__ == "__main__":
    warnings.simplefilter("ignore", nb.BoundsWarning)
    figure, axes = plt.subplots(5, 3, figsize=(11, 13), layout="constrained")
    header("design", "paper: covered", "width", "seconds", "defaults: covered", "width", "seconds")
    for name, ax in zip(nb.datasets.PAPER, axes.flat, strict=True):
        draw(name, ax)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.supxlabel("x*, the first treatment")
    figure.supylabel("E[Y | do(x*)]")
    figure.savefig(
        sys.argv[1] if sys.argv[1:] else Path(__file__).parent.parent / "docs/figures/paper.png",
        dpi=80,
    )

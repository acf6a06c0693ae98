"""How close the solvers come to a closed form and to each other, and what a progress bar costs."""

import contextlib
import io
import time

import numpy as np
from common import bound, header, row

import numpyro_bounds as nb

GRID = np.linspace(-4, 4, 20)


def width(study, **options):
    shared = {"at": GRID, "basis": nb.PolynomialBasis(2), "slack": 0.1, "ci_level": None}
    bounds = bound(study, assume=[nb.RankInvariance()], **shared, **options)
    return bounds.upper - bounds.lower


def closed_form(study, a, s):
    nodes, weights = np.polynomial.hermite_e.hermegauss(10)
    d = (GRID[:, None] - s * nodes) / a
    return (
        0.2
        * study.data["y"].std()
        * np.sqrt((1 + d**2 + (d**2 - 1) ** 2 / 2) @ weights / weights.sum())
    )


def ratios(name, a, s):
    study = nb.datasets.simulate(name, 50_000)
    yield (
        "AutoFree, exact / closed form",
        width(study, guide=nb.AutoFree) / closed_form(study, a, s),
    )
    for norm in ("rms", "max"):
        steps = {"norm": norm, "solver": "lagrangian", "num_steps": 1000}
        for guide in (nb.AutoSmooth, nb.AutoFree):
            exact = width(study, guide=guide, norm=norm)
            yield (
                f"{guide.__name__}, {norm}: Lagrangian / exact",
                width(study, guide=guide, **steps) / exact,
            )
        neural = width(study, guide=nb.AutoNeural, **steps)
        yield f"AutoNeural / AutoFree, {norm}", neural / exact
        longer = width(study, guide=nb.AutoNeural, **{**steps, "num_steps": 4000})
        yield f"AutoNeural, {norm}: 4,000 steps / 1,000", longer / neural


def seconds(study, shown):
    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        width(study, guide=nb.AutoNeural, num_steps=3000, progress_bar=shown)
    return time.perf_counter() - began


if __name__ == "__main__":
    header("ratio of widths, least to greatest", "lin1", "lin2")
    for (label, weak), (_, strong) in zip(
        ratios("lin1", 0.5, 10**0.5), ratios("lin2", 3, 1.25**0.5), strict=True
    ):
        row(label, *(f"{found.min():.3f} to {found.max():.3f}" for found in (weak, strong)))
    study = nb.datasets.simulate("lin2")
    shown, hidden = np.median(
        [[seconds(study, flag) for flag in (True, False)] for _ in range(7)], axis=0
    )
    print(f"\nA run with its progress bar takes {shown / hidden:.2f} times as long as one without.")

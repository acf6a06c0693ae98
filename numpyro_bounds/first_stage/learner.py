"""Learners for structure that no term captures: boosted trees, cells' means and waves."""

import numpy as np

from ..core.arrays import Array, chunks, few_levels, fingerprint, gram, inverse_root, side_by_side
from ..core.sample import Sample, group_totals

FOLDS = 4
# More rows than this for each fit improve the predictions too little for their time.
TRAINING_ROWS = 75_000
# There is a wave for every so many rows, up to the second of these.
ROWS_A_WAVE, MOST_WAVES = 8, 500
# With fewer rows than this for each cell, their means would use up too much of the instrument.
ROWS_A_CELL = 3
# The waves' typical frequency is chosen among these, in radians for each standard deviation.
FREQUENCIES = (1.0, 2.0, 4.0)


def assign_folds(columns: Array, groups: Array | None, count: int = FOLDS) -> Array:
    """Deal out the rows, or whole groups, in an order that depends on their values alone."""
    marks = fingerprint(columns)
    marks = marks if groups is None else np.bincount(groups, marks) / np.bincount(groups)
    # Dealing in turn would put neighbours in different folds, which is not a random split.
    folds = np.empty(len(marks), int)
    dealt = np.random.default_rng(0).permutation(len(marks)) % count
    folds[np.argsort(marks.round(10), kind="stable")] = dealt
    return folds if groups is None else folds[groups]


def cross_fitted(covariates: Array, targets: Array, sample: Sample) -> Array:
    """Each row's prediction of each target, from trees that saw neither it nor its cluster."""
    from sklearn.ensemble import HistGradientBoostingRegressor  # 0.5 s that the import is spared
    from threadpoolctl import threadpool_limits

    folds = assign_folds(np.hstack([covariates, targets]), sample.clusters)
    # Rounding keeps the last bits, which change with the rows' order, from choosing a split.
    covariates, targets = covariates.round(6), targets.round(6)
    predictions = np.zeros_like(targets)
    for fold in np.unique(folds):
        training = np.flatnonzero(folds != fold)
        training = training[:: -(-len(training) // TRAINING_ROWS)]
        weights = sample.weights[training] / sample.weights[training].mean()
        trees = HistGradientBoostingRegressor(
            learning_rate=0.15,
            max_iter=int(np.clip(len(training) ** 0.5, 40, 200)),
            min_samples_leaf=10,
            max_leaf_nodes=int(np.clip(len(training) / 150, 12, 31)),
            early_stopping=False,
            random_state=0,
        )
        weights = weights if np.ptp(weights) else None
        # Threads gain little on so few rows, and are ten times slower if the cores are busy.
        with threadpool_limits(1, "openmp"):
            for column, target in enumerate(targets.T):
                trees.fit(covariates[training], target[training], weights)
                predictions[folds == fold, column] = trees.predict(covariates[folds == fold])
    return predictions


def cell_fit(covariates: Array, targets: Array, sample: Sample) -> tuple[Array, Array] | None:
    """As :func:`smooth_fit`, by the mean at each of the covariates' values, if those are few."""
    if (cells := few_levels(covariates, int(sample.units / ROWS_A_CELL))) is None:
        return None
    count, codes, weights = len(cells[0]), cells[1], sample.weights
    means = group_totals(codes, weights, targets, count) / np.bincount(codes, weights)[:, None]
    return means[codes], weights @ (targets - means[codes]) ** 2 / (1 - count / sample.draws)


def smooth_fit(covariates: Array, targets: Array, sample: Sample) -> tuple[Array, Array]:
    """Least squares on random Fourier features, and the variance of the noise that it finds.

    It overfits on purpose. What it leaves is then orthogonal to every smooth function, where trees
    leave a little of one, which biases a slope by more than its standard error. Overfitting an
    instrument does no harm, as its noise is independent of the confounding.
    """
    from sklearn.kernel_approximation import RBFSampler

    rows, few = sample.thinned(most=TRAINING_ROWS)
    count, fits = int(min(few.units / ROWS_A_WAVE, MOST_WAVES)) + 1, []
    for frequency in FREQUENCIES:
        waves = RBFSampler(gamma=frequency**2 / 2, n_components=count, random_state=0)
        features = side_by_side([waves.fit_transform(covariates[rows]), targets[rows]], len(rows))
        products = gram(features, few.weights)
        root = inverse_root(products[:count, :count], 1e-10)
        explained = root.T @ products[:count, count:]
        left = np.diag(products)[count:] - (explained**2).sum(axis=0)
        fits.append((left / (1 - root.shape[1] / few.draws), waves, root @ explained))
    noise, waves, slopes = min(fits, key=lambda fit: fit[0].sum())
    parts = [waves.transform(covariates[some]) @ slopes for some in chunks(len(targets), count)]
    return np.clip(np.vstack(parts), targets.min(axis=0), targets.max(axis=0)), noise


def local_variance(covariates: Array, values: Array) -> Array:
    """The variance of each column among rows with nearly the same covariates.

    It needs no model, so unlike a regression's residual it holds no error of approximation.
    """
    from scipy.spatial import KDTree  # 0.1 s that the import is spared

    # The jitter picks a neighbour at random among rows with equal covariates.
    points = covariates + 1e-9 * np.random.default_rng(0).normal(size=covariates.shape)
    nearest = KDTree(points).query(points, 2)[1][:, 1]
    return np.mean((values - values[nearest]) ** 2, axis=0) / 2

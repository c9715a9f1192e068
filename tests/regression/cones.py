"""Separation by SciPy's linear programs, and random small designs to try it on."""

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import linprog


def constraints(X, y, kind):
    """Rows a with a·d ≥ 0, and rows with a·d = 0, for a direction d that harms no observation."""
    if kind == "poisson":
        return -X[y == 0], X[y > 0]
    if kind == "binomial":  # of two trials
        return np.concatenate([-X[y == 0], X[y == 2]]), X[y == 1]
    logits = np.eye(3 if kind == "multinomial" else 2)[:, 1:]
    rows = [
        np.kron(logits[int(seen)] - logit, x)
        for x, seen in zip(X, y, strict=True)
        for other, logit in enumerate(logits)
        if other != seen
    ]
    return np.array(rows), np.zeros((0, len(rows[0])))


def limits(X, y, kind, functions=None):
    """0 for each coefficient, or function of them, that stays finite; else ±inf or NaN."""
    above, level = constraints(X, y, kind)
    d = above.shape[1]
    functions = np.eye(d) if functions is None else functions
    span = null_space(level) if len(level) else np.eye(d)
    if not span.size:
        return np.zeros(len(functions))

    def can_gain(gain):
        found = linprog(-gain @ span, -above @ span, np.zeros(len(above)), bounds=(-1, 1))
        return -found.fun > 1e-7

    if not can_gain(above.sum(0)):
        return np.zeros(len(functions))
    signs = {(0, 0): 0, (1, 0): np.inf, (0, 1): -np.inf, (1, 1): np.nan}
    return np.array([signs[can_gain(f), can_gain(-f)] for f in functions])


def designs(rng, count, rows, columns, kind):
    """Designs of full rank whose columns are flags, small whole numbers or real, with responses."""
    Xs, ys = [], []
    while len(Xs) < count:
        choices = (
            rng.random((rows, columns)) < rng.uniform(0.1, 0.5, columns),
            rng.integers(-2, 3, (rows, columns)),
            rng.normal(size=(rows, columns)),
        )
        X = np.choose(rng.integers(0, rng.integers(1, 4), columns), choices).astype(float)
        X[:, 0] = 1 if rng.random() < 0.8 else X[:, 0]
        if np.linalg.matrix_rank(X) < columns:
            continue
        z = X @ rng.normal(size=(columns, 2)) * rng.uniform(0, 2)
        if kind == "poisson":
            y = rng.poisson(np.exp(np.minimum(z[:, 0] - 1.5, 3)))
        elif kind == "multinomial":
            y = (np.c_[np.zeros(rows), z] + rng.gumbel(size=(rows, 3))).argmax(1)
        else:
            y = rng.binomial(2 if kind == "binomial" else 1, 1 / (1 + np.exp(-z[:, 0])))
        Xs.append(X)
        ys.append(y)
    return np.array(Xs), np.array(ys, float)

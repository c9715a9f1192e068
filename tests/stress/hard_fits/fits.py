"""What the cases of `fit` share: the call, and the ways to read its result."""

import math

import jax
import jax.scipy.special
import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits.case import Case
from tests.stress.hard_fits.jets import (
    LONG,
)


def columns(parts):
    return np.hstack([np.asarray(part, float).reshape(len(part), -1) for part in parts])


def named(result):
    return columns(result.params.values()), columns(result.stderr.values())


def natural(result):
    errors = np.sqrt(np.asarray(result.cov, float).diagonal(0, 1, 2))
    return columns(jax.tree.leaves(result.eta)), errors


def entries(*places):
    """For named parameters of which some are redundant."""
    return lambda result: [part[:, places] for part in named(result)]


def case(make, draw, log_density, read=named, **options):
    def fit(g):
        fixed = {name: a[:, 0] for name, a in g.items() if name not in ("x", "weights")}
        return ef.fit(make(**fixed), g.x, weights=g.weights)

    return Case(draw, log_density, fit, read, from_cov=read is natural, **options)


def of_counts(*given, **options):
    return case(*given, squeezes=0, **options)


def spread(g, values):
    """The values less their mean, that mean, and their standard deviation."""
    centre = g.mean(values)
    return values - centre, centre, np.sqrt(g.mean((values - centre) ** 2)) + 1e-18 * np.abs(centre)


def is_resolved(g, eps, *found):
    """Whether a long double's last digit is well under a normal's standard error."""
    columns = [spread(g, x) for x in g.x.reshape(*g.weights.shape, -1).transpose(2, 0, 1)]
    correlation = len(columns) > 1 and g.mean(math.prod(u / sd for u, _, sd in columns))
    offset = np.max([np.abs(centre) / sd for _, centre, sd in columns], 0)
    left, count = 1 - correlation**2, g.weights.sum(1, keepdims=True)
    return (left > 1e-7) & (np.finfo(LONG).eps * offset * np.sqrt(count / left) < 1e-5)


def x_log_x(g):
    return g.x * np.log1p(g.x)

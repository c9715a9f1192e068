"""The cases of `em`: mixtures of two members, from its own starts, and censored rows."""

import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits import continuous, counts, fits
from tests.stress.hard_fits.case import Case
from tests.stress.hard_fits.jets import (
    exp,
    log,
    log1mexp,
    log1p,
    log_ndtr,
    logaddexp,
    softplus,
    value_of,
    where,
)

F = ef.families


def _mixture(family, draw_member, log_density, positive, **options):
    """The parameters are the log odds of the first member, then each of the family's for both.

    The `positive` ones are logarithms, so that a maximum on an edge is stationary.
    """

    def draw(d):
        (x, first), (y, second), share = draw_member(d), draw_member(d), d.uniform(0.05, 0.95)
        pairs = zip(first, second, positive, strict=True)
        members = [np.log(p) if logged else p for *pair, logged in pairs for p in pair]
        return np.where(d.rng.random(d.shape) < share, x, y), [
            np.log(share / (1 - share)),
            *members,
        ]

    def density(g, odds, *both):
        first, second = (
            log_density(
                g.x,
                *(exp(p) if logged else p for p, logged in zip(both[k::2], positive, strict=True)),
            )
            for k in (0, 1)
        )
        return logaddexp(first - softplus(-odds), second - softplus(odds))

    def fit(g):
        return ef.em(ef.latent.mixture(family, 2), g.x, weights=g.weights, progress=False)

    logged = np.repeat([True, *positive], 2)

    def read(result):
        found = fits.columns(result.params.values()).astype(np.longdouble)
        found = np.where(logged, np.log(found.clip(1e-300)), found)
        return np.c_[found[:, 0] - found[:, 1], found[:, 2:]], None

    options |= {"logged": np.flatnonzero(logged[1:]), "may_be_flat": True, "share": 0.5}
    return Case(draw, density, fit, read, **options)


def _draw_normal(d):
    mean, sd = d.unit * (d.offset + d.signed(-0.5, 1.5)), d.unit * d.decades(-1, 0.5)
    return d.rng.normal(mean, sd, d.shape), (mean, sd**2)


def _draw_poisson(d):
    rate = d.decades(-1, 1) * np.abs(d.offset).clip(1) ** 0.4
    return d.rng.poisson(rate, d.shape), [rate]


def _poisson(x, rate):
    """Without terms that cancel. Where members coincide, the judge goes by tiny gains in this."""
    near = x * where(2 * value_of(rate) > x, log1p((rate - x) / x), log(rate / x)) - (rate - x)
    return where(x > 0, near + counts.poisson(x, x), -rate)


def _draw_gamma(d):
    shape = d.decades(-0.5, 3)
    rate = shape / d.unit * d.decades(-1, 1)
    return d.rng.gamma(shape, 1 / rate, d.shape), (shape, rate)


def _censored(make, draw_complete, log_density, log_tails, fixed=lambda d: {}):
    """Rows beyond a cut are open intervals, and in some samples the rest are binned."""

    def draw(d, **fixed):
        x, parameters = draw_complete(d, **fixed)
        edges = np.sort(x[:, :7], 1)
        bin_of = (x[..., None] > edges[:, None]).sum(-1)
        edges = np.pad(edges, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        bins = [np.take_along_axis(edges, bin_of + k, 1) for k in (0, 1)]
        x = np.roll(x, -7, 1)
        cut = np.take_along_axis(edges, d.rng.integers(1, 8, (len(x), 1)), 1)
        ends = np.stack([np.minimum(x, cut), np.where(x > cut, np.inf, x)], -1)
        return d.sometimes(0.3, np.roll(np.stack(bins, -1), -7, 1), ends), parameters

    def density(g, *parameters):
        low, high = g.x.transpose(2, 0, 1)
        (below_low, above_low), (below_high, above_high) = (
            log_tails(g, np.where(np.isfinite(end), end, other), *parameters)
            for end, other in ((low, high), (high, low))
        )
        left = value_of(below_high) < value_of(above_low)
        larger, smaller = where(left, below_high, above_low), where(left, below_low, above_high)
        between = larger + log1mexp(smaller - larger)
        mass = where(np.isinf(low), below_high, where(np.isinf(high), above_low, between))
        return where(low == high, log_density(g, low, *parameters), mass)

    def fit(g):
        family = make(*(a[:, 0] for name, a in g.items() if name not in ("x", "weights")))
        rows = ef.Interval(g.x[..., 0], g.x[..., 1])
        return ef.em(ef.latent.censored(family), rows, weights=g.weights, progress=False)

    return Case(draw, density, fit, fits.named, fixed, squeezes=0, share=0.5, may_lack_errors=True)


def _normal_tails(g, x, mean, variance):
    z = (x - mean) * variance**-0.5
    return log_ndtr(z), log_ndtr(-z)


def _weibull_tails(g, x, scale):
    hazard = x**g.shape * scale**-g.shape
    return log1mexp(-hazard), -hazard


_WEIBULL = continuous.CASES["weibull"]

CASES = {
    "mixture normal": _mixture(F.normal(), _draw_normal, continuous.normal, [False, True]),
    "mixture poisson": _mixture(F.poisson(), _draw_poisson, _poisson, [True], squeezes=0),
    "mixture gamma": _mixture(F.gamma(), _draw_gamma, continuous.gamma, [True, True], squeezes=0.3),
    "censored normal": _censored(
        F.normal, _draw_normal, lambda g, x, *p: continuous.normal(x, *p), _normal_tails
    ),
    "censored weibull": _censored(
        F.weibull,
        continuous.draw_weibull,
        lambda g, x, scale: _WEIBULL.log_density(type(g)(g, x=x), scale),
        _weibull_tails,
        _WEIBULL.fixed,
    ),
}

"""The cases of `fit` whose A is an integral or a sum, truncated families among them."""

import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits.counts import (
    draw_negative_binomial,
    draw_poisson,
    negative_binomial,
    poisson,
)
from tests.stress.hard_fits.fits import case, natural, of_counts, spread, x_log_x
from tests.stress.hard_fits.jets import (
    LONG,
    gammaln,
    log1mexp,
    log1p,
    log_integral,
    log_total,
    value_of,
    where,
)

F = ef.families


def draw_dispersed(d):
    mean, dispersion = d.decades(-0.5, 1.3), d.decades(-0.7, 1.3)
    x = d.rng.gamma(mean * dispersion, 1 / dispersion, d.shape).round().clip(0, 60)
    return x, (dispersion * np.log(mean), -dispersion)


_COUNTS = np.arange(1500, dtype=LONG)[None]
_LOG_FACTORIALS = np.log(_COUNTS.clip(1)).cumsum(1)


def conway_maxwell_poisson(g, first, second):
    partition = log_total(first * _COUNTS + second * _LOG_FACTORIALS)
    return where(value_of(second) < 0, first * g.x + second * gammaln(g.x + 1) - partition, np.nan)


def draw_generalized_inverse_gaussian(d):
    scale, sd = d.unit * d.decades(-1, 1), d.decades(-2, 0.3)
    x = scale * np.exp(sd * d.rng.uniform(-1, 1, (2, *d.shape)).sum(0))
    return x, (0 * sd, 1 / (scale * sd**2), scale / sd**2)


def generalized_inverse_gaussian(g, p, a, b):
    u, centre, sd = spread(g, np.log(g.x))

    def exponent(u):
        return (
            p * u - (a * (np.exp(centre) * np.expm1(u)) + b * (np.exp(-centre) * np.expm1(-u))) / 2
        )

    found = exponent(u) - np.log(g.x) - log_integral(exponent, sd, -2000, 2000)
    return where((value_of(a) > 0) & (value_of(b) > 0), found, np.nan)


def draw_bounds(d):
    low = d.unit * d.signed(-2, 1.5)
    return {"low": low, "high": d.sometimes(0.3, np.inf, low + d.unit)}


def draw_truncated_normal(d, low, high):
    x = (low + d.unit * d.rng.beta(d.decades(-0.5, 2), d.decades(-0.5, 2), d.shape)).clip(low, high)
    variance = x.var(1, keepdims=True)
    return x, (x.mean(1, keepdims=True) / variance, -0.5 / variance)


def truncated_normal(g, first, second):
    u, centre, sd = spread(g, g.x)

    def exponent(u):
        return (first + 2 * centre * second) * u + second * (u * u)

    found = exponent(u) - log_integral(exponent, sd, g.low - centre, g.high - centre)
    return where((value_of(second) < 0) | np.isfinite(g.high), found, np.nan)


def draw_truncated_gamma(d, low, high):
    x = low * (high / low) ** d.rng.beta(d.decades(-0.3, 2), d.decades(-0.3, 2), d.shape)
    return x.clip(low, high), (0 * low, -1 / x.mean(1, keepdims=True))


def truncated_gamma(g, first, second):
    u, centre, sd = spread(g, np.log(g.x))

    def exponent(u):
        return (first + 1) * u + second * (np.exp(centre) * np.expm1(u))

    ends = (np.log(end) - centre for end in (g.low, g.high))
    return exponent(u) - np.log(g.x) - log_integral(exponent, sd, *ends)


def draw_positive_counts(d, size=None):
    x, parameters = draw_poisson(d) if size is None else draw_negative_binomial(d, size)
    return np.maximum(x, 1), parameters


CASES = {
    "conway_maxwell_poisson": of_counts(
        F.conway_maxwell_poisson, draw_dispersed, conway_maxwell_poisson, natural, share=0.25
    ),
    "generalized_inverse_gaussian": case(
        F.generalized_inverse_gaussian,
        draw_generalized_inverse_gaussian,
        generalized_inverse_gaussian,
        squeezes=0.3,
        share=0.25,
    ),
    "truncated normal": case(
        lambda low, high: ef.truncated(F.normal(), low, high),
        draw_truncated_normal,
        truncated_normal,
        natural,
        fixed=draw_bounds,
        squeezes=0.25,
        share=0.5,
    ),
    "truncated gamma": case(
        lambda low, high: ef.truncated(F.gamma(), low, high),
        draw_truncated_gamma,
        truncated_gamma,
        natural,
        fixed=lambda d: {"low": d.unit, "high": d.unit * (1 + d.decades(-1, 4))},
        squeezes=0.25,
        share=0.5,
    ),
    "truncated poisson": of_counts(
        lambda: ef.truncated(F.poisson(), low=1),
        draw_positive_counts,
        lambda g, rate: poisson(g.x, rate) - log1mexp(-rate),
        terms=x_log_x,
        share=0.5,
    ),
    "truncated negative_binomial": of_counts(
        lambda size: ef.truncated(F.negative_binomial(size), low=1),
        draw_positive_counts,
        lambda g, mean: (
            negative_binomial(g.x, mean, g.size) - log1mexp(-g.size * log1p(mean / g.size))
        ),
        fixed=lambda d: {"size": d.decades(-1, 3)},
        terms=x_log_x,
        share=0.5,
    ),
}

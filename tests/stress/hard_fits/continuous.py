"""The cases of `fit` for built-in families of real numbers."""

import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits.fits import case, is_resolved, natural, x_log_x
from tests.stress.hard_fits.jets import (
    PI,
    betaln,
    expm1,
    gammaln,
    log,
    log1p,
    log_i0e,
    sin,
    value_of,
    where,
)

F = ef.families


def normal(x, mean, variance):
    return -((x - mean) * (x - mean) / variance + log(2 * PI * variance)) / 2


def draw_normal(d):
    mean, sd = d.unit * (d.offset + d.signed(-2, 2)), d.unit * d.decades(-1, 2)
    return d.rng.normal(mean, sd, d.shape), (mean, sd**2)


def draw_log_normal(d):
    mean, sd = np.log(d.unit) + d.signed(-2, 1), d.decades(-4, 1)
    return d.rng.lognormal(mean, sd, d.shape), (mean, sd**2)


def gamma(x, shape, rate):
    return shape * log(rate * x) - rate * x - gammaln(shape) - log(x)


def draw_gamma(d):
    shape = d.decades(-2, 6)
    rate = shape / d.unit * d.decades(-3, 3)
    return d.rng.gamma(shape, 1 / rate, d.shape), (shape, rate)


def draw_inverse_gamma(d):
    x, parameters = draw_gamma(d)
    return 1 / x, parameters


def draw_nakagami(d):
    x, (shape, rate) = draw_gamma(d)
    return np.sqrt(x), (shape, shape / rate)


def draw_chi_squared(d):
    df = d.decades(-1.7, 8)
    return d.rng.chisquare(df, d.shape), [df]


def draw_weibull(d, shape):
    scale = d.unit * d.decades(-2, 2)
    return scale * d.rng.weibull(shape, d.shape), [scale]


def draw_pareto(d, scale):
    shape = d.decades(-1, 6)
    return scale * (1 + d.rng.pareto(shape, d.shape)), [shape]


def draw_inverse_gaussian(d):
    mean, ratio = d.unit * d.decades(-2, 2), d.decades(-4, 6)
    return mean * d.rng.wald(1, ratio, d.shape), (mean, mean * ratio)


def inverse_gaussian(g, mean, shape):
    gap = g.x / mean - 1
    return (log(shape / (2 * PI * g.x**3)) - shape * gap * gap / g.x) / 2


def beta(log_x, log_rest, a, b):
    return (a - 1) * log_x + (b - 1) * log_rest - betaln(a, b)


def draw_parts(d, count):
    common = d.decades(-1, 4)
    alpha = [(common * d.decades(-1, 2)).clip(0.02) for _ in range(count)]
    x = np.stack([d.rng.gamma(a, 1, d.shape) for a in alpha], -1)
    return x / x.sum(-1, keepdims=True), alpha


def draw_beta(d, odds=False):
    x, alpha = draw_parts(d, 2)
    return x[..., 0] / (x[..., 1] if odds else 1), alpha


def draw_von_mises(d):
    loc, concentration = d.uniform(-3.2, 3.2), d.decades(-3, 6)
    return d.rng.vonmises(loc, concentration, d.shape), (loc, concentration)


def von_mises(g, loc, concentration):
    half = sin((g.x - loc) / 2)
    return -2 * concentration * half * half - log_i0e(concentration) - np.log(2 * PI)


def draw_continuous_bernoulli(d):
    eta = -d.decades(-3, 5)
    x = np.log1p(d.rng.random(d.shape) * np.expm1(eta)) / eta
    flip = d.sometimes(0.5, 1, 0)
    return np.abs(flip - x), [eta * (1 - 2 * flip)]


def continuous_bernoulli(g, eta):
    rising = value_of(eta) > 0
    falling = where(rising, -eta, eta)
    return falling * np.abs(rising - g.x) - log(expm1(falling) / falling)


CASES = {
    "normal": case(F.normal, draw_normal, lambda g, *p: normal(g.x, *p), judged=is_resolved),
    "log_normal": case(
        F.log_normal, draw_log_normal, lambda g, *p: normal(log(g.x), *p) - log(g.x)
    ),
    "inverse_gaussian": case(F.inverse_gaussian, draw_inverse_gaussian, inverse_gaussian),
    "weibull": case(
        F.weibull,
        draw_weibull,
        lambda g, scale: (
            gamma(g.x**g.shape, 1, scale**-g.shape) + log(g.shape * g.x ** (g.shape - 1))
        ),
        fixed=lambda d: {"shape": d.decades(-1, 1.3)},
    ),
    "pareto": case(
        F.pareto,
        draw_pareto,
        lambda g, shape: log(shape / g.x) - shape * log1p((g.x - g.scale) / g.scale),
        fixed=lambda d: {"scale": d.unit},
    ),
    "gamma": case(F.gamma, draw_gamma, lambda g, *p: gamma(g.x, *p), share=2),
    "inverse_gamma": case(
        F.inverse_gamma, draw_inverse_gamma, lambda g, *p: gamma(1 / g.x, *p) - 2 * log(g.x)
    ),
    "nakagami": case(
        F.nakagami, draw_nakagami, lambda g, m, spread: gamma(g.x**2, m, m / spread) + log(2 * g.x)
    ),
    "chi_squared": case(
        F.chi_squared, draw_chi_squared, lambda g, df: gamma(g.x, df / 2, 0.5), terms=x_log_x
    ),
    "beta": case(F.beta, draw_beta, lambda g, *p: beta(log(g.x), log1p(-g.x), *p), share=2),
    "beta_prime": case(
        F.beta_prime,
        lambda d: draw_beta(d, odds=True),
        lambda g, *p: beta(-log1p(1 / g.x), -log1p(g.x), *p) - 2 * log1p(g.x),
    ),
    "von_mises": case(F.von_mises, draw_von_mises, von_mises),
    "continuous_bernoulli": case(
        F.continuous_bernoulli, draw_continuous_bernoulli, continuous_bernoulli, natural
    ),
}

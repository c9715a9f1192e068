"""The cases of `glm`: designs that are ill-conditioned, all but separated, or in wild units."""

import numpy as np
from scipy import special

import expfam_jax as ef
from tests.stress.hard_fits import by_hand, continuous, counts
from tests.stress.hard_fits.case import Case
from tests.stress.hard_fits.jets import (
    exp,
    gammaln,
    log,
    log1mexp,
    log_ndtr,
    softplus,
    value_of,
    where,
)

F = ef.families
COLUMNS = 4
_TWICE_TOL = {"float64": 2e-3, "float32": 0.1}


def _design(d):
    """An intercept, a column far from zero, one that is nearly a copy of it, and a rare flag."""
    first, second = d.rng.normal(size=(2, *d.shape))
    first[:, 2:3] *= d.sometimes(0.15, d.decades(0.5, 3), 1)  # a row of high leverage
    first += d.sometimes(0.3, d.decades(0, d.digits / 5), 0)
    near = d.sometimes(0.3, first**2, first + d.decades(-d.digits / 4, 0) * second)
    flag = d.rng.random(d.shape) < d.uniform(0.1, 0.5)
    X = np.stack([np.ones(d.shape), first, d.sometimes(0.5, near, second), flag], -1)
    units = 10 ** (d.digits * d.rng.uniform(-0.5, 0.5, (len(X), 1, COLUMNS)))
    return X * d.sometimes(0.3, units, 1)


def _fixed(d, wild):
    offset = d.rng.normal(size=d.shape) * d.decades(-1, 0.7) + d.signed(0, 3)
    return {"X": _design(d), "offset": d.sometimes(0.4 * wild, offset, np.zeros(d.shape))}


def _predictor(g, coef):
    return (
        sum(b * column for b, column in zip(coef, g.X.transpose(2, 0, 1), strict=True)) + g.offset
    )


def _coefficients(d, X, offset, level, spread):
    """Those at which the predictor has about this mean and this standard deviation."""
    slopes = d.rng.normal(size=(len(X), COLUMNS - 1)) * spread / X[..., 1:].std(1) / 2
    z = (X[..., 1:] * slopes[:, None]).sum(-1) + offset
    shift = level - z.mean(1, keepdims=True)
    return z + shift, [shift / X[:, :1, 0], *slopes.T[..., None]]


def _case(family, link, level, spread, sample, log_density, wild=True, **options):
    """`level` and `spread` take the dice; `sample` takes the dice and the predictor."""

    def draw(d, X, offset):
        z, coef = _coefficients(d, X, offset, level(d), spread(d))
        return sample(d, z), coef

    def fit(g):
        return ef.glm(family, g.X, g.x, link=link, offset=g.offset, weights=g.weights)

    def read(result):
        # Under another link the errors are from the expected information, and ours the observed.
        return result.coef, None if link else result.stderr

    def density(g, *coef):
        return log_density(g, _predictor(g, coef))

    options = {"squeezes": 0, "share": 0.75, "bound": _TWICE_TOL} | options
    return Case(draw, density, fit, read, lambda d: _fixed(d, wild), **options)


def _binary(link, mean, log_yes, log_no):
    return _case(
        F.bernoulli(),
        link,
        lambda d: d.uniform(-2, 2),
        lambda d: d.decades(-1, 1.3),
        lambda d, z: d.rng.random(d.shape) < mean(z),
        lambda g, z: where(g.x == 1, log_yes(z), log_no(z)),
    )


def _counts(d, mean):
    return d.rng.poisson(mean.clip(0, 1e9))


def _log_linear(family, **options):
    return _case(
        family,
        None,
        lambda d: d.uniform(-2, 12),
        lambda d: d.decades(-1, 0.6),
        lambda d, z: _counts(d, np.exp(z)),
        lambda g, z: g.x * z - exp(z) - gammaln(g.x + 1),
        **options,
    )


def _over_pearsons_dispersion(g, quasi_likelihood, mean, variance):
    squares = g.mean(np.where(g.weights > 0, (g.x - value_of(mean)) ** 2 / value_of(variance), 0))
    count = g.weights.sum(1, keepdims=True)
    dispersion = np.where(count > COLUMNS, squares * count / (count - COLUMNS), squares)
    return quasi_likelihood / np.where(dispersion > 0, dispersion, 1)


def _has_residuals(g, eps, fitted):
    """A fit that is exact to rounding has no standard error to be judged by."""
    spare = np.minimum((g.weights > 0).sum(1), g.weights.sum(1)) > COLUMNS
    spare &= [len(set(y[w > 0])) > 2 for y, w in zip(g.x, g.weights, strict=True)]
    share = np.sqrt(g.mean(np.where(g.weights > 0, g.x - fitted, 0) ** 2) / g.mean(g.x**2))
    return spare & (share[:, 0] > (1e-11 if eps < 1e-10 else 1e-5))


def _estimated(mean):
    def judged(g, eps, *coef):
        return _has_residuals(g, eps, mean(_predictor(g, coef)))

    return {"has_likelihood": False, "judged": judged}


def _gamma(link, level, spread, mean, wild):
    def sample(d, z):
        shape = d.decades(-0.7, 5)
        return d.rng.gamma(shape, np.abs(np.asarray(mean(z), float)) / shape, d.shape)

    def log_density(g, z):
        return _over_pearsons_dispersion(
            g, continuous.gamma(g.x, 1, 1 / mean(z)), mean(z), mean(z) ** 2
        )

    return _case(F.gamma(), link, level, spread, sample, log_density, wild, **_estimated(mean))


def _normal(link, level, spread, mean, noise, wild):
    def sample(d, z):
        expected = np.asarray(mean(z), float)
        return d.rng.normal(expected, noise(d) * expected.std(1, keepdims=True))

    def log_density(g, z):
        return _over_pearsons_dispersion(g, -(g.x - mean(z)) * (g.x - mean(z)) / 2, mean(z), 1)

    return _case(F.normal(), link, level, spread, sample, log_density, wild, **_estimated(mean))


def _negative_binomial():
    like = _log_linear(F.negative_binomial())

    def draw(d, X, offset):
        z, coef = _coefficients(d, X, offset, d.uniform(0, 8), d.decades(-1, 0.3))
        size = d.decades(-1, 2)
        return _counts(d, d.rng.gamma(size, np.exp(z) / size)), [*coef, size]

    return like._replace(
        draw=draw,
        log_density=lambda g, *p: counts.negative_binomial(g.x, exp(_predictor(g, p[:-1])), p[-1]),
        read=lambda result: (np.c_[result.coef, result.size], None),
        share=0.5,
    )


CASES = {
    "glm logit": _binary(None, special.expit, lambda z: -softplus(-z), lambda z: -softplus(z)),
    "glm probit": _binary("probit", special.ndtr, log_ndtr, lambda z: log_ndtr(-z)),
    "glm cloglog": _binary(
        "cloglog",
        lambda z: -np.expm1(-np.exp(z)),
        lambda z: where(value_of(z) > 9, 0, log1mexp(-exp(z))),
        lambda z: -exp(z),
    ),
    "glm log-binomial": _case(
        F.bernoulli(),
        "log",
        lambda d: d.uniform(-2, -0.7),
        lambda d: d.decades(-1.5, -0.3),
        lambda d, z: d.rng.random(d.shape) < np.exp(z),
        lambda g, z: where(g.x == 1, z + 0 * log1mexp(z), log1mexp(z)),
        wild=False,
    ),
    "glm poisson": _log_linear(F.poisson()),
    "glm user's poisson": _log_linear(by_hand.USERS_POISSON, has_likelihood=False),
    "glm poisson identity": _case(
        F.poisson(),
        "identity",
        lambda d: d.offset**2 % 50 + 0.5,
        lambda d: (d.offset**2 % 50 + 0.5) * d.decades(-1.5, -0.3),
        _counts,
        lambda g, z: counts.poisson(g.x, z) + 0 * log(z),
        wild=False,
    ),
    "glm gamma": _gamma(
        None, lambda d: d.unit, lambda d: d.unit * d.decades(-2, -0.3), lambda z: 1 / z, False
    ),
    "glm gamma log": _gamma(
        "log", lambda d: np.log(d.unit), lambda d: d.decades(-1, 0.7), exp, True
    ),
    "glm normal": _normal(
        None,
        lambda d: d.unit * d.offset,
        lambda d: d.unit,
        lambda z: z,
        lambda d: d.decades(-d.digits / 2, 1),
        False,
    ),
    "glm normal log": _normal(
        "log",
        lambda d: np.log(d.unit),
        lambda d: d.decades(-1, 0.3),
        exp,
        lambda d: d.decades(-3, 0),
        True,
    ),
    "glm negative_binomial": _negative_binomial(),
}

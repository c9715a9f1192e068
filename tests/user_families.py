"""Families as a user would write them, on stock `jax.scipy.special`, with 50-digit answers.

Each case draws samples whose shape and scale are spread over many decades, and gives the exact
maximum for a sample's binary values, in the family's own η.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax.scipy.special import gammaln, i0e
from scipy import optimize, special

import expfam_jax as ef

FITS, ROWS = 1000, 40


class Case(NamedTuple):
    family: ef.Family
    built_in: ef.Family
    draw: Callable  # rng -> (FITS, ROWS)
    exact: Callable  # one sample -> (η, Cholesky factor of the information of one row)


def decades(rng, low, high):
    return 10 ** rng.uniform(low, high, (FITS, 1))


def mean(function, x):
    return mp.fsum(function(mp.mpf(value)) for value in x) / len(x)


def root(function, low, high):
    """A root in log space, to double precision."""
    found = optimize.brentq(lambda u: function(np.exp(u)), np.log(low), np.log(high), xtol=1e-15)
    return np.exp(found)


def answer(eta, information):
    factor = mp.cholesky(mp.matrix(information), tol=0)
    return np.array(eta, float), np.array(factor.tolist(), float)


def exact_gamma(x):
    average = mean(lambda v: v, x)
    gap = mp.log(average) - mean(mp.log, x)
    a = mp.mpf(
        root(
            lambda a: float((mp.log(a) - mp.digamma(a)) / gap - 1),
            0.4 / float(gap),
            1.1 / float(gap),
        )
    )
    b = a / average
    return answer((a - 1, -b), [[mp.psi(1, a), 1 / b], [1 / b, a / b**2]])


def exact_beta(x):
    t = mp.matrix([mean(mp.log, x), mean(lambda v: mp.log1p(-v), x)])

    def parts(total):
        def inverse_digamma(y):
            return root(lambda a: special.digamma(a) - y, 1e-9, 1e30)

        return [inverse_digamma(special.digamma(total) + float(part)) for part in t]

    ab = mp.matrix(parts(root(lambda total: sum(parts(total)) / total - 1, 1e-4, 1e11)))
    for _ in range(3):
        information = mp.diag([mp.psi(1, v) for v in ab]) - mp.psi(1, sum(ab)) * mp.ones(2)
        score = mp.matrix([mp.digamma(v) - mp.digamma(sum(ab)) for v in ab]) - t
        ab -= mp.lu_solve(information, score)
    return answer([v - 1 for v in ab], information)


def exact_normal(x):
    m = mean(lambda v: v, x)
    v = mean(lambda value: (value - m) ** 2, x)
    return answer((m / v, -0.5 / v), [[v, 2 * m * v], [2 * m * v, 2 * v * v + 4 * m * m * v]])


def exact_inverse_gaussian(x):
    m = mean(lambda v: v, x)
    s = 1 / (mean(lambda v: 1 / v, x) - 1 / m)
    information = [[m**3 / s, -m / s], [-m / s, 1 / (m * s) + 2 / s**2]]
    return answer((-s / (2 * m * m), -s / 2), information)


def exact_von_mises(x):
    t = mp.matrix([mean(mp.cos, x), mean(mp.sin, x)])
    length = mp.norm(t)
    guess = float(1 / (1 - length))
    k = mp.mpf(
        root(
            lambda k: float(mp.besseli(1, k) / mp.besseli(0, k) - length), float(length), 2 * guess
        )
    )
    radial = t * t.T / length**2
    information = (1 - length / k - length**2) * radial + length / k * (mp.eye(2) - radial)
    return answer(list(k * t / length), information)


def draw_beta(rng):
    x = rng.beta(decades(rng, -0.7, 4), decades(rng, -0.3, 4), (FITS, ROWS))
    return np.clip(x, 1e-30, 1 - 1e-7)


def draw_inverse_gaussian(rng):
    return rng.wald(1, decades(rng, -3, 4), (FITS, ROWS)) * decades(rng, -6, 6)


def draw_normal(rng):
    offset = decades(rng, -2, 4) * rng.choice([-1, 1], (FITS, 1))
    return (offset + rng.normal(size=(FITS, ROWS))) * decades(rng, -6, 6)


def draw_gamma(rng):
    x = rng.gamma(decades(rng, -1.5, 6), size=(FITS, ROWS))
    return np.maximum(x, 1e-30) * decades(rng, -6, 6)


CASES = {
    "gamma": Case(
        ef.Family(
            lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
            lambda x: (jnp.log(x), x),
        ),
        ef.families.gamma(),
        draw_gamma,
        exact_gamma,
    ),
    "beta": Case(
        ef.Family(
            lambda eta: gammaln(eta[0] + 1) + gammaln(eta[1] + 1) - gammaln(eta[0] + eta[1] + 2),
            lambda x: (jnp.log(x), jnp.log1p(-x)),
        ),
        ef.families.beta(),
        draw_beta,
        exact_beta,
    ),
    "normal": Case(
        ef.Family(
            lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - jnp.log(-2 * eta[1]) / 2,
            lambda x: (x, x**2),
        ),
        ef.families.normal(),
        draw_normal,
        exact_normal,
    ),
    "inverse_gaussian": Case(
        ef.Family(
            lambda eta: -2 * jnp.sqrt(eta[0] * eta[1]) - jnp.log(-2 * eta[1]) / 2,
            lambda x: (x, 1 / x),
        ),
        ef.families.inverse_gaussian(),
        draw_inverse_gaussian,
        exact_inverse_gaussian,
    ),
    "von_mises": Case(
        ef.Family(
            lambda eta: jnp.log(i0e(jnp.hypot(*eta))) + jnp.hypot(*eta),
            lambda x: (jnp.cos(x), jnp.sin(x)),
        ),
        ef.families.von_mises(),
        lambda rng: rng.vonmises(rng.uniform(-3, 3, (FITS, 1)), decades(rng, -2, 6), (FITS, ROWS)),
        exact_von_mises,
    ),
}


def exact_answers(case, x):
    with mp.workdps(50):
        eta, factor = zip(*(case.exact(row) for row in np.asarray(x, float).tolist()), strict=True)
    return np.array(eta), np.array(factor)


def error_in_standard_errors(result, answers):
    eta, factor = answers
    gap = np.stack([np.asarray(part, float) for part in result.eta], -1) - eta
    return np.linalg.norm(np.einsum("fi,fij->fj", gap, factor), axis=-1) * np.sqrt(ROWS)

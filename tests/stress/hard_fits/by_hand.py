"""The cases of `fit` for families as a user would write them, in two lambdas."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits import continuous, counts, vectors
from tests.stress.hard_fits.fits import case, natural
from tests.stress.hard_fits.jets import (
    exp,
    log_i0e,
)
from tests.user_families import CASES as USERS

_BUILT_IN = continuous.CASES | counts.CASES | vectors.CASES


def by_hand(family, like, to_named, to_natural):
    """The case of a built-in, for a family of two lambdas. That has no h, and returns η."""

    def draw(d):
        x, parameters = like.draw(d)
        return x, to_natural(*parameters)

    def log_density(g, *eta):
        return like.log_density(g, *to_named(*eta))

    options = {"has_likelihood": False, "squeezes": like.squeezes}
    return case(lambda: family, draw, log_density, natural, **options)


def von_mises_by_eta(g, first, second):
    length = (first * first + second * second) ** 0.5
    return first * np.cos(g.x) + second * np.sin(g.x) - length - log_i0e(length)


def draw_von_mises_by_eta(d):
    x, (loc, concentration) = continuous.draw_von_mises(d)
    return x, (concentration * np.cos(loc), concentration * np.sin(loc))


def _users_gamma(family):
    return by_hand(family, _BUILT_IN["gamma"], lambda a, b: (a + 1, -b), lambda a, b: (a - 1, -b))


def _less_one(family, name):
    return by_hand(
        family, _BUILT_IN[name], lambda *eta: [e + 1 for e in eta], lambda *p: [a - 1 for a in p]
    )


_USERS_DIRICHLET = ef.Family(
    lambda eta: (
        jax.scipy.special.gammaln(eta + 1).sum() - jax.scipy.special.gammaln((eta + 1).sum())
    ),
    jnp.log,
    event_ndim=1,
)
_USERS_GAMMA = ef.Family(
    lambda eta: ef.special.gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
    lambda x: (jnp.log(x), x),
)
USERS_POISSON = ef.Family(jnp.exp, lambda x: x)

CASES = {
    "user's gamma": _users_gamma(USERS["gamma"].family),
    "user's gamma on ef.special": _users_gamma(_USERS_GAMMA),
    "user's beta": _less_one(USERS["beta"].family, "beta"),
    "user's dirichlet": _less_one(_USERS_DIRICHLET, "dirichlet"),
    "user's normal": by_hand(
        USERS["normal"].family,
        _BUILT_IN["normal"],
        lambda a, b: (-0.5 * a / b, -0.5 / b),
        lambda mean, variance: (mean / variance, -0.5 / variance),
    ),
    "user's inverse_gaussian": by_hand(
        USERS["inverse_gaussian"].family,
        _BUILT_IN["inverse_gaussian"],
        lambda a, b: ((b / a) ** 0.5, -2 * b),
        lambda mean, shape: (-shape / mean / mean / 2, -shape / 2),
    ),
    "user's von_mises": case(
        lambda: USERS["von_mises"].family,
        draw_von_mises_by_eta,
        von_mises_by_eta,
        natural,
        has_likelihood=False,
    ),
    "user's poisson": by_hand(
        USERS_POISSON, _BUILT_IN["poisson"], lambda eta: [exp(eta)], lambda rate: [np.log(rate)]
    ),
}

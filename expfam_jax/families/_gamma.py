"""The gamma distribution, and the exponential."""

import jax.numpy as jnp
from jax import random
from jaxtyping import Array

from expfam_jax.core import support
from expfam_jax.core.centring import Centring
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics.special.gamma import gammaln
from expfam_jax.numerics.special.series import polynomial

# A least-squares fit of (exact shape) / (rough shape), as a polynomial in 1 / (1 + rough shape).
_CORRECTION = (
    *(1.0, 0.0, 0.02812, 0.015225, 0.111026, -0.634697),
    *(1.991155, -4.001963, 4.656571, -2.937112, 0.741576),
)


def _start(t: tuple[Array, Array]) -> tuple[Array, Array]:
    """Within 6e-7 for a shape above 0.2, where Newton's method then needs a single trial."""
    gap = jnp.log(t[1]) - t[0]
    # From log a − ψ(a) ≈ (3a + 1) / (a (6a + 1)).
    rough = (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    shape = rough * polynomial(_CORRECTION, 1 / (1 + rough))
    return shape - 1, -shape / t[1]


@family_factory()
def gamma() -> Family:
    """Parameters `shape` and `rate`, with T = (log x, x)."""
    return Family(
        log_partition=lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
        statistic=lambda x: (jnp.log(x), x),
        log_base_measure=lambda x: 0.0,
        support=support.interval(0),
        sampler=lambda key, eta, shape: (
            random.gamma(key, eta[0] + 1, shape, eta[0].dtype) / -eta[1]
        ),
        to_params=lambda eta: {"shape": eta[0] + 1, "rate": -eta[1]},
        to_natural=lambda shape, rate: (shape - 1, -rate),
        ranges={"shape": "positive", "rate": "positive"},
        start=_start,
        minimal=True,
        boundary=Boundary.constant_data(lambda t: {"shape": jnp.inf, "rate": jnp.inf}),
        centring=Centring(
            "scale",
            params=lambda p, _, scale: {"shape": p["shape"], "rate": p["rate"] / scale},
            statistic=lambda t, _, scale: (t[0] + jnp.log(scale), t[1] * scale),
            location=lambda p: p["shape"] / p["rate"],
        ),
    )


@family_factory()
def exponential() -> Family:
    """Parameter `rate`, with T = x. A zero is in the support."""
    return Family(
        log_partition=lambda eta: -jnp.log(-eta),
        statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        support=support.interval(0, closed=True),
        sampler=lambda key, eta, shape: random.exponential(key, shape, eta.dtype) / -eta,
        to_params=lambda eta: {"rate": -eta},
        to_natural=lambda rate: -rate,
        ranges={"rate": "positive"},
        closed_form=lambda t: {"rate": 1 / t},
        boundary=Boundary.least(0),
        centring=Centring(
            "scale",
            params=lambda p, _, scale: {"rate": p["rate"] / scale},
            statistic=lambda t, _, scale: t * scale,
            location=lambda p: 1 / p["rate"],
        ),
    )

"""The shares of one integral that lie on either side of many points, from a single march."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.quadrature.integrand import Integrand
from expfam_jax.numerics.quadrature.march import march
from expfam_jax.numerics.quadrature.rules import NODES, lobatto
from expfam_jax.numerics.quadrature.survey import SIDES, negligible

_Sides = Float[Array, "2 1"]
_Points = Float[Array, " n"]
_Shares = Float[Array, "2 n"]  # up to each point, and above it
_Density = Callable[[Float[Array, "2 nodes"]], Float[Array, "2 nodes"]]


@functools.cache
def antiderivative() -> Float[np.ndarray, "nodes terms"]:
    """From the values at Lobatto's nodes to the Chebyshev series of their integral from 0."""
    series = np.linalg.inv(chebyshev.chebvander(2 * lobatto().nodes - 1, NODES - 1))
    return chebyshev.chebint(series, lbnd=-1, scl=0.5).T


def series_at(series: Float[Array, "*#b terms"], share: Float[Array, "*#b"]) -> Float[Array, "*b"]:
    """A Chebyshev series on [0, 1], by Clenshaw's recurrence."""
    t, near, far = 2 * share - 1, series[..., -1], jnp.zeros_like(share)
    for k in range(series.shape[-1] - 2, 0, -1):
        near, far = series[..., k] + 2 * t * near - far, near
    return series[..., 0] + t * near - far


def _of_integrals(
    density: _Density, start: _Sides, length: _Sides, _: _Sides, y: _Points
) -> tuple[_Shares, _Shares]:
    """By the polynomial through a panel's nodes."""
    nodes = start + SIDES[:, None] * length * jnp.asarray(lobatto().nodes, y.dtype)
    series = (length * density(nodes))[:, None] @ jnp.asarray(antiderivative(), y.dtype)
    mass, place = series.sum(-1), SIDES[:, None] * (y - start)
    inside = series_at(series, jnp.clip(place / length, 0, 1))
    inner = jnp.where(place <= 0, 0, jnp.where(place >= length, mass, inside))
    error = jnp.abs(series[..., -2:]).sum(-1) + jnp.finfo(y.dtype).eps * mass

    def in_order(inner: Array, outer: Array) -> _Shares:
        return jnp.stack([outer[0] + inner[1], inner[0] + outer[1]])

    return in_order(inner, mass - inner), in_order(error * (place > 0), error * (place < length))


def _of_sums(
    density: _Density, start: _Sides, length: _Sides, mass: _Sides, y: _Points
) -> tuple[_Shares, _Shares]:
    """Term by term. A longer panel is known only as a whole."""
    nodes = start + SIDES[:, None] * jnp.arange(NODES, dtype=y.dtype)
    is_long, end = length > NODES, start + SIDES[:, None] * (length - 1)
    terms = jnp.where(is_long, mass / NODES, density(nodes))[..., None]
    below = nodes[..., None] <= y
    shares = jnp.stack([jnp.where(side, terms, 0).sum((0, 1)) for side in (below, ~below)])
    error = jnp.where(is_long & ((start <= y) != (end <= y)), mass, 0).sum(0)
    return shares, jnp.stack([error, error])


def shares_around(integrand: Integrand, x: _Points) -> tuple[Float[Array, ""], _Shares, _Shares]:
    """The log of the integral; its shares up to each x and above it; and their errors."""
    integral, evaluate = march(integrand, record=True), integrand.evaluator()
    assert integral.panels is not None
    (starts, lengths, log_masses), (low, high) = integral.panels, integrand.limits
    masses, y = jnp.exp(log_masses - logsumexp(log_masses)), integrand.chart.y(x)

    def add(state: tuple[Array, _Shares, _Shares]) -> tuple[Array, _Shares, _Shares]:
        step, shares, errors = state
        start, length, mass = (a[step, :, None] for a in (starts, lengths, masses))

        def density(nodes: Array) -> Array:
            value = jnp.exp(integrand.exponent(evaluate(nodes)) - integral.log)
            inside = (nodes >= low) & (nodes <= high) if integrand.discrete else True
            return jnp.where(inside & (mass > 0) & (value > 0), value, 0)

        of_panels = _of_sums if integrand.discrete else _of_integrals
        more, error = of_panels(density, start, length, mass, y)
        return step + 1, shares + more, errors + error

    zeros = jnp.zeros((2, len(x)), x.dtype)
    steps = jnp.where((masses > 0).any(1), jnp.arange(len(masses)) + 1, 0).max()
    first = jnp.int32(0), zeros, zeros
    _, shares, errors = lax.while_loop(lambda state: anywhere(state[0] < steps), add, first)
    unseen = jnp.exp(jnp.asarray(-negligible(x.dtype), x.dtype))  # beyond the last panels
    return integral.log, shares, errors + unseen + integral.error * shares

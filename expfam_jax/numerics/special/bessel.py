"""The logarithm of the modified Bessel function I: a power series, then Debye's expansion.

Both give log(Γ(ν + 1) (2/x)^ν I_ν(x)), which is 0 at the origin and a smooth function of x².
Debye's is in the radius √(ν² + x²), so it holds from the same x on whatever the order ν.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from expfam_jax.numerics.special.series import as_float, is_double, polynomial


class _Plan(NamedTuple):
    """The two series of one order, in units of the switch, which keep them in float32's range."""

    order: float
    switch: int  # the x at which they meet
    radius: float  # there
    near: tuple[float, ...]  # in powers of (x / switch)², less the leading 1
    far: tuple[float, ...]  # in inverse powers of the radius, less the leading 1


def _trimmed(coefficients: np.ndarray, double: bool) -> tuple[float, ...]:
    """Without the last terms, which even a third derivative would not feel."""
    felt = np.abs(coefficients) * np.arange(len(coefficients)) ** 3.0
    last = int(np.flatnonzero(felt >= (1e-17 if double else 1e-9) * felt.max())[-1])
    return tuple(coefficients[: max(last, 6) + 1].tolist())


@functools.cache
def _plan(order: float, double: bool) -> _Plan:
    switch, terms = (24, 22) if double else (12, 11)
    radius, k = math.hypot(order, switch), np.arange(1, 64)
    near = np.append(0, np.cumprod(switch**2 / (4 * k * (order + k))))
    # Debye's recurrence sends the mth power of one term to two powers of the next.
    m = np.arange(3 * terms + 1)
    term, far = (m == 0).astype(float), np.zeros(len(m))
    for _ in range(terms):
        up_one = term * (m / 2 + 1 / (8 * (m + 1)))
        up_three = term * (m / 2 + 5 / (8 * (m + 3))) * (order / radius) ** 2
        term = (np.roll(up_one, 1) - np.roll(up_three, 3)) / radius
        far += term
    return _Plan(order, switch, radius, _trimmed(near, double), _trimmed(far, double))


def _near(plan: _Plan, square: Float[Array, "*b"]) -> Float[Array, "*b"]:
    return jnp.log1p(polynomial(plan.near, square / plan.switch**2))


def _far(plan: _Plan, rise: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """From the radius's rise since the switch. From 0, terms of size ν log ν would cancel."""
    order, _, radius, near, far = plan
    at_switch = math.log1p(math.fsum(near)) - math.log1p(math.fsum(far))
    correction = jnp.log1p(polynomial(far, radius / (radius + rise))) - jnp.log1p(rise / radius) / 2
    leading = rise - order * jnp.log1p(rise / (order + radius)) if order else rise
    return leading + correction + at_switch


def _value(plan: _Plan, square: Float[Array, "*b"]) -> Float[Array, "*b"]:
    near = square < plan.switch**2
    beyond = jnp.maximum(square - plan.switch**2, 0)
    rise = beyond / (jnp.sqrt(plan.radius**2 + beyond) + plan.radius)
    return jnp.where(near, _near(plan, square), _far(plan, rise))


def _slope(plan: _Plan, square: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """The derivative of `_value`, written out so that it needs no logarithm."""

    def log_slope(coefficients: tuple[float, ...], x: Array) -> Array:
        series, slope = jax.jvp(lambda x: polynomial(coefficients, x), (x,), (jnp.ones_like(x),))
        return slope * (1 / (1 + series))

    unit, radius = plan.switch**2, jnp.sqrt(plan.order**2 + square)
    inverse = 1 / radius
    share = plan.radius * inverse
    far = 1 / (plan.order + radius) - inverse**2 * (0.5 + share * log_slope(plan.far, share))
    return jnp.where(square < unit, log_slope(plan.near, square / unit) / unit, far / 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def _derivative(order: float, times: int, square: Float[Array, "*b"]) -> Float[Array, "*b"]:
    plan = _plan(order, is_double(square))

    def of_slope(times: int, x: Array) -> Array:
        if times == 0:
            return _slope(plan, x)
        return jax.jvp(functools.partial(of_slope, times - 1), (x,), (jnp.ones_like(x),))[1]

    value = of_slope(times - 1, square) if times else _value(plan, square)
    # Without the barrier XLA recomputes all this for each entry of a Hessian that uses it.
    return jax.lax.optimization_barrier(jnp.where(square < 0, jnp.nan, value))


@_derivative.defjvp
def _derivative_jvp(
    order: float, times: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    value, slope = (_derivative(order, n, *primals) for n in (times, times + 1))
    return value, slope * tangents[0]


@jax.jit
def log_i0(x: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log I₀(x)."""
    x = as_float(x)
    plan = _plan(0.0, is_double(x))
    near = jnp.abs(x) < plan.switch
    rise = jnp.where(near, 0, jnp.abs(x) - plan.switch)
    return jnp.where(near, _near(plan, jnp.where(near, x, 0) ** 2), _far(plan, rise))


def log_i0_sqrt(square: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log I₀(√square). Unlike `log_i0` of a norm, it has derivatives at the origin."""
    return log_iv_sqrt(0, square)


def log_iv_sqrt(order: float, square: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log(Γ(ν + 1) (2/x)^ν I_ν(x)) at x = √square, for a static order ν ≥ 0.

    The factor removes I_ν's zero at the origin, where this is 0 and smooth. For ν = d/2 − 1 it is
    the logarithm of the mean of exp⟨η, u⟩ over the unit vectors u of d dimensions, with x = |η|.
    """
    if not 0 <= (order := float(order)) < math.inf:
        raise ValueError(f"order must be finite and at least 0, not {order}.")
    return _derivative(order, 0, as_float(square))

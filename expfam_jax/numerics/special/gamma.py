"""The log-gamma function and its kin: Stirling's series, after a shift to where it converges."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.special.series import as_float, is_double, polynomial

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
HALF_LOG_2PI = math.log(2 * math.pi) / 2


def _shift(x: Array) -> int:
    """From here on, the series is exact to rounding."""
    return 10 if is_double(x) else 4


def _stirling_tail(order: int, inverse: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """The size of the `order`th derivative of Stirling's remainder, at 1 / inverse."""
    numbers = _BERNOULLI if is_double(inverse) else _BERNOULLI[:5]
    coefficients = tuple(
        b * math.factorial(2 * k + order - 2) / math.factorial(2 * k)
        for k, b in enumerate(numbers, start=1)
    )
    return inverse ** (order + 1) * polynomial(coefficients, inverse * inverse)


def _pairs(x: Float[Array, "*b"]) -> list[Float[Array, "*b"]]:
    """The factors x, x + 1, … of the shift, multiplied first with last to halve the divisions."""
    last = _shift(x) - 1
    outer = x * (x + last)
    return [outer + k * (last - k) for k in range(_shift(x) // 2)]


@jax.custom_jvp
@jax.jit
def _gammaln(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    small = x < _shift(x)
    z = jnp.where(small, x + _shift(x), x)
    value = (z - 0.5) * (jnp.log(z) - 1) + (HALF_LOG_2PI - 0.5) + _stirling_tail(0, 1 / z)
    value -= jnp.log(jnp.where(small, math.prod(_pairs(x)), 1))
    return jnp.where(x < 0, jnp.nan, jnp.where((x == 1) | (x == 2), 0, value))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def _polygamma(order: int, x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    small = x < _shift(x)
    z = jnp.where(small, x + _shift(x), x)
    inverse = 1 / z
    if order == 0:
        leading = -jnp.log(z)
        skipped = (2 * x + (_shift(x) - 1)) * sum(1 / pair for pair in _pairs(x))
    else:
        leading = math.factorial(order - 1) * inverse**order
        skipped = jnp.asarray(sum(1 / (x + k) ** (order + 1) for k in range(_shift(x))))
    size = math.factorial(order) * (inverse ** (order + 1) / 2 + jnp.where(small, skipped, 0))
    size += leading + _stirling_tail(order + 1, inverse)
    # Without the barrier XLA recomputes all this for each entry of a Hessian that uses it.
    return jax.lax.optimization_barrier(jnp.where(x < 0, jnp.nan, size if order % 2 else -size))


_gammaln.defjvps(lambda tangent, _, x: _polygamma(0, x) * tangent)


@_polygamma.defjvp
def _polygamma_jvp(
    order: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _polygamma(order, *primals), _polygamma(order + 1, *primals) * tangents[0]


def gammaln(x: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log Γ(x) for x > 0: +inf at 0 and NaN below."""
    return _gammaln(as_float(x))


def small_counts(like: Float[Array, "..."]) -> int:
    """Below this, log x! is so small that sums of such terms keep their digits."""
    return 1024 if is_double(like) else 64


@jax.custom_jvp
def log_factorial(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """`gammaln(x + 1)`, from a table if all of a batch are small counts."""
    size = small_counts(x)
    table = jnp.asarray([math.lgamma(k + 1) for k in range(size)], x.dtype)
    return jax.lax.cond(
        anywhere(~((x >= 0) & (x < size) & (x.round() == x))),
        lambda: _gammaln(x + 1),
        lambda: table.at[x.astype(jnp.int32)].get(mode="clip", wrap_negative_indices=False),
    )


log_factorial.defjvps(lambda tangent, _, x: _polygamma(0, x + 1) * tangent)


def digamma(x: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """The derivative of `gammaln`."""
    return _polygamma(0, as_float(x))


def polygamma(order: int, x: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """The `order`th derivative of `digamma`."""
    return _polygamma(int(order), as_float(x))


def stirling_error(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """log Γ(x) less Stirling's approximation to it."""
    direct = _gammaln(x) - (x - 0.5) * jnp.log(x) + x - HALF_LOG_2PI
    return jnp.where(x < _shift(x), direct, _stirling_tail(0, 1 / jnp.maximum(x, 1)))


@jax.jit
def _log_gamma_ratio(x: Float[Array, "*b"], step: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """log Γ(x + step) − log Γ(x), for an x in the series' range."""
    leading = (x - 0.5) * jnp.log1p(step / x) + step * (jnp.log(x + step) - 1)
    return leading + (_stirling_tail(0, 1 / (x + step)) - _stirling_tail(0, 1 / x))


@jax.jit
def _betaln(a: Float[Array, "*b"], b: Float[Array, "*b"]) -> Float[Array, "*b"]:
    # `maximum` would share the derivative between a tie's two sides.
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    far = large >= _shift(large)
    near = jnp.where(far, 1, large)
    ratio = jnp.where(
        far,
        _log_gamma_ratio(jnp.where(far, large, _shift(large)), small),
        _gammaln(near + small) - _gammaln(near),
    )
    return _gammaln(small) - ratio


def betaln(a: Float[ArrayLike, "*#b"], b: Float[ArrayLike, "*#b"]) -> Float[Array, "*b"]:
    """log B(a, b) for a, b > 0. It keeps its digits where one argument dwarfs the other."""
    a, b = as_float(a), as_float(b)
    dtype = jnp.result_type(a, b)
    return _betaln(a.astype(dtype), b.astype(dtype))

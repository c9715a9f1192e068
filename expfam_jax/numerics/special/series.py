"""What the special functions share: a float argument, and cheap polynomials."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


def as_float(x: ArrayLike) -> Float[Array, "..."]:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x * 1.0


def is_double(x: Float[Array, "..."]) -> bool:
    return x.dtype.itemsize == 8


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def polynomial(coefficients: tuple[float, ...], x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """Σ cₖ xᵏ. Its derivative is one more Horner loop, where autodiff would triple the work."""
    total = jnp.full_like(x, coefficients[-1] if coefficients else 0.0)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@polynomial.defjvp
def _polynomial_jvp(
    coefficients: tuple[float, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    derived = tuple(k * c for k, c in enumerate(coefficients))[1:]
    return polynomial(coefficients, *primals), polynomial(derived, *primals) * tangents[0]

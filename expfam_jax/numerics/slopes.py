"""Derivatives of functions that work entry by entry, by one forward pass for all entries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def with_slope(function: Callable[[Array], Any], at: Array) -> tuple[Any, Any]:
    return jax.jvp(function, (at,), (jnp.ones_like(at),))


def with_curvature(function: Callable[[Array], Any], at: Array) -> tuple[Any, Any, Any]:
    (value, slope), (_, curvature) = with_slope(lambda z: with_slope(function, z), at)
    return value, slope, curvature

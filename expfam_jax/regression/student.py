"""Student's t for tests and intervals. With no degrees of freedom given, it is the normal."""

import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from expfam_jax.core.mode import Mode
from expfam_jax.numerics.refine import refine
from expfam_jax.numerics.special.incomplete import log_beta_tails


def _log_both_tails(df: Float[Array, ""], t: Float[Array, ""]) -> Float[Array, ""]:
    rise = jnp.log1p(t * t / df)
    x, rest = jnp.exp(-rise), -jnp.expm1(-rise)
    return log_beta_tails(df / 2, jnp.full_like(df, 0.5), x, rest, -rise, jnp.log(rest))[0]


def both_tails(mode: Mode, df: Any, t: Any) -> Any:
    """SciPy compiles nothing, but a trace needs JAX's derivatives."""
    if not mode.traced:
        from scipy import special

        degrees = np.inf if df is None else np.float64(df)
        return mode.floats(2 * special.stdtr(degrees, -np.abs(np.float64(t))))
    if df is None:
        return 2 * jax.scipy.special.ndtr(-jnp.abs(t))
    return jnp.exp(jnp.vectorize(_log_both_tails)(df, t))


def quantile(mode: Mode, df: Any, tail: float) -> Any:
    """The t that has this upper tail."""
    z = mode.dtype.type(-statistics.NormalDist().inv_cdf(tail))
    if df is None:
        return z
    if not mode.traced:
        from scipy import special

        return mode.floats(-special.stdtrit(np.float64(df), tail))
    target = np.log(2 * tail).item()
    return jnp.vectorize(lambda df: refine(lambda t: _log_both_tails(df, t) - target, 0 * df + z))(
        df
    )

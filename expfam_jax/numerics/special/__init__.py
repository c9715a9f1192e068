"""The special functions in JAX alone. `expfam_jax.special` adds NumPy in and out."""

from expfam_jax.numerics.special.bessel import log_i0, log_i0_sqrt
from expfam_jax.numerics.special.gamma import betaln, digamma, gammaln, polygamma
from expfam_jax.numerics.special.logexp import log1mexp, softplus

__all__ = [
    "betaln",
    "digamma",
    "gammaln",
    "log1mexp",
    "log_i0",
    "log_i0_sqrt",
    "polygamma",
    "softplus",
]

"""Special functions whose derivatives are fast and right, for writing log-partition functions.

Each is NaN outside its domain, so that a fit cannot step onto a false branch.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec

from jaxtyping import Array

from expfam_jax.core.intake import floats
from expfam_jax.core.mode import enter
from expfam_jax.numerics.special import bessel, gamma, logexp

__all__ = [
    "betaln",
    "digamma",
    "gammaln",
    "log1mexp",
    "log_i0",
    "log_i0_sqrt",
    "log_iv_sqrt",
    "polygamma",
    "softplus",
]

_P = ParamSpec("_P")


def _public(function: Callable[_P, Array]) -> Callable[_P, Array]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def in_callers_mode(*args: _P.args, **kwargs: _P.kwargs) -> Array:
        with enter(args, kwargs) as mode:
            if not mode.numpy:
                return function(*args, **kwargs)
            # A Python integer may be an order, which has to stay one.
            doubles = [a if isinstance(a, int) else floats(mode, a, "x") for a in args]
            return mode.output(function(*doubles, **kwargs))  # type: ignore[arg-type]

    return in_callers_mode


betaln = _public(gamma.betaln)
digamma = _public(gamma.digamma)
gammaln = _public(gamma.gammaln)
log1mexp = _public(logexp.log1mexp)
log_i0 = _public(bessel.log_i0)
log_i0_sqrt = _public(bessel.log_i0_sqrt)
log_iv_sqrt = _public(bessel.log_iv_sqrt)
polygamma = _public(gamma.polygamma)
softplus = _public(logexp.softplus)

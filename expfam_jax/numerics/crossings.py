"""Where each of many rising functions crosses zero: secant steps inside a bracket.

The same steps run on NumPy arrays, for a function that calls kernels, or inside a kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, PyTree

_Each = Float[Array, " searches"]

_MAX_TRIALS = 100
_FARTHEST = 1e9  # a function that is still low there has no zero


class _Search(NamedTuple):
    number: Any
    going: Bool[Array, " searches"]
    low: _Each
    high: _Each
    last: _Each
    last_value: _Each
    trial: _Each
    found: _Each
    kept: PyTree


def crossings(
    excess: Callable[[Any, Any, PyTree], tuple[Any, PyTree]],
    going: Any,
    bounded: Any,
    tolerance: Any,
    kept: PyTree = None,
) -> tuple[Any, PyTree]:
    """The zeros of rising functions, which are −1 at 0 if `bounded` and should be near 0 at 1.

    `excess(trial, going, kept)` gives the values, and what to keep for its next call. A NaN ends
    that search with NaN, and a function without a zero gives ±inf.
    """
    xp, zero = tolerance.__array_namespace__(), 0 * tolerance

    def step(s: _Search) -> _Search:
        trial, (value, kept) = s.trial, excess(s.trial, s.going, s.kept)
        low, high = xp.where(value < 0, trial, s.low), xp.where(value < 0, s.high, trial)
        secant = trial - value * (trial - s.last) / (value - s.last_value)
        reach, endless = 1 + 2 * xp.abs(trial), xp.abs(trial) > _FARTHEST
        halfway = xp.where(
            xp.isinf(high), low + reach, xp.where(xp.isinf(low), high - reach, low / 2 + high / 2)
        )
        trusted = (secant > low) & (secant < high) & (xp.abs(secant - trial) < reach)
        closed = high - low <= tolerance * xp.maximum(xp.abs(trial), 0.01)
        alive = s.going & ~xp.isnan(value)
        done = alive & ((xp.abs(value) <= tolerance) | closed | endless)
        answer = xp.where(endless, trial * xp.inf, xp.where(trusted, secant, trial))
        following = xp.where(trusted & ((s.number < 8) | (s.number % 2 == 0)), secant, halfway)
        following, found = (
            xp.where(alive & ~done, following, first),
            xp.where(done, answer, s.found),
        )
        return _Search(s.number + 1, alive & ~done, low, high, trial, value, following, found, kept)

    def goes_on(s: _Search) -> Any:
        return s.going.any() & (s.number < _MAX_TRIALS)

    first = zero + bounded
    low, last = (xp.where(bounded, zero, other) for other in (-xp.inf, xp.nan))
    search = _Search(0, going, low, zero + xp.inf, last, zero - 1, first, zero + xp.nan, kept)
    if isinstance(tolerance, jax.Array):
        search = jax.lax.while_loop(goes_on, step, search)
    else:
        while goes_on(search):
            search = step(search)
    return search.found, search.kept

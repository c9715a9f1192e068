"""`profile`: the likelihood of one quantity, with everything else fitted at each of its values."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core import tables
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.mode import Mode, enter
from expfam_jax.mle.profile import curve
from expfam_jax.mle.result import FitResult, normal_quantile
from expfam_jax.regression.result import GLMResult

_WIDER = 1.25  # the range of a profile, against its interval


class Profile(NamedTuple):
    """A profile likelihood, and the interval over which it is above `cutoff`.

    `values` ascend, but need not be evenly spaced. Where the likelihood does not fall before the
    quantity reaches a bound, such as a rate of 0 or a mean of +inf, they repeat that bound.
    """

    values: Float[Array, "*batch points"]
    log_likelihood: Float[Array, "*batch points"]
    estimate: Float[Array, "*batch"]
    low: Float[Array, "*batch"]
    high: Float[Array, "*batch"]
    cutoff: Float[Array, "*batch"]


def _position(name: Any, names: list[str]) -> int:
    spelled = name.replace(" ", "") if isinstance(name, str) and name not in names else name
    if spelled not in names:
        raise ValueError(
            f"A profile is of one number, and {name!r} is not among {tables.listing(names)}."
        )
    return names.index(spelled)


def _of_fit(mode: Mode, result: FitResult, parameter: Any, level: float, points: int) -> Profile:
    function, index = parameter, 0
    if not callable(parameter):
        ndim, params = result.status.ndim, result._fit.params
        one = jax.tree.map(lambda leaf: np.empty(np.shape(leaf)[ndim:]), params)
        function, index = None, _position(parameter, list(tables.entries(one, ())))
    z, top = normal_quantile(level), mode.xp.asarray(result.log_likelihood)
    roots = z * np.append((2 * np.arange(points) / (points - 1) - 1) * _WIDER, [-1, 1])
    shared = mode.floats(roots), np.int32(index)
    estimate, values, fall = result._profile(mode, curve, function, shared=shared)
    log_likelihood, ends = top[..., None] - fall[..., :-2], (values[..., -2], values[..., -1])
    return Profile(values[..., :-2], log_likelihood, estimate, *ends, top - mode.floats(z * z / 2))


def _coefficient(result: GLMResult, parameter: Any) -> int:
    """Its position in the flattened `coef`."""
    names = result._terms
    if not isinstance(parameter, int | np.integer):
        return _position(parameter, names)
    if not -len(names) <= parameter < len(names):
        raise ValueError(f"There are {len(names)} coefficients, and no number {parameter}.")
    return int(parameter) % len(names)


def _of_glm(mode: Mode, result: GLMResult, parameter: Any, level: float, points: int) -> Profile:
    profiles, batch = result._profiles(mode), result.status.shape
    position, padded = _coefficient(result, parameter), result._solution.coef.shape[-1]
    row, column = divmod(position, len(result.names))
    index = row * result._problem.data.x.shape[-1] + column
    quantile, wanted = np.ravel(result._quantile(mode, level)), np.arange(padded) == index
    span = ends = profiles.intervals(quantile, wanted)[:, index]
    with np.errstate(all="ignore"):
        if np.isinf(ends).any():
            # An open side goes on to where the likelihood has all but levelled off.
            near = profiles.intervals(quantile / 8, wanted)[:, index]
            span = np.where(np.isinf(ends), (2 * near - ends)[:, ::-1], ends)
        shares = (1 + np.linspace(-_WIDER, _WIDER, points)) / 2
        values = span[:, :1] + np.diff(span) * shares
    # A quasi-likelihood is known up to a constant.
    top = np.ravel(result.log_likelihood)
    top = np.where(np.isnan(top) & ~np.isnan(ends).all(1), 0, top)
    estimate = np.reshape(result._solution.coef, (math.prod(batch), padded))[:, index]
    log_likelihood = top[:, None] - profiles.fall(index, values)
    found = values, log_likelihood, estimate, *ends.T, top - quantile**2 / 2
    return Profile(*mode.floats(reshape_batch(found, 1, batch)))


def profile(
    result: FitResult | GLMResult,
    parameter: str | int | Callable[[PyTree], Array],
    *,
    level: float = 0.95,
    points: int = 41,
) -> Profile:
    """The profile likelihood of one quantity, over a range somewhat wider than its interval.

    Args:
        result: of `fit` or `glm`. A prior or a penalty counts as part of the likelihood.
        parameter: for `fit`, a parameter's name, an entry such as "alpha[2]", or a smooth JAX
            function from one fit's `eta` to a number. For `glm`, a coefficient's name or index;
            with classes, the name is followed by the class, as in "age[bus]".

    >>> import expfam_jax as ef
    >>> found = ef.inference.profile(ef.fit(ef.families.poisson(), [0, 1, 0, 2]), "rate")
    >>> [float(end.round(3)) for end in (found.low, found.estimate, found.high)]
    [0.187, 0.75, 1.945]
    """
    if not isinstance(result, FitResult | GLMResult):
        raise TypeError(
            f"profile takes the result of fit or glm, not {type(result).__name__}. The result of "
            "em has Wald's intervals, in confint()."
        )
    if operator.index(points) < 2:
        raise ValueError(f"points must be at least 2, not {points}.")
    with enter(result) as mode:
        if isinstance(result, FitResult):
            return mode.output(_of_fit(mode, result, parameter, level, points))
        return mode.output(_of_glm(mode, result, parameter, level, points))

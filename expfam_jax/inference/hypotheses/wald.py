"""Wald's test: how many standard errors the estimate lies from the hypothesis."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core import intake, tables
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import Batched, batch_shape, reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import cast, ravel
from expfam_jax.core.family import Family
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.status import Status, is_settled
from expfam_jax.inference._comparable import (
    AnyResult,
    family_of,
    is_angle,
    require_result,
    within_half_a_turn,
)
from expfam_jax.inference._outcome import HypothesisTest, conclude, upper_tail
from expfam_jax.inference.hypotheses import held, pairs
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.uncertainty import Fitted, linearise
from expfam_jax.numerics import linalg, triangular
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.streaming.result import comparable

_PerFit = Float[Array, " fits"]


def _distance(gap: Float[Array, "q fits"], covariance: Float[Array, "q q fits"]) -> Any:
    """The squared length of the gap in the covariance's norm, and that norm's rank."""
    found = triangular.reduce(covariance, jnp.ones(gap.shape, bool), _noise(covariance))
    whitened = linalg.add_along(found.root * gap[:, None], 0)
    length = linalg.add_along(whitened**2, 0) + 0 * covariance.sum((0, 1))
    return length, found.kept.sum(0).astype(gap.dtype)


def _noise(covariance: Float[Array, "q q fits"]) -> Float[Array, "q fits"]:
    return jnp.sqrt(16 * jnp.finfo(covariance.dtype).eps * triangular.diagonal(covariance))


def _is_names(null: Any) -> bool:
    return isinstance(null, list | tuple) and all(isinstance(name, str) for name in null)


def _read_value(mode: Mode, value: Any, restrictions: int) -> Float[Array, "*batch #q"]:
    """The last axis runs over the restrictions; a lone restriction needs no such axis."""
    value = mode.xp.atleast_1d(intake.floats(mode, value, "value"))
    if value.shape[-1] in (1, restrictions):
        return value
    if restrictions == 1:
        return value[..., None]
    raise ValueError(
        f"value must end in an axis of {restrictions}, one for each restriction, but has shape "
        f"{value.shape}."
    )


def _outputs(function: Callable[[PyTree], PyTree], batch: PyTree, batch_ndim: int) -> int:
    """How many numbers the function gives for one fit."""
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[batch_ndim:], a.dtype), batch)
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(function, one)))


def _of_plain_fits(function: Any, family: Family, fit: Fitted, null: PyTree) -> Any:
    def quantity(params: Params, eta: PyTree) -> Array:
        named = {name: params[name] for name in null} if function is None else function(eta)
        return ravel(cast(named, fit.n))

    for name in (name for name in null if is_angle(family, name)) if function is None else ():
        null = null | {name: fit.params[name] + within_half_a_turn(null[name] - fit.params[name])}
    value = jax.vmap(quantity)(fit.params, fit.eta)
    gap = (value - jax.vmap(ravel)(null)).T
    _, [gradients], covariance = linearise(quantity, family, fit)
    # A variance can overflow where its square root does not.
    unit = jnp.abs(linalg.stack(gradients)).max(0)
    gradients = linalg.entrywise(lambda a: a / jnp.where(unit > 0, unit, 1), gradients)
    weighted = linalg.stack(linalg.times(covariance, gradients))
    product = jnp.einsum("dif,djf->ijf", linalg.stack(gradients), weighted)
    return _distance(gap / jnp.where(unit > 0, unit, 1), product / fit.mass)


def _of_one_number(mode: Mode, result: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
    """Where a result has standard errors, but no covariance of its named parameters."""
    if mode.traced:
        raise TypeError("Inside jit, vmap or grad, compute this test from params and stderr.")
    batch = result.status.shape
    estimates, errors = (tables.entries(part, batch) for part in (result.params, result.stderr))
    if len(values) != 1 or (name := next(iter(values))) not in estimates:
        raise ValueError(f"Here the hypothesis must be about one of {list(estimates)}.")
    gap = estimates[name].reshape(batch) - intake.floats(mode, values[name], name)
    gap = within_half_a_turn(gap) if is_angle(family_of(result), name.partition("[")[0]) else gap
    return (gap / errors[name].reshape(batch)) ** 2, np.ones((), mode.dtype)


def _of_coefficients(function: Any, coef: Array, root: Array, value: Array, rows: Any) -> Any:
    def one(coef: Array, root: Array, value: Array) -> tuple[Array, Array]:
        known = jnp.isfinite(coef.ravel()) & jnp.isfinite(root).all(1)

        def quantity(flat: Array) -> Array:
            return rows @ flat if function is None else ravel(function(flat.reshape(coef.shape)))

        at = jnp.where(known, coef.ravel(), 1)
        slopes = jax.jacfwd(quantity)(at)
        spread = slopes @ jnp.where(known[:, None], root, 0)
        unit = jnp.abs(spread).max(1) + jnp.where(((slopes != 0) & ~known).any(), jnp.nan, 0)
        spread /= unit[:, None]
        return (quantity(at) - value) / unit, spread @ spread.T

    gap, covariance = jax.vmap(one, out_axes=-1)(coef, root, value)
    length, rank = _distance(gap, covariance)
    return jnp.where(rank == len(gap), length, jnp.nan), jnp.full_like(length, len(gap))


def _dropped_columns(mode: Mode, full: GLMResult, reduced: GLMResult) -> list[str]:
    if mode.traced:
        raise TypeError("Inside jit, vmap or grad, name the columns that the reduced model lacks.")
    pairs.require_one_sample(mode, full, reduced)
    pairs.require_same_order(mode, full, reduced)
    wide, narrow = jax.device_get([problem.data for problem in comparable(full, reduced)])
    columns = [wide.x[..., k] for k in range(len(full.names))]
    matches = np.array(
        [[(a == narrow.x[..., k]).all() for a in columns] for k in range(len(reduced.names))]
    )
    own, other = (0 if a.offset is None else np.nan_to_num(a.offset) for a in (wide, narrow))
    shared = np.ravel(matches.any(0))
    if not matches.any(1).all() or np.any(own != other) or shared.all():
        raise ValueError(
            "The reduced model must be the full one less some columns. For any other hypothesis, "
            "give a matrix of contrasts."
        )
    return [name for name, kept in zip(full.names, shared, strict=True) if not kept]


def _contrasts(result: GLMResult, names: list[str]) -> Float[np.ndarray, "q d"]:
    """A factor stands for all its columns, and a column for its coefficient in each class."""
    columns = []
    for name in names:
        found = [k for k, own in enumerate(result.names) if own == name]
        found = found or [k for k, own in enumerate(result.names) if _term(own) == name]
        if not found:
            raise ValueError(f"There is no coefficient {name!r}. They are {list(result.names)}.")
        columns += found
    return np.kron(np.eye(result._problem.predictors), np.eye(len(result.names))[columns])


def _term(column: str) -> str:
    return re.sub(r"\[[^:]*\](?=:|$)", "", column)


def _of_regressions(mode: Mode, result: GLMResult, null: Any, value: Any) -> tuple[Any, Any]:
    root, function, rows = result._covariance_root(mode), None, None
    ndim, size = result.status.ndim, root.shape[-2]
    if isinstance(null, Mapping):
        parts = [_contrasts(result, [name]) for name in null]
        values = mode.xp.broadcast_arrays(*(intake.floats(mode, null[k], k) for k in null))
        value = mode.xp.stack(values, -1).repeat(np.array([len(part) for part in parts]), -1)
        rows = np.vstack(parts)
    elif callable(null):
        function = null
    elif _is_names(null):
        rows = _contrasts(result, list(null))
    else:
        rows = mode.xp.atleast_2d(intake.floats(mode, null, "The contrasts"))
    if rows is not None and (rows.shape[1:] != (size,) or not len(rows)):
        raise ValueError(f"The contrasts must be rows of {size} numbers, not shaped {rows.shape}.")
    count = _outputs(null, result.coef, ndim) if rows is None else len(rows)
    value = _read_value(mode, value, count)
    batch = batch_shape(result.status.shape, value.shape[:-1])
    kept = Batched.leading(mode.floats((result.coef, root)), ndim).spread(mode, batch)
    fits = *kept, Batched(value, (1,)).spread(mode, batch)
    found = map_fits(
        mode,
        _of_coefficients,
        reshape_batch(fits, len(batch), (math.prod(batch),)),
        cost=2 * size * root.shape[-1],
        static=(function,),
        shared=(mode.floats(rows),),
    )
    return reshape_batch(found, 1, batch)


def wald_test(
    result: AnyResult,
    null: str | list[str] | Mapping[str, Any] | Callable[[PyTree], PyTree] | Any,
    value: Any = 0.0,
) -> HypothesisTest:
    """Wald's test, for each fit of a batch. It uses the result's own covariance, even a sandwich.

    Args:
        null: what the hypothesis fixes: a parameter's name or a list of them; a dict from names to
            their values; or a JAX function of `eta`, or after `glm` of `coef`. After `glm` it may
            also be a factor's name, a matrix of contrasts, or a fit without some of the columns.
            After `em` it is one entry, such as "mean[0]".
        value: what that is said to equal. With several restrictions, its last axis runs over them.

    An infinite estimate gives NaN, and `lr_test` does not. Where a regression's dispersion is
    estimated, the p-value is that of `statistic / df` under F.

    >>> import expfam_jax as ef
    >>> result = ef.fit(ef.families.normal(variance=1), [0.5, 1.5, 0.7, 1.3])
    >>> float(wald_test(result, "mean").statistic.round(9))
    4.0
    """
    require_result(result, "result")
    null, degrees = [null] if isinstance(null, str) else null, None
    with enter(result, null, value) as mode, np.errstate(all="ignore"):
        if isinstance(result, GLMResult):
            null = _dropped_columns(mode, result, null) if isinstance(null, GLMResult) else null
            (statistic, df), degrees = _of_regressions(mode, result, null, value), result._degrees
            usable = result.status == Status.CONVERGED
            statistic = mode.xp.where(is_settled(result.status), statistic, np.nan)
        else:
            statistic, df = _of_named(mode, result, null, value)
            usable = result.status == Status.CONVERGED
            statistic = mode.xp.where(usable, statistic, np.nan)
        pvalue = upper_tail(mode, statistic, df, degrees)
        cause = "The restrictions repeat each other, or one has no standard error."
        return conclude(mode, "Wald test", result._labels, statistic, df, pvalue, usable, cause)


def _of_named(mode: Mode, result: Any, null: Any, value: Any) -> tuple[Any, Any]:
    if _is_names(null):
        null = _by_name(mode, list(null), value)
    has_covariance = isinstance(result, FitResult) and not result.is_profile
    if isinstance(null, Mapping):
        if not has_covariance or len(null) == 1 and not set(null) <= set(result.params):
            return _of_one_number(mode, result, null)
        return held.each_null(
            mode, _of_plain_fits, result, held.read_values(mode, result, null), None
        )
    if not (callable(null) and has_covariance):
        raise TypeError("The hypothesis must name parameters or, after fit, be a function of η.")
    value = _read_value(mode, value, _outputs(null, result.eta, result.status.ndim))
    return held.each_null(mode, _of_plain_fits, result, Batched(value, (1,)), null)


def _by_name(mode: Mode, names: list[str], value: Any) -> dict[str, Any]:
    """One name takes the whole value, which may be a vector; several take an entry each."""
    if len(names) == 1:
        return {names[0]: value}
    value = _read_value(mode, value, len(names))
    return {name: value[..., k % value.shape[-1]] for k, name in enumerate(names)}

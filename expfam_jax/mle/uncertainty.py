"""What is computed from a finished fit: standard errors, intervals and densities, one fit each."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core import curves
from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import (
    Defined,
    Definition,
    Framed,
    Layout,
    all_finite,
    expand,
    ravel,
    to_vectors,
)
from expfam_jax.core.factors import Columns
from expfam_jax.core.gradients import gate, nan_unless, select
from expfam_jax.core.inversion import closed_fit
from expfam_jax.core.prior import Prior
from expfam_jax.core.problem import publish
from expfam_jax.core.status import Status
from expfam_jax.numerics import linalg
from expfam_jax.numerics.linalg import Matrix, Vector, entrywise


class Fitted(NamedTuple):
    """All that a result holds of one fit."""

    status: Int[Array, ""]
    n_iter: Int[Array, ""]
    params: Params
    eta: PyTree
    log_likelihood: Float[Array, ""]
    n: Float[Array, ""]
    mass: Float[Array, ""]  # the factor on ∇²A in the information, a prior included
    frame: Frame
    local: PyTree  # η in the frame; under NO_MLE, a point far along the way to the limit
    drift: PyTree  # under NO_MLE, one more stride along that way; None if no limit has a density
    free: PyTree  # shaped like η: whether an entry is not redundant
    errors: Params | None = None  # the standard errors, where they needed the rows
    target: PyTree = None  # the mean of T in the frame, where it need not be ∇A at `local`
    prior: Prior | None = None


def _further(fit: Fitted) -> Fitted:
    return fit._replace(local=jax.tree.map(jnp.add, fit.local, fit.drift))


def linearise(
    quantity: Callable[[Params, PyTree], PyTree], family: Defined, fit: Fitted
) -> tuple[Any, list[Vector], Matrix]:
    """The gradients of `quantity(params, eta)` in some coordinates, and n times their covariance.

    The quantity's pytree structure comes first. Each of its leaves has one gradient, whose entries
    are shaped (*leaf, fits). Under a closed form the coordinates are the mean statistic, so that
    nothing is inverted.
    """
    layout, point = Layout.of(fit.local, batch_ndim=1), to_vectors(fit.local)
    if family.definition.curve:
        covariance = curves.information(family, layout, point)
    else:
        _, mean, covariance = expand(Framed(family, fit.frame), layout, point)
    if family.definition.closed_form:
        point = mean
    else:
        covariance = linalg.inverse(covariance, to_vectors(fit.free))

    def on_one(family: Defined, frame: Frame, flat: Vector) -> PyTree:
        definition, at = family.definition, layout.unravel(flat)
        local = (
            closed_fit(definition, at) if definition.closed_form else (definition.params(at), at)
        )
        return quantity(*publish(definition, frame, *local))

    value, push = jax.linearize(
        lambda at: jax.vmap(on_one, (0, 0, -1), -1)(family, fit.frame, at), point
    )
    structure = jax.tree.structure(value)
    gradients = linalg.columns(lambda unit: tuple(jax.tree.leaves(push(unit))), point)
    if isinstance(gradients, list):
        gradients = map(list, zip(*gradients, strict=True))
    return structure, list(gradients), covariance


def _delta_method(
    quantity: Callable[[Params, PyTree], PyTree], family: Defined, fit: Fitted
) -> PyTree:
    family = gate(fit.status == Status.CONVERGED, family)

    def at(fit: Fitted) -> PyTree:
        structure, gradients, covariance = linearise(quantity, family, fit)

        def error(gradient: Vector) -> Array:
            # A variance can overflow where its square root does not.
            size = jax.lax.stop_gradient(linalg.total(entrywise(jnp.abs, gradient)))
            unit = entrywise(lambda entry: entry / jnp.where(size > 0, size, 1), gradient)
            of_one_row = size * jnp.sqrt(linalg.dot(unit, linalg.times(covariance, unit)))
            return of_one_row / jnp.sqrt(fit.mass)

        return structure.unflatten(map(error, gradients))

    def settle(error: Array, further: Array | None = None) -> Array:
        """An error that still changes on the way to the limit has none."""
        known = fit.status != Status.NO_MLE
        if further is not None:
            known |= (jnp.abs(further - error) < 1e-3 * error) & jnp.isfinite(fit.log_likelihood)
        return jnp.moveaxis(jnp.where(known, error, jnp.nan), -1, 0)

    errors = at(fit)
    if fit.drift is None or Layout.of(fit.local, batch_ndim=1).size == 1:
        return jax.tree.map(settle, errors)
    any_limit = (fit.status == Status.NO_MLE).any()
    return jax.tree.map(
        settle, errors, jax.lax.cond(any_limit, lambda: at(_further(fit)), lambda: errors)
    )


def by_column(function: Callable[[Defined, Fitted], Params], factors: Any, fit: Fitted) -> Params:
    """A function of a block of fits, applied to each of their independent columns alone."""
    columns = Columns.of(factors, fit.local)

    def of_part(family: Defined, part: Fitted) -> Params:
        # One column without an estimate leaves the others theirs.
        sound = (part.status == Status.NO_MLE) & jax.vmap(all_finite)((part.eta, part.params))
        drift = None if family.definition.limits_are_spikes else part.drift
        status = jnp.where(sound, Status.CONVERGED, part.status)
        return function(family, part._replace(status=status, drift=drift))

    fields = (
        *map(columns.shared, (fit.status, fit.n_iter)),
        columns.named(fit.params),
        columns.naturals(fit.eta),
        *map(columns.shared, (fit.log_likelihood, fit.n, fit.mass)),
        columns.events(fit.frame),
        *map(columns.naturals, (fit.local, fit.drift, fit.free)),
        columns.shared(None),
        columns.shared(None) if fit.target is None else columns.naturals(fit.target),
    )
    return columns.join_named(list(map(of_part, columns.families(factors), map(Fitted, *fields))))


def standard_errors(family: Defined, fit: Fitted) -> Params:
    if fit.errors is not None:
        return fit.errors
    if family.definition.factors is not None:
        return by_column(standard_errors, family.definition.factors, fit)
    errors = _delta_method(lambda params, _: params, family, fit)
    at_edge = jax.tree.map(lambda p: (p == 0) | (p == 1) | ~jnp.isfinite(p), fit.params)
    cleared = jax.tree.map(lambda e, edge: jnp.where(edge, jnp.nan, e), errors, at_edge)
    return select(fit.status == Status.NO_MLE, cleared, errors)


def covariance_of_eta(family: Defined, fit: Fitted) -> Float[Array, "fits d d"]:
    family = gate(fit.status == Status.CONVERGED, family)
    _, [gradients], covariance = linearise(lambda _, eta: ravel(eta), family, fit)
    weighted = linalg.stack(linalg.times(covariance, gradients))
    product = jnp.einsum("dif,djf->fij", linalg.stack(gradients), weighted)
    product = (product + product.mT) / (2 * fit.mass[:, None, None])
    return nan_unless(fit.status != Status.NO_MLE, product)


def function_of_eta(
    function: Callable[[PyTree], PyTree], family: Defined, fit: Fitted
) -> tuple[PyTree, PyTree]:
    """The value and the standard error of a user's function of η."""

    def quantity(_: Any, eta: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, fit.n.dtype), function(eta))

    value = jax.vmap(lambda eta: quantity(None, eta))(fit.eta)
    error = _delta_method(quantity, family, fit)
    error = jax.tree.map(lambda v, e: jnp.where(jnp.isfinite(v), e, jnp.nan), value, error)
    return nan_unless(~jnp.isnan(fit.log_likelihood), value), error


def _interval(kind: str | None, value: Array, half_width: Array) -> Float[Array, "... 2"]:
    value, reach = value[..., None], jnp.stack([-half_width, half_width], axis=-1)
    if kind == "probability":
        return jax.nn.sigmoid(jax.scipy.special.logit(value) + reach / (value * (1 - value)))
    on_log_scale = value * jnp.exp(reach / value)
    if kind == "covariance":
        return jnp.where(
            jnp.eye(value.shape[-2], dtype=bool)[..., None], on_log_scale, value + reach
        )
    return on_log_scale if kind == "positive" else value + reach


def intervals(
    definition: Definition, in_range: bool, params: Params, errors: Params, z: Array
) -> Params:
    """Wald intervals: if `in_range`, on the log or logit scale for a parameter with a range."""
    return intervals_by_kind(dict(definition.ranges) if in_range else {}, params, errors, z)


def intervals_by_kind(kinds: dict[str, str], params: Params, errors: Params, z: Array) -> Params:
    halves = jax.tree.map(lambda error: z * error, errors)
    return OrderedDict(
        (name, jax.tree.map(functools.partial(_interval, kinds.get(name)), value, halves[name]))
        for name, value in params.items()
    )


def log_prob(definition: Definition, local: PyTree, drift: PyTree, frame: Frame, x: Array) -> Array:
    x = gate(all_finite(local), x)
    value = definition.log_prob(local, frame, x)
    if drift is None:
        return value
    further = definition.log_prob(jax.tree.map(jnp.add, local, drift), frame, x)
    return jnp.where(further < value - 0.1, -jnp.inf, value)

"""What the inverse of the information gives: the Cramér-Rao bound and the one-step estimator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from expfam_jax.core import curves, intake
from expfam_jax.core.broadcasting import Batched, apply, parameters
from expfam_jax.core.definition import Definition, Layout, cast, ravel
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.gradients import nan_unless
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import enter
from expfam_jax.core.status import warn_of_some
from expfam_jax.inference._metric import Metric, invert
from expfam_jax.mle.moments import Moments, restate
from expfam_jax.mle.sample import NanPolicy
from expfam_jax.mle.source import read_source

_LEFT_THE_DOMAIN = (
    "The step gave no estimate{which}, so eta is NaN. It starts or ends outside the domain, or "
    "rounding hides the information. Start nearer the data, or use fit."
)


def _bound(
    definition: Definition, fn: Callable[[PyTree], PyTree], point: PyTree, n: Array
) -> Float[Array, "*k"]:
    metric, layout = Metric.at(definition, point), Layout.of(point)
    information, free = metric.information, metric.free
    value, push = jax.linearize(lambda at: cast(fn(at), at), point)
    units = jnp.eye(layout.size, dtype=information.dtype)
    gradients = jax.vmap(lambda unit: ravel(push(layout.unravel(metric.outward(unit)))))(units)
    solved = invert(information, free) @ gradients
    bound = gradients.T @ solved / n
    # What changes along a direction that the data cannot see has no unbiased estimator.
    size = jnp.abs(gradients) + jnp.abs(information) @ jnp.abs(solved)
    unseen = jnp.abs(gradients - information @ solved) > jnp.finfo(n.dtype).eps ** 0.5 * size
    lost = (unseen & ~free[:, None]).any(0)
    bound = jnp.where(lost | lost[:, None], jnp.nan, (bound + bound.T) / 2)
    bound = jnp.where(jnp.diag(lost), jnp.inf, bound)
    defined = ~jnp.isnan(ravel(value)) & (n > 0)
    bound = jnp.where(defined & defined[:, None], bound, jnp.nan)
    return bound[0, 0] if isinstance(value, jax.Array) and not value.ndim else bound


def cramer_rao(
    family: Family, eta: PyTree, fn: Callable[[PyTree], PyTree], n: ArrayLike
) -> Float[Array, "*batch"] | Float[Array, "*batch k k"]:
    """The least variance of an unbiased estimator of `fn(eta)` from `n` observations.

    `fn` is a JAX function of one `eta`, or of θ on a curve. If it returns a vector or a pytree,
    the bound is a covariance matrix in flattened order. The batch axes of `eta` and `n` broadcast.
    The bound is +inf for a function that is not identified, and NaN outside the domain.

    >>> import expfam_jax as ef, jax.numpy as jnp
    >>> ef.inference.cramer_rao(ef.families.poisson(), 0.0, jnp.exp, [10, 100])
    array([0.1 , 0.01])
    """
    require_family(family)
    if not callable(fn):
        raise TypeError("fn must be a function of eta, such as lambda eta: eta.")
    with enter(family, eta, n) as mode:
        point, n = parameters(mode, family, eta, "eta"), intake.floats(mode, n, "n")
        if not mode.traced and (n <= 0).any():
            raise ValueError(f"n is a number of observations, and must be positive, not {n.min()}.")
        return apply(mode, _bound, family, point, Batched.scalars(n), static=(fn,))


def _step(
    definition: Definition, point: PyTree, moments: Moments
) -> tuple[PyTree, Bool[Array, ""]]:
    metric, full = Metric.at(definition, point), definition.full
    change = moments.frame(full).within(metric.frame)
    target, _ = restate(full, moments.statistic, moments.mass, change)
    score = -ravel(jax.grad(curves.objective, 1)(metric.definition, metric.point, target))
    move = invert(metric.information, metric.free) @ score
    has_rows, inside = moments.mass > 0, metric.admits(move)
    found = Layout.of(point).unravel(ravel(point) + metric.outward(move))
    found = found if definition.curve else definition.symmetrise(found)
    return nan_unless(has_rows & inside, found), ~jnp.isnan(moments.count) & ~(has_rows & inside)


def one_step(
    family: Family,
    eta: PyTree,
    x: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    data: Any = None,
) -> PyTree:
    """One step of Fisher scoring from a preliminary estimate: η + I(η)⁻¹ · mean score.

    From an `eta` whose error is of order 1 / √n, this is as efficient as the maximum itself.
    `x` and the keywords are those of `fit`, and the batch axes of `eta` broadcast against the fits.
    A step that leaves the domain gives NaN and a `FitWarning`, since a shortened one would be
    another estimator.

    >>> import expfam_jax as ef
    >>> float(ef.inference.one_step(ef.families.exponential(), -1.0, [1.5]))
    -0.5
    """
    require_family(family)
    with read_source("one_step", family, x, weights, groups, nan_policy, data, eta) as source:
        mode, summary = source.mode, source.summary()
        point = parameters(mode, family, eta, "eta", event=summary._event)
        moments = Batched.leading(summary._moments, summary.n.ndim)
        found, failed = apply(mode, _step, summary.family, point, moments)
        if not mode.traced:
            source.report(np.isnan(np.asarray(summary.n)), summary._labels)
            labels = summary._labels if failed.shape == summary.n.shape else Labels()
            warn_of_some(np.asarray(failed), _LEFT_THE_DOMAIN, labels.name)
        return found

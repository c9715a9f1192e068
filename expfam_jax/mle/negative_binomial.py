"""The negative binomial with its size free: a profile over the families of fixed size.

The mean's estimate is the sample's at every size. The size has no sufficient statistic, so each
trial passes over the rows. It is sought as α = 1 / size, in which the likelihood stays regular up
to the Poisson limit at 0.
"""

import functools
import math
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core import inversion, newton
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.centring import Frame
from expfam_jax.core.family import Family
from expfam_jax.core.gradients import gate, nan_unless
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.runs import Kernel, Table
from expfam_jax.core.search import status_of
from expfam_jax.core.status import Status
from expfam_jax.core.tiles import SMALL_JOB
from expfam_jax.families import negative_binomial
from expfam_jax.mle.moments import kept_rows
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.sample import Sample
from expfam_jax.mle.uncertainty import Fitted
from expfam_jax.numerics.refine import as_root
from expfam_jax.numerics.slopes import with_curvature, with_slope
from expfam_jax.numerics.special.poisson import overdispersion_gain

_Rows = Float[Array, "fits n"]
_PerFit = Float[Array, " fits"]


def _loss(alpha: _PerFit, x: _Rows, share: _Rows, mean: _PerFit) -> _PerFit:
    """The mean log-likelihood under the Poisson less that at α, in terms that vanish with α."""
    return -(share * overdispersion_gain(x, mean[:, None], alpha[:, None])).sum(1)


def _expansion(data: tuple[Array, ...], point: list[_PerFit]) -> newton.Expansion:
    [alpha], mean = point, data[-1]
    value, slope, curvature = with_curvature(lambda alpha: _loss(alpha, *data), alpha)
    # Far above the minimum the loss is concave. There the step is cut to most of the way to 0.
    reach = jnp.where(slope > 0, 0.8 * alpha, 4 * alpha + 1 / mean)
    curvature = jnp.maximum(curvature, jnp.abs(slope) / reach)
    size = mean * (1 + mean) / (1 + alpha * mean) ** 2  # of the terms that cancel in the slope
    return newton.Expansion(value, [slope], [[curvature]], jnp.abs(value) + alpha * size, [size])


def _fit_block(
    omit: bool,
    traced: bool,
    rows: tuple[_Rows, _Rows | None],
    present: Bool[Array, "fits n"] | None,
    settings: tuple[Float[Array, "1"], Int[Array, "1"]],
) -> tuple[tuple[Family, Fitted], None]:
    tol, max_iter = (setting[0] for setting in settings)
    present = None if present is None else jnp.broadcast_to(present, rows[0].shape)

    def prepare(rows: Any) -> tuple[Array, ...]:
        x, weights = jax.vmap(functools.partial(kept_rows, omit))(rows, present)
        weights = jnp.ones_like(x) if weights is None else weights
        count = weights.sum(1)
        share = weights / count[:, None]
        return count, x, share, (weights * x).sum(1) / count

    count, x, share, mean = lax.stop_gradient(prepare(rows))
    eps, variance = jnp.finfo(x.dtype).eps, (share * (x - mean[:, None]) ** 2).sum(1)
    whole = (x >= 0) & (x.round() == x) & (share >= 0)
    valid = whole.all(1) & jnp.isfinite(variance + count) & (count > 0)
    count = jnp.where(valid | (count == 0), count, jnp.nan)
    # A maximum exists, and is the only one, exactly if the variance exceeds the mean.
    exists = valid & (variance > mean * (1 + 16 * eps))
    run = newton.minimize(
        functools.partial(_expansion, (x, share, mean)),
        [jnp.where(exists, (variance - mean) / mean / mean, 1)],
        gradient_size=None,
        free=[jnp.ones_like(exists)],
        active=exists,
        tolerance=inversion.tolerance(tol, count),
        max_iter=max_iter,
        convex=False,
        polish=inversion.polish(tol),
    )
    status = jnp.where(exists, status_of(run), jnp.where(valid, Status.NO_MLE, Status.BAD_DATA))
    [alpha] = run.point
    if traced:
        weight, *data = prepare(gate(status == Status.CONVERGED, rows))
        count, (x, share, mean) = jnp.where(valid, weight, count), data
        alpha = as_root(lambda alpha: with_slope(lambda a: _loss(a, *data), alpha)[1], alpha)
    curvature = with_curvature(lambda alpha: _loss(alpha, x, share, mean), alpha)[2]
    size = jnp.where(exists, 1 / alpha, jnp.where(mean > 0, jnp.inf, jnp.nan))
    errors = OrderedDict(
        mean=jnp.sqrt(mean * (1 + mean / size) / count),
        size=jnp.where(exists, size * size / jnp.sqrt(count * curvature), jnp.nan),
    )

    # So large a size is the Poisson to rounding, and so small a mean leaves only zeros.
    near_mean, near_size = jnp.maximum(mean, eps**2), jnp.where(exists, size, (1 + mean) / eps)
    family, local = negative_binomial(near_size), -jnp.log1p(near_size / near_mean)
    densities = jax.vmap(lambda f, eta, x: f.definition.log_density(eta, x))(family, local, x)
    log_likelihood = jnp.where(mean > 0, count * (share * densities).sum(1), 0)
    params = OrderedDict(mean=mean, size=size)
    speaks = valid & (status != Status.IMPRECISE)
    params, errors, eta, local, log_likelihood = nan_unless(
        speaks, (params, errors, jnp.where(mean > 0, local, -jnp.inf), local, log_likelihood)
    )
    zero, free = jnp.zeros_like(count), jnp.ones_like(valid)
    fitted = Fitted(
        status=status.astype(jnp.int32),
        n_iter=run.n_iter,
        params=params,
        eta=eta,
        log_likelihood=log_likelihood,
        n=count,
        mass=count,
        frame=Frame(zero, zero + 1),
        local=local,
        drift=jnp.where(mean > 0, 0, zero - 1),
        free=(free, free),
        errors=errors,
    )
    return (jax.tree.map(lambda size: jnp.where(speaks, size, jnp.nan), family), fitted), None


def fit_table(
    table: Table, omit: bool, settings: tuple[Any, Any], batch: tuple[int, ...], labels: Labels
) -> FitResult:
    """The result's family is that of the fitted size, so that its methods take `eta`."""
    kernel = Kernel(_fit_block, (omit, table.mode.traced), lambda width: 4 * width)
    found, _ = table.map(kernel, tuple(setting[None] for setting in settings))
    family, fitted = reshape_batch(found, 1, batch)
    return FitResult(family, fitted, labels)


def fit_with_size(mode: Mode, sample: Sample, settings: tuple[Any, Any]) -> FitResult:
    lanes, (sizes, order) = math.prod(sample.lanes), sample.runs
    rows = reshape_batch(mode.floats((sample.x, sample.weights)), len(sample.lanes), (lanes,))
    rows = rows if order is None else jax.tree.map(lambda a: a.take(order, axis=1), rows)
    table = Table(mode, rows, lanes, sizes, mode.on_host and lanes * sizes.sum() <= SMALL_JOB)
    return fit_table(table, sample.omit, settings, sample.batch, sample.labels)

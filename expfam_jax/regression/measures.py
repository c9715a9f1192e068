"""Kernels for what is computed on first use: deviances, the likelihood, residuals, draws."""

import functools
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from expfam_jax.core.blocks import each
from expfam_jax.core.form import MeanForm
from expfam_jax.core.gradients import differentiable, select
from expfam_jax.core.sharding import pooled
from expfam_jax.numerics.slopes import with_slope
from expfam_jax.regression import errors
from expfam_jax.regression.block import Block, Data, Given, Plan, prepare
from expfam_jax.regression.errors import Options
from expfam_jax.regression.solution import Solution

Residual = Literal["deviance", "pearson", "response", "working"]


class Measures(NamedTuple):
    deviance: Float[Array, " fits"]
    pearson_chi2: Float[Array, " fits"]
    log_likelihood: Float[Array, " fits"]


def has_dispersion(given: Given) -> bool:
    """Whether the dispersion is a parameter of the family's likelihood."""
    form = given.family.definition.regression
    return isinstance(form, MeanForm) and form.dispersion is None


def scales(given: Given) -> bool:
    """Whether the family has a distribution at every dispersion, as one of counts has not."""
    definition = given.family.definition
    discrete = definition.support is not None and definition.support.discrete
    return isinstance(definition.regression, MeanForm) and not discrete


def of_fit(options: Options, block: Block, data: Data, given: Given, s: Solution) -> Measures:
    half, form = errors.half_deviance(block, s.point), given.family.definition.regression
    own = getattr(form, "dispersion", 1)
    if own is None:  # R takes the likelihood at deviance / n, whatever the errors use
        phi = 2 * half / s.n if options.dispersion == "pearson" else s.dispersion
    else:  # any other value makes it a quasi-likelihood
        phi = jnp.where((options.dispersion is None) & (s.dispersion == own), s.dispersion, jnp.nan)
    scaled = scales(given)
    log_likelihood = errors.saturated(block, data.y, phi if scaled else None) - half / phi
    log_likelihood = jnp.where(phi == 0, jnp.inf, log_likelihood)
    found = Measures(2 * half, errors.pearson_chi2(block, s.point), log_likelihood)
    return Measures(*(jnp.where(jnp.isnan(s.point).any(), jnp.nan, value) for value in found))


def deviance_about(block: Block, mean: Float[Array, "outcomes 1"]) -> Float[Array, ""]:
    """That of an intercept and no offset; NaN unless a finite one gives this mean."""
    rows, centre = block.fit.rows, block.fit.model.centre(mean, jnp.abs(mean))
    rows = rows.replace(x=jnp.ones_like(rows.x[:, :1]), offset=None, limit=None)
    half = errors.half_deviance(block.with_rows(rows), centre.predictor[:, 0])
    return jnp.where(jnp.isclose(centre.mean, mean, rtol=1e-5, atol=0).all(), 2 * half, jnp.nan)


class Bare(NamedTuple):
    of_offset: Float[Array, " fits"]  # the deviance with no columns
    of_intercept: Float[Array, " fits"]  # `deviance_about` the rows' mean
    has_constant: Bool[Array, " fits"]  # among the columns


def _without_columns(block: Block, data: Data, given: Given, s: Solution) -> Bare:
    rows = block.fit.rows.replace(limit=None)
    first = jnp.where(rows.kept.any(), rows.x[rows.kept.argmax()], -jnp.inf)
    first = pooled(rows.across, first, jnp.maximum)
    others, total, mass = rows.total(
        lambda r: (
            r.kept.astype(first.dtype) @ (r.x != first).astype(first.dtype),
            r.weigh(r.t).sum(1, keepdims=True),
            r.add_up(jnp.ones_like(r.t[0])),
        )
    )
    return Bare(
        2 * errors.half_deviance(block.with_rows(rows), 0 * s.point),
        deviance_about(block, total / mass),
        ((others == 0) & (first != 0)).any(),
    )


def of_rows(kind: str, block: Block, data: Data, given: Given, s: Solution) -> Float[Array, "n _"]:
    fit, model = block.fit, block.fit.model
    state, t = fit.state(fit.rows, s.point), fit.rows.t
    mean, root = model.mean(state), 1 if block.precision is None else jnp.sqrt(block.precision)
    if kind == "deviance":
        sign = jnp.sign(t - mean) if len(t) == 1 else 1
        found = sign * root * jnp.sqrt(2 * model.half_deviance(state, t))[None]
    elif kind == "working":
        found = (t - mean) / with_slope(model.mean, state)[1]
    elif kind == "pearson":
        found = root * model.pearson(state, t)
    elif kind == "information":
        found = root**2 * model.information(state)[0]
    else:
        found = t - mean if kind == "response" else mean
    return jnp.where(fit.rows.kept & ~jnp.isnan(s.point).any(), found, jnp.nan).T


def _on_block(
    function: Any, plan: Plan, data: Data, present: Any, given: Given, s: Solution
) -> Any:
    return each(function, prepare(plan, data, present, given), data, given, s)


def _smoothly(function: Any, plan: Plan, data: Data, present: Any, per_fit: Any) -> Any:
    on_block = functools.partial(_on_block, function, plan)
    return differentiable(on_block, on_block, per_fit[1].status == 0, (data, present, *per_fit))


def totals(plan: Plan, options: Options, *block: Any) -> tuple[Measures, None]:
    return _smoothly(functools.partial(of_fit, options), plan, *block), None


def without_columns(plan: Plan, *block: Any) -> tuple[Bare, None]:
    return _smoothly(_without_columns, plan, *block), None


def _draw(block: Block, data: Data, s: Solution, key: Array) -> Float[Array, "n *event"]:
    fit, precision = block.fit, 1 if block.precision is None else block.precision
    dispersion = jnp.broadcast_to(s.dispersion / precision, len(data.y))
    y = fit.model.draw(key, fit.state(fit.rows, s.point), data.y, dispersion)
    return select(fit.rows.kept, y, data.y)  # a row that was left out stays so


def draw(plan: Plan, data: Data, present: Any, per_fit: Any) -> tuple[Array, Array]:
    """New responses from each fit."""
    given, solution, key = per_fit
    return solution.status, each(_draw, prepare(plan, data, present, given), data, solution, key)


def by_row(plan: Plan, kind: str, *block: Any) -> tuple[Array, Array]:
    """A residual of this kind for each row, or else its mean or its information."""
    return block[2][1].status, _smoothly(functools.partial(of_rows, kind), plan, *block)

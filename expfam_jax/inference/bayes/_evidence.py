"""The evidence, by Bayes' rule read at one point: likelihood × prior / posterior.

At the posterior's mode, none of the three is much larger than their result needs.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from expfam_jax.core.broadcasting import Batched, apply, batch_shape
from expfam_jax.core.definition import Definition, inner
from expfam_jax.core.labels import Labels
from expfam_jax.core.measure import unless_rough
from expfam_jax.core.mode import Mode
from expfam_jax.core.status import Status
from expfam_jax.core.tiles import Runs
from expfam_jax.inference.bayes._exact import exact_law
from expfam_jax.inference.bayes._knowledge import Update, flat, pooled
from expfam_jax.inference.bayes._solved import Method, Solved, each, exact_mode, integral, solve
from expfam_jax.inference.bayes._target import Knowledge, LogPrior, Target, reframed
from expfam_jax.mle.moments import Moments, mean_log_density, restate
from expfam_jax.mle.sample import Sample
from expfam_jax.mle.summary import summarize_sample

_Number = Float[Array, ""]

_MOST_REMEMBERED = 256  # numbers in a prior


def _log_likelihood(now: Target, rows: Moments) -> _Number:
    full, definition = now.family.definition.full, now.definition
    eta = definition.eta(now.peak)
    if full.log_density:
        return rows.count * mean_log_density(full, rows, eta)
    change = rows.frame(full).within(now.frame)
    statistic, log_h = restate(full, rows.statistic, rows.log_h, change)
    per_row = inner(eta, statistic) - definition.A(eta)
    return rows.mass * per_row + rows.count * (log_h - jnp.log(now.frame.scale).sum())


def _exact_ratio(now: Target, before: Target) -> _Number:
    """The earlier mode changes frames without loss, as its moments would not."""
    earlier = now.family.definition.carry(exact_mode(before), before.frame.within(now.frame))
    prior = exact_law(now.family, earlier, before.mass)
    posterior = exact_law(now.family, exact_mode(now), now.mass)
    return prior.log_density(now.peak) - posterior.log_density(now.peak)


def log_evidence(
    method: Method, now: Target, before: Target | None, rows: Moments, *log_totals: _Number
) -> _Number:
    """Of the `rows` that took `before` to `now`. Without `before`, a function was the prior."""
    value, noise = _log_likelihood(now, rows), jnp.zeros_like(now.mass)
    if method != "exact":
        value, noise = value + (log_totals[0] - log_totals[1]), now.tilt(now.peak)[1]
    if before is not None and method == "exact":
        value += _exact_ratio(now, before)
    elif before is not None:
        point, log_volume = reframed(
            now.family.definition, now.peak, before.frame.within(now.frame)
        )
        # A function is the same factor in both densities, and so are its changes of frame.
        value += before.tilt(point)[0] + (log_volume if now.log_prior is None else 0)
    known = now.is_known & (before is None or before.is_known) & jnp.isfinite(sum(log_totals))
    value = jnp.where(rows.count == 0, 0, unless_rough(value, noise))
    return jnp.where(known, value, jnp.nan)


def _of_each(mode: Mode, method: Method, *given: Any) -> Float[Array, " fits"]:
    """Once their integrals are known, the numerical methods are alike."""
    return each(mode, log_evidence, "exact" if method == "exact" else "laplace", *given)


def _normalised(
    mode: Mode, method: Method, log_prior: LogPrior | None, priors: Knowledge
) -> tuple[Target, tuple[Array, ...]]:
    targets = solve(mode, method, log_prior, priors).target
    return targets, () if method == "exact" else (each(mode, integral, method, targets)[0],)


@functools.lru_cache(maxsize=64)
def _remembered(mode: Mode, method: Method, log_prior: Any, structure: Any, *leaves: Any) -> Any:
    """A loop over samples meets one prior each time, and it is harder than any posterior."""
    arrays = (np.frombuffer(numbers, mode.dtype).reshape(shape) for numbers, shape in leaves)
    return _normalised(mode, method, log_prior, structure.unflatten(arrays))


def _of_priors(mode: Mode, method: Method, log_prior: LogPrior | None, priors: Knowledge) -> Any:
    leaves, structure = jax.tree.flatten(priors)
    if not mode.on_host or sum(leaf.size for leaf in leaves) > _MOST_REMEMBERED:
        return _normalised(mode, method, log_prior, priors)
    frozen = ((np.asarray(leaf, mode.dtype).tobytes(), leaf.shape) for leaf in leaves)
    return _remembered(mode, method, log_prior, structure, *frozen)


def of_update(
    mode: Mode, method: Method, update: Update, now: Solved, log_total: tuple[Array, ...]
) -> Float[Array, "*batch"]:
    batch, before = update.source.shape, None
    if update.before is not None:
        priors = _of_priors(mode, method, now.target.log_prior, update.before)
        before, totals = _chosen(mode, priors, update.source.ravel())
    else:  # a function is taken as normalised, unless quadrature shows that it cannot be
        zeros, improper = mode.xp.zeros_like(now.target.mass), False
        if method == "quadrature":
            _, improper = each(mode, integral, method, dataclasses.replace(now.target, mass=zeros))
        totals = (mode.xp.where(improper, np.nan, zeros),)
    given = before, flat(update.rows, batch), *log_total, *totals
    return _of_each(mode, method, now.target, *given).reshape(batch)


def _chosen(mode: Mode, tree: PyTree, places: Int[ArrayLike, " fits"]) -> PyTree:
    return jax.tree.map(lambda leaf: mode.xp.asarray(leaf)[places], tree)


def _impossible(definition: Definition, x: Array) -> Array:
    return ~jnp.isnan(x).any() & (~definition.contains(x) | (definition.log_h(x) == -jnp.inf))


def predictive(
    mode: Mode,
    method: Method,
    known: Knowledge,
    solved: Solved,
    log_total: tuple[Array, ...],
    places: Int[np.ndarray, "*rows"],
    rows: Batched,
) -> tuple[Float[Array, "*rows"], Bool[Array, "*rows"]]:
    """The evidence of each row alone, under the posterior in its place; and where that failed."""
    shape = batch_shape(places.shape, *rows.shapes())
    x, places = flat(rows.spread(mode, shape), shape), np.broadcast_to(places, shape).ravel()
    known, before, totals = _chosen(mode, (known, solved.target, log_total), places)
    sample = Sample(
        x[:, None], None, False, Runs(np.array([1])), Labels(), x.shape[:1], x.shape[1:]
    )
    new = summarize_sample(mode, known.family, sample)._moments
    now = solve(mode, method, before.log_prior, pooled(mode, known, new)).target
    if method != "exact":
        totals = each(mode, integral, method, now)[0], *totals
    found, xp = _of_each(mode, method, now, before, new, *totals), mode.xp
    proper = xp.asarray(solved.status)[places] == Status.CONVERGED
    impossible = xp.asarray(apply(mode, _impossible, known.family, Batched.leading(x, 1)))
    found = xp.where(impossible & proper, -np.inf, found)
    return found.reshape(shape), (xp.isnan(found) & proper & (new.count > 0)).reshape(shape)

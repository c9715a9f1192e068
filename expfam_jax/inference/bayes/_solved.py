"""A flat batch of posteriors with their modes found, and the kernels that ask things of them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core import inversion
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import Batched
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Layout
from expfam_jax.core.gradients import gate, nan_unless
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.problem import publish
from expfam_jax.core.runs import merge, take
from expfam_jax.core.status import Status, has_gaps
from expfam_jax.inference.bayes._exact import exact_law
from expfam_jax.inference.bayes._laplace import Laplace
from expfam_jax.inference.bayes._quadrature import Quadrature
from expfam_jax.inference.bayes._search import find_peaks
from expfam_jax.inference.bayes._target import Knowledge, LogPrior, Target
from expfam_jax.mle.fit import fit_summary
from expfam_jax.mle.priors import pose
from expfam_jax.mle.summary import Summary
from expfam_jax.mle.uncertainty import Fitted

Method = Literal["exact", "quadrature", "laplace"]

_Way = Method | Literal["fixed"]  # quadrature that splits no panel

_QUADRATURE_COST = 2**16  # so that each fit is a block, and waits for no other's panels
_FEW_ROWS = 10  # whose posterior is seldom tame enough for fixed panels, so those are not compiled


class Solved(NamedTuple):
    status: Int[Array, " fits"]
    params: Params  # at the mode
    eta: PyTree
    target: Target  # its peak is NaN where the method has nothing to go on


def _each(function: Callable[..., PyTree], method: _Way, static: Any, *fits: PyTree) -> PyTree:
    one = functools.partial(function, method, *static)
    if len(jax.tree.leaves(fits)[0]) == 1:  # quicker to trace and run
        return jax.tree.map(lambda a: a[None], one(*jax.tree.map(lambda a: a[0], fits)))
    return jax.vmap(one)(*fits)


def _cost(method: _Way, targets: Target) -> int:
    definition, layout = targets.family.definition, Layout.of(targets.peak, 1)
    if method == "exact":
        return 8 * layout.size
    layout.require_dense()
    if method == "laplace":
        return 8 * layout.size**2 + inversion.expansion_work(definition, layout)
    is_light = method == "fixed" and layout.size == 1 and not definition.summed
    return _QUADRATURE_COST // (64 if is_light else 1)


def each(
    mode: Mode,
    function: Callable[..., PyTree],
    method: Method,
    targets: Target,
    *others: PyTree,
    static: tuple[Hashable, ...] = (),
    times: int = 1,
) -> PyTree:
    """`function(method, *static, target, *others)` for each fit, which holds `times` the usual."""

    def run(way: _Way, *fits: PyTree) -> PyTree:
        cost = _cost(way, targets) * times
        return map_fits(mode, _each, fits, cost=cost, static=(function, way, static))

    may_be_tame = method == "quadrature" and targets.is_concave and not (mode.traced or mode.split)
    if not (may_be_tame and (targets.mass > _FEW_ROWS).any()):
        return run(method, targets, *others)
    # A concave log-density has nothing to hide beyond the panels about its mode.
    found = run("fixed", targets, *others)
    [again] = np.nonzero(has_gaps(found, 1) & ~has_gaps(targets.peak, 1))
    if not len(again):
        return found
    return merge(mode, found, again, run(method, *take((targets, *others), again)))


def _posed(
    method: Method, log_prior: LogPrior | None, known: Knowledge, fit: Fitted
) -> tuple[Array, Target]:
    statistic, _, frame, _, _, mass = pose(known.family.definition, known.moments, known.origin)
    statistic = jax.tree.map(lambda t: jnp.where(mass > 0, t, 0), statistic)
    target = Target(known.family, frame, statistic, mass, fit.local, fit.free, None, log_prior)
    status = jnp.where(mass == 0, Status.NO_MLE, fit.status).astype(fit.status.dtype)
    if not target.is_concave:
        free = jax.tree.map(jnp.ones_like, fit.free)
        return status, dataclasses.replace(target, free=free)
    # A posterior may be proper though its mode is on a wall, which quadrature will show.
    usable = (status == Status.CONVERGED) | (status == Status.NO_MLE) & (method == "quadrature")
    target = gate(usable, dataclasses.replace(target, peak=nan_unless(usable, fit.local)))
    if method != "exact":
        target = target.with_curvature(mass * target.information(target.peak))
    return status, target


def _pose_block(method: Method, log_prior: LogPrior | None, *fits: PyTree) -> Any:
    return jax.vmap(functools.partial(_posed, method, log_prior))(*fits)


def _search_block(method: Method, targets: Target) -> Solved:
    status, targets = find_peaks(method, targets)
    status = jnp.where(targets.mass >= 0, status, Status.BAD_DATA).astype(jnp.int32)
    targets = dataclasses.replace(
        targets, peak=nan_unless(status == Status.CONVERGED, targets.peak)
    )

    def published(t: Target) -> tuple[Params, PyTree]:
        return publish(t.definition, t.frame, t.definition.params(t.peak), t.peak)

    return Solved(status, *jax.vmap(published)(targets), targets)


def solve(mode: Mode, method: Method, log_prior: LogPrior | None, known: Knowledge) -> Solved:
    """The modes of a flat batch. With a conjugate prior they are `fit`'s."""
    summary, settings = (
        Summary(known.family, known.moments, Labels()),
        (None, inversion.DEFAULT_MAX_ITER),
    )
    origin = None if known.origin is None else Batched.leading(known.origin, 1)
    fit = fit_summary(mode, summary, origin, inversion.settings(mode.dtype, *settings))._fit
    layout = Layout.of(fit.local, 1)
    cost = 8 * layout.size ** (1 if method == "exact" else 2)
    status, targets = map_fits(
        mode, _pose_block, (known, fit), cost=cost, static=(method, log_prior)
    )
    if targets.is_concave:
        return Solved(status, fit.params, fit.eta, targets)
    return map_fits(mode, _search_block, (targets,), cost=_cost(method, targets), static=(method,))


def exact_mode(target: Target) -> Params:
    """The named parameters at the mode, in the frame."""
    return inversion.closed_fit(target.definition, target.statistic)[0]


def _law(method: _Way, target: Target) -> Any:
    if method == "exact":
        return exact_law(target.family, exact_mode(target), target.mass)
    return Laplace(target) if method == "laplace" else Quadrature(target, method == "fixed")


def _published(target: Target, params: Params, axis: int | None = None) -> Params:
    """Out of the frame, along an `axis` if there is one; NaN if the fit has no posterior."""
    carry = functools.partial(target.family.definition.carry, frame=target.frame)
    params = carry(params) if axis is None else jax.vmap(carry, axis, axis)(params)
    return nan_unless(target.is_known, params)


def integral(method: _Way, target: Target) -> tuple[Float[Array, ""], Array]:
    """The log of the target's integral, NaN unless it is sound; and whether it diverges."""
    if method == "laplace":
        return Laplace(target).log_total(), jnp.asarray(False)
    return _law(method, target).log_total()


def ends(method: _Way, target: Target, q: Float[Array, "2"], *log_total: Array) -> Params:
    return _published(target, _law(method, target).ends(q, *log_total), -1)


def mean(method: _Way, target: Target, *log_total: Array) -> Params:
    return _published(target, _law(method, target).mean(*log_total))


def draws(method: _Way, n: int, target: Target, key: Array, *log_total: Array) -> Params:
    law, key = _law(method, target), random.wrap_key_data(key)
    if method == "exact":
        return _published(target, jax.vmap(law.draw)(random.split(key, n)), 0)
    return _published(target, law.draws(key, n, *log_total), 0)

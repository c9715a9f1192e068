"""Links under which a mean can reach the end of its range at a finite predictor: a wall.

A row whose value is that end pulls its mean against the wall. Moving such rows a share τ of the
way to the centre gives the loss a logarithmic barrier, and the fit is followed as τ falls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each
from expfam_jax.core.gradients import select
from expfam_jax.core.sharding import pooled
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression.block import Fit
from expfam_jax.regression.scoring import Matrices, PerFit, Points, Run, losses, ridge_penalty

Search = Callable[[Fit, Points, Bool[Array, " fits"], PerFit], Run]

_FIRST = 0.25
_HALVINGS = 16
_LEAST_ROUNDS = 3  # the path must be seen to settle before it is trusted


class _Path(NamedTuple):
    rounds: Int[Array, " fits"]
    active: Bool[Array, " fits"]
    tau: PerFit
    run: Run
    gaps: Float[Array, "fits n"]  # from each pulling row's mean to its wall
    closing: Bool[Array, " fits"]  # some gap shrank with τ
    stride: Points
    limit: Points  # where the strides add up to
    metric: Matrices  # the Hessian far from the wall
    doubt: PerFit  # how far the limit moved in the last round, in standard deviations of one row


def pulls(fit: Fit) -> Bool[Array, "1 n"]:
    (low, high), t = fit.model.bounds, fit.rows.t
    return ((t <= low) | (t >= high)) & (fit.model.sides(t, fit.centre) == 0) & fit.rows.kept


def _gaps(fit: Fit, point: Float[Array, " d"]) -> Float[Array, " n"]:
    return jnp.abs(fit.rows.t - fit.model.mean(fit.state(fit.rows, point)))[0]


def touches(fit: Fit, point: Float[Array, " d"]) -> Bool[Array, ""]:
    """Whether a mean is on its wall but for rounding. A search rests there, as at a maximum."""
    near = jnp.finfo(point.dtype).eps ** 0.5 * jnp.abs(fit.centre.mean - fit.rows.t)[0]
    found = (pulls(fit)[0] & (_gaps(fit, point) < near)).any()
    return pooled(fit.rows.across, found, jnp.logical_or)


def eased(fit: Fit, tau: Any = _FIRST) -> Fit:
    """With the pulling rows moved inward. A start from the rows as they are can lie on the wall."""
    if not fit.model.walled:
        return fit
    t = fit.rows.t + tau * each(pulls, fit) * (fit.centre.mean - fit.rows.t)
    return fit._replace(rows=fit.rows.replace(t=t))


def _against_the_wall(fit: Fit, last: Points, limit: Points) -> Points:
    """The best point in range on the line from the `last` one through the `limit`.

    The limit misses the wall by its error, on either side, and the loss is not flat there.
    """

    def stretch(halvings: int, state: tuple[Points, PerFit]) -> tuple[Points, PerFit]:
        point = state[0] + (halvings > 0) * jnp.ldexp(limit - last, 1 - halvings)
        value = each(losses, fit, point).sum(1) + each(ridge_penalty, fit, point)
        return select(value <= state[1], (point, value), state)

    return lax.fori_loop(0, _HALVINGS, stretch, (last, jnp.full_like(last[:, 0], jnp.inf)))[0]


def follow(
    search: Search, fit: Fit, start: Points, active: Array, tolerance: PerFit
) -> tuple[Run, Bool[Array, " fits"], Points]:
    """The last run, whether the maximum lies on a wall, and that maximum."""
    if not fit.model.walled:
        run = search(fit, start, active, tolerance)
        return run, jnp.zeros_like(active), run.point
    pulling = each(pulls, fit)
    ratio, last = (0.1, 1e-8) if start.dtype.itemsize == 8 else (0.25, 1e-4)

    def advance(path: _Path) -> _Path:
        # The barrier's own steps are this short.
        within = jnp.where(path.tau > 0, 0.1 * jnp.sqrt(path.tau / fit.n), jnp.inf)
        moved = eased(fit, path.tau[:, None, None])
        run = search(moved, path.run.point, path.active, jnp.minimum(tolerance, within))
        good, final = path.active & run.converged, path.tau == 0
        gaps, stride = each(_gaps, fit, run.point), run.point - path.run.point
        closing = (pulling[:, 0] & (gaps < ratio**0.25 * path.gaps)).any(1)
        # Strides shrink as τ or as its root, so they are summed as a geometric series.
        shrink = jnp.where((stride**2).sum(1) < ratio**1.5 * (path.stride**2).sum(1), 1, 0.5)
        limit = run.point + stride * (1 / (ratio**-shrink - 1))[:, None]
        n_iter = path.run.n_iter + run.n_iter
        metric, change = select(path.rounds == 0, run.hessian, path.metric), limit - path.limit
        doubt = jnp.sqrt(jnp.einsum("fi,fij,fj->f", change, metric, change) / (fit.n * fit.unit))
        path = select(good, path._replace(metric=metric, doubt=doubt), path)
        new = path._replace(
            rounds=path.rounds + 1, gaps=gaps, closing=closing & ~final, stride=stride, limit=limit
        )
        path = select(good, new, path)
        ended = ~good | (path.tau * ratio < last)
        on_wall = ended & path.closing & (path.rounds >= _LEAST_ROUNDS) & ~final
        return path._replace(
            active=path.active & ~final & ~on_wall,
            tau=jnp.where(ended, 0, path.tau * ratio),
            run=select(good | path.active & final, run, path.run)._replace(n_iter=n_iter),
            closing=path.closing & ~(path.active & final),
        )

    tau = jnp.where(active & pulling.any((1, 2)), _FIRST, 0).astype(start.dtype)
    gaps = jnp.zeros((len(start), pulling.shape[-1]), start.dtype)
    no = jnp.zeros_like(active)
    blank = Run.blank(start)
    first = _Path(
        no.astype(jnp.int32), active, tau, blank, gaps, no, start, start, blank.hessian, tau
    )
    path = lax.while_loop(lambda path: anywhere(path.active), advance, first)

    inside = _against_the_wall(fit, path.run.point, path.limit)
    run = path.run._replace(
        point=select(path.closing, inside, path.run.point),
        converged=path.run.converged & ~(path.closing & (path.doubt > 4 * tolerance)),
    )
    return run, path.closing, select(path.closing, path.limit, run.point)

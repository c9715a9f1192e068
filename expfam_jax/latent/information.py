"""The information at the end of a run: standard errors, EM's rate, and derivatives of the fit."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.core.blocks import each
from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import ravel
from expfam_jax.core.gradients import nan_unless
from expfam_jax.latent import driver, members, survey
from expfam_jax.latent.maximisation import edge_units, near_an_edge
from expfam_jax.latent.records import At, Model, Rows, Setting
from expfam_jax.numerics import backend, triangular

_Matrix = Float[Array, "size size"]

_NO_COUNT = 1e-6  # the information in an expected count so small is that of a boundary
_AT_ONCE = 2**18  # rows × directions


class Information(NamedTuple):
    complete: _Matrix
    missing: _Matrix
    rate: Float[Array, ""]
    stderr: Params


@backend.calls_lapack
def _top_eigenvalue(matrix: _Matrix) -> Float[Array, ""]:
    return jnp.linalg.eigvalsh(matrix)[-1]


def _jacobian(function: Any, point: Array, rows: int) -> _Matrix:
    """A few directions at a time, each of which is a pass over the rows."""
    width = max(1, min(len(point), _AT_ONCE // max(rows, 1), 32))
    units = jnp.eye(len(point) + -len(point) % width, len(point), dtype=point.dtype)
    along = jax.vmap(lambda unit: jax.jvp(function, (point,), (unit,))[1])
    return lax.map(along, units.reshape(-1, width, len(point))).reshape(len(units), -1)[
        : len(point)
    ]


def score(model: Model, setting: Setting, rows: Rows, shifts: Array, point: Array) -> Array:
    totals = driver.expect(model, setting, rows, setting.at(point, shifts))[2]
    return driver.gradient(model, setting, point, shifts, totals)


def matrices(model: Model, setting: Setting, rows: Rows, at: At) -> tuple[_Matrix, _Matrix]:
    """The complete and the observed information. Both are sums over the rows."""
    point, shifts = setting.flat(at.members, at.logs), at.frames.shift
    totals = driver.expect(model, setting, rows, at)[2]
    complete = -_jacobian(lambda p: driver.gradient(model, setting, p, shifts, totals), point, 1)
    observed = -_jacobian(
        functools.partial(score, model, setting, rows, shifts), point, len(rows.x)
    )
    return complete, (observed + observed.T) / 2


def _informed(model: Model, setting: Setting, at: At, complete: _Matrix) -> Bool[Array, " size"]:
    """The coordinates that have any information."""
    # The largest probability of each row is held, since the others determine it.
    others = setting.allowed & (jnp.arange(model.k) != at.logs.argmax(1)[:, None])
    free = jnp.concatenate([jnp.ones(at.members.size, bool), others.ravel()])
    eps = jnp.finfo(complete.dtype).eps
    least = near_an_edge(model, setting) * _NO_COUNT * (1 if eps < 1e-10 else 1e3)
    unit = edge_units(model, setting.flat(at.members, at.logs))
    noise = jnp.sqrt(16 * eps * jnp.abs(jnp.diagonal(complete)) + least.astype(eps.dtype) / unit**2)
    return triangular.reduce(complete, free, noise).kept


def _is_at_the_brink(model: Model, at: At, white: _Matrix) -> Bool[Array, ""]:
    """Whether the one member is within a small part of a standard error of its domain's end."""
    frame, near = (
        jax.tree.map(lambda a: a[0], at.frames),
        0.01 if white.dtype.itemsize == 8 else 0.3,
    )
    points = lax.stop_gradient(at.members + near * jnp.concatenate([white.T, -white.T]))
    return ~jnp.isfinite(jax.vmap(lambda p: members.natural(model, p, frame)[1])(points)).all()


def _published(model: Model, at: At, matrix: _Matrix) -> _Matrix:
    """About the η of the data as they are, and each probability's log odds against the last."""
    definition, (k, d) = model.family.definition, at.members.shape
    if model.centring is not None and not definition.curve:

        def into(frame: Frame) -> Array:
            moved = jax.jacfwd(lambda eta: ravel(definition.move(model.layout.unravel(eta), frame)))
            return moved(jnp.zeros(d, matrix.dtype))

        eye = jnp.eye(at.logs.size, dtype=matrix.dtype)
        change = jax.scipy.linalg.block_diag(*jax.vmap(into)(at.frames), *[eye] * bool(len(eye)))
        matrix = change.T @ matrix @ change
    shown = np.flatnonzero(np.r_[np.ones(k * d), np.tile(np.arange(k) < k - 1, len(at.logs))])
    return matrix[shown][:, shown]


def at_an_end(model: Model, params: Params) -> dict[str, Bool[Array, "..."]]:
    """The named parameters that are a probability of 0 or 1, or a count's mean of 0."""
    return {
        name: (params[name] == 0) | (params[name] == 1) & (kind == "probability")
        for name, kind in model.ranges.items()
        if name in params and kind in ("positive", "probability")
    }


def from_matrices(
    model: Model,
    setting: Setting,
    at: At,
    params: Params,
    complete: _Matrix,
    observed: _Matrix,
) -> Information:
    known = jnp.isfinite(at.members).all() & ~jnp.isnan(complete).all()
    kept = _informed(model, setting, at, complete)
    white = triangular.reduce(complete, kept).root
    shares = jnp.nan_to_num(white.T @ (complete - observed) @ white)
    rate = _top_eigenvalue(lax.stop_gradient(shares))
    if model.flat is not None:  # what looks like a saddle there is a slope towards a limit
        rate = jnp.where((rate > 1) & _is_at_the_brink(model, at, white), 1, rate)
    # What is left of a coordinate's information must stand out from the rounding of the whole.
    noise = jnp.sqrt(64 * jnp.finfo(rate.dtype).eps * jnp.abs(jnp.diagonal(complete)))
    found, point = triangular.reduce(observed, kept, noise), setting.flat(at.members, at.logs)
    unknown = jnp.isnan(ravel(params)).any()  # which accounts for a singular information
    regular = ((found.kept == kept).all() | unknown) & ~model.without_errors(params)

    def change(direction: Array) -> Params:
        return jax.jvp(
            lambda p: model.params(setting.at(p, at.frames.shift)), (point,), (direction,)
        )[1]

    def length(moves: Array) -> Array:
        unit = jnp.abs(moves).max(0)
        return jnp.where(
            regular & (unit > 0), unit * jnp.sqrt(((moves / unit) ** 2).sum(0)), jnp.nan
        )

    stderr = jax.tree.map(length, jax.vmap(change, 1)(found.root))
    stderr = jax.tree.map(lambda a, error: jnp.where(jnp.isnan(a), a, error), params, stderr)
    for name, mask in at_an_end(model, params).items():
        stderr[name] = jnp.where(mask, jnp.nan, stderr[name])
    complete, missing = (_published(model, at, a) for a in (complete, complete - observed))
    return nan_unless(known, Information(complete, missing, rate, stderr))


def information(
    omit: bool, trim: bool, rows: Rows, present: Any, per_fit: Any
) -> tuple[Information, None]:
    """With `trim` there is no derivative, and the padding of a single fit is skipped."""

    def one(model: Model, setting: Setting, at: At, params: Params, *own: Any) -> Information:
        rows = survey.tidy(omit, model, setting, *own)
        found = matrices(model, setting, rows.trimmed() if trim else rows, at)
        return from_matrices(model, setting, at, params, *found)

    trim = trim and len(rows.x) == 1
    return each(one, *per_fit, rows, present), None


def as_maximum(model: Model, setting: Setting, rows: Rows, at: At) -> At:
    """The same parameters, with the derivatives of the maximum in whatever it depends on."""
    plain = lax.stop_gradient((model, setting, rows, at))
    free = _informed(*plain[:2], plain[3], matrices(*plain)[0])
    shifts = plain[3].frames.shift

    def divide(linear: Any, pull: Array) -> Array:
        root = triangular.reduce(-_jacobian(linear, jnp.zeros_like(pull), len(rows.x)), free).root
        return -root @ (root.T @ pull)

    point = lax.custom_root(
        lambda point: free * score(model, setting, rows, shifts, point),
        setting.flat(*plain[3][:2]),
        lambda _, found: found,
        divide,
    )
    return setting.at(point, shifts)

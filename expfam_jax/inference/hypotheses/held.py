"""A plain fit under the hypothesis that some of its named parameters have given values."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core import intake, inversion
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import Batched, batch_shape, reshape_batch
from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import Curve, Defined, Definition, Layout, each_fit, to_vectors
from expfam_jax.core.family import Family
from expfam_jax.core.gradients import nan_unless
from expfam_jax.core.mode import Mode
from expfam_jax.core.problem import Problem
from expfam_jax.core.status import Status
from expfam_jax.families._curved import on_curve
from expfam_jax.mle.region import Region
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.uncertainty import Fitted
from expfam_jax.numerics import definite, linalg

_RANGES: dict[Any, tuple[float, float]] = {"positive": (0, np.inf), "probability": (0, 1)}
NO_NULL_FIT = "The likelihood has no maximum under the hypothesis, or rounding hides it."


class Statistics(NamedTuple):
    ratio: Float[Array, "*batch"]
    score: Float[Array, "*batch"]
    df: Float[Array, "*batch"]


def _require_a_member(family: Family, params: Params) -> None:
    """Shares that do not sum to 1 are each in range, but do not come back from η as they were."""
    back = family.params(family.natural(**params))
    for name, value in params.items():
        if not np.allclose(back[name], value, rtol=1e-4, atol=0):
            raise ValueError(f"No member of {family!r} has this {name}. Shares must sum to 1.")


def read_values(mode: Mode, result: FitResult, values: Mapping[str, Any]) -> Batched:
    """Some of a result's named parameters, each of which broadcasts against its batch."""
    params, ndim = result.params, result.status.ndim
    if (unknown := [name for name in values if name not in params]) or not values:
        named = f"names {unknown[0]!r}" if unknown else "is empty"
        raise ValueError(f"The hypothesis {named}, but the parameters are {list(params)}.")

    def one(name: str, like: Any, value: Any) -> Any:
        value, core = intake.floats(mode, value, f"The value of {name}"), like.shape[ndim:]
        value = mode.xp.broadcast_to(value, core) if value.ndim == 0 else value
        if value.shape[value.ndim - len(core) :] != core:
            raise ValueError(f"{name} must end in the shape {core}, but has {value.shape}.")
        kind = dict(result.family.definition.ranges).get(name)
        low, high = _RANGES.get(kind, (-np.inf, np.inf))
        if not mode.traced and not ((value > low) & (value < high)).all():
            raise ValueError(f"The value of {name} must be finite, and inside its range.")
        return value

    found = {
        name: jax.tree.map(lambda *pair, name=name: one(name, *pair), params[name], value)
        for name, value in values.items()
    }
    kinds = dict(result.family.definition.ranges)
    has_shares = any(kinds.get(k) == "probability" and params[k].ndim > ndim for k in found)
    if has_shares and len(found) == len(params) and not mode.traced:
        _require_a_member(result.family, found)
    ranks = (leaf.ndim - ndim for leaf in jax.tree.leaves({name: params[name] for name in found}))
    return Batched(found, tuple(ranks))


def each_null(
    mode: Mode, kernel: Callable[..., PyTree], result: FitResult, null: Batched, *static: Hashable
) -> PyTree:
    """`kernel(*static, family, fit, null)`, over the batches of both."""
    ndim, definition = result.status.ndim, result.family.definition
    layout, batch = (
        Layout.of(result._fit.local, ndim),
        batch_shape(result.status.shape, *null.shapes()),
    )
    layout.require_dense()
    kept = Batched.leading(jax.tree.map(mode.xp.asarray, (result.family, result._fit)), ndim)
    fits = *kept.spread(mode, batch), null.spread(mode, batch)
    fits = reshape_batch(fits, len(batch), (math.prod(batch),))
    cost = 8 + 4 * layout.size**2 + inversion.expansion_work(definition, layout)
    return reshape_batch(map_fits(mode, kernel, fits, cost=cost, static=static), 1, batch)


def _moved(kind: str | None, start: Array, change: Array) -> Array:
    """A parameter that stays in its range, or near it, whatever the change."""
    if kind == "positive":
        return start * jnp.exp(change)
    if kind == "probability":
        return jax.nn.sigmoid(jax.scipy.special.logit(start) + change)
    return start + (definite.unpack(change) if kind == "covariance" else change)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Held:
    """The curve, in the fit's frame, on which only the `free` parameters move from the fit's."""

    family: Defined
    frame: Frame
    held: Params
    free: Params
    layout: Layout = dataclasses.field(metadata={"static": True})  # of the changes

    @property
    def definition(self) -> Definition:
        full = self.family.definition.within(self.frame)
        kinds = dict(full.ranges)
        full = dataclasses.replace(full, centring=None, reframe=None, boundary=None)

        def natural(change: Params) -> PyTree:
            moved = {k: _moved(kinds.get(k), a, change[k]) for k, a in self.free.items()}
            return full.natural(self.held | moved)

        return on_curve(Curve(full, natural, self.layout, (0.0,) * self.layout.size))


def _changes(definition: Definition, free: Params) -> Params:
    """Arrays of the shapes that `_moved` takes: a covariance has only its triangle."""
    kinds = dict(definition.ranges)
    return {k: definite.pack(a) if kinds.get(k) == "covariance" else a for k, a in free.items()}


def _null_point(region: Region, family: Defined, null: Params) -> tuple[PyTree, int]:
    """The likeliest point that has the null's values, and how many parameters were left to fit."""
    fit = region.fit

    def in_frame(definition: Definition, frame: Frame, own: Params, null: Params) -> Params:
        return definition.carry(OrderedDict(own | null), frame.inverse())

    local = dict(each_fit(in_frame, family, fit.frame, fit.params, null))
    if len(null) == len(local):
        return each_fit(Definition.natural, region.family, local), 0
    held, free = ({k: a for k, a in local.items() if (k in null) == way} for way in (True, False))
    layout = Layout.of(each_fit(_changes, family, free), batch_ndim=1)
    curve = _Held(family, fit.frame, held, free, layout)
    zero = jnp.zeros_like(fit.mass)
    size, mass = jax.tree.map(jnp.abs, region.target), jnp.where(region.exists, fit.mass, 0)
    problem = Problem(curve, region.target, size, Frame(zero, zero + 1), zero, zero + 1, mass)
    s = inversion.solve(problem, inversion.default_tol(zero.dtype), inversion.DEFAULT_MAX_ITER)
    point = nan_unless(s.status == Status.CONVERGED, each_fit(Definition.eta, curve, s.local))
    return point, layout.size


def statistics(family: Defined, fit: Fitted, null: Params) -> Statistics:
    """The likelihood-ratio and score statistics, for a block of fits."""
    region = Region(family, fit)
    point, fitted = _null_point(region, family, null)
    rise = region.rise(at := to_vectors(point))
    inverse = linalg.inverse(region.information(at, rise), region.free)
    score = linalg.dot(linalg.times(inverse, rise.gradient), rise.gradient)
    df = linalg.stack(region.free).sum(0).astype(score.dtype) - fitted
    ratio = 2 * jnp.maximum(rise.value, 0)
    ratio, score = nan_unless(region.exists, (fit.mass * ratio, fit.mass * score))
    return Statistics(ratio, score, df)


def against_values(mode: Mode, result: Any, values: Mapping[str, Any] | PyTree) -> Statistics:
    if not isinstance(result, FitResult) or result.is_profile:
        raise TypeError(
            "After glm, em or negative_binomial() with its size free, the hypothesis must be a fit "
            "of the reduced model."
        )
    values = values if isinstance(values, Mapping) else result.family.params(values)
    return each_null(mode, statistics, result, read_values(mode, result, values))

"""A scalar family on a part of its support."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from expfam_jax.core import measure
from expfam_jax.core.broadcasting import layout_of
from expfam_jax.core.centring import Centring, Frame, Params
from expfam_jax.core.definition import Definition, all_finite
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.inversion import closed_fit
from expfam_jax.core.start import declared_start
from expfam_jax.core.support import Part, extended_reals
from expfam_jax.families._curved import on_curve

_NEAR_AN_EDGE = 5  # stands in for an infinite η in a start


def _start(parent: Definition, target: PyTree) -> PyTree:
    """The parent's own fit, which is in the domain here too."""
    eta = closed_fit(parent, target)[1] if parent.closed_form else declared_start(parent, target)
    return jax.tree.map(
        lambda a: jnp.nan_to_num(a, posinf=_NEAR_AN_EDGE, neginf=-_NEAR_AN_EDGE), eta
    )


def _params(parent: Definition, eta: PyTree) -> Params:
    # An infinite η is a limit, which the named parameters have too.
    known = jnp.isfinite(parent.A(eta)) | ~all_finite(eta)
    return jax.tree.map(lambda p: p * jnp.where(known, 1, jnp.nan), parent.params(eta))


def _centring(parent: Centring, part: Part) -> Centring:
    def location(params: Params) -> Any:
        typical = parent.location(params)
        return jnp.clip(jnp.where(jnp.isfinite(typical), typical, 1), part.low, part.high)

    return parent._replace(location=location)


def _is_empty(part: Part) -> bool:
    whole: Any = part.whole
    if (points := measure.listed(whole)) is not None:
        low, high = (np.asarray(end)[..., None] for end in (part.low, part.high))
        return bool((((points >= low) & (points <= high)).sum(-1) < 2).any())
    low, high = np.asarray(part.low), np.asarray(part.high)
    if not isinstance(whole, measure.Circle):
        low, high = np.maximum(low, whole.low), np.minimum(high, whole.high)
    return bool((np.ceil(low) >= np.floor(high) if whole.discrete else low >= high).any())


def _truncate(parent: Definition, low: Any, high: Any, one_statistic: bool) -> Definition:
    support = parent.support
    assert support is not None
    if isinstance(support, Part):
        ends = low, high, support.low, support.high
        xp = jnp if any(isinstance(end, jax.Array) for end in ends) else np
        low, high = xp.maximum(low, support.low), xp.minimum(high, support.high)
        support = support.whole
    part = Part(support, low, high)

    def numerical(part: Part) -> dict[str, Any]:
        return measure.LogPartition(parent.statistic, parent.log_base_measure, part).fields()

    def reframe(frame: Frame) -> dict[str, Any]:
        def local(end: Any) -> Any:
            if isinstance(end, float) and math.isinf(end):
                return end
            return jnp.where(jnp.isinf(end), end, frame.local(jnp.where(jnp.isinf(end), 0, end)))

        return numerical(Part(support, local(low), local(high)))

    has_start = parent.closed_form or parent.start
    return Definition(
        statistic=parent.statistic,
        log_base_measure=parent.log_base_measure or (lambda x: 0.0),
        to_params=parent.to_params and (lambda eta: _params(parent, eta)),
        to_natural=parent.to_natural,
        ranges=parent.ranges,
        start=(lambda target: _start(parent, target)) if has_start else None,
        # Among few points, statistics can become redundant.
        minimal=bool(parent.closed_form or parent.minimal) and (one_statistic or not part.discrete),
        boundary=None if part.discrete else _boundary(parent),
        centring=parent.centring and _centring(parent.centring, part),
        row_work=parent.row_work,
        reframe=reframe if parent.centring else None,
        **numerical(part),
    )


def _boundary(parent: Definition) -> Any:
    """Data at which the parent's density has a spike give one here too."""
    boundary, closed_form = parent.boundary, parent.closed_form
    if boundary is None or boundary.limit or closed_form is None:
        return boundary
    return boundary._replace(limit=lambda t, low, high: closed_form(t))


@family_factory(low=extended_reals(), high=extended_reals())
def truncated(
    family: Family, low: ArrayLike | None = None, high: ArrayLike | None = None
) -> Family:
    """A scalar family on low ≤ x ≤ high, with the same η and named parameters.

    The domain can outgrow the parent's, as with U-shaped data under a normal. The named parameters
    are NaN there. The bounds are fixed numbers: one for each fit, if they are arrays.

    >>> import expfam_jax as ef
    >>> positive = ef.truncated(ef.families.poisson(), low=1)
    >>> ef.fit(positive, [1, 1, 2, 4]).params["rate"].round(4).item()
    1.5936
    """
    require_family(family)
    parent = family.definition
    if parent.event_ndim:
        raise TypeError(f"Only a family of numbers can be truncated, and {family!r} is of vectors.")
    measure.require_measurable(parent.support, "truncated")
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    found = _truncate(parent.full, *bounds, layout_of(family, ()).size == 1)
    traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves((family, bounds)))
    if not traced and _is_empty(found.support):  # type: ignore[arg-type]
        raise ValueError(f"Those bounds leave at most one point of the support of {family!r}.")
    return Family.defined_by(on_curve(parent.curve._replace(full=found)) if parent.curve else found)

"""Profile likelihood for a block of fits: values at given signed roots of the ratio statistic."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import Defined, Definition, Layout, ravel
from expfam_jax.core.problem import publish
from expfam_jax.core.status import Status, has_gaps, has_supremum, warn_of_some
from expfam_jax.core.support import Sphere
from expfam_jax.mle.extremes import extreme
from expfam_jax.mle.quantity import Quantity
from expfam_jax.mle.region import PerFit, Region
from expfam_jax.mle.uncertainty import Fitted, by_column
from expfam_jax.numerics.linalg import entrywise

MAX_PARAMETERS = 128  # every end of every entry takes some twenty dense Hessians
_NOT_FOUND = (
    "A part of the profile was not found{which}, and is NaN. The quantity may be undefined or not "
    "smooth in the likelihood region, or rounding may hide it: try float64."
)

_Roots = Float[Array, " roots"]
_Curve = Float[Array, "fits roots"]


def warn_of_gaps(found: PyTree, fit: Fitted, name: Callable[..., str]) -> None:
    """`fit` has warned of its own failures. These are the fits that only the profile fails on."""
    sound = np.asarray(has_supremum(fit))
    warn_of_some(sound & has_gaps(found, sound.ndim), _NOT_FOUND, name)


def _region(family: Defined, fit: Fitted) -> Region:
    if (size := Layout.of(fit.local, batch_ndim=1).size) > MAX_PARAMETERS:
        raise ValueError(f"A profile is limited to {MAX_PARAMETERS} parameters, not {size:,}.")
    return Region(family, fit)


def _beyond(estimate: PerFit, value: PerFit, root: PerFit) -> PerFit:
    """A limit belongs to its own interval, though no finite η reaches it."""
    return jnp.where((root * (value - estimate) < 0) | (root == 0), estimate, value)


def _kinds(definition: Definition, like: Params) -> dict[str, np.ndarray]:
    """Which entries of the named parameters are of each kind that needs its own care."""
    kinds: dict[str, Any] = dict(definition.ranges)
    if isinstance(definition.support, Sphere):
        kinds["direction"] = "direction"
    entries = [
        "positive" if kinds.get(name) == "covariance" and len(set(index)) == 1 else kinds.get(name)
        for name, value in like.items()
        for leaf in jax.tree.leaves(value)
        for index in np.ndindex(leaf.shape[1:])
    ]
    wanted = "positive", "probability", "angle", "direction"
    return {kind: np.array([entry == kind for entry in entries]) for kind in wanted}


def _of_entry(region: Region, index: Int[Array, ""], root: PerFit) -> tuple[PerFit, PerFit]:
    fit, kinds = region.fit, _kinds(region.definition, region.fit.params)
    kind = {name: jnp.asarray(mask)[index] for name, mask in kinds.items()}
    estimate = jax.vmap(ravel)(fit.params)[:, index]

    def entry(definition: Definition, point: PyTree, given: tuple[Frame, Array]) -> Array:
        frame, estimate = given
        value = ravel(definition.carry(definition.params(point), frame))[index]
        if not kinds["angle"].any():
            return value
        return value - kind["angle"] * math.tau * jnp.round((value - estimate) / math.tau)

    g = Quantity(entry, (fit.frame, estimate), kind["positive"], kind["probability"])
    bound, known, least = g.end(root), (root == 0) | (estimate == g.end(root)), jnp.zeros_like(root)
    if (kinds["angle"] | kinds["direction"]).any():
        # A region that holds the uniform distribution holds every direction.
        least = region.root(region.rise(entrywise(jnp.zeros_like, region.centre)).value)
        known |= (least <= jnp.abs(root)) & (~kind["positive"] | (root < 0))
        bound = jnp.where(kind["direction"], jnp.sign(root), bound)
        bound = jnp.where(kind["angle"], estimate + math.pi * jnp.sign(root), bound)
    value, reached, _ = extreme(region, g, root, region.exists & ~known, region.layout.size == 1)
    value = _beyond(estimate, jnp.where(known, bound, value), root)
    reached = jnp.where(value == estimate, 0, jnp.where(known, least, reached))
    return jnp.where(region.exists, value, jnp.nan), reached


def of_params(family: Defined, fit: Fitted, roots: _Roots) -> Params:
    """Each entry of the named parameters, with the roots on a last axis."""
    if family.definition.factors is not None:
        return by_column(functools.partial(_of_column, roots), family.definition.factors, fit)
    region, layout = _region(family, fit), Layout.of(fit.params, batch_ndim=1)
    jobs = jnp.arange(layout.size).repeat(len(roots)), jnp.tile(roots, layout.size)
    values = jax.lax.map(lambda job: _of_entry(region, job[0], job[1] + 0 * fit.mass)[0], jobs)
    by_root = jax.vmap(layout.from_vectors, 1, -1)
    return OrderedDict(by_root(values.reshape(layout.size, len(roots), len(fit.mass))))


def _of_column(roots: _Roots, family: Defined, fit: Fitted) -> Params:
    """Another column's spike makes the log-likelihood infinite, and does not harm this one."""
    sound = fit.status == Status.CONVERGED
    sound |= (fit.status == Status.NO_MLE) & (fit.drift is not None)
    return of_params(family, fit._replace(log_likelihood=jnp.where(sound, 0, jnp.nan)), roots)


def _of_function(
    function: Callable[[PyTree], Array], region: Region, estimate: PerFit, root: PerFit
) -> tuple[PerFit, PerFit]:
    def of_point(definition: Definition, point: PyTree, frame: Frame) -> Array:
        return function(publish(definition, frame, definition.params(point), point)[1])

    g = Quantity(of_point, region.fit.frame, jnp.asarray(False), jnp.asarray(False))
    known = (root == 0) | (estimate == g.end(root))
    value, reached, flat = extreme(region, g, root, region.exists & ~known, False)
    # A step function cannot be climbed, but in one dimension the ray has nowhere else to go.
    value = jnp.where(flat & (region.layout.size > 1), jnp.nan, value)
    value = _beyond(estimate, jnp.where(known, estimate, value), root)
    return jnp.where(region.exists, value, jnp.nan), jnp.where(value == estimate, 0, reached)


def curve(
    parameter: Callable[[PyTree], Any] | None,
    family: Defined,
    fit: Fitted,
    roots: _Roots,
    index: Int[Array, ""],
) -> tuple[PerFit, _Curve, _Curve]:
    """Of a function of η, or else an entry: the estimate, the values, the fall in likelihood."""
    region = _region(family, fit)
    if parameter is not None:

        def function(eta: PyTree) -> Array:
            leaves = jax.tree.leaves(parameter(eta))
            if [jnp.size(leaf) for leaf in leaves] != [1]:
                raise ValueError("A profile is of one number, but the function returns several.")
            return jnp.asarray(leaves[0], fit.mass.dtype).reshape(())

        estimate = jax.vmap(function)(fit.eta)
        at_root = functools.partial(_of_function, function, region, estimate)
    else:
        estimate = jax.vmap(ravel)(fit.params)[:, index]
        at_root = functools.partial(_of_entry, region, index)
    values, reached = jax.lax.map(lambda root: at_root(root + 0 * fit.mass), roots)
    return estimate, values.T, jnp.where(jnp.isnan(values), jnp.nan, reached**2 / 2).T

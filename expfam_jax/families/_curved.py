"""The general form of an exponential family, in which η is a function of a parameter θ."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core import intake
from expfam_jax.core.broadcasting import events, layout_of
from expfam_jax.core.definition import Curve, Definition, Layout, cast, ravel
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.mode import FLOAT64


def on_curve(curve: Curve) -> Definition:
    """The full family, less all that solves for η directly."""
    return dataclasses.replace(
        curve.full,
        curve=curve,
        to_params=lambda theta: {"theta": theta},
        to_natural=lambda theta: theta,
        ranges=(),
        start=None,
        closed_form=None,
        boundary=None,
        log_density=None,
        factors=None,
        regression=None,
    )


def _shaped_like_eta(family: Family, value: Any) -> PyTree:
    """A user's η as it is, or cut into the parts of T if it came as one flat array."""
    flat, given = ravel(value), Layout.of(value)
    curve = family.definition.curve
    layouts = (
        [curve.layout] if curve else (layout_of(family, e) for e in events(family, [len(flat)]))
    )
    for layout in layouts:
        if layout == given or layout.size == len(flat):
            return layout.unravel(flat)
    wanted = curve.layout if curve else layout_of(family, next(events(family)))
    raise ValueError(f"natural must return {wanted.describe()}, but gave {given.describe()}.")


@family_factory()
def _curved(
    family: Family, natural: Callable[[PyTree], PyTree], layout: Layout, init: tuple[float, ...]
) -> Family:
    def eta(theta: PyTree) -> PyTree:
        return family.definition.eta(_shaped_like_eta(family, cast(natural(theta), theta)))

    return Family.defined_by(on_curve(Curve(family.definition.full, eta, layout, init)))


def uncurved(family: Family) -> Family:
    """The family that `curved` was given, if it made this one."""
    return uncurved(family.fixed["family"]) if family.factory is _curved else family


def curved(family: Family, natural: Callable[[PyTree], PyTree], init: PyTree) -> Family:
    """The model η = natural(θ). Its methods take θ, and so a fit's `eta` and `cov` are of θ.

    θ has the pytree structure of `init`, where a list of numbers is an array. The likelihood
    need not be concave in θ: a fit gives the maximum that it reaches by climbing from `init`.

    >>> import expfam_jax as ef
    >>> by_sd = ef.curved(ef.families.normal(), lambda t: (t[0] / t[1]**2, -0.5 / t[1]**2), [0, 1])
    >>> by_sd.fisher([3.0, 2.0]).round(9) + 0
    array([[0.25, 0.  ],
           [0.  , 0.5 ]])
    """
    require_family(family)
    if not callable(natural):
        raise TypeError("natural must be a function from θ to η.")
    init = jax.tree.map(
        lambda leaf: intake.floats(FLOAT64, leaf, "init"),
        init,
        is_leaf=lambda n: isinstance(n, list),
    )
    flat = np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(init))])
    if not (flat.size and np.isfinite(flat).all()):
        raise ValueError("init must hold one finite number for each entry of θ.")
    return _curved(family, natural, Layout.of(init), tuple(flat.tolist()))

"""Families with fixed numbers, which can change without a new compilation."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import numpy as np

from expfam_jax.core import intake
from expfam_jax.core.family import Family, Recipe
from expfam_jax.core.mode import FLOAT64
from expfam_jax.core.support import Range

_P = ParamSpec("_P")


def fixed_number(name: str, value: Any, allowed: Range) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    labels: Any = getattr(value, "index", None)
    if hasattr(labels, "astype") and not labels.astype(object).is_monotonic_increasing:
        raise ValueError(
            f"{name} is matched to the fits by position, and its index is not sorted as groups "
            "are. Pass its .sort_index(), or its .to_numpy() to keep this order."
        )
    array = np.asarray(intake.numbers(FLOAT64, value, name), np.float64)
    if not (inside := allowed.contains(array)).all():
        raise ValueError(f"{name} must be {allowed}, not {array[~inside].flat[0]:g}.")
    if isinstance(value, jax.Array):
        return value
    return array.copy() if array.ndim else float(array)


def _holds_families(value: Any) -> bool:
    parts = value if isinstance(value, tuple) and value else (value,)
    return all(isinstance(part, Family) for part in parts)


def family_factory(**fixed: Range) -> Callable[[Callable[_P, Family]], Callable[_P, Family]]:
    """Decorate a function that returns a `Family`, so that calling it again never recompiles.

    Each keyword names an argument that is a fixed number, and gives the values it may take. Those
    become the family's leaves and broadcast against the batch; the function itself always sees one
    number. An argument that is a family brings its own. Others, and None, are static.
    Do arithmetic on a fixed number only inside the family's functions.

    >>> import expfam_jax as ef, jax.numpy as jnp
    >>> @ef.family_factory(shape=ef.support.interval(0))
    ... def erlang(shape):
    ...     return ef.Family(lambda eta: -shape * jnp.log(-eta), lambda x: x)
    >>> ef.fit(erlang([2, 6]), [1.0, 2.0, 3.0]).eta.round(9)
    array([-1., -3.])
    """

    def decorate(build: Callable[_P, Family]) -> Callable[_P, Family]:
        signature, title = inspect.signature(build), build.__name__.lstrip("_")
        starred = inspect.getfullargspec(build).varargs or ""

        @functools.cache
        def without_numbers(recipe: Recipe) -> Family:
            return Family.tree_unflatten((recipe, title), ())

        @functools.wraps(build)
        def factory(*args: _P.args, **kwargs: _P.kwargs) -> Family:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            numbers = {
                name: fixed_number(name, value, fixed[name])
                for name, value in bound.arguments.items()
                if name in fixed and value is not None
            }
            numbers = {k: v for k, v in bound.arguments.items() if _holds_families(v)} | numbers
            static = tuple(item for item in bound.arguments.items() if item[0] not in numbers)
            recipe = Recipe(factory, static, tuple(numbers), starred)
            family = Family.tree_unflatten((recipe, title), numbers.values())
            family = family if numbers else without_numbers(recipe)
            _ = family.definition  # a bad argument raises here, not at the first fit
            return family

        return factory

    return decorate

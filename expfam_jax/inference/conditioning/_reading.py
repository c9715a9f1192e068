"""What an estimator reads of its sample, proved from its jaxpr.

Any operation that is not listed here is taken to depend on all of its input, in any way.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from expfam_jax.core.family import Family

_FEW_ROWS = 64

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "square", "sqrt", "integer_pow", "exp", "log"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "convert_element_type"),
}
_LINEAR = {
    *("add", "sub", "neg", "reduce_sum", "cumsum", "slice", "squeeze", "reshape", "transpose"),
    *("rev", "broadcast_in_dim", "concatenate", "stack", "split", "copy", "name"),
    "convert_element_type",
}
_LINEAR_IN_FIRST = {"div", "gather", "dynamic_slice"}
_CALLS = {"jit", "pjit"}
_BILINEAR = {"mul", "dot_general"}

_serial = itertools.count()


class Reading(NamedTuple):
    """How an array depends on the sample. The defaults are those of a constant."""

    rows: frozenset[int] | None = frozenset()  # None for all, or for many
    degree: int = 0  # 1 if it is affine in the sample, and 2 for anything beyond
    through_t: bool = True  # it is a function of T
    by_row: bool = False  # entry i of its first axis depends on row i alone
    is_sample: bool = False


_SAMPLE = Reading(None, 1, through_t=False, by_row=True, is_sample=True)


@functools.lru_cache(maxsize=1024)
def _number_of(structure: Any) -> int:
    return next(_serial)


def _mark_of(family: Family) -> str:
    leaves, structure = jax.tree.flatten(family)
    fixed = (id(a) if isinstance(a, jax.core.Tracer) else np.asarray(a).tolist() for a in leaves)
    return f"given T of family {_number_of(structure)} at {list(fixed)}"


def marked(family: Family, x: Any) -> Any:
    """x, with a promise to an enclosing call that all that follows depends on it through T."""
    return checkpoint_name(x, _mark_of(family)) if isinstance(x, jax.core.Tracer) else x


def _joined(inputs: Sequence[Reading]) -> Reading:
    sets = [reading.rows for reading in inputs if reading.rows is not None]
    rows = frozenset().union(*sets)
    return Reading(
        rows if len(sets) == len(inputs) and len(rows) <= _FEW_ROWS else None,
        max((reading.degree for reading in inputs), default=0),
        all(reading.through_t for reading in inputs),
    )


def _degree(equation: Any, inputs: Sequence[Reading]) -> int:
    name, degrees = equation.primitive.name, [reading.degree for reading in inputs]
    if not any(degrees):
        return 0
    if not all(jnp.issubdtype(out.aval.dtype, jnp.inexact) for out in equation.outvars):
        return 2
    if name in _LINEAR or (name in _LINEAR_IN_FIRST and not any(degrees[1:])):
        return max(degrees)
    return min(sum(degrees), 2) if name in _BILINEAR else 2


def _result(equation: Any, inputs: Sequence[Reading], mark: str, sum_is_t: bool) -> Reading:
    name, params = equation.primitive.name, equation.params
    found = _joined(inputs)._replace(degree=_degree(equation, inputs))
    if not found.degree:
        return found
    if inputs[0].is_sample:
        if name == "name":
            return found._replace(through_t=True) if params["name"] == mark else _SAMPLE
        if name == "reduce_sum" and 0 in params["axes"]:
            return found._replace(through_t=sum_is_t)
    if name == "slice" and inputs[0].by_row:
        ends = params["start_indices"][0], params["limit_indices"][0]
        rows = range(*ends, (params["strides"] or [1])[0])
        return found._replace(rows=frozenset(rows) if len(rows) <= _FEW_ROWS else None)
    by_row = name in _ELEMENTWISE and all(r.by_row or not r.degree for r in inputs)
    return found._replace(by_row=by_row and _same_length(equation, inputs))


def _same_length(equation: Any, inputs: Sequence[Reading]) -> bool:
    """Whether no row is broadcast to others, as the only one of a sample can be."""
    length = equation.outvars[0].aval.shape[:1]
    pairs = zip(equation.invars, inputs, strict=True)
    return all(var.aval.shape[:1] == length for var, reading in pairs if reading.by_row)


def _follow(jaxpr: Any, given: Sequence[Reading], mark: str, sum_is_t: bool) -> list[Reading]:
    known = dict(zip(jaxpr.invars, given, strict=True))

    def of(var: Any) -> Reading:
        return Reading() if isinstance(var, Literal) else known.get(var, Reading())

    for equation in jaxpr.eqns:
        inputs = [of(var) for var in equation.invars]
        if equation.primitive.name in _CALLS:
            outputs = _follow(equation.params["jaxpr"].jaxpr, inputs, mark, sum_is_t)
        else:
            outputs = [_result(equation, inputs, mark, sum_is_t)] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [of(var) for var in jaxpr.outvars]


def sum_is_t(family: Family, row: jax.ShapeDtypeStruct) -> bool:
    """Whether x itself is a part of T(x)."""
    return _sum_is_t(jax.tree.structure(family), row)


@functools.lru_cache(maxsize=256)
def _sum_is_t(structure: Any, row: jax.ShapeDtypeStruct) -> bool:
    fixed = structure.unflatten([jax.ShapeDtypeStruct((), row.dtype)] * structure.num_leaves)
    jaxpr = jax.make_jaxpr(lambda x, family: family.definition.T(x))(row, fixed).jaxpr
    return any(out is jaxpr.invars[0] for out in jaxpr.outvars)


def _program(closed: Any) -> list[Any]:
    """All of a jaxpr but the shapes of its variables, in a form that can be compared."""
    jaxpr = closed.jaxpr
    numbers = {var: k for k, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def constant(a: Any) -> Any:
        return id(a) if isinstance(a, jax.core.Tracer) else (np.shape(a), np.asarray(a).tobytes())

    def names(*variables: Any) -> list[Any]:
        return [
            constant(var.val) if isinstance(var, Literal) else numbers.setdefault(var, len(numbers))
            for var in variables
        ]

    def step(equation: Any) -> Any:
        nested = equation.primitive.name in _CALLS
        params = _program(equation.params["jaxpr"]) if nested else equation.params
        return equation.primitive, params, names(*equation.invars, *equation.outvars)

    return [*map(constant, closed.consts), *map(step, jaxpr.eqns), names(*jaxpr.outvars)]


@functools.lru_cache(maxsize=256)
def ignores_length(
    estimator: Callable[..., Any], sample: jax.ShapeDtypeStruct, length: int
) -> bool:
    """Whether an estimator that reads few rows does just the same to a sample of this length."""
    longer = jax.ShapeDtypeStruct((length, *sample.shape[1:]), sample.dtype)
    try:
        return operator.eq(*(_program(jax.make_jaxpr(estimator)(x)) for x in (sample, longer)))
    except Exception:  # it may take one length only, and say so in any way
        return False


def read(
    estimator: Callable[..., Any], family: Family, sample: jax.ShapeDtypeStruct, sum_is_t: bool
) -> Reading:
    return _read(estimator, _mark_of(family), sample, sum_is_t)


@functools.lru_cache(maxsize=256)
def _read(estimator: Callable[..., Any], mark: str, sample: Any, sum_is_t: bool) -> Reading:
    try:
        jaxpr = jax.make_jaxpr(estimator)(sample).jaxpr
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "The estimator must be written with jax.numpy, without Python's `if`, `float` or "
            "NumPy on the sample: it is traced, and run on many samples at once."
        ) from error
    if not jaxpr.outvars:
        raise TypeError("The estimator must return a number, or a pytree of arrays.")
    return _joined(_follow(jaxpr, [_SAMPLE], mark, sum_is_t))

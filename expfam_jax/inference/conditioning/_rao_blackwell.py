"""`rao_blackwell`: choosing the cheapest way that is right, and running it over a batch."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from expfam_jax.core.batching import map_fits, next_power
from expfam_jax.core.broadcasting import Batched, reshape_batch
from expfam_jax.core.definition import Definition, all_finite, each_fit
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.status import Status, warn_of_failures
from expfam_jax.inference._distinct import once_each
from expfam_jax.inference.conditioning import _reading
from expfam_jax.inference.conditioning._catalogue import conditioner, draws_every_row
from expfam_jax.inference.conditioning._continuous import Normal, Power
from expfam_jax.inference.conditioning._lattice import Lattice
from expfam_jax.inference.conditioning._law import (
    MOST_OUTCOMES,
    Conditioner,
    Given,
    Rows,
    by_sampling,
    by_summing,
)
from expfam_jax.inference.conditioning._result import Conditioned
from expfam_jax.mle.sample import explain_bad_data, read_sample
from expfam_jax.mle.summary import Summary
from expfam_jax.numerics.draws import key_data
from expfam_jax.numerics.special.series import is_double

_MOST_DRAWN = 2**32  # numbers, for one sample
_CHUNK = 2**14  # numbers drawn at once
_SUMMED_AT_ONCE = 64  # outcomes
_MOST_PADDED = 2**24  # numbers in a batch, which padding copies

_Sample = Float[Array, "n *event"]


@dataclasses.dataclass(frozen=True)
class _Estimator:
    """A user's function, on samples as families hold them, with results that can be added."""

    function: Callable[..., PyTree]
    is_complex: bool

    def __call__(self, x: _Sample) -> PyTree:
        found = self.function(x[..., 0] + 1j * x[..., 1] if self.is_complex else x)
        complex_type = jnp.promote_types(x.dtype, np.complex64)
        return jax.tree.map(
            lambda a: jnp.asarray(a, complex_type if jnp.iscomplexobj(a) else x.dtype), found
        )

    def on_rows(self, x: _Sample, rows: Any, values: Rows) -> PyTree:
        """With `values` in the rows that it reads. The compiler never builds the others."""
        if isinstance(rows, range):
            return jax.vmap(self)(values)
        place = jnp.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1))

        def on_one(values: Array) -> PyTree:
            sample = jnp.broadcast_to(values[0], x.shape)
            for row, value in zip(rows[1:], values[1:], strict=True):
                sample = jnp.where(place == row, value, sample)
            return self(sample)

        return jax.vmap(on_one)(values)


def _examine(definition: Definition, x: _Sample, n: Array) -> tuple[Bool[Array, ""], PyTree]:
    """Whether a sample is good; and its total of T, if only that matters and it may recur."""
    t = jax.vmap(definition.T)(x)
    terms = x, t, jax.vmap(definition.log_h)(x)
    good = jax.vmap(definition.contains)(x).all() & all_finite(terms)
    recurs = definition.support and definition.support.discrete and not definition.full.exposure
    # In float32, two totals could round to one.
    return good, jax.tree.map(Given(x, n, ()).total, t) if recurs and is_double(x) else None


def _examine_block(family: Family, x: Array, n: Array) -> tuple[Array, PyTree]:
    return each_fit(lambda definition, x: _examine(definition, x, n), family, x)


def _padded(mode: Mode, x: Float[Array, "fits n *event"]) -> Float[Array, "fits length *event"]:
    """With copies of the first row, up to one of a few lengths."""
    n = x.shape[1]
    more = next_power(2, n) - n if x.size <= _MOST_PADDED else 0
    return mode.xp.concatenate([x, x[:, :1].repeat(more, 1)], 1) if more else x


def _given(x: _Sample, n: Array, rows: Any) -> Given:
    return Given(x, len(x) if isinstance(rows, range) else n, rows)


def _listed(law: Any) -> Int[Array, ""]:
    """How many outcomes are to be summed: 0 if there are too many."""
    return jnp.int32(0) if law.count is None else jnp.where(law.count > MOST_OUTCOMES, 0, law.count)


def _count_block(law_of: Conditioner, rows: Any, family: Family, x: Array, n: Array) -> Array:
    return jax.vmap(lambda family, x: _listed(law_of(family, _given(x, n, rows))))(family, x)


def _block(
    estimator: _Estimator,
    law_of: Conditioner,
    rows: Any,
    size: int,
    ways: tuple[bool, bool],
    family: Family,
    x: Float[Array, "fits n *event"],
    good: Bool[Array, " fits"],
    n: Int[Array, ""],
    key: Array,
    draws: Int[Array, ""],
) -> tuple[PyTree, PyTree, Bool[Array, " fits"]]:
    """`ways` says whether any sample may be summed, and whether any may be sampled."""

    def one(family: Family, x: _Sample, good: Array) -> tuple[PyTree, PyTree, Array]:
        law = law_of(family, _given(x, n, rows))
        estimate = functools.partial(estimator.on_rows, x, rows)
        count, found = _listed(law), []
        if ways[0] and law.outcomes:
            value = by_summing(law, estimate, count * good, _SUMMED_AT_ONCE)
            found.append((value, _no_error(value)))
        if ways[1]:
            wanted = draws * (good & (count == 0))
            found.append(by_sampling(law, estimate, jax.random.wrap_key_data(key), wanted, size))
        value, error = jax.tree.map(functools.partial(jnp.where, count > 0), found[0], found[-1])
        return value, error, count > 0

    return jax.vmap(one)(family, x, good)


def _no_error(value: PyTree) -> PyTree:
    return jax.tree.map(lambda a: jnp.zeros_like(jnp.real(a)), value)


def _over_law(
    mode: Mode,
    estimator: _Estimator,
    family: Family,
    n: int,
    rows: Any,
    key: Array,
    draws: int,
    fits: tuple[Family, Any, Any],
) -> tuple[PyTree, PyTree, Any]:
    fixed, x, good = fits
    shape, real = x.shape[1:], None if mode.traced else np.asarray(x)[np.asarray(good), :n]
    law_of = conditioner(family, real, (n, *shape[1:]))
    table = law_of.states * max(shape[0], len(law_of.digits)) if isinstance(law_of, Lattice) else 0
    discrete = bool(family.support and family.support.discrete)
    drawn = math.prod((shape[0] if draws_every_row(law_of) else len(rows), *shape[1:]))
    size, ways = min(max(_CHUNK // drawn, 16), 1024), (discrete, True)
    if discrete and not mode.traced:  # compile only what is needed
        counts = map_fits(
            mode,
            _count_block,
            (fixed, x),
            cost=x[0].size + table,
            static=(law_of, rows),
            shared=(np.int32(n),),
        )
        ways = bool((counts[good] > 0).any()), not (good.any() and (counts[good] > 0).all())
    if ways[1] and drawn * draws > _MOST_DRAWN:
        raise ValueError(
            f"{draws:,} draws of {drawn:,} numbers each are past the limit of {_MOST_DRAWN:,} in "
            "all. Lower draws=, which raises the Monte Carlo error."
        )
    # These laws only rescale their noise, so a block of samples draws it once.
    sharing = 8 if isinstance(law_of, Normal | Power) else 1
    return map_fits(
        mode,
        _block,
        fits,
        cost=drawn * (size if ways[1] else _SUMMED_AT_ONCE) // sharing + table + x[0].size,
        static=(estimator, law_of, rows, size, ways),
        shared=(np.int32(n), key, np.int32(draws)),
    )


def _at_samples(estimator: _Estimator, length: int, x: Array) -> tuple[PyTree, PyTree, Array]:
    x = jnp.broadcast_to(x, (len(x), length, *x.shape[2:]))
    if len(x) == 1:
        value = jax.tree.map(lambda a: a[None], estimator(x[0]))
    else:
        value = jax.vmap(estimator)(x)
    return value, _no_error(value), jnp.ones(len(x), bool)


def _directly(mode: Mode, estimator: _Estimator, length: int, x: Any) -> PyTree:
    """At samples of this length, which may be given as one row that is repeated.

    One sample is not traced, so that a call of `rao_blackwell` inside sees its numbers.
    """
    if len(x) == 1:
        return _at_samples(estimator, length, x)
    cost = length * x[0, 0].size + (x.shape[1] > 1) * _CHUNK // 8  # such a call draws in chunks
    return map_fits(mode, _at_samples, (x,), cost=cost, static=(estimator, length))


def rao_blackwell(
    estimator: Callable[[_Sample], PyTree],
    family: Family,
    x: Any,
    seed: PRNGKeyArray | int = 0,
    *,
    draws: int = 50_000,
) -> Conditioned:
    """The mean of `estimator(X)` over all samples X that have the same T as x.

    It has the estimator's bias under every η, and no more variance.

    Args:
        estimator: a pure JAX function from one sample, floats shaped `(n, *event)`, to a number or
            a pytree of arrays. Booleans count as 0 and 1.
        x: samples shaped `(*batch, n, *event)`.
        seed: with T, it fixes the draws. All the samples of a batch share it.
        draws: how many are taken where nothing exact applies. The error is then the estimator's
            standard deviation given T, over √draws.

    >>> import expfam_jax as ef
    >>> found = ef.inference.rao_blackwell(lambda x: x[0] == 0, ef.families.poisson(), [2, 0, 1, 0])
    >>> round(float(found.value), 9), float(found.error), found.method
    (0.421875, 0.0, 'sum')
    """
    require_family(family)
    if not callable(estimator):
        raise TypeError("estimator must be a function of one sample.")
    if isinstance(x, Summary):
        raise TypeError("rao_blackwell needs the rows of a sample, and not a summary.")
    if not 100 <= operator.index(draws) <= 10**8:
        raise ValueError(f"draws must be from 100 to 100,000,000, not {draws}.")
    estimator = estimator if isinstance(estimator, Hashable) else functools.partial(estimator)
    with enter(family, x, seed) as mode:
        sample = read_sample(mode, family, _reading.marked(family, x), None, None, "raise", None)
        batch, x = sample.batch, mode.floats(sample.x)
        shape = x.shape[len(batch) :]
        if not x.size:
            raise ValueError(f"There are no rows: x has shape {x.shape}.")
        fixed = Batched.scalars(mode.floats(family)).spread(mode, batch)
        fixed, x = reshape_batch((fixed, x), len(batch), (math.prod(batch),))
        n, padded = shape[0], _padded(mode, x)
        good, totals = map_fits(
            mode, _examine_block, (fixed, padded), cost=4 * padded[0].size, shared=(np.int32(n),)
        )
        if not mode.traced:
            if not (batch or good[0]):
                raise ValueError(explain_bad_data(mode, family, sample))
            failed = ~np.asarray(good).reshape(batch)
            warn_of_failures(failed * Status.BAD_DATA, sample.labels.name)

        own = _Estimator(estimator, family.definition.is_complex)
        sum_is_t = _reading.sum_is_t(family, jax.ShapeDtypeStruct(sample.event, mode.dtype))
        seen = jax.ShapeDtypeStruct(shape, mode.dtype)
        if own.is_complex:
            seen = jax.ShapeDtypeStruct(shape[:-1], jnp.promote_types(mode.dtype, np.complex64))
        reading = _reading.read(estimator, family, seen, sum_is_t)
        few = reading.rows and len(reading.rows) < n
        shown = padded if few and _reading.ignores_length(estimator, seen, padded.shape[1]) else x
        if reading.through_t:
            method, found = "unchanged", _directly(mode, own, n, x)
        elif sum_is_t and reading.degree == 1:  # given their sum, every row has the same mean
            means = x.mean(1, keepdims=True)
            method, found = "symmetry", _directly(mode, own, shown.shape[1], means)
        else:
            rows = tuple(sorted(reading.rows or ())) if few else range(n)
            run = functools.partial(_over_law, mode, own, family, n, rows, key_data(seed), draws)
            method, fits = "sum", (fixed, shown, good)
            recurs = mode.on_host and totals is not None
            found = once_each(run, fits, (fixed, totals, good)) if recurs else run(fits)
        value, error = jax.tree.map(lambda a: mode.xp.where(good, a.T, np.nan).T, found[:2])
        value, error, exact = reshape_batch((value, error, found[2]), 1, batch)
        return mode.output(Conditioned(value, error, exact, method))

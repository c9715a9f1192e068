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

from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import Batched, apply, reshape_batch
from expfam_jax.core.definition import Definition, all_finite
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.status import Status, warn_of_failures
from expfam_jax.inference.conditioning import _reading
from expfam_jax.inference.conditioning._catalogue import conditioner
from expfam_jax.inference.conditioning._continuous import Normal, Power
from expfam_jax.inference.conditioning._lattice import Lattice
from expfam_jax.inference.conditioning._law import (
    MOST_OUTCOMES,
    Conditioner,
    Rows,
    by_sampling,
    by_summing,
)
from expfam_jax.inference.conditioning._result import Conditioned
from expfam_jax.mle.sample import explain_bad_data, read_sample
from expfam_jax.mle.summary import Summary
from expfam_jax.numerics.draws import key_data

_MOST_DRAWN = 2**32  # numbers, for one sample
_CHUNK = 2**14  # numbers drawn at once
_SUMMED_AT_ONCE = 64  # outcomes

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


def _is_good(definition: Definition, x: _Sample) -> Bool[Array, ""]:
    terms = x, jax.vmap(definition.T)(x), jax.vmap(definition.log_h)(x)
    return jax.vmap(definition.contains)(x).all() & all_finite(terms)


def _listed(law: Any) -> Int[Array, ""]:
    """How many outcomes are to be summed: 0 if there are too many."""
    return jnp.int32(0) if law.count is None else jnp.where(law.count > MOST_OUTCOMES, 0, law.count)


def _count_block(law_of: Conditioner, rows: Any, family: Family, x: Array) -> Int[Array, " fits"]:
    return jax.vmap(lambda family, x: _listed(law_of(family, x, rows)))(family, x)


def _block(
    estimator: _Estimator,
    law_of: Conditioner,
    rows: Any,
    size: int,
    ways: tuple[bool, bool],
    family: Family,
    x: Float[Array, "fits n *event"],
    good: Bool[Array, " fits"],
    key: Array,
    draws: Int[Array, ""],
) -> tuple[PyTree, PyTree, Bool[Array, " fits"]]:
    """`ways` says whether any sample may be summed, and whether any may be sampled."""

    def one(family: Family, x: _Sample, good: Array) -> tuple[PyTree, PyTree, Array]:
        law, estimate = law_of(family, x, rows), functools.partial(estimator.on_rows, x, rows)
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
    fits: tuple[Family, Any, Any],
    rows: Any,
    key: Array,
    draws: int,
) -> tuple[PyTree, PyTree, Any]:
    fixed, x, good = fits
    shape = x.shape[1:]
    law_of = conditioner(family, None if mode.traced else np.asarray(x)[np.asarray(good)], shape)
    table = law_of.states * max(shape[0], len(law_of.digits)) if isinstance(law_of, Lattice) else 0
    discrete = bool(family.support and family.support.discrete)
    drawn = math.prod((len(rows) if discrete else shape[0], *shape[1:]))
    size, ways = min(max(_CHUNK // drawn, 16), 1024), (discrete, True)
    if discrete and not mode.traced:  # compile only what is needed
        counts = map_fits(
            mode, _count_block, (fixed, x), cost=x[0].size + table, static=(law_of, rows)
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
        cost=drawn * (size if ways[1] else _SUMMED_AT_ONCE) // sharing + table,
        static=(estimator, law_of, rows, size, ways),
        shared=(key, np.int32(draws)),
    )


def _at_samples(estimator: _Estimator, at_mean: bool, x: Array) -> tuple[PyTree, PyTree, Array]:
    x = jnp.broadcast_to(x.mean(1, keepdims=True), x.shape) if at_mean else jnp.asarray(x)
    if len(x) == 1:
        value = jax.tree.map(lambda a: a[None], estimator(x[0]))
    else:
        value = jax.vmap(estimator)(x)
    return value, _no_error(value), jnp.ones(len(x), bool)


def _directly(mode: Mode, estimator: _Estimator, at_mean: bool, x: Any) -> PyTree:
    """One sample is not traced, so that a call of `rao_blackwell` inside sees its numbers."""
    if len(x) == 1:
        return _at_samples(estimator, at_mean, x)
    cost = x[0].size + (0 if at_mean else _CHUNK // 8)  # such a call draws in chunks
    return map_fits(mode, _at_samples, (x,), cost=cost, static=(estimator, at_mean))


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
        good = apply(mode, _is_good, family, Batched(x, (len(shape),)))
        if not mode.traced:
            if not (batch or good):
                raise ValueError(explain_bad_data(mode, family, sample))
            warn_of_failures(~np.asarray(good) * Status.BAD_DATA, sample.labels.name)
        fixed = Batched.scalars(mode.floats(family)).spread(mode, batch)
        fits = reshape_batch((fixed, x, mode.xp.asarray(good)), len(batch), (math.prod(batch),))

        own = _Estimator(estimator, family.definition.is_complex)
        sum_is_t = _reading.sum_is_t(family, jax.ShapeDtypeStruct(sample.event, mode.dtype))
        seen = jax.ShapeDtypeStruct(shape, mode.dtype)
        if own.is_complex:
            seen = jax.ShapeDtypeStruct(shape[:-1], jnp.promote_types(mode.dtype, np.complex64))
        reading = _reading.read(estimator, family, seen, sum_is_t)
        if reading.through_t or (sum_is_t and reading.degree == 1):
            # Given their sum, every row has the same mean.
            method = "unchanged" if reading.through_t else "symmetry"
            found = _directly(mode, own, not reading.through_t, fits[1])
        else:
            few = reading.rows and len(reading.rows) < shape[0]
            rows = tuple(sorted(reading.rows or ())) if few else range(shape[0])
            method, found = "sum", _over_law(mode, own, family, fits, rows, key_data(seed), draws)
        value, error = jax.tree.map(lambda a: mode.xp.where(fits[2], a.T, np.nan).T, found[:2])
        value, error, exact = reshape_batch((value, error, found[2]), 1, batch)
        return mode.output(Conditioned(value, error, exact, method))

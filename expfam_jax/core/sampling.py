"""Drawing any number of rows from a batch of members, with kernels of a few sizes."""

import math
from typing import Any

import jax
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from expfam_jax.core import calculus, measure
from expfam_jax.core.batching import next_power
from expfam_jax.core.broadcasting import Batched, apply, batch_shape
from expfam_jax.core.definition import Defined, Definition
from expfam_jax.core.mode import Mode
from expfam_jax.core.tiles import SMALL_JOB
from expfam_jax.numerics import draws

_RUN = 4096  # the most draws of one member from one key
_MOST_DRAWS = 2**32  # so that each run's number has 32 bits


def _run(
    definition: Definition,
    width: int,
    kind: Any,
    words: UInt32[Array, " words"],
    number: Int[Array, ""],
    point: PyTree,
) -> Float[Array, "width *event"]:
    key = random.fold_in(random.wrap_key_data(words, impl=kind), number)
    return calculus.sample(definition, (width,), key, point)


def sample(
    mode: Mode, family: Defined, key: PRNGKeyArray | int, point: Batched, shape: tuple[int, ...]
) -> Float[Array, "..."]:
    """Each member's draws are the first of some runs, which lie on one more batch axis."""
    both = Batched.scalars(mode.floats(family)), point
    batch, count = batch_shape(*(s for part in both for s in part.shapes())), math.prod(shape)
    if count * math.prod(batch) > _MOST_DRAWS:
        raise ValueError(f"One call is limited to {_MOST_DRAWS:,} draws, not {(*batch, *shape)}.")
    padded = next_power(4, count)
    width = min(padded if padded * math.prod(batch) <= 4 * SMALL_JOB else count, _RUN)
    runs = -(-count // max(width, 1))

    def with_runs(part: Batched) -> PyTree:
        before = (slice(None),) * len(batch)
        return jax.tree.map(lambda leaf: leaf[*before, None], part.with_axes(len(batch)))

    numbers = mode.xp.arange(math.prod(batch) * runs, dtype="uint32").reshape(*batch, runs)
    kind = random.key_impl(key) if isinstance(key, jax.Array) else None
    x = apply(
        mode,
        _run,
        with_runs(both[0]),
        Batched(draws.key_data(key), (1,)),
        Batched.scalars(numbers),
        point._replace(tree=with_runs(point)),
        static=(width, kind),
        work=width + (0 if family.definition.sampler else measure.WORK + 4 * min(width, 2048)),
    )
    x = mode.xp.asarray(x)
    event = x.shape[len(batch) + 2 :]
    kept = x.reshape(*batch, runs * width, *event)[*(slice(None),) * len(batch), :count]
    return mode.output(kept.reshape(*batch, *shape, *event))

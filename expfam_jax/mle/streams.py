"""One pass over a stream of chunks, each of which is reduced to something small that merges."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from expfam_jax.core.broadcasting import Batched
from expfam_jax.core.chunks import Stream, stream_of
from expfam_jax.core.family import Family
from expfam_jax.core.mode import Mode
from expfam_jax.mle.sample import NanPolicy, Sample, read_sample

_Part = TypeVar("_Part")


def stream_for(
    title: str, family: Family, x: Any, weights: Any, groups: Any, data: Any, progress: bool
) -> Stream | None:
    fixed = Batched.scalars(family).shapes()
    paired = family.definition.is_complex
    stream = stream_of(
        {"x": x, "weights": weights, "groups": groups},
        data,
        title=title,
        progress=progress,
        axes={"x": -1 - family.event_ndim},
        once=True,
        files=not (any(fixed) or paired),
        pairs=paired,
    )
    if stream and groups is not None and any(math.prod(shape[-1:]) > 1 for shape in fixed):
        raise ValueError(
            f"The groups of a stream are not known in advance, so {family!r} cannot have a fixed "
            "number for each."
        )
    return stream


def samples(
    mode: Mode, family: Family, stream: Stream, nan_policy: NanPolicy
) -> Iterator[tuple[int, Sample]]:
    """Each chunk as it is read for an ordinary call, with the number of its first row."""
    form = None
    for first, chunk in stream:
        sample = read_sample(mode, family, nan_policy=nan_policy, data=None, first=first, **chunk)
        own = sample.lanes, sample.event, sample.labels.columns, sample.labels.parts
        form = form or own
        if own != form:
            raise ValueError(
                f"The chunk at row {first} differs from the first in its batch, its columns or the "
                f"shape of an observation: x is {sample.x.shape}. Chunks are cut along the rows."
            )
        yield first, sample


def as_a_tree(join: Callable[[_Part, _Part], _Part], parts: Iterable[_Part]) -> _Part:
    """Join parts of like size, so that few are held and rounding does not build up."""
    waiting: list[_Part] = []
    for count, part in enumerate(parts, 1):
        waiting.append(part)
        for _ in range((count & -count).bit_length() - 1):
            waiting[-2:] = [join(*waiting[-2:])]
    while len(waiting) > 1:
        waiting[-2:] = [join(*waiting[-2:])]
    return waiting[0]

"""The data of a call, be they samples, chunks or a `Summary`; and `summarize`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, PyTree

from expfam_jax.core.chunks import Stream
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.sharding import on_host
from expfam_jax.core.status import Status, warn_of_failures
from expfam_jax.mle.sample import NanPolicy, Sample, explain_bad_data, read_sample
from expfam_jax.mle.streams import stream_for
from expfam_jax.mle.summary import Summary, adopt, summarize_sample, summarize_stream


class Source(NamedTuple):
    mode: Mode
    family: Family
    given: Sample | Summary  # of a stream, its first chunk
    stream: Stream | None
    nan_policy: NanPolicy

    @property
    def event(self) -> tuple[int, ...]:
        return self.given._event if isinstance(self.given, Summary) else self.given.event

    def summary(self) -> Summary:
        if self.stream:
            return summarize_stream(self.mode, self.family, self.stream, self.nan_policy)
        reduce: Any = adopt if isinstance(self.given, Summary) else summarize_sample
        return reduce(self.mode, self.family, self.given)

    def refuse_alone(self, bad: Bool[np.ndarray, "*batch"]) -> None:
        """Raise for the bad data of an unbatched call. In a batch they only set a status."""
        if bad.ndim or not bad:
            return
        if self.stream:
            raise ValueError("The chunks hold no rows to fit, or their sums overflow.")
        if isinstance(self.given, Summary):
            raise ValueError("The summary holds no rows, or a bad one.")
        raise ValueError(explain_bad_data(self.mode, self.family, self.given))

    def report(self, bad: Bool[np.ndarray, "*batch"], labels: Labels) -> None:
        self.refuse_alone(bad)
        warn_of_failures(bad * Status.BAD_DATA, labels.name)


@contextmanager
def read_source(
    title: str,
    family: Family,
    x: Any,
    weights: Any,
    groups: Any,
    nan_policy: NanPolicy,
    data: Any,
    others: PyTree = None,
    progress: bool = True,
) -> Iterator[Source]:
    """Enter the mode that the data and the call's `others` arguments choose, and read the data."""
    stream = None
    if not isinstance(x, Summary):
        stream = stream_for(title, family, x, weights, groups, data, progress)
    elif any(given is not None for given in (weights, groups, data)):
        raise TypeError("A summary has no rows: give weights, groups and data to summarize.")
    with (
        stream.enter(family, others) if stream else enter(family, x, weights, groups, others)
    ) as mode:
        if stream:
            x = read_sample(mode, family, nan_policy=nan_policy, data=None, **stream.first())
        elif not isinstance(x, Summary):
            x = read_sample(mode, family, x, weights, groups, nan_policy, data)
        yield Source(mode, family, x, stream, nan_policy)


def summarize(
    family: Family,
    x: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    data: Any = None,
    progress: bool = True,
) -> Summary:
    """Reduce samples to their sufficient statistics. The arguments are those of `fit`.

    >>> import expfam_jax as ef
    >>> normal = ef.families.normal()
    >>> both = ef.summarize(normal, [1e9 - 1]) + ef.summarize(normal, [1e9 + 1])
    >>> float(ef.fit(normal, both).params["variance"])
    1.0
    """
    require_family(family)
    with read_source(
        "summarize", family, x, weights, groups, nan_policy, data, progress=progress
    ) as source:
        summary = source.summary()
        if not source.mode.traced:
            source.report(np.isnan(on_host(summary.n)), summary._labels)
        return source.mode.output(summary)

"""The distinct counts of a long sample or a stream, and their weights, in place of a summary."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from expfam_jax.core.chunks import Stream
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Labels, factorize
from expfam_jax.core.mode import Mode
from expfam_jax.core.runs import Table
from expfam_jax.mle.sample import NanPolicy, Sample, explain_bad_data
from expfam_jax.mle.streams import as_a_tree, samples

_BAD = -1.0  # the count that stands for any bad row


class Tally(NamedTuple):
    """The entries are in the order of the fits, and each fit has one at least."""

    lane: Int[np.ndarray, " entries"]
    group: Int[np.ndarray, " entries"]
    x: Float[np.ndarray, " entries"]
    weight: Float[np.ndarray, " entries"]
    lanes: tuple[int, ...]
    labels: Labels

    @property
    def batch(self) -> tuple[int, ...]:
        groups = self.labels.groups
        return self.lanes if groups is None else (*self.lanes, len(groups))

    def table(self, mode: Mode) -> Table:
        fit = self.lane * math.prod(self.batch[len(self.lanes) :]) + self.group
        rows = mode.floats((self.x[None], self.weight[None]))
        return Table(mode, rows, 1, np.bincount(fit), small=True)

    def gathered(self) -> "Tally":
        import pandas as pd

        groups = math.prod(self.batch[len(self.lanes) :])
        count, values = pd.factorize(self.x, sort=True)
        fit = self.lane * groups + self.group
        entry, keys = pd.factorize(fit * len(values) + count, sort=True)
        fit, count = np.divmod(keys, len(values))
        lane, group = np.divmod(fit, groups)
        weight = np.bincount(entry, self.weight)
        return Tally(lane, group, values[count], weight, self.lanes, self.labels)


def tally_of(sample: Sample) -> Tally:
    (sizes, order), lanes = sample.runs, math.prod(sample.lanes)
    given = sample.x, np.ones(sample.x.shape) if sample.weights is None else sample.weights
    x, weight = (
        np.asarray(a if order is None else a.take(order, axis=-1), float).ravel() for a in given
    )
    out = (weight == 0) | sample.omit & (np.isnan(x) | np.isnan(weight))
    good = (x >= 0) & (x < np.inf) & (x == x.round()) & (weight > 0) & (weight < np.inf)
    x = np.where(out, 0, np.where(good, x, _BAD))
    weight = np.where(out, 0, np.where(good, weight, 1))
    group = np.tile(np.arange(len(sizes)).repeat(sizes), lanes)
    lane = np.arange(lanes).repeat(sizes.sum())
    return Tally(lane, group, x, weight, sample.lanes, sample.labels).gathered()


def _join(a: Tally, b: Tally) -> Tally:
    if a.labels.groups is not None and b.labels.groups is not None:
        codes, groups = factorize(a.labels.groups.joined(b.labels.groups))
        b = b._replace(group=codes[len(a.labels.groups) + b.group])
        a = a._replace(group=codes[a.group], labels=a.labels._replace(groups=groups))
    lane, group, x, weight = map(np.concatenate, zip(a[:4], b[:4], strict=True))
    return Tally(lane, group, x, weight, a.lanes, a.labels).gathered()


def tally(mode: Mode, family: Family, stream: Stream, nan_policy: NanPolicy) -> Tally:
    def of_chunk(first: int, sample: Sample) -> Tally:
        found = tally_of(sample)
        if not found.batch and (found.x == _BAD).any():
            raise ValueError(explain_bad_data(mode, family, sample, first))
        return found

    return as_a_tree(_join, (of_chunk(*one) for one in samples(mode, family, stream, nan_policy)))

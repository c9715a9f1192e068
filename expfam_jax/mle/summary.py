"""`Summary`: the sufficient statistic as a small value that merges with `+`."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core.broadcasting import Batched, layout_of, reshape_batch
from expfam_jax.core.chunks import Stream
from expfam_jax.core.definition import Layout
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Labels, factorize
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.tiles import Reduction, Runs, reduce_runs
from expfam_jax.mle.moments import Moments, pooling, row_reduction
from expfam_jax.mle.sample import NanPolicy, Sample, explain_bad_data
from expfam_jax.mle.streams import as_a_tree, samples


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `fit` needs of a batch of samples. `a + b` is the summary of the rows of both."""

    family: Family
    _moments: Moments
    _labels: Labels = dataclasses.field(metadata={"static": True})

    @property
    def n(self) -> Float[Array, "*batch"]:
        """The sum of the weights; NaN where a row was bad."""
        return self._moments.count

    @property
    def groups(self) -> np.ndarray | None:
        return None if self._labels.groups is None else self._labels.groups.labels

    def __repr__(self) -> str:
        return f"Summary({self.family!r}, batch={np.shape(self.n)})"

    def __radd__(self, other: Any) -> "Summary":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        with enter(self, other) as mode:
            return mode.output(_merge(mode, mode.floats(self), mode.floats(other)))

    @property
    def _event(self) -> tuple[int, ...]:
        return np.shape(self._moments.centre)[np.ndim(self.n) :]


def _statistic_code(family: Family, event: tuple[int, ...]) -> tuple[str, list[Any]]:
    def terms(family: Family, x: Array) -> PyTree:
        return family.definition.T(x), family.definition.log_h(x)

    traced = jax.make_jaxpr(terms)(jax.tree.map(lambda _: 1.0, family), jnp.zeros(event))
    return str(traced), [np.asarray(constant).tolist() for constant in traced.consts]


def require_same_family(mode: Mode, family: Family, summary: Summary, numbers: bool = True) -> None:
    """Raise unless `summary` was made by `family`, or by its copy in another process."""
    other, event = summary.family, summary._event
    same = operator.eq(*map(jax.tree.structure, (family, other))) or (
        (family.name, list(family.fixed), len(jax.tree.leaves(family)), family.event_ndim)
        == (other.name, list(other.fixed), len(jax.tree.leaves(other)), other.event_ndim)
        and _statistic_code(family, event) == _statistic_code(other, event)
    )
    if same and numbers and not mode.traced:
        pairs = zip(*(jax.tree.leaves(mode.floats(f)) for f in (family, other)), strict=True)
        same = all((a == b).all() for a, b in pairs)
    if not same:
        raise ValueError(f"The summary is of another family: {other!r}, not {family!r}.")


def with_fixed_numbers_of(summary: Summary, family: Family) -> Family:
    """`family`'s own functions, which are already compiled, on the summary's batch."""
    return jax.tree.unflatten(jax.tree.structure(family), jax.tree.leaves(summary.family))


def adopt(mode: Mode, family: Family, summary: Summary) -> Summary:
    """A summary that a user brought, as one of `family` in this mode."""
    require_same_family(mode, family, summary)
    summary = mode.floats(summary)
    return Summary(with_fixed_numbers_of(summary, family), summary._moments, summary._labels)


def _merge(mode: Mode, a: Summary, b: Summary) -> Summary:
    groups, other_groups = a._labels.groups, b._labels.groups
    lanes = a.n.shape[: a.n.ndim - (groups is not None)]
    forms = [
        (s.n.shape[: s.n.ndim - (g is not None)], s._event, s._labels.columns, g is None)
        for s, g in ((a, groups), (b, other_groups))
    ]
    if forms[0] != forms[1]:
        raise ValueError(
            f"Cannot merge {a!r} and {b!r}: their batches, observations, columns or groups differ."
        )
    if a._labels.parts and b._labels.parts and a._labels.parts != b._labels.parts:
        raise ValueError(f"Cannot merge the columns {a._labels.parts} with {b._labels.parts}.")
    require_same_family(mode, a.family, b, numbers=groups is None)
    b_family = with_fixed_numbers_of(b, a.family)
    sides = (
        reshape_batch(
            (family, s._moments), s.n.ndim, (math.prod(lanes), 1 if g is None else len(g))
        )
        for family, s, g in ((a.family, a, groups), (b_family, b, other_groups))
    )
    families, parts = jax.tree.map(lambda *pair: mode.xp.concatenate(pair, axis=1), *sides)
    codes, batch = np.zeros(2, int), lanes
    if groups is not None and other_groups is not None:
        codes, groups = factorize(groups.joined(other_groups))
        batch = (*lanes, len(groups))
    first = np.unique(codes, return_index=True)[1]
    family = jax.tree.map(lambda leaf: leaf[:, first], families)
    for kept, given in zip(jax.tree.leaves(family), jax.tree.leaves(families), strict=True):
        if not mode.traced and (kept[:, codes] != given).any():
            raise ValueError("Cannot merge summaries in which a group's fixed numbers differ.")
    pool = pooling(Layout.of(parts.statistic, batch_ndim=2), mode.traced)
    moments = reduce_runs(mode, pool, pool, family, parts, Runs.from_codes(codes, len(first)))
    labels = a._labels._replace(groups=groups)
    return Summary(reshape_batch(family, 2, batch), reshape_batch(moments, 2, batch), labels)


def reductions(mode: Mode, family: Family, sample: Sample) -> tuple[Reduction, Reduction]:
    """That of the rows, and that of their moments."""
    layout, definition = layout_of(family, sample.event), family.definition
    if not (definition.closed_form or definition.factors or definition.curve):
        layout.require_dense()
    first = row_reduction(definition, layout, sample.event, sample.omit, mode.traced)
    return first, pooling(layout, mode.traced)


def summarize_sample(mode: Mode, family: Family, sample: Sample) -> Summary:
    lanes = math.prod(sample.lanes)
    spread = Batched.scalars(mode.floats(family)).spread(mode, sample.batch)
    moments = reduce_runs(
        mode,
        *reductions(mode, family, sample),
        reshape_batch(spread, len(sample.batch), (lanes, len(sample.runs.sizes))),
        reshape_batch((sample.x, sample.weights), len(sample.lanes), (lanes,)),
        sample.runs,
    )
    return Summary(spread, reshape_batch(moments, 2, sample.batch), sample.labels)


def summarize_stream(mode: Mode, family: Family, stream: Stream, nan_policy: NanPolicy) -> Summary:
    def of_chunk(first: int, sample: Sample) -> Summary:
        summary = summarize_sample(mode, family, sample)
        if not sample.batch and math.isnan(summary.n):
            raise ValueError(explain_bad_data(mode, family, sample, first))
        return summary

    parts = (of_chunk(*chunk) for chunk in samples(mode, family, stream, nan_policy))
    return as_a_tree(functools.partial(_merge, mode), parts)

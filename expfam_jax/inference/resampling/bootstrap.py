"""`bootstrap`: standard errors and intervals from refits to simulated samples."""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from expfam_jax.core import tables
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Layout
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.results import tail_of
from expfam_jax.core.status import Status, is_settled, warn
from expfam_jax.inference._comparable import (
    AnyResult,
    family_of,
    is_angle,
    require_result,
    within_half_a_turn,
)
from expfam_jax.inference.resampling import by_statistic, by_table, intervals
from expfam_jax.inference.resampling.by_rows import map_samples
from expfam_jax.inference.resampling.refits import Job, Refits, begin, flat_fits, last, on_the_host
from expfam_jax.mle.result import Estimate, FitResult
from expfam_jax.regression.arguments import one_of
from expfam_jax.regression.result import GLMResult

Method = Literal["bca", "percentile"]

_MOST_KEPT = 2**28  # with their η and the copies on the way, about 8 GB


def _kept(result: AnyResult) -> Refits:
    if isinstance(result, FitResult):
        return Refits(result.status, result._fit.params, result.eta)
    if isinstance(result, GLMResult):
        return by_table.of_regression(result)
    return by_table.of_latent(result)


def _has_estimate(status: Int[Any, "*batch"]) -> np.ndarray:
    return np.isin(status, (Status.CONVERGED, Status.NOT_IDENTIFIED))


def _at_points(function: Callable[[PyTree], PyTree], points: PyTree) -> PyTree:
    like = jax.tree.leaves(points)[0]
    return jax.vmap(lambda p: jax.tree.map(lambda a: jnp.asarray(a, like.dtype), function(p)))(
        points
    )


def _spread(resampled: np.ndarray) -> np.ndarray:
    """The standard deviation of those that are known, in units in which no square overflows."""
    known = ~np.isnan(resampled)
    unit = np.abs(resampled).max(-1, keepdims=True, where=known, initial=0)
    scaled, count = resampled / np.where(unit > 0, unit, 1), known.sum(-1, keepdims=True)
    gaps = scaled - scaled.sum(-1, keepdims=True, where=known) / count
    variance = (gaps**2).sum(-1, keepdims=True, where=known) / np.maximum(count - 1, 0)
    return np.where(np.isinf(unit), unit, unit * np.sqrt(variance))[..., 0].astype(unit.dtype)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Bootstrap:
    """The refits of a batch of fits. A fit that had no estimate has NaN throughout."""

    result: AnyResult
    _refits: Refits

    @property
    def status(self) -> Int[Array, "*batch resamples"]:
        """How each refit ended. Under `NO_MLE` its limits count as its estimates."""
        return self._refits.status

    @property
    def params(self) -> Params:
        """The refits' estimates, with an axis of resamples after the batch's."""
        return dict(self._refits.params)

    def _reduce(
        self, mode: Mode, function: Any, value: PyTree, resampled: PyTree, *more: Any
    ) -> Any:
        """`function` of each leaf, which gets the resamples on its last axis."""

        def one(value: Any, resampled: Any, *more: Any) -> Any:
            resampled = np.moveaxis(np.asarray(resampled), self.result.status.ndim, -1)
            return mode.xp.asarray(function(np.asarray(value), resampled, *more))

        with np.errstate(all="ignore"):
            return mode.output(jax.tree.map(one, value, resampled, *more))

    def _of_params(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Params:
        with enter(self.result) as mode:
            estimates = _kept(self.result).params
            return dict(self._reduce(mode, function, estimates, self._refits.params))

    @functools.cached_property
    def stderr(self) -> Params:
        return self._of_params(lambda _, resampled: _spread(resampled))

    @functools.cached_property
    def bias(self) -> Params:
        """The mean of the refits' estimates, less the estimate."""

        def of(value: np.ndarray, resampled: np.ndarray) -> np.ndarray:
            known = ~np.isnan(resampled)
            total = (resampled - value[..., None]).sum(-1, where=known)
            return total / known.sum(-1, dtype=total.dtype)

        return self._of_params(of)

    def _intervals(
        self, mode: Mode, fn: Any, value: PyTree, resampled: PyTree, level: float, method: Method
    ) -> PyTree:
        one_of("method", method, get_args(Method))
        tail, result = tail_of(level), self.result
        if (self.status.shape[-1] + 1) * tail < 1 - 1e-9:
            needed = math.ceil(1 / tail - 1 - 1e-9)
            raise ValueError(f"An interval at the level {level} needs at least {needed} resamples.")
        skew = jax.tree.map(lambda _: 0.0, value)
        if method == "bca" and isinstance(result, FitResult) and not result.is_profile:
            skew = jax.device_get(result._each_fit(mode, intervals.acceleration, fn))

        def of(value: np.ndarray, resampled: np.ndarray, skew: Any) -> np.ndarray:
            return intervals.interval(value, resampled, skew if method == "bca" else None, tail)

        return self._reduce(mode, of, value, resampled, skew)

    def confint(self, level: float = 0.95, *, method: Method = "bca") -> Params:
        """Intervals for `params`, with the two ends on a last axis.

        "bca" corrects the percentiles for the estimate's bias and, after `fit`, for its skewness.
        """
        with enter(self.result) as mode:
            estimates = _kept(self.result).params
            return dict(self._intervals(mode, None, estimates, self._refits.params, level, method))

    def estimate(
        self, fn: Callable[[PyTree], PyTree], level: float = 0.95, *, method: Method = "bca"
    ) -> Estimate:
        """Any JAX function of one fit's `eta`; or of `coef` after `glm`, `params` after `em`."""

        def at(refits: Refits) -> PyTree:
            shape = refits.status.shape
            points = jax.tree.map(mode.xp.asarray, refits.point)
            points = reshape_batch(points, len(shape), (math.prod(shape),))
            cost = 16 * Layout.of(points, 1).size
            found = map_fits(mode, _at_points, (points,), cost=cost, static=(fn,))
            return _blank(reshape_batch(found, 1, shape), np.asarray(refits.status))

        with enter(self.result) as mode:
            value, resampled = at(_kept(self.result)), at(self._refits)
            ends = self._intervals(mode, fn, value, resampled, level, method)
            return Estimate(
                self._reduce(mode, lambda value, _: value, value, resampled),
                self._reduce(mode, lambda _, resampled: _spread(resampled), value, resampled),
                *(jax.tree.map(operator.itemgetter((..., end)), ends) for end in (0, 1)),
            )

    def _table(self, level: float) -> tables.Table:
        result, batch, ends = self.result, self.result.status.shape, self.confint(level)
        parts = {"estimate": dict(_kept(result).params), "bias": self.bias, "stderr": self.stderr}
        for end, name in enumerate(("low", "high")):
            parts[name] = jax.tree.map(operator.itemgetter((..., end)), ends)
        columns = {name: tables.entries(part, batch) for name, part in parts.items()}
        names = list(columns["estimate"])
        numbers = {name: np.stack([c[k] for k in names], 1).ravel() for name, c in columns.items()}
        if isinstance(result, GLMResult) and not result.classes:
            names[: len(result.names)] = result.names
        labels = {k: a.repeat(len(names)) for k, a in result._labels.table(batch).items()}
        return tables.with_labels(labels, {"parameter": np.tile(names, math.prod(batch))} | numbers)

    def to_frame(self, library: str | None = None, *, level: float = 0.95) -> Any:
        """One row for each parameter of each fit."""
        return tables.to_frame(self._table(level), library or self.result._labels.library)

    def summary(self, level: float = 0.95) -> str:
        return tables.report(repr(self), self._table(level), [f"{100 * level:g}% BCa intervals"])

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_() if self.status.shape[-1] >= 39 else None  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"Bootstrap({self.status.shape[-1]:,} resamples of {self.result!r})"


def _blank(tree: PyTree, status: Int[np.ndarray, "*shape"]) -> PyTree:
    """NaN wherever a fit gave neither an estimate nor a limit."""
    failed = ~is_settled(status)

    def one(leaf: Any) -> np.ndarray:
        return np.where(
            failed.reshape(failed.shape + (1,) * (leaf.ndim - failed.ndim)), np.nan, leaf
        )

    return jax.tree.map(one, tree) if failed.any() else tree


def _refit_plain(job: Job, result: FitResult) -> Refits:
    fits, chosen = flat_fits(result, _has_estimate(result.status))
    if not len(chosen):  # only the shapes count, since the numbers will be NaN
        ndim = result.status.ndim
        return jax.tree.map(
            lambda a: np.expand_dims(a, ndim).repeat(job.count, ndim), _kept(result)
        )
    if result.is_profile:  # it has no sufficient statistic
        found = map_samples(job, fits, job.count, lambda samples: _kept(samples.refit()))
    else:
        found = by_statistic.refit(job, fits)

    def in_place(part: np.ndarray) -> np.ndarray:
        whole = np.zeros((result.status.size, *part.shape[1:]), part.dtype)
        whole[chosen] = part
        return whole.reshape(result.status.shape + part.shape[1:])

    return jax.tree.map(in_place, found)


def _unwound(result: AnyResult, resampled: Params) -> Params:
    """With each angle within half a turn of its estimate, so that ±π does not split them."""
    resampled = copy.copy(resampled)
    for name, estimate in _kept(result).params.items():
        if is_angle(family_of(result), name):
            centre = np.expand_dims(np.asarray(estimate), result.status.ndim)
            resampled[name] = centre + within_half_a_turn(resampled[name] - centre)
    return resampled


def bootstrap(
    result: AnyResult, n: int = 999, seed: PRNGKeyArray | int = 0, *, progress: bool = True
) -> Bootstrap:
    """Draw n samples from each fit, of the size that it was fitted to, and refit them all.

    A regression keeps its design, and a latent model its sequences and gaps. A long call shows a
    bar on a terminal or in a notebook, unless `progress` is False.

    >>> import expfam_jax as ef
    >>> resampled = bootstrap(ef.fit(ef.families.poisson(), [3, 5, 4, 4]), 9999)
    >>> float(resampled.stderr["rate"].round(1))
    1.0
    """
    require_result(result, "result")
    with enter(result) as mode, begin(mode, "bootstrap", n, seed, progress) as job:
        if (
            size := job.count * sum(map(np.size, jax.tree.leaves(_kept(result).params)))
        ) > _MOST_KEPT:
            raise ValueError(
                f"The bootstrap keeps at most {_MOST_KEPT:,} estimates, and this has {size:,}. "
                "Lower n, or take a part of the batch at a time."
            )
        if isinstance(result, FitResult):
            found = _refit_plain(on_the_host(job), result)
        elif isinstance(result, GLMResult):
            found = last(by_table.refit_regression(job, result), result.status.ndim)
        else:
            found = last(by_table.refit_latent(job, result), result.status.ndim)
        live = _has_estimate(result.status)[..., None]
        status = np.where(live, found.status, np.int32(Status.BAD_DATA))
        if (failed := live & ~is_settled(status)).any():
            warn(
                f"{failed.sum():,} refits, of {failed.any(-1).sum():,} fits, gave no estimate and "
                f"are left out: {tables.status_counts(status[failed])}. An interval is NaN where "
                "they outnumber the resamples in one of its tails."
            )
        found = Refits(status, *_blank((_unwound(result, found.params), found.point), status))
        return Bootstrap(result, mode.output(jax.tree.map(mode.xp.asarray, found)))

"""`goodness_of_fit`: how far a sample is from its fit, beside samples drawn from that fit."""

import functools
import math
from typing import Any, get_args

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from expfam_jax.core import measure
from expfam_jax.core.mode import enter
from expfam_jax.core.status import Status, has_supremum, warn
from expfam_jax.core.support import Circle
from expfam_jax.inference._comparable import within_half_a_turn
from expfam_jax.inference._outcome import HypothesisTest
from expfam_jax.inference.resampling import distances
from expfam_jax.inference.resampling.by_rows import Samples, map_samples, ranks, sizes_of
from expfam_jax.inference.resampling.distances import Statistic
from expfam_jax.inference.resampling.refits import begin, flat_fits, on_the_host, whole_counts
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.sample import NanPolicy, Sample, read_sample
from expfam_jax.regression.arguments import one_of

_MOST_KEPT = 2**28  # statistics
_MOST_LOST = 0.1  # of the resamples, past which those that are left are no guide
_OTHER_DATA = "x must be the data that the result was fitted to, with the same weights and groups"


def _observed(
    sample: Sample, chosen: Int[np.ndarray, " chosen"], wanted: Int[np.ndarray, " chosen"]
) -> Float[np.ndarray, "rows *event"]:
    """The rows of the chosen fits in that order, each as often as its weight says."""
    lanes, (sizes, order) = math.prod(sample.lanes), sample.runs
    length = sample.x.shape[len(sample.lanes)]
    x = np.asarray(sample.x).reshape(lanes, length, *sample.event)
    weights = np.ones((1, 1)) if sample.weights is None else np.reshape(sample.weights, x.shape[:2])
    weights = np.where(np.isnan(x).any(tuple(range(2, x.ndim))), 0, weights)
    x, weights = (a if order is None else a[:, order] for a in (x, weights))
    owner = np.arange(lanes * len(sizes)).repeat(np.tile(sizes, lanes))
    counts = whole_counts(np.where(np.isin(owner, chosen), weights.ravel(), 0))
    totals = np.bincount(owner, counts, lanes * len(sizes)).astype(int)
    if (wrong := totals[chosen] != wanted).any():
        found, fitted = totals[chosen][wrong][0], wanted[wrong][0]
        raise ValueError(f"{_OTHER_DATA}, but it has {found:,} rows for a fit to {fitted:,}.")
    place = (totals.cumsum() - totals)[chosen].repeat(wanted) + ranks(wanted)
    return x.reshape(-1, *sample.event).repeat(counts, 0)[place]


def _measure(
    statistic: Statistic, observed: np.ndarray, ends: Int[np.ndarray, " fits"], samples: Samples
) -> Float[np.ndarray, " samples"]:
    """The first sample of each fit is replaced by its `observed` rows, which end at `ends`."""
    fit, sizes = samples.fit[own := samples.number == 0], samples.sizes
    if len(fit):
        samples.x[own.repeat(sizes)] = observed[ends[fit[0]] - sizes[own][0] : ends[fit[-1]]]
    refits, before = samples.refit(), samples.fits.log_likelihood[fit]
    allowed = np.finfo(before.dtype).eps ** 0.4 * (np.abs(before) + sizes[own])
    is_other = np.abs(before - refits.log_likelihood[own]) > allowed
    if (is_other | (refits.status[own] == Status.BAD_DATA)).any():
        raise ValueError(f"{_OTHER_DATA}, but its likelihood is another.")
    return distances.of(statistic, samples, refits)


def _pvalues(
    found: Float[np.ndarray, "lanes fits"], both_sides: bool
) -> Float[np.ndarray, " fits"]:
    """The share of the lanes that are as extreme as the first, which is the data's own."""
    observed, known = found[0], np.count_nonzero(~np.isnan(found), 0)
    # Counts give the same statistic again and again, but for rounding.
    eps = np.finfo(found.dtype).eps
    near = eps**0.5 * np.abs(np.nan_to_num(observed)) + 16 * eps
    extreme = np.count_nonzero(found >= observed - near, 0)
    if both_sides:
        extreme = 2 * np.minimum(extreme, np.count_nonzero(found <= observed + near, 0))
    if (lost := known < (1 - _MOST_LOST) * len(found)).any():
        warn(
            f"For {lost.sum():,} fits, over a tenth of the refits failed, so the p-value is NaN. "
            "The samples are too small for the family, or need float64."
        )
    share = np.minimum(extreme / np.maximum(known, 1), 1)
    return np.where(lost | np.isnan(observed), np.nan, share)


def goodness_of_fit(
    result: FitResult,
    x: Any,
    *,
    statistic: Statistic | None = None,
    n: int = 999,
    seed: PRNGKeyArray | int = 0,
    weights: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    data: Any = None,
    progress: bool = True,
) -> HypothesisTest:
    """Test whether each sample could have come from the family. A small p-value says not.

    The statistic is compared with those of n samples drawn from the fit, each against its own
    refit, so the least p-value is 1 / (n + 1).

    Args:
        x: the data that were fitted. It, `weights`, `groups`, `nan_policy` and `data` are as for
            `fit`; with `data`, the groups are by default its columns of the same names.
        statistic: for numbers, Anderson-Darling ("ad", the default), Cramér-von Mises ("cvm") or
            Kolmogorov-Smirnov ("ks"). For any family, and by default for vectors, "spread": the
            variance of the log-density, which tells of tails that are too heavy or too light.
        progress: whether a long call shows a bar, on a terminal or in a notebook.
    """
    if not isinstance(result, FitResult):
        raise TypeError(f"result must come from ef.fit, and is a {type(result).__name__}.")
    family, labels = result.family, result._labels
    has_tails = not family.event_ndim and measure.is_measurable(family.definition)
    statistic = statistic or ("ad" if has_tails else "spread")
    one_of("statistic", statistic, get_args(Statistic))
    if statistic != "spread" and not has_tails:
        raise ValueError(f"{statistic!r} needs a family of numbers with a support. Use 'spread'.")
    if groups is None and data is not None and labels.groups is not None:
        groups = list(labels.groups.names)
    with enter(result) as mode, begin(mode, "goodness_of_fit", n, seed, progress) as job:
        sample = read_sample(mode, family, x, weights, groups, nan_policy, data)
        if sample.batch != result.status.shape or sample.labels.groups != labels.groups:
            raise ValueError(
                f"{_OTHER_DATA}, but its batch is {sample.batch} and the result's is "
                f"{result.status.shape}, or their labels differ."
            )
        if (size := (job.count + 1) * result.status.size) > _MOST_KEPT:
            raise ValueError(
                f"The test is limited to {_MOST_KEPT:,} resamples in all, and this has {size:,}. "
                "Lower n, or take a part of the batch at a time."
            )
        fits, chosen = flat_fits(result, has_supremum(result) & (result.n > 0))
        numbers = np.full((2, result.status.size), np.nan, mode.dtype)
        if len(chosen):
            sizes = sizes_of(fits, job.count + 1, distances.work(statistic, family.definition))
            observed = _observed(sample, chosen, sizes)
            if isinstance(family.support, Circle):
                observed = within_half_a_turn(observed)
            measured = functools.partial(_measure, statistic, observed, sizes.cumsum())
            found = map_samples(on_the_host(job), fits, job.count + 1, measured).T
            numbers[:, chosen] = found[0], _pvalues(found, both_sides=statistic == "spread")
        value, pvalue = mode.xp.asarray(numbers.reshape(2, *result.status.shape))
        title = f"Goodness of fit of {result._title}: {distances.NAMES[statistic]}, {n} resamples"
        return mode.output(HypothesisTest(value, None, pvalue, title, labels))

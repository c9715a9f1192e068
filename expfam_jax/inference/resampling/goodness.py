"""`goodness_of_fit`: how far a sample is from its fit, beside samples drawn from that fit."""

import math
from typing import Any, get_args

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from expfam_jax.core import measure
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.status import Status, has_supremum, warn
from expfam_jax.core.support import Circle
from expfam_jax.inference._comparable import within_half_a_turn
from expfam_jax.inference._outcome import HypothesisTest
from expfam_jax.inference.resampling import distances
from expfam_jax.inference.resampling.by_rows import Samples
from expfam_jax.inference.resampling.distances import Statistic
from expfam_jax.inference.resampling.refits import checked_count, flat_fits, whole_counts
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.sample import NanPolicy, Sample, read_sample
from expfam_jax.numerics.draws import key_data
from expfam_jax.regression.arguments import one_of

_MOST_LOST = 0.1  # of the resamples, past which those that are left are no guide
_OTHER_DATA = "x must be the data that the result was fitted to, with the same weights and groups"


def _observed(
    sample: Sample, chosen: Int[np.ndarray, " chosen"], samples: Samples
) -> Float[np.ndarray, "rows *event"]:
    """The rows of the chosen fits, each as often as its weight says, laid out like `samples`."""
    lanes, (sizes, order) = math.prod(sample.lanes), sample.runs
    length = sample.x.shape[len(sample.lanes)]
    x = np.asarray(sample.x).reshape(lanes, length, *sample.event)
    weights = np.ones((1, 1)) if sample.weights is None else np.reshape(sample.weights, x.shape[:2])
    weights = np.where(np.isnan(x).any(tuple(range(2, x.ndim))), 0, weights)
    x, weights = (a if order is None else a[:, order] for a in (x, weights))
    owner = np.arange(lanes * len(sizes)).repeat(np.tile(sizes, lanes))
    counts = whole_counts(np.where(np.isin(owner, chosen), weights.ravel(), 0))
    totals = np.bincount(owner, counts, lanes * len(sizes)).astype(int)
    if (wrong := totals[chosen] != samples.sizes).any():
        found, wanted = totals[chosen][wrong][0], samples.sizes[wrong][0]
        raise ValueError(f"{_OTHER_DATA}, but it has {found:,} rows for a fit to {wanted:,}.")
    first = (totals.cumsum() - totals)[chosen][samples.owner, None]
    place = np.where(samples.present, (first + samples.rank).ravel(), 0)
    x = x.reshape(-1, *sample.event).repeat(counts, 0)[place]
    return within_half_a_turn(x) if isinstance(samples.fits.family.support, Circle) else x


def _require_same_fit(mode: Mode, fits: FitResult, refits: FitResult) -> None:
    before, again = fits.log_likelihood, np.asarray(refits.log_likelihood)[0]
    allowed = np.finfo(mode.dtype).eps ** 0.4 * (np.abs(before) + fits.n)
    if (np.abs(before - again) > allowed).any() or (refits.status[0] == Status.BAD_DATA).any():
        raise ValueError(f"{_OTHER_DATA}, but its likelihood is another.")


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
    with enter(result) as mode:
        count = checked_count(mode, n, "goodness_of_fit")
        sample = read_sample(mode, family, x, weights, groups, nan_policy, data)
        if sample.batch != result.status.shape or sample.labels.groups != labels.groups:
            raise ValueError(
                f"{_OTHER_DATA}, but its batch is {sample.batch} and the result's is "
                f"{result.status.shape}, or their labels differ."
            )
        fits, chosen = flat_fits(result, has_supremum(result))
        numbers = np.full((2, result.status.size), np.nan, mode.dtype)
        if len(chosen):
            samples = Samples(mode, fits[chosen])
            observed = _observed(sample, chosen, samples)

            def measured(turn: int, x: np.ndarray) -> np.ndarray:
                if turn == 0:
                    x[0] = observed
                refits = samples.refit(x)
                if turn == 0:
                    _require_same_fit(mode, samples.fits, refits)
                return distances.of(statistic, samples, refits, x)

            found = samples.map(measured, count + 1, key_data(seed))
            numbers[:, chosen] = found[0], _pvalues(found, both_sides=statistic == "spread")
        value, pvalue = mode.xp.asarray(numbers.reshape(2, *result.status.shape))
        title = (
            f"Goodness of fit of {result._title}: {distances.NAMES[statistic]}, {count} resamples"
        )
        return mode.output(HypothesisTest(value, None, pvalue, title, labels))

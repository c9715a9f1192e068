"""The likelihood-ratio test."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import PyTree

from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.status import has_supremum, is_settled, warn
from expfam_jax.families import poisson
from expfam_jax.families._curved import uncurved
from expfam_jax.inference._comparable import (
    AnyResult,
    family_of,
    require_base_measure,
    same_kind,
)
from expfam_jax.inference._outcome import HypothesisTest, conclude, upper_tail
from expfam_jax.inference.hypotheses import held, pairs
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.regression.result import GLMResult

_TITLE = "Likelihood-ratio test"
_UNCONVERGED = 0.01  # what a fit may lack of its maximum, as a statistic
_CAUSE = f"{pairs.NOT_NESTED} In float32, a long sample's likelihoods may also be too rounded."


def _has_free_size(result: AnyResult) -> bool:
    if isinstance(result, GLMResult):
        return bool(result._problem.about.plan.size)
    return isinstance(result, FitResult) and result.is_profile


def _members(result: AnyResult) -> tuple[int, bool]:
    """How many there are, and whether they form a chain."""
    k = result.model.k if isinstance(result, EMResult) else 1
    return k, k > 1 and result.model.has_sequences  # type: ignore[union-attr]


def _share_a_dispersion(mode: Mode, full: AnyResult, reduced: AnyResult) -> bool:
    """Whether they are regressions whose deviances are in one unit, which is not fixed at 1."""
    if not (isinstance(full, GLMResult) and isinstance(reduced, GLMResult)):
        return False
    scaled = full.is_quasi or full._problem.about.plan.estimated
    return scaled and pairs.have_one_variance(mode, full, reduced)


def _by_deviance(mode: Mode, full: Any, reduced: Any, df: Any) -> HypothesisTest:
    """The p-value allows for the error of the dispersion, as the F test does."""
    unit = pairs.dispersion(full)
    fall = (mode.floats(reduced.deviance) - mode.floats(full.deviance)) / unit
    usable = is_settled(full.status) & is_settled(reduced.status) & (df > 0)
    rounding = 8 * np.finfo(mode.dtype).eps * reduced.deviance / unit
    statistic = fall = _unless_unsound(mode, fall, rounding, usable)
    if not full.is_quasi:
        statistic = mode.xp.maximum(2 * (full.log_likelihood - reduced.log_likelihood), 0 * fall)
    pvalue = upper_tail(mode, fall, df, full._degrees)
    return conclude(mode, _TITLE, full._labels, statistic, df, pvalue, usable, _CAUSE)


def _unless_unsound(mode: Mode, statistic: Any, rounding: Any, usable: Any) -> Any:
    """NaN for a statistic that is negative, or in which rounding would show."""
    xp = mode.xp
    sound = (statistic > -_UNCONVERGED - rounding) & (rounding < 0.1 * xp.maximum(statistic, 1))
    return xp.where(usable & sound, xp.maximum(statistic, 0), np.nan)


def _of_pair(mode: Mode, full: AnyResult, reduced: AnyResult) -> HypothesisTest:
    pairs.require_plain_likelihood(reduced, "reduced")
    labels, top, df = full._labels, mode.floats(full.log_likelihood), full.df
    pooled = labels.groups is not None and reduced._labels.groups is None
    pairs.require_one_sample(mode, full, reduced, pooled)
    usable = has_supremum(full)
    if pooled:
        labels, top, df, usable = (
            labels._replace(groups=None),
            top.sum(-1),
            df.sum(-1),
            usable.all(-1),
        )
    df = pairs.added_parameters(mode, df, reduced)
    if not pooled and _share_a_dispersion(mode, full, reduced):
        return _by_deviance(mode, full, reduced, df)
    if any(isinstance(result, GLMResult) and result.is_quasi for result in (full, reduced)):
        raise ValueError("A quasi-likelihood can be tested only against itself with fewer columns.")
    alike = same_kind(uncurved(family_of(full)), uncurved(family_of(reduced)))
    if not alike or isinstance(full, EMResult) != isinstance(reduced, EMResult):
        require_base_measure(full, "The full model")
        require_base_measure(reduced, "The reduced model")

    null, usable = mode.floats(reduced.log_likelihood), usable & has_supremum(reduced) & (df > 0)
    rounding = 8 * np.finfo(mode.dtype).eps * (abs(top) + abs(null))
    statistic = _unless_unsound(mode, 2 * (top - null), rounding, usable)
    pvalue = upper_tail(mode, statistic, df)
    if _members(full) != _members(reduced):
        pvalue, usable = pvalue * np.nan, usable & False
        if not mode.traced:
            warn(
                "Between different numbers of members, or a chain and a mixture, the statistic is "
                "not χ², so the p-value is NaN. Use compare, or refit both to simulated rows."
            )
    elif _has_free_size(full) and family_of(reduced).factory is poisson and not pooled:
        # The null is on the boundary, where the estimate of the size lies half of the time.
        size = full.size if isinstance(full, GLMResult) else full.params["size"]
        on_boundary = mode.xp.where(df > 1, upper_tail(mode, statistic, df - 1), ~(size < np.inf))
        pvalue = (pvalue + on_boundary) / 2
    return conclude(mode, _TITLE, labels, statistic, df, pvalue, usable, _CAUSE)


def lr_test(full: AnyResult, reduced: AnyResult | Mapping[str, Any] | PyTree) -> HypothesisTest:
    """The likelihood-ratio test of a model within another, for each fit of a batch.

    Args:
        reduced: a fit of the smaller model to the same rows. Against a `full` fit by groups, a
            pooled one tests whether the groups differ. After `fit`, it may instead be the values
            of some named parameters, such as `{"shape": 1}`, or a whole η.

    A fit with `NO_MLE` is tested at the supremum of its likelihood, if that is finite. Where a
    regression's dispersion is estimated, the p-value is that of the F test.

    >>> import expfam_jax as ef
    >>> never = ef.fit(ef.families.poisson(), [0, 0, 1, 0])
    >>> float(lr_test(never, {"rate": 2}).pvalue.round(4))
    0.0017
    """
    pairs.require_plain_likelihood(full, "full")
    with enter(full, reduced) as mode, np.errstate(all="ignore"):
        if isinstance(reduced, AnyResult):
            return _of_pair(mode, full, reduced)
        ratio, _, df = held.against_values(mode, full, reduced)
        pvalue, usable = upper_tail(mode, ratio, df), has_supremum(full)
        return conclude(mode, _TITLE, full._labels, ratio, df, pvalue, usable, held.NO_NULL_FIT)

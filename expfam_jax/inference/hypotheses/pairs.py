"""What a test asks of a full and a reduced model."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core.mode import Mode
from expfam_jax.inference._comparable import (
    AnyResult,
    require_result,
    require_same_rows,
    same_kind,
)
from expfam_jax.mle.result import FitResult
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.streaming.result import comparable

NOT_NESTED = (
    "The reduced model must lie within the full one, whose fit must be its highest maximum. For "
    "models that are not nested, use compare."
)


def require_plain_likelihood(result: AnyResult, role: str) -> None:
    require_result(result, role)
    penalised: Any
    if isinstance(result, GLMResult):
        if result.has_sandwich:
            raise ValueError("This test trusts the model, and a sandwich does not. Use wald_test.")
        if result._problem.about.plan.size == "cox_reid":
            raise ValueError(
                "This test needs the maximum of the likelihood, which Cox and Reid's size is not. "
                "Fit both models with negative_binomial(size=full.size), or with dispersion='ml'."
            )
        penalised = result._problem.given.l2 is not None or result._problem.about.plan.firth
    else:
        penalised = (result._fit if isinstance(result, FitResult) else result._setting).prior
    if penalised:
        raise ValueError(
            "This test needs the maximum of the likelihood, so fit without prior=, l2= or firth=. "
            "A fit with NO_MLE can still be tested."
        )


def require_one_sample(
    mode: Mode, full: AnyResult, reduced: AnyResult, pooled: bool = False
) -> None:
    """With `pooled`, the reduced fit is of the rows of all the full one's groups."""
    require_same_rows(full, reduced, "the full and the reduced model", mode.traced, pooled)
    if not (isinstance(full, GLMResult) and isinstance(reduced, GLMResult)):
        return
    first, second = comparable(full, reduced)
    if first.about.plan.link != second.about.plan.link:
        raise ValueError("The two models have different links, so neither lies within the other.")
    if not pooled and same_kind(full.family, reduced.family) and _same_order(mode, full, reduced):
        precisions = [(a.data.var_weights, a.data.trials) for a in (first, second)]
        if _differ(mode, *precisions):
            raise ValueError("The two models must have the same var_weights= and trials=.")


def _same_order(mode: Mode, full: GLMResult, reduced: GLMResult) -> bool:
    first, second = comparable(full, reduced)
    sizes = first.about.arrangement.runs.sizes, second.about.arrangement.runs.sizes
    return np.array_equal(*sizes) and not _differ(mode, first.data.y, second.data.y)


def require_same_order(mode: Mode, full: GLMResult, reduced: GLMResult) -> None:
    """For a test that sets the two designs side by side."""
    if not _same_order(mode, full, reduced):
        raise ValueError(
            "This test needs both models fitted to the same table, in the same order. Use lr_test."
        )


def _differ(mode: Mode, first: PyTree, second: PyTree) -> bool:
    """Whether two sets of numbers are known to, where neither is missing."""
    if mode.traced:
        return False
    if not same_kind(first, second):
        return True
    leaves = zip(*map(jax.tree.leaves, mode.floats((first, second))), strict=True)
    return any(((a < b) | (a > b)).any() for a, b in leaves)


def have_one_variance(mode: Mode, full: GLMResult, reduced: GLMResult) -> bool:
    """Whether the regressions have one family and one kind of dispersion."""
    kinds = [(r.is_quasi, *r._problem.about.plan._replace(omit=False)) for r in (full, reduced)]
    if kinds[0] != kinds[1] or not same_kind(full.family, reduced.family):
        return False
    if full._problem.about.plan.size:
        return True
    known = [(r._problem.given.family, r._problem.given.dispersion) for r in (full, reduced)]
    return not _differ(mode, *known)


def dispersion(full: GLMResult) -> Any:
    """The unit of an F test, which allows for the fitted coefficients as "ml" does not."""
    if full._problem.about.options.dispersion == "ml":
        return full.dispersion * full.n / full.df_residual
    return full.dispersion


def added_parameters(mode: Mode, full_df: Any, reduced: AnyResult) -> Any:
    df = mode.floats(full_df) - mode.floats(reduced.df)
    if not mode.traced and (df <= 0).any() and not (df > 0).any():
        raise ValueError("The full model comes first, and must have more parameters.")
    return df

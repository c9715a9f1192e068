"""What a test asks of a full and a reduced model."""

from typing import Any

import numpy as np

from expfam_jax.core.mode import Mode
from expfam_jax.inference._comparable import AnyResult, require_result, require_same_rows
from expfam_jax.mle.result import FitResult
from expfam_jax.regression.result import GLMResult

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
    first, second = full._problem, reduced._problem
    if first.about.plan.link != second.about.plan.link:
        raise ValueError("The two models have different links, so neither lies within the other.")
    same = np.array_equal(first.about.arrangement.runs.sizes, second.about.arrangement.runs.sizes)
    if same and not mode.traced and first.data.y.shape == second.data.y.shape:
        same = np.array_equal(first.data.y, second.data.y, equal_nan=True)
    if not (same or pooled):
        raise ValueError("The full and the reduced model must be of the same responses, in order.")


def added_parameters(mode: Mode, full_df: Any, reduced: AnyResult) -> Any:
    df = mode.floats(full_df) - mode.floats(reduced.df)
    if not mode.traced and (df <= 0).any() and not (df > 0).any():
        raise ValueError("The full model comes first, and must have more parameters.")
    return df

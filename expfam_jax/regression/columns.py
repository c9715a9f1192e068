"""The columns that the terms of a formula make, and the limit on their number."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from expfam_jax.core.definition import MAX_DENSE
from expfam_jax.regression.variables import Values, Variable

Terms = tuple[tuple[Variable | str, ...], ...]  # a `str` is a constant, as the intercept's "1"


def distinct(*groups: Iterable[Variable | str]) -> list[Variable]:
    return list(dict.fromkeys(v for group in groups for v in group if isinstance(v, Variable)))


def require_few_coefficients(columns: int, predictors: int, cause: str = "this has") -> None:
    if not 0 < columns * predictors <= MAX_DENSE:
        raise ValueError(
            f"A fit takes 1 to {MAX_DENSE:,} coefficients, and {cause} {columns * predictors:,}."
        )


def require_few_columns(terms: Terms, predictors: int) -> None:
    """Count them before any is made: a factor of many levels would fill the memory.

    A term spans the product of its variables. Each subset of those that span the intercept gives a
    part of it, and no part is coded twice.
    """
    parts: set[frozenset[Variable]] = set()
    for variables in map(distinct, terms):
        name, size = ":".join(v.label for v in variables), math.prod(v.width for v in variables)
        require_few_coefficients(max(size, 1), predictors, f"the term {name or 1} alone needs")
        choices = ([(v,), ()] if v.spans_intercept and v.width > 1 else [(v,)] for v in variables)
        parts.update(frozenset(sum(chosen, ())) for chosen in itertools.product(*choices))
    count = sum(math.prod(v.width - v.spans_intercept for v in part) for part in parts)
    require_few_coefficients(max(count, 1), predictors)


def design_matrix(
    terms: Terms, values: Mapping[Variable, Values], rows: int
) -> tuple[Float[np.ndarray, "rows p"], tuple[str, ...]]:
    import pandas as pd
    from formulaic import SimpleFormula
    from formulaic.materializers import PandasMaterializer
    from formulaic.parser.types import Factor, Term

    def factor(v: Variable | str) -> Factor:
        return Factor(v, eval_method="literal") if isinstance(v, str) else Factor(v.label)

    context = {v.label: v.for_formulaic(values[v]) for v in distinct(*terms)}
    with np.errstate(all="ignore"):
        matrix: Any = PandasMaterializer(pd.DataFrame(index=range(rows)), context).get_model_matrix(
            SimpleFormula([Term(map(factor, term)) for term in terms]),
            output="numpy",
            na_action="ignore",
        )
    return np.asarray(matrix.__wrapped__, float), tuple(matrix.model_spec.column_names)

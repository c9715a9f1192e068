"""Why one regression cannot be fitted: the first bad row, its value and the cause."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from expfam_jax.core.family import Family
from expfam_jax.core.form import MeanForm
from expfam_jax.core.mode import Mode
from expfam_jax.core.status import also_bad
from expfam_jax.regression.block import Plan, model_of
from expfam_jax.regression.reading import Inputs

_OMIT = "a missing value (NaN). Pass nan_policy='omit' to leave such rows out"


@functools.partial(jax.jit, static_argnums=0)
def _possible(
    plan: Plan, family: Family, y: Array, trials: Array, whole: Array
) -> Bool[Array, " n"]:
    t, _, possible = model_of(family, plan).explored(y.dtype).read(y, trials, whole)
    return possible & jax.numpy.isfinite(t).all(0)


def _outside(family: Family, with_trials: bool) -> str:
    if family.support is None:
        return "where the statistic is not finite, or is beyond every mean that the family has"
    support = (
        "a whole number from 0 to its whole number of trials" if with_trials else family.support
    )
    text = f"outside the support of {family!r}: it must be {support}"
    if isinstance(family.definition.regression, MeanForm) and family.support.discrete:
        text += ". Fractions need var_weights=, dispersion='pearson' or a sandwich cov="
    return text


def no_bad_row(mode: Mode, rows: int, any_kept: bool) -> str:
    if any_kept:
        return f"The sum of the weights overflows {mode.dtype}. Rescale them."
    return "There are no rows to fit" + (": all are missing or have no weight." if rows else ".")


def examine(
    mode: Mode, plan: Plan, family: Family, inputs: Inputs, whole: bool
) -> tuple[Int[np.ndarray, " bad"], str]:
    """The bad rows, and what is wrong with the first; or, if there are none, with the whole."""
    data, rows = jax.tree.map(lambda a: np.asarray(a, mode.dtype), inputs.data), inputs.rows
    numbers = {f"column {name!r} of X": data.x[:, j] for j, name in enumerate(inputs.names)}
    factors = {role: getattr(data, role) for role in ("weights", "var_weights", "trials")}
    factors = {role: values for role, values in factors.items() if values is not None}
    numbers |= {"y": data.y} | factors | ({} if data.offset is None else {"offset": data.offset})
    if data.cluster is not None:
        numbers["cluster"] = np.where(data.cluster < 0, np.nan, 0)

    gaps = {f"column {name!r}": np.where(at, np.nan, 0) for name, at in (inputs.gaps or {}).items()}
    numbers = gaps | numbers

    def anywhere(truths: np.ndarray) -> np.ndarray:
        return np.asarray(truths.any(tuple(range(1, truths.ndim))))

    causes = [(role, _OMIT, anywhere(np.isnan(values))) for role, values in numbers.items()]
    kept = ~(plan.omit & np.any([flags for *_, flags in causes], axis=0))
    for role, values in factors.items():
        kept &= (values != 0) | (np.abs(data.y) > 0) if role == "trials" else values != 0
    causes += [(role, "which is infinite", anywhere(np.isinf(a))) for role, a in numbers.items()]
    causes += [
        (role, "but it must not be negative", values < 0) for role, values in factors.items()
    ]
    possible = np.asarray(_possible(plan, family, data.y, data.trials, np.bool_(whole)))
    causes.append(("y", _outside(family, data.trials is not None), ~possible))
    bad = np.flatnonzero(kept & np.any([flags for *_, flags in causes], axis=0))
    if not len(bad):
        return bad, no_bad_row(mode, rows, bool(kept.any()))
    role, cause = next((role, cause) for role, cause, flags in causes if flags[bad[0]])
    value = np.squeeze(numbers[role][bad[0]])
    return bad, f"{role} is {value}, {cause}."


def explain(mode: Mode, plan: Plan, family: Family, inputs: Inputs, whole: bool) -> str:
    bad, cause = examine(mode, plan, family, inputs, whole)
    return f"In row {bad[0]}, {cause}{also_bad(bad)}" if len(bad) else cause

"""The score test."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core.arrangement import flatten
from expfam_jax.core.blocks import each
from expfam_jax.core.broadcasting import Batched, apply
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Definition
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.status import has_supremum, is_settled
from expfam_jax.families._curved import uncurved
from expfam_jax.inference._comparable import AnyResult, same_kind
from expfam_jax.inference._outcome import HypothesisTest, conclude, upper_tail
from expfam_jax.inference.hypotheses import held, pairs
from expfam_jax.mle.result import FitResult
from expfam_jax.numerics import triangular
from expfam_jax.regression import stages
from expfam_jax.regression.basis import orthogonalise
from expfam_jax.regression.block import Block, Data, Plan, prepare
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.solution import Solution


def _score(block: Block, s: Solution, x: Float[Array, "n p"], offset: Array | None) -> Array:
    """At the reduced fit, about the columns of x; NaN if those cannot give that fit."""
    fit = block.fit.without_spent_rows()
    model, kept = fit.model, fit.rows.kept
    basis, damping = orthogonalise(x, kept, None)
    assert basis.matrix is not None
    white = jnp.where(kept[:, None], x, 0) @ basis.matrix
    state = fit.state(fit.rows, s.point)
    slope, weights = model.expand(state, fit.rows.t)[1], model.information(state)
    rows = fit.rows.replace(x=white, packed=False)
    score, information = rows.system(*(jnp.where(kept, a, 0) for a in (slope, weights)))
    root = triangular.reduce(information, jnp.tile(basis.kept, model.predictors)).root

    own, other = (
        0 if a is None else a for a in (fit.rows.offset, None if offset is None else offset.T)
    )
    z = jnp.where(kept, fit.rows.predict(s.point) + own - other, 0)
    missed = z - (z * damping) @ white @ white.T / kept.sum()
    size = jnp.abs(s.point).reshape(len(z), -1) @ jnp.abs(fit.rows.x).T + jnp.abs(z)
    rounding = jnp.finfo(z.dtype).eps ** 0.4 * jnp.where(kept, size, 0).max()
    return jnp.where(jnp.abs(missed).max() <= rounding, ((score @ root) ** 2).sum(), jnp.nan)


def _of_block(plan: Plan, rows: tuple[Data, Any, Any], present: Any, per_fit: Any) -> Any:
    (data, *wider), (given, solution) = rows, per_fit
    return each(_score, prepare(plan, data, present, given), solution, *wider), None


def _of_regressions(mode: Mode, full: GLMResult, reduced: GLMResult) -> Float[Array, "*batch"]:
    """Rao's statistic, at a dispersion of 1."""
    for result in (full, reduced):
        result._require_rows("The score test")
    batch = np.broadcast_shapes(full.status.shape, reduced.status.shape)

    def lifted(tree: Any, result: GLMResult) -> Any:
        return jax.tree.map(lambda a: a[(None,) * (len(batch) - result.status.ndim)], tree)

    problem, wide = lifted(reduced._problem, reduced), lifted(full._problem.data, full)
    table, given = problem.table(mode, batch)
    wider = flatten(mode, (wide.x, wide.offset), problem.about.arrangement.lanes(batch))
    kernel = stages.kernel(_of_block, (problem.about.plan,), table, given, False)
    solution = flatten(mode, lifted(reduced._solution, reduced), batch)
    found = table._replace(rows=(table.rows, *wider)).map(kernel, (given, solution))[0]
    return found.reshape(batch)


def _in_full_family(definition: Definition, theta: PyTree) -> Params:
    return definition.full.params(definition.eta(theta))


def _of_pair(mode: Mode, full: AnyResult, reduced: AnyResult) -> tuple[Any, Any]:
    """The statistic, and the residual degrees of freedom if a dispersion was estimated."""
    if isinstance(full, GLMResult) and isinstance(reduced, GLMResult):
        if pairs.have_one_variance(mode, full, reduced):
            pairs.require_same_order(mode, full, reduced)
            return _of_regressions(mode, full, reduced) / pairs.dispersion(full), full._degrees
    elif (
        isinstance(full, FitResult)
        and isinstance(reduced, FitResult)
        and same_kind(full.family, uncurved(reduced.family))
    ):
        theta = Batched.leading(mode.floats(reduced.eta), reduced.status.ndim)
        values = dict(apply(mode, _in_full_family, reduced.family, theta))
        null = Batched.leading(values, reduced.status.ndim)
        return held.each_null(mode, held.statistics, full, null).score, None
    raise TypeError(
        "score_test takes two regressions of one family, with the same dispersion=; or a fit, and "
        "values such as {'shape': 1} or a fit of ef.curved on its family. Otherwise use lr_test."
    )


def score_test(full: AnyResult, reduced: AnyResult | Mapping[str, Any] | PyTree) -> HypothesisTest:
    """Rao's test: the full model's score at the reduced fit, in the norm of its information.

    `reduced` is a regression on fewer columns. After `fit` it is the values of some named
    parameters, a whole η, or a fit of `ef.curved` on the same family.
    """
    pairs.require_plain_likelihood(full, "full")
    with enter(full, reduced) as mode, np.errstate(all="ignore"):
        usable = has_supremum(full) if isinstance(full, FitResult) else is_settled(full.status)
        if isinstance(reduced, AnyResult):
            pairs.require_plain_likelihood(reduced, "reduced")
            pairs.require_one_sample(mode, full, reduced)
            df, cause = pairs.added_parameters(mode, full.df, reduced), pairs.NOT_NESTED
            statistic, degrees = _of_pair(mode, full, reduced)
            usable = usable & is_settled(reduced.status) & (df > 0)
        else:
            _, statistic, df = held.against_values(mode, full, reduced)
            degrees, cause = None, held.NO_NULL_FIT
        statistic = mode.xp.where(usable, statistic, np.nan)
        pvalue = upper_tail(mode, statistic, df, degrees)
        return conclude(mode, "Score test", full._labels, statistic, df, pvalue, usable, cause)

"""Solving a table: all fits quickly, and then with more care only those that need it.

Outside a trace the later stages are compiled only if some fit needs them, and run on those fits
alone, so a hard fit does not hold up its neighbours.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from expfam_jax.core.gradients import select
from expfam_jax.core.runs import Kernel, Table, merge, take
from expfam_jax.core.sharding import on_host
from expfam_jax.core.status import Status
from expfam_jax.core.tiles import shared_out
from expfam_jax.numerics import backend
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression import implicit
from expfam_jax.regression.block import Data, Given, Plan, model_of, prepare
from expfam_jax.regression.quick import Verdict, quick
from expfam_jax.regression.rotation import Rotation
from expfam_jax.regression.solution import Solution
from expfam_jax.regression.thorough import thorough

_LONG_GROUP = 500  # rows


def _quick(plan: Plan, rotation: Rotation, data: Data, present: Any, given: Given) -> PyTree:
    return quick(plan, rotation, prepare(plan, data, present, given), given), None


def _thorough(plan: Plan, rotation: Rotation, data: Data, present: Any, given: Given) -> PyTree:
    solution, limit = thorough(plan, rotation, prepare(plan, data, present, given), given)
    failed = (solution.status == Status.MAX_ITER) | (solution.status == Status.IMPRECISE)
    verdict = jnp.where(failed, Verdict.ROTATE, Verdict.SETTLED).astype(jnp.int32)
    return (solution, verdict), limit.mT


def _both(plan: Plan, rotation: Rotation, data: Data, present: Any, given: Given) -> PyTree:
    plain_data, plain_given = lax.stop_gradient((data, given))
    block = prepare(plan, plain_data, present, plain_given)
    solution, verdict = quick(plan, rotation, block, plain_given)
    unsettled = verdict != Verdict.SETTLED
    none = jnp.zeros((len(verdict), *block.fit.rows.t.shape[1:]), jnp.int8)

    def with_care() -> tuple[Solution, Array]:
        found = thorough(plan, "own", block._replace(valid=unsettled), plain_given)
        return select(unsettled, found, (solution, none))

    solution, limit = lax.cond(anywhere(unsettled), with_care, lambda: (solution, none))
    return implicit.attach(plan, data, present, given, solution), limit.mT


def _attach(plan: Plan, data: Data, present: Any, per_fit: tuple[Given, Solution]) -> PyTree:
    return implicit.attach(plan, data, present, *per_fit), None


def kernel(
    function: Any,
    static: tuple[Any, ...],
    table: Table,
    given: Given,
    shared: bool,
    pools: bool = False,
) -> Kernel:
    """With a `shared` design a block holds no copy of it, and wants many fits for its products."""
    p = table.rows.x.shape[-1]
    k = model_of(given.family, static[0]).predictors
    work = max(1, given.family.definition.work_at(1) // 16)

    def cost(n: int) -> int:
        chunked = max(min(2 * n, 512), n // 16) if backend.current().is_host else n
        rows = chunked if shared and not table.small else n * p // 4
        return max(128, rows * k * work + (k * p) ** 2 // 4)

    plan = static[0]._replace(skips=not table.mode.traced)
    return Kernel(function, (plan, *static[1:]), cost, pools)


def shares_design(table: Table) -> bool:
    return len(table.rows.x) == 1 and len(table.sizes) == 1 and table.lanes > 1


def with_limit(table: Table, limit: Any) -> Table:
    return table._replace(rows=table.rows._replace(limit=limit))


def _by_shares_of_rows(plan: Plan, both: Kernel, table: Table, given: Given) -> PyTree:
    """Inside a trace. The rows are brought together only if a fit needs the thorough solver."""
    plain, settings = table._replace(rows=lax.stop_gradient(table.rows)), lax.stop_gradient(given)
    quickly = kernel(_quick, (plan, "own"), table, given, False, pools=True)
    (solution, verdict), _ = plain.map(quickly, settings)
    none = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: plain.map(both, settings)[1]))
    solution, limit = lax.cond(
        anywhere(verdict != Verdict.SETTLED),
        lambda: plain.map(both, settings),
        lambda: (solution, none),
    )
    attach = kernel(_attach, (plan,), table, given, False, pools=True)
    return table.map(attach, (given, solution))[0], limit


def _first_rotation(table: Table) -> Rotation:
    """A design of its own is rotated at once only where that is cheap, or ranks often fall."""
    if shares_design(table):
        return "shared"
    if len(table.sizes) < 2 or table.sizes.mean() >= _LONG_GROUP:
        return "own" if table.small else "none"
    # A short group often lacks a level of a factor, whose columns are told by their zeros.
    x, plain = table.rows.x, table.mode.on_host and not table.small
    return "none" if plain and table.sizes.min() > 4 * x.shape[-1] and x[:1, :64].all() else "own"


def solve(plan: Plan, table: Table, given: Given) -> tuple[Solution, Any]:
    """Each fit's solution; and each row's limit, or None if no row has gone to infinity."""
    mode, first = table.mode, _first_rotation(table)

    def stage(function: Any, rotation: Rotation) -> Kernel:
        shared = rotation == "shared" and function is not _both
        return kernel(function, (plan, rotation), table, given, shared, pools=function is _quick)

    lane_axes, row_axes, _ = shared_out(mode, table.lanes, table.sizes, by_rows=True)
    if mode.traced:
        both = stage(_both, first)
        return _by_shares_of_rows(plan, both, table, given) if row_axes else table.map(both, given)
    (solution, verdict), limit = table.map(stage(_quick, first), given)
    verdict = on_host(verdict).copy()
    if not verdict.any():
        return solution, None
    if lane_axes:  # choosing the hard fits would move their rows
        solution, limit = table.map(stage(_both, first), given)
        return solution, limit if limit.any() else None
    later: list[Any] = [(_quick, "own", [Verdict.ROTATE])] * (first != "own")
    later += [(_thorough, "shared", [Verdict.EXAMINE])] * (first == "shared" and not table.small)
    later += [(_thorough, "own", [Verdict.EXAMINE, Verdict.ROTATE])]
    for function, rotation, kinds in later:
        [chosen] = np.nonzero(np.isin(verdict, kinds))
        if not len(chosen):
            continue
        (found, outcome), limits = table.map(stage(function, rotation), take(given, chosen), chosen)
        if function is _quick:  # the shared basis is known not to suit these
            outcome = np.where(on_host(outcome) == Verdict.SETTLED, 0, Verdict.ROTATE)
        verdict[chosen] = on_host(outcome)
        found = found._replace(n_iter=found.n_iter + solution.n_iter[chosen])
        solution = merge(mode, solution, chosen, found)
        if limits is not None:
            again = table.rows_of(chosen)[..., None]
            limit = limits if limit is None else mode.xp.where(again, limits, limit)
    return solution, limit if limit is not None and limit.any() else None

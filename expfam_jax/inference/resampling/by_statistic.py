"""Resamples of a plain fit, of which only the mean of T is ever held."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, PyTree

from expfam_jax.core import calculus, inversion
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import layout_of, reshape_batch
from expfam_jax.core.definition import Definition, each_fit
from expfam_jax.core.family import Family
from expfam_jax.core.gradients import select
from expfam_jax.core.problem import Problem
from expfam_jax.inference._distinct import once_each
from expfam_jax.inference.resampling.refits import Job, Key, Refits, pick, require_few_draws
from expfam_jax.mle.priors import pose_in_frame
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.uncertainty import Fitted
from expfam_jax.numerics.linalg import add_along
from expfam_jax.numerics.loops import anywhere

_LANES = 40  # resamples drawn side by side: it divides the usual counts, and fills the vector units
_AT_ONCE = 2**26  # numbers that are drawn in one turn, unless that leaves it too few to share out
_LEAST_SIZE = 64  # numbers that a resample counts as, so that a turn holds a million at most
_FEWEST = 32  # sets of lanes in a turn

_Drawn = tuple[PyTree, tuple[Array, Array]]  # the mean of T in the frame, and the range of the rows


def _rows_in_a_step(definition: Definition) -> int:
    """Without a sampler, each step first lays out the density."""
    return 16 if definition.sampler else 32


def _by_rows(definition: Definition, fit: Fitted, key: Key, n: Float[Array, ""]) -> _Drawn:
    rows = _rows_in_a_step(definition)

    def draw(step: Array) -> Float[Array, "rows lanes *event"]:
        return calculus.sample(definition, (rows, _LANES), random.fold_in(key, step), fit.local)

    def add(state: Any) -> Any:
        step, totals, lost, low, high = state
        x, wanted = lax.optimization_barrier(draw(step)), step * rows + jnp.arange(rows) < n
        terms = jax.vmap(jax.vmap(definition.T))(x)
        terms = select(wanted, terms, jax.tree.map(lambda _: 0, terms))
        # Kahan's sum, since float32 would stop counting at some millions of rows.
        more = jax.tree.map(lambda t, lost: add_along(t, 0) - lost, terms, lost)
        sums = lax.optimization_barrier(jax.tree.map(jnp.add, totals, more))
        lost = jax.tree.map(lambda new, old, more: (new - old) - more, sums, totals, more)
        low = functools.reduce(jnp.minimum, select(wanted, x, jnp.inf), low)
        high = functools.reduce(jnp.maximum, select(wanted, x, -jnp.inf), high)
        return step + 1, sums, lost, low, high

    far = jnp.full((_LANES, *fit.frame.shift.shape), jnp.inf, n.dtype)
    zeros = jax.tree.map(jnp.zeros_like, jax.vmap(definition.T)(far))
    first = jnp.int32(0), zeros, zeros, far, -far
    _, totals, _, low, high = lax.while_loop(lambda s: anywhere(s[0] * rows < n), add, first)
    constant = (low == high).reshape(_LANES, -1).all(1)
    means = jax.tree.map(lambda total: total / n, totals)
    ends = tuple(fit.frame.shift + fit.frame.scale * end for end in (low, high))
    return select(constant, jax.vmap(definition.T)(low), means), ends  # type: ignore[return-value]


def _pose(given: Definition, fit: Fitted, key: Key) -> tuple[Any, ...]:
    """One fit's part of a problem, for each of the lanes."""
    definition = given.within(fit.frame)
    # Where a row holds several trials, it is the trials that count.
    n = fit.mass - (0 if fit.prior is None else fit.prior.count) if given.exposure else fit.n
    n = jnp.round(n)
    if definition.mean_sampler is None:
        means, ends = _by_rows(definition, fit, key, n)
    else:
        means = definition.mean_sampler(key, definition.eta(fit.local), n, (_LANES,))
        far = jnp.full((_LANES, *fit.frame.shift.shape), jnp.inf, n.dtype)
        ends = far, -far
    return jax.vmap(lambda t, ends: pose_in_frame(given, t, fit.frame, ends, n, fit.prior))(
        means, ends
    )


def _pose_block(family: Family, fit: Fitted, keys: Key) -> Problem:
    lanes = jax.tree.map(lambda leaf: jnp.tile(leaf[:, None], _LANES), family)
    return Problem(lanes, *each_fit(_pose, family, fit, keys))


def _solve(problem: Problem, settings: Any) -> Refits:
    s = inversion.solve(problem, *settings)
    return Refits(s.status, s.params, s.eta)


def _flat(problem: Problem) -> Problem:
    return reshape_batch(problem, 2, (problem.mass.size,))


def _pose_and_solve(family: Family, fit: Fitted, keys: Key, settings: Any) -> Refits:
    found = _solve(_flat(_pose_block(family, fit, keys)), settings)
    return reshape_batch(found, 1, (len(keys), _LANES))


def refit(job: Job, fits: FitResult) -> Refits:
    """Of a flat batch, which takes least time in the order of its sizes."""
    definition, event = fits.family.definition, fits._fit.frame.shift.shape[1:]
    if definition.exposure and not definition.mean_sampler:
        raise TypeError("A family with an exposure= needs a mean_sampler= to be resampled.")
    layout, sets = layout_of(fits.family, event), -(-job.count // _LANES)
    solving, fit = inversion.cost(definition, layout), np.arange(len(fits.n)).repeat(sets)
    drawing, edges = 0, np.array([0, len(fit)])
    if not definition.mean_sampler:
        drawing = _rows_in_a_step(definition) * max(layout.size, 16)
        numbers = math.prod(event) * fits.n[fit].astype(float)
        require_few_draws(_LANES * float(numbers.sum()))
        drawn = _LANES * np.maximum(numbers, _LEAST_SIZE).cumsum()
        cuts = np.flatnonzero(np.diff(drawn[::_FEWEST] // _AT_ONCE)) + 1
        edges = np.r_[0, _FEWEST * cuts, len(fit)]

    recurs = definition.support and definition.support.discrete
    worth_sorting = recurs and not (definition.closed_form or definition.mean_sampler)
    source = fits.family, fits._fit._replace(params={}, eta=None, drift=None, free=None)
    settings = inversion.settings(job.mode.dtype, None, inversion.DEFAULT_MAX_ITER)
    over = functools.partial(map_fits, job.mode, one_shape=True)
    draw = functools.partial(over, gather=pick, source=source)

    def run(begin: int, end: int) -> Refits:
        given = fit[begin:end], job.keys(end - begin)
        if not worth_sorting:
            cost = _LANES * (drawing + solving)
            found = draw(_pose_and_solve, given, cost=cost, shared=(settings,))
            return reshape_batch(found, 2, (found.status.size,))
        problem = _flat(draw(_pose_block, given, cost=_LANES * (drawing + 8 * layout.size)))
        keys = problem._replace(low=problem.low == problem.high, high=None)  # type: ignore[arg-type]
        solve = functools.partial(over, _solve, cost=solving, shared=(settings,))
        return once_each(solve, (problem,), keys)

    found = reshape_batch(job.in_turns(edges, run), 1, (len(fits.n), sets * _LANES))
    return jax.tree.map(lambda a: a[:, : job.count], found)

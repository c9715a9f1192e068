"""The recursions of a hidden Markov chain.

All the sequences of a fit are one chain, which begins again at each first row. It is cut into lanes
of equal length, whatever the sequences' own, and each step is taken in all lanes at once. A first
pass multiplies each lane's transition matrices, which gives the messages at the lanes' ends: one
after another on a CPU, and by a parallel scan on an accelerator, which has many more lanes.
`stretches` joins the windows of a long chain in the same way.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core.blocks import add
from expfam_jax.latent.members import largest, normalise
from expfam_jax.latent.records import NEVER, Rows
from expfam_jax.numerics import backend
from expfam_jax.numerics.backend import unfused
from expfam_jax.numerics.linalg import add_along, long_product

_Message = Float[Array, "k lanes"]
Products = Float[Array, "k k lanes"]  # of matrices, whose columns are the earlier state
Emit = Callable[[Rows], _Message]

_IN_CACHE = 8000  # states × lanes
_MOST_STATES = 24  # beyond which the k³ of the first pass outweighs its gain
_FEWEST_STEPS = 32  # in a lane that a parallel scan joins: fewer would save less than they cost


class Algebra(NamedTuple):
    """Probabilities as they are, or as logarithms."""

    from_log: Callable[[Array], Array]
    to_log: Callable[[Array], Array]
    plain: Callable[[Array], Array]
    times: Callable[[Array, Array], Array]
    over: Callable[[Array, Array], Array]
    total: Callable[[Array], Array]  # over the first axis
    is_zero: Callable[[Array], Array]


def _same(x: Array) -> Array:
    return x


_SCALED = Algebra(
    jnp.exp, jnp.log, _same, jnp.multiply, jnp.divide, lambda a: add_along(a, 0), lambda a: a == 0
)
_LOGS = Algebra(
    _same, _same, jnp.exp, jnp.add, jnp.subtract, lambda a: normalise(a)[1], lambda a: a < NEVER / 2
)
LIKELIEST = _LOGS._replace(total=lambda a: a.max(0))


def is_parallel(k: int) -> bool:
    return backend.current().lane_entries is not None and k <= _MOST_STATES


def lanes_for(rows: int, k: int) -> int:
    if (entries := backend.current().lane_entries) and k <= _MOST_STATES:
        return max(1, min(-(-rows // _FEWEST_STEPS), entries // k**2))
    # A step has a far higher fixed cost than the joining of one more lane.
    wanted = max(min(4 * 2 ** round(math.log2(rows) / 2), -(-rows // 8)), rows // 4096 * 32)
    return 1 if k > _MOST_STATES else min(wanted, _IN_CACHE // k)


def into_lanes(
    a: Array, lanes: int, fill: Any, used: Int[Array, ""] | None = None
) -> Float[Array, "steps lanes *rest"]:
    """If only the first rows are `used`, those fill the first steps of all the lanes."""
    if used is not None:
        step, steps = jnp.arange(-(-len(a) // lanes))[:, None], -(-used // lanes)
        index = step + steps * jnp.arange(lanes)
        real = jnp.expand_dims((step < steps) & (index < used), range(2, a.ndim + 1))
        return jnp.where(real, a.take(index, axis=0, mode="clip"), fill).astype(a.dtype)
    padding = jnp.broadcast_to(fill, (-len(a) % lanes, *a.shape[1:])).astype(a.dtype)
    return jnp.concatenate([a, padding]).reshape(lanes, -1, *a.shape[1:]).swapaxes(0, 1)


def _scan(rows: Rows, step: Any, state: PyTree, given: PyTree, reverse: bool = False) -> Any:
    """`lax.scan` over the steps that hold the rows which are used. The other steps give 0."""
    if rows.used is None:
        return lax.scan(step, state, given, reverse=reverse)
    (most, lanes), step = rows.x.shape[:2], jax.jit(step)
    steps = -(-rows.used // lanes)

    def body(count: Array, both: Any) -> Any:
        index = steps - 1 - count if reverse else count
        take = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
        state, found = step(both[0], unfused(jax.tree.map(take, given)))
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(put, both[1], found)

    shapes = step.eval_shape(state, jax.tree.map(lambda a: a[0], given))[1]
    blank = jax.tree.map(lambda a: jnp.zeros((most, *a.shape), a.dtype), shapes)
    return lax.fori_loop(0, steps, body, (state, blank))


def out_of_lanes(
    a: Float[Array, "steps ... lanes"], rows: int, used: Int[Array, ""] | None = None
) -> Float[Array, "rows ..."]:
    by_lane = jnp.moveaxis(a, -1, 0)
    if used is None:
        return by_lane.reshape(-1, *a.shape[1:-1])[:rows]
    steps = -(-used // len(by_lane))

    def put(lane: int, so_far: Array) -> Array:  # over the unused steps of the lane before
        return lax.dynamic_update_slice_in_dim(so_far, by_lane[lane], lane * steps, 0)

    blank = jnp.zeros((len(by_lane) * len(a), *a.shape[1:-1]), a.dtype)
    return lax.fori_loop(0, len(by_lane), put, blank)[:rows]


def reached(algebra: Algebra, matrices: Float[Array, "k k ... lanes"]) -> Array:
    """For each lane, an even message times the matrices of all the lanes before it."""
    times, over, total = algebra.times, algebra.over, algebra.total

    def scaled(matrix: Array) -> Array:
        return over(matrix, total(total(matrix)))

    def product(earlier: Array, later: Array) -> Array:
        return scaled(total(times(earlier.swapaxes(0, 1)[:, :, None], later[:, None])))

    even = algebra.from_log(jnp.zeros((*matrices.shape[1:-1], 1), matrices.dtype))
    so_far = lax.associative_scan(product, scaled(matrices), axis=matrices.ndim - 1)
    return jnp.concatenate([over(even, total(even)), total(so_far)[..., :-1]], -1)


def at_the_ends(algebra: Algebra, products: Products) -> tuple[Array, Array]:
    """The forward message that enters each lane, and the backward one at its last row."""
    times, over, total = algebra.times, algebra.over, algebra.total
    if is_parallel(len(products)):  # one scan serves both directions
        both = reached(algebra, jnp.stack([products.swapaxes(0, 1), products[..., ::-1]], 2))
        return both[:, 0], both[:, 1, ::-1]

    def across(message: Array, product: Array) -> tuple[Array, Array]:
        following = total(times(product, message[:, None]))
        return over(following, total(following)), message

    ones = algebra.from_log(jnp.zeros(products.shape[1:], products.dtype))
    products = jnp.moveaxis(products, -1, 0)
    entering = lax.scan(across, over(ones, total(ones))[:, 0], products.mT)[1].T
    return entering, lax.scan(across, ones[:, 0], products, reverse=True)[1].T


def identities(algebra: Algebra, k: int, lanes: int, dtype: Any) -> Float[Array, "k k lanes"]:
    identity = algebra.from_log(jnp.where(jnp.eye(k, dtype=bool), 0, NEVER).astype(dtype))
    return jnp.broadcast_to(identity[..., None], (k, k, lanes))


class Smoothed(NamedTuple):
    logs: Float[Array, "steps lanes"]  # of each row's density given those before it
    states: PyTree  # each state's probability, shaped (steps, k, lanes); or what was collected
    counts: Float[Array, "k_and_1 k"]  # of the first states, and of each transition


class Chain:
    """`logs` are those of the initial distribution, then of each row of the transition matrix.

    Scaled probabilities are exact while no transition is 0: no state is then ever far less likely
    than another. Otherwise the recursions must run `in_logs`.
    """

    def __init__(self, logs: Float[Array, "k_and_1 k"], in_logs: bool) -> None:
        self.algebra, self.in_logs, self.k = _LOGS if in_logs else _SCALED, in_logs, logs.shape[1]
        self.initial, self.transition = unfused(
            (self.algebra.from_log(logs[0]), self.algebra.from_log(logs[1:]))
        )

    def through(self, matrix: Array, message: Array) -> Array:
        """The product. A message's first axis is the state, and its last the lane."""
        if not (self.in_logs or is_parallel(self.k)):  # a GPU fuses the sum below, but no product
            return unfused(jnp.tensordot(matrix, message, 1))
        wide = jnp.expand_dims(matrix.T, range(2, message.ndim + 1))
        return self.algebra.total(self.algebra.times(message[:, None], wide))

    def ahead(self, message: Array, mass: Array, first: Array) -> Array:
        begun = self.algebra.times(jnp.expand_dims(self.initial, range(1, message.ndim)), mass)
        return jnp.where(first, begun, self.through(self.transition.T, message))

    def likelihoods(self, emit: Emit, step: Rows) -> tuple[_Message, Float[Array, " lanes"]]:
        """Those of one step, scaled; and the log of the scale."""
        emitted = lax.optimization_barrier(emit(step))  # so that none exceeds its own maximum
        top = largest(emitted)
        return unfused(self.algebra.from_log(emitted - top)), top

    def extended(self, product: Products, step: Rows, likelihood: _Message) -> Products:
        algebra = self.algebra
        mass = unfused(algebra.total(product))  # the scale is a step behind, which saves a pass
        scaled = unfused(algebra.over(likelihood, algebra.total(mass)))
        return algebra.times(self.ahead(product, mass, step.first), scaled[:, None])

    def first_pass(self, rows: Rows, emit: Emit) -> tuple[Products, Any]:
        """Each lane's product of matrices, and the `likelihoods` of each step."""

        def multiply(product: Array, step: Rows) -> tuple[Array, Any]:
            found = self.likelihoods(emit, step)
            return self.extended(product, step, found[0]), found

        none_yet = identities(self.algebra, self.k, rows.x.shape[1], self.initial.dtype)
        return _scan(rows, multiply, none_yet, rows._replace(used=None))


def smooth(
    logs: Float[Array, "k_and_1 k"],
    rows: Rows,
    emit: Emit,
    collect: Callable[[Rows, _Message], PyTree] | None,
    in_logs: bool,
    ends: Callable[[Algebra], tuple[Array, Array]] | None = None,
) -> Smoothed:
    """The rows are shaped (steps, lanes). At one step of them `emit` gives the log-densities, and
    `collect` takes the states' probabilities to something to add up. The messages at the lanes'
    `ends` are given for a stretch of a longer chain.
    """
    chain, (k, lanes) = Chain(logs, in_logs), (logs.shape[1], rows.x.shape[1])
    algebra, transition, through = chain.algebra, chain.transition, chain.through
    times, over, total = algebra.times, algebra.over, algebra.total
    one, steps = algebra.from_log(jnp.zeros(lanes, logs.dtype)), rows._replace(used=None)
    products, kept = identities(algebra, k, lanes, logs.dtype), None
    if lanes > 1 and ends is None:
        products, kept = chain.first_pass(rows, emit)
    entering, leaving = ends(algebra) if ends else at_the_ends(algebra, products)

    def forward(before: _Message, given: Any) -> tuple[_Message, Any]:
        likelihood, top = given[1] or chain.likelihoods(emit, given[0])
        joint = unfused(times(chain.ahead(before, one, given[0].first), likelihood))
        density = unfused(total(joint))
        return over(joint, density), (before, unfused(algebra.to_log(density) + top))

    last, (befores, densities) = _scan(rows, forward, entering, (steps, kept))

    def backward(state: Any, given: Any) -> tuple[Any, Any]:
        (here, begins, moves, sums), (step, before) = state, given
        shares, expected = algebra.plain(here), through(transition.T, before)
        ratio = jnp.where(algebra.is_zero(expected), expected, over(here, expected))
        ratio, counted = unfused(ratio), jnp.where(step.first, 0, step.repeats)
        if in_logs:
            moves += (counted * jnp.exp(before[:, None] + transition[..., None] + ratio)).sum(-1)
        else:
            moves += transition * long_product(unfused(counted * before), ratio.T)
        begins += jnp.where(step.first, step.repeats, 0) * shares
        earlier = jnp.where(step.first, before, times(before, through(transition, ratio)))
        if collect is None:
            return (earlier, begins, moves, None), shares
        return (earlier, begins, moves, add(sums, collect(step, shares))), None

    end, nothing = times(last, leaving), jnp.zeros((k, lanes), logs.dtype)
    sums = collect and collect(jax.tree.map(lambda a: a[0], steps), nothing)
    state = over(end, total(end)), nothing, jnp.zeros_like(transition), sums
    (_, begins, moves, sums), states = _scan(rows, backward, state, (steps, befores), reverse=True)
    counts = jnp.concatenate([begins.sum(1)[None], moves])
    return Smoothed(densities, states if collect is None else sums, counts)

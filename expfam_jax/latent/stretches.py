"""A chain that is cut into stretches, each of which is smoothed by itself.

Most chains soon forget where they began. The product of a lane's matrices then has rank one, to
rounding, and its two factors come from the first steps and the last. The middle is not needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.latent import chains
from expfam_jax.latent.chains import Algebra, Chain, Emit, Products, identities
from expfam_jax.latent.records import Rows
from expfam_jax.numerics.backend import unfused
from expfam_jax.numerics.linalg import add_along

_STRIDE = 8  # steps between two tests of the rank


def _have_forgotten(products: Products) -> Bool[Array, ""]:
    """Whether all have rank one. Each entry is held to its own size, however small."""
    later, earlier = unfused((add_along(products, 1), add_along(products, 0)))
    whole = products * unfused(add_along(earlier, 0))
    error = jnp.abs(whole - later[:, None] * earlier)
    return (error <= 16 * jnp.finfo(products.dtype).eps * whole).all()


class _Progress(NamedTuple):
    head: Products  # of the first steps
    done: Int[Array, ""]  # their number
    in_head: Bool[Array, ""]  # the next span is one more stride
    in_tail: Bool[Array, ""]  # it is the last steps; if neither, it is all that are left


def _from_the_ends(chain: Chain, rows: Rows, emit: Emit) -> Products:
    """The products of `Chain.first_pass`, up to a factor for each lane."""
    lanes, given = rows.x.shape[1], rows._replace(used=None)
    steps = -(-rows.used // lanes)
    none_yet = identities(chain.algebra, chain.k, lanes, chain.initial.dtype)

    def multiply(index: Array, product: Products) -> Products:
        step = unfused(jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, 0, False), given))
        return chain.extended(product, step, chain.likelihoods(emit, step)[0])

    def span(state: _Progress) -> _Progress:  # of every kind, so that a step is compiled once
        head, done, in_head, in_tail = state
        begin = jnp.where(in_tail, steps - 3 * done // 2, done)
        end = jnp.where(in_head, jnp.minimum(done + _STRIDE, steps), steps)
        product = lax.fori_loop(begin, end, multiply, jnp.where(in_tail, none_yet, head))
        forgets, may_skip = _have_forgotten(product), in_head & (3 * end < steps)
        joined = add_along(product, 1)[:, None] * add_along(head, 0)
        is_too_short = in_tail & ~forgets
        return _Progress(
            jnp.where(is_too_short, head, jnp.where(in_tail, joined, product)),
            jnp.where(is_too_short, done, end),
            may_skip & ~forgets,
            may_skip & forgets,
        )

    start = _Progress(none_yet, jnp.zeros_like(steps), jnp.array(True), jnp.array(False))
    return lax.while_loop(lambda state: state.done < steps, span, start).head


def crossing(
    logs: Float[Array, "k_and_1 k"], rows: Rows, emit: Emit, in_logs: bool
) -> tuple[Products, Float[Array, "k k"]]:
    """The product of each lane's matrices, and that of all."""
    chain = Chain(logs, in_logs)
    algebra = chain.algebra
    products = chain.first_pass(rows, emit)[0] if in_logs else _from_the_ends(chain, rows, emit)

    def join(so_far: Array, product: Array) -> tuple[Array, None]:
        whole = algebra.total(algebra.times(product.T[:, :, None], so_far[:, None]))
        return algebra.over(whole, algebra.total(algebra.total(whole))), None

    none_yet = identities(algebra, chain.k, 1, logs.dtype)[..., 0]
    return products, lax.scan(join, none_yet, jnp.moveaxis(products, -1, 0))[0]


class Stretch(NamedTuple):
    """Where some rows lie in a longer chain, from the `crossing` of each of its stretches."""

    products: Products  # of these rows
    wholes: Float[Array, "k k most"]  # of each stretch, and then padding
    before: Int[Array, ""]  # the stretches before this one
    stretches: Int[Array, ""]

    def ends(self, algebra: Algebra) -> tuple[Array, Array]:
        """The other stretches are further lanes, on either side of these."""
        k, _, most = self.wholes.shape
        place, skipped = jnp.arange(most), identities(algebra, k, most, self.wholes.dtype)
        before = jnp.where(place < self.before, self.wholes, skipped)
        after = jnp.where((place > self.before) & (place < self.stretches), self.wholes, skipped)
        found = chains.at_the_ends(algebra, jnp.concatenate([before, self.products, after], -1))
        return found[0][:, most:-most], found[1][:, most:-most]

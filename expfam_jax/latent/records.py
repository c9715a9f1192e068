"""The values that EM passes around, for one fit.

Every model's complete data are k members of one family, and some rows of probabilities over them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from expfam_jax.core.blocks import add, fold
from expfam_jax.core.centring import Frame
from expfam_jax.core.prior import Prior
from expfam_jax.core.sharding import Across
from expfam_jax.numerics import backend

Model = Any  # a `model.Model`, which is built on this module

NEVER = -1e30  # the log of a probability of 0: finite, so that sums of it have derivatives

_SHORT_CHUNK = 256  # rows, below which the fixed cost of a chunk shows

Start = tuple[Float[Array, " size"], Float[Array, "k *event"]]  # a flat point, and the shifts


class Rows(NamedTuple):
    """All but x may be None, which for a weight means that all rows count alike."""

    x: Float[Any, "n *event"]
    weight: Float[Any, " n"] = None  # 0 for a row that is out, whose x is then a stand-in
    first: Float[Any, " n"] = None  # 1 where a sequence begins
    repeats: Float[Any, " n"] = None  # the weight of the row's sequence
    across: Across | None = None
    used: Int[Any, ""] = None  # the rows from here on are padding, and are never visited

    def trimmed(self) -> "Rows":
        """So that a CPU skips their padding. The E-step then has no reverse derivative."""
        if self.weight is None or self.across is not None or not backend.current().is_host:
            return self
        counts = (self.weight if self.repeats is None else self.repeats) != 0
        return self._replace(used=jnp.where(counts, jnp.arange(len(counts)), 0).max() + 1)

    def weighted(self) -> tuple[Any, Any]:
        """In NumPy: x and the weight of the rows that have one."""
        if self.weight is None:
            return self.x, np.ones(len(self.x), self.x.dtype)
        return self.x[self.weight > 0], self.weight[self.weight > 0]

    def weigh(self, terms: Float[Array, "... n"]) -> Float[Array, "... n"]:
        return terms if self.weight is None else terms * self.weight

    def total(self, function: Callable[["Rows"], PyTree], chunk: int, join: Any = add) -> PyTree:
        """The sum of `function` over chunks of these rows. It must ignore those of weight 0."""
        whole = self._replace(used=None)
        if self.used is None and len(self.x) <= 2 * chunk or not len(self.x):
            return function(whole)
        if self.used is not None:
            chunk = min(chunk, max(len(self.x) // 4, _SHORT_CHUNK), len(self.x))
        used = len(self.x) if self.used is None else self.used

        def part(start: Array, fresh: Array) -> PyTree:
            rows = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, chunk), whole)
            weight = 1 if rows.weight is None else rows.weight
            weight = jnp.where(fresh & (start + jnp.arange(chunk) < used), weight, 0)
            return function(rows._replace(weight=weight.astype(self.x.dtype)))

        return fold(part, len(self.x), chunk, join=join, used=self.used)


class At(NamedTuple):
    """The parameters, with each member's in a frame of its own."""

    members: Float[Array, "k d"]  # flattened η, or θ on a curve
    logs: Float[Array, "simplices k"]  # of the probabilities
    frames: Frame  # whose leaves lead with k


class Totals(NamedTuple):
    """The expected sufficient statistics of the complete data."""

    mass: Float[Array, " k"]
    sums: Float[Array, "k statistics"]  # of T, in each member's frame
    counts: Float[Array, "simplices k"]


class Setting(NamedTuple):
    """What is fixed while one fit iterates."""

    valid: Bool[Array, ""]
    n: Float[Array, ""]
    frame: Frame  # of all the rows
    typical: Float[Array, "*event"]  # a row that was kept
    base: Float[Array, ""]  # the part of the log-likelihood that the E-step leaves out
    interior: Float[Array, " statistics"]  # a mean of T, for the entries that can reach a boundary
    allowed: Bool[Array, "simplices k"]  # the probabilities that are not held at 0
    prior: Prior | None  # with its statistic flattened
    unseen: dict[str, Array]  # masks of the parameters that the rows cannot speak of

    def at(self, flat: Float[Array, " size"], shifts: Float[Array, "k *event"]) -> At:
        members, logits = jnp.split(flat, [len(flat) - self.allowed.size])
        logits = jnp.where(self.allowed, logits.reshape(self.allowed.shape), NEVER)
        frames = Frame(shifts, jnp.broadcast_to(self.frame.scale, shifts.shape))
        return At(members.reshape(len(shifts), -1), jax.nn.log_softmax(logits), frames)

    def flat(self, members: Float[Array, "k d"], logs: Float[Array, "simplices k"]) -> Array:
        return jnp.concatenate([members.ravel(), jnp.where(self.allowed, logs, 0).ravel()])

"""Finite mixtures."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core.centring import Params
from expfam_jax.core.definition import ravel
from expfam_jax.core.family import Family, require_family
from expfam_jax.latent import members, starts
from expfam_jax.latent.members import Members, normalise, with_members
from expfam_jax.latent.model import Model
from expfam_jax.latent.records import At, Rows, Setting, Start, Totals
from expfam_jax.mle.moments import restate
from expfam_jax.numerics.backend import unfused

_MOST_MEMBERS = 1024


def checked(family: Family, k: int) -> int:
    require_family(family)
    if not 1 <= operator.index(k) <= _MOST_MEMBERS:
        raise ValueError(f"k must be from 1 to {_MOST_MEMBERS:,}, not {k}.")
    return int(k)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Mixture(Model):
    probabilities = ("weights",)
    restarts = 16
    own_frames = True
    draws_observed = True

    def __repr__(self) -> str:
        return f"mixture({self.family!r}, k={self.k})"

    @property
    def simplices(self) -> int:
        return 1

    def expect(self, at: At, rows: Rows) -> tuple[Float[Array, ""], Totals]:
        def over_rows(given: Members) -> tuple[Array, Totals]:
            def of(rows: Rows) -> tuple[Array, Totals]:
                joint, add_up = given.at(rows.x, at.logs[0])
                # Stored on any device: found twice, a huge term might exceed its own maximum.
                shares, top, total = members.softmax(lax.optimization_barrier(joint))
                shares = unfused(rows.weigh(shares))
                mass, sums = add_up(shares)
                counts = shares.sum(1) if given.definition.exposure else mass
                if rows.weight is None:  # a product needs fewer logarithms
                    top, total = members.folded(jnp.add, top), members.folded(jnp.multiply, total)
                logs = unfused(rows.weigh(top + jnp.log(total)))
                return logs.sum(), Totals(mass, sums, counts[None])

            return rows.total(of, given.chunk)

        return with_members(self, at, over_rows)

    def start(self, setting: Setting, rows: Rows, key: PRNGKeyArray, index: Array) -> Start:
        rows = starts.thinned(rows)
        shares = starts.clustered(self, setting, rows, key, index)
        counts = self._first_counts(shares.sum(1) / shares.sum(), index)
        return starts.from_shares(self, setting, rows, shares, counts)

    @property
    def regroupings(self) -> int:
        return self.k // 2 if self.k > 2 and not self.has_sequences else 0

    def regroup(
        self, setting: Setting, rows: Rows, at: At, key: PRNGKeyArray, index: Array
    ) -> Start:
        rows = starts.thinned(rows)
        shares = starts.regrouped(
            self, setting, rows, rows.weigh(self._joint(at, rows)[0]), key, index
        )
        return starts.from_shares(self, setting, rows, shares, shares.sum(1)[None])

    def _first_counts(self, shares: Float[Array, " k"], index: Array) -> Array:
        return shares[None]

    def _joint(self, at: At, rows: Rows) -> tuple[Array, Array]:
        logs = with_members(self, at, lambda given: given.by_chunks(rows.x))
        return normalise(at.logs.T + logs)

    def log_probs(self, at: At, rows: Rows) -> Float[Array, " n"]:
        return self._joint(at, rows)[1]

    def posteriors(self, at: At, rows: Rows) -> Float[Array, "n k"]:
        return self._joint(at, rows)[0].T

    def predictions(self, at: At, rows: Rows) -> Array:
        shares = self._joint(at, rows)[0]
        return jnp.where(jnp.isnan(shares[0]), -1, shares.argmax(0))

    def draw(self, at: At, key: PRNGKeyArray, n: int) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        return self._draw_from(
            at, second, jax.random.choice(first, self.k, (n,), p=jnp.exp(at.logs[0]))
        )

    def check_init(self, params: Params, ndim: int) -> None:
        named = [a for name, a in params.items() if name not in self.probabilities]
        same: Any = ~np.eye(self.k, dtype=bool)
        for a in map(np.asarray, jax.tree.leaves(named)):
            a = a.reshape(*a.shape[: ndim + 1], -1)
            same = same & (a[..., None, :] == a[..., None, :, :]).all(-1)
        if same.any() and not self.has_sequences:
            raise ValueError("init has two members that are the same, which EM can never part.")

    def shapes(self, named: Params) -> Params:
        if clash := set(named) & set(self.probabilities):
            raise ValueError(
                f"The family's parameter {clash.pop()!r} has a name that the model uses."
            )
        dtype = jax.tree.leaves(named)[0].dtype
        own: Any = jax.eval_shape(
            self.join, {}, jax.ShapeDtypeStruct((self.simplices, self.k), dtype)
        )
        return own | jax.tree.map(lambda a: jax.ShapeDtypeStruct((self.k, *a.shape), dtype), named)

    def split(self, params: Params) -> tuple[Params, Float[Array, "simplices k"]]:
        named = {name: value for name, value in params.items() if name not in self.probabilities}
        return named, jnp.concatenate(
            [params[name].reshape(-1, self.k) for name in self.probabilities]
        )

    def join(self, named: Params, probabilities: Float[Array, "1 k"]) -> Params:
        return {"weights": probabilities[0]} | named

    def order(self, at: At) -> Array:
        """By the first mean statistic."""

        def first(point: Array, frame: Any) -> Array:
            mean = members.mean(self, members.natural(self, point, frame)[0], frame)
            mean = self.statistic.unravel(mean)
            return ravel(restate(self.family.definition.full, mean, point[0], frame)[0])[0]

        return jnp.argsort(jax.vmap(first)(at.members, at.frames))

    def tidied(self, at: At, order: Array) -> At:
        logs = at.logs[:, order]
        logs = jnp.concatenate([logs[:1], logs[1:][order]]) if self.has_sequences else logs
        return At(at.members[order], logs, jax.tree.map(lambda a: a[order], at.frames))


def mixture(family: Family, k: int) -> Mixture:
    """Each row comes from one of k members of `family`.

    The parameters are `weights`, and the family's own with a leading axis of k.

    >>> import expfam_jax as ef
    >>> result = ef.em(ef.latent.mixture(ef.families.poisson(), 2), [0, 1, 2, 1, 40, 44])
    >>> result.params["rate"].round(6), result.predict([3, 30])
    (array([ 1., 42.]), array([0, 1]))
    """
    return Mixture(family, k=checked(family, k))

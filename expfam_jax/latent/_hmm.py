"""Hidden Markov models."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.core.centring import Params
from expfam_jax.core.family import Family
from expfam_jax.latent import chains
from expfam_jax.latent._mixture import Mixture, checked
from expfam_jax.latent.members import Members, with_members
from expfam_jax.latent.records import At, Rows, Totals
from expfam_jax.latent.stretches import Stretch, crossing
from expfam_jax.latent.viterbi import viterbi

_STAYING = (0.7, 0.0, 0.9)  # by restart: the chance of keeping a state, beyond its share


def _emit(given: Members, step: Rows) -> Float[Array, "k lanes"]:
    return jnp.where(step.weight > 0, given.at(step.x)[0], 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class HiddenMarkov(Mixture):
    probabilities = ("initial", "transition")  # type: ignore[assignment]
    has_sequences = True

    def __repr__(self) -> str:
        return f"hmm({self.family!r}, k={self.k})"

    @property
    def simplices(self) -> int:
        return 1 + self.k

    def arranged(self, rows: Rows, lanes: int | None = None) -> Rows:
        """As (steps, lanes)."""
        if rows.first.ndim > 1:
            return rows
        lanes, ones = lanes or chains.lanes_for(len(rows.x), self.k), jnp.ones(len(rows.x), bool)
        weight, repeats = (ones if a is None else a for a in (rows.weight, rows.repeats))
        filled = Rows(rows.x, weight, rows.first > 0, repeats)
        laid_out = jax.tree.map(
            lambda a, fill: chains.into_lanes(a, lanes, fill, rows.used),
            filled,
            Rows(rows.x[0], 0, 1, 0),
        )
        return laid_out._replace(across=rows.across, used=rows.used)

    def crossing(self, at: At, rows: Rows) -> tuple[Array, Array]:
        def of(given: Members) -> tuple[Array, Array]:
            return crossing(at.logs, rows, functools.partial(_emit, given), self.has_zeros)

        return with_members(self, at, of)

    def _smooth(
        self, at: At, rows: Rows, adding: bool, stretch: Stretch | None = None
    ) -> chains.Smoothed:
        def of(given: Members) -> chains.Smoothed:
            def collect(step: Rows, shares: Array) -> tuple[Array, Array]:
                return given.at(step.x)[1](step.weigh(shares))

            steps = functools.partial(_emit, given), collect if adding else None
            ends = stretch.ends if stretch else None
            return chains.smooth(at.logs, self.arranged(rows), *steps, self.has_zeros, ends)

        return with_members(self, at, of)

    def expect(
        self, at: At, rows: Rows, stretch: Stretch | None = None
    ) -> tuple[Float[Array, ""], Totals]:
        found = self._smooth(at, rows := self.arranged(rows), True, stretch)
        mass, sums = found.states
        return (found.logs * rows.repeats).sum(), Totals(mass, sums, found.counts)

    def _first_counts(self, shares: Float[Array, " k"], index: Array) -> Array:
        staying = jnp.asarray(_STAYING, shares.dtype)[index // 2 % len(_STAYING)]
        moves = staying * jnp.eye(self.k, dtype=shares.dtype) + (1 - staying) * shares
        return jnp.concatenate([jnp.ones_like(shares)[None], moves])

    def log_probs(self, at: At, rows: Rows) -> Float[Array, " n"]:
        return chains.out_of_lanes(
            self._smooth(at, rows, adding=False).logs, len(rows.x), rows.used
        )

    def posteriors(self, at: At, rows: Rows) -> Float[Array, "n k"]:
        return chains.out_of_lanes(
            self._smooth(at, rows, adding=False).states, len(rows.x), rows.used
        )

    def predictions(self, at: At, rows: Rows) -> Array:
        logs = with_members(self, at, lambda given: given.by_chunks(rows.x))
        return viterbi(at.logs, jnp.where(rows.weight > 0, logs, 0).T, rows.first > 0, rows.used)

    def draw(self, at: At, key: PRNGKeyArray, n: int) -> tuple[Array, Array]:
        return self._draw_sequences(at, key, jnp.arange(n) == 0)

    def redraw(self, at: At, key: PRNGKeyArray, rows: Rows) -> Float[Array, "n *event"]:
        return self._draw_sequences(at, key, rows.first > 0)[0]

    def _draw_sequences(
        self, at: At, key: PRNGKeyArray, begins: Bool[Array, " n"]
    ) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        edges = jnp.exp(at.logs).cumsum(1)

        def move(last: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            row = jnp.where(step[0], 0, last + 1)
            state = (edges[row, :-1] <= step[1] * edges[row, -1]).sum(dtype=jnp.int32)
            return state, state

        uniform = jax.random.uniform(first, begins.shape, edges.dtype)
        return self._draw_from(at, second, lax.scan(move, jnp.int32(0), (begins, uniform))[1])

    def join(self, named: Params, probabilities: Float[Array, "k_and_1 k"]) -> Params:
        return {"initial": probabilities[0], "transition": probabilities[1:]} | named


def hmm(family: Family, k: int) -> HiddenMarkov:
    """The rows come from k members of `family`, between which a hidden Markov chain moves.

    The parameters are `initial`, `transition`, whose row i is the distribution of the state after
    i, and the family's own with a leading axis of k. A probability that is 0 in `init` stays 0.
    """
    return HiddenMarkov(family, k=checked(family, k))

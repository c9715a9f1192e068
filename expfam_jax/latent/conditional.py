"""Models with one member, which are one more log-partition function: Aᵢ, given row i."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from expfam_jax.core.broadcasting import events, layout_of
from expfam_jax.core.centring import Centring, Frame
from expfam_jax.core.definition import Layout, cast
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.start import find_anchor
from expfam_jax.core.status import Status
from expfam_jax.latent import members
from expfam_jax.latent.model import Model
from expfam_jax.latent.records import At, Rows, Setting, Start, Totals
from expfam_jax.mle.moments import restate
from expfam_jax.numerics import backend

_CHUNK = 2048


@dataclasses.dataclass(frozen=True, repr=False)
class Conditional(Model):
    """The gradient of Aᵢ is the E-step, and its Hessian the missing information."""

    def log_prob(self, eta: PyTree, frame: Frame, x: Array) -> Float[Array, ""]:
        """Aᵢ(η) − A(η), for η in the frame."""
        raise NotImplementedError

    def _parts(self, at: At) -> tuple[Array, Array, Frame, Callable[..., Array]]:
        frame = jax.tree.map(lambda a: a[0], at.frames)
        eta = members.natural(self, at.members[0], frame)[0]

        def log_prob(flat: Array, x: Array) -> Array:
            return self.log_prob(self.statistic.unravel(flat), frame, x)

        return eta, members.mean(self, eta, frame), frame, log_prob

    def _score(self, log_prob: Any, eta: Array, frame: Frame, rows: Rows) -> tuple[Array, Array]:
        """The sum of `log_prob` over the rows, and its gradient in the flattened η."""

        def total(flat: Array) -> Array:
            of_row = functools.partial(log_prob, self.statistic.unravel(flat), frame)
            return rows.weigh(jax.vmap(of_row)(rows.x)).sum()

        return jax.value_and_grad(total)(eta)

    def expect(self, at: At, rows: Rows) -> tuple[Float[Array, ""], Totals]:
        eta, mean, frame, _ = self._parts(at)

        def of(rows: Rows) -> tuple[Array, Array, Array]:
            mass = rows.weigh(jnp.ones(len(rows.x), eta.dtype)).sum()
            return mass, *self._score(self.log_prob, eta, frame, rows)

        in_cache = max(64, _CHUNK // max(self.row_work // 4, 1))
        mass, value, score = rows.total(of, self._chunk(in_cache))
        return value, Totals(mass[None], (score + mass * mean)[None], at.logs)

    def _chunk(self, in_cache: int) -> int:
        return backend.current().rows_at_once(in_cache, 16 * self.row_work)

    def log_probs(self, at: At, rows: Rows) -> Float[Array, " n"]:
        eta, _, _, log_prob = self._parts(at)
        return jax.lax.map(functools.partial(log_prob, eta), rows.x, batch_size=self._chunk(_CHUNK))

    def posteriors(self, at: At, rows: Rows) -> PyTree:
        """The mean of T given each row."""
        eta, mean, frame, log_prob = self._parts(at)

        def of(x: Array) -> PyTree:
            local = self.statistic.unravel(mean + jax.grad(log_prob)(eta, x))
            return (
                local
                if self.centring is None
                else restate(self.family.definition.full, local, eta[0], frame)[0]
            )

        return jax.lax.map(of, rows.x, batch_size=self._chunk(_CHUNK))

    def base(self, x: Array) -> Float[Array, ""]:
        return jnp.zeros((), x.dtype)

    def _plain_point(self, setting: Setting) -> Array:
        definition = self.family.definition.within(setting.frame)
        if definition.curve:
            return jnp.asarray(definition.curve.init, setting.n.dtype)
        anchor = find_anchor(definition, self.layout, setting.n.dtype)
        return jnp.where(anchor.found, anchor.eta, jnp.nan)


@dataclasses.dataclass(frozen=True, repr=False)
class Unframed(Conditional):
    """Aᵢ is a function of the data as they are, so they cannot be centred."""

    @property
    def centring(self) -> Centring | None:
        return None

    def places(self, x: Array) -> Array:
        return jnp.zeros((1, *self.event), x.dtype)


@jax.tree_util.register_pytree_node_class
class LatentModel(Unframed):
    """A model of incomplete data, in which row i has the log-likelihood Aᵢ(η) − A(η) + log h(xᵢ).

    Args:
        family: that of the complete data, full or curved.
        conditional_log_partition: `(eta, x)` to Aᵢ(η), the log of the sum or integral of
            h exp⟨η, T⟩ over the complete data that could have given the row x. It takes η on a
            curve too.
        event_ndim: the number of axes of one observed row.
        log_base_measure: a function of x to add to each row's log-likelihood.

    Without `init`, a run starts at the curve's own, or at a plain point of the family's domain.

    >>> import expfam_jax as ef, jax.numpy as jnp
    >>> def given_whether_zero(eta, positive):
    ...     return jnp.where(positive > 0, jnp.log(jnp.expm1(jnp.exp(eta))), 0)
    >>> model = ef.LatentModel(ef.families.poisson(), given_whether_zero)
    >>> ef.em(model, [0, 1, 1, 1]).params["rate"].round(6).item()  # log 4
    1.386294
    """

    flat = Status.NOT_IDENTIFIED
    _functions: tuple[Any, int, Any]

    def __init__(
        self,
        family: Family,
        conditional_log_partition: Callable[[PyTree, Array], Float[Array, ""]],
        *,
        event_ndim: int = 0,
        log_base_measure: Callable[[Array], Any] | None = None,
    ) -> None:
        require_family(family)
        if not callable(conditional_log_partition):
            raise TypeError("conditional_log_partition must be a function of eta and x.")
        if family.definition.exposure:
            raise ValueError(f"The complete data must have one size: give {family!r} its trials.")
        functions = conditional_log_partition, int(event_ndim), log_base_measure
        vars(self).update(family=family, _functions=functions)

    def tree_flatten(self) -> tuple[tuple[Family], Any]:
        return (self.family,), (self._functions, self.event)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "LatentModel":
        model = object.__new__(cls)
        vars(model).update(family=children[0], _functions=static[0], event=static[1])
        return model

    def __repr__(self) -> str:
        return f"LatentModel({self.family!r})"

    @property
    def event_ndim(self) -> int:
        return self._functions[1]

    def for_rows(self, event: tuple[int, ...]) -> "LatentModel":
        """The complete data have the shape of a row, unless the family fixes another."""

        def fits(event: tuple[int, ...]) -> bool:
            try:
                jax.eval_shape(self.family.definition.contains, jnp.zeros(event))
                point = layout_of(self.family, event, "point")
                return Layout.of(
                    jax.eval_shape(self.family.definition.eta, point.unravel(jnp.zeros(point.size)))
                ) == layout_of(self.family, event)
            except (TypeError, ValueError, IndexError):
                return False

        found = next(filter(fits, events(self.family, event)), None)
        if found is None:
            raise ValueError(f"No shape of complete data was found for {self.family!r}.")
        return self.tree_unflatten((self._functions, found), [self.family])

    @property
    def requirement(self) -> str:
        return "finite, with a finite base measure"

    def is_possible(self, x: Array) -> Bool[Array, ""]:
        return jnp.isfinite(x).all() & jnp.isfinite(self.base(x))

    @property
    def log_base_measure(self) -> Callable[[Array], Any] | None:
        return self._functions[2]

    def base(self, x: Array) -> Float[Array, ""]:
        return cast(self.log_base_measure(x) if self.log_base_measure else 0.0, x)

    def log_prob(self, eta: PyTree, frame: Frame, x: Array) -> Float[Array, ""]:
        value = cast(self._functions[0](eta, x), x)
        if jnp.size(value) != 1:
            raise ValueError(
                "conditional_log_partition must return one number for one row, but it returned "
                f"shape {jnp.shape(value)}. If a row is a vector, pass event_ndim=1."
            )
        return value.reshape(()) - self.family.definition.full.A(eta)

    def start(self, setting: Setting, rows: Rows, key: PRNGKeyArray, index: Array) -> Start:
        point = self._plain_point(setting)
        shifts, stretches = jax.random.normal(key, (2, len(point)), point.dtype)
        varied = jnp.where(point == 0, shifts, point * jnp.exp(stretches))
        usable = (index > 0) & jnp.isfinite(members.natural(self, varied, setting.frame)[1])
        return jnp.where(usable, varied, point), setting.frame.shift[None]

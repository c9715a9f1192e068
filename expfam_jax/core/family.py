"""`Family`: an exponential family, with methods that are batched over η."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from expfam_jax.core import calculus, inversion, measure, sampling, tails
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import (
    Batched,
    apply,
    batch_shape,
    observations,
    parameters,
    parameters_and_event,
    reshape_batch,
)
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Definition, Layout, ParameterRange
from expfam_jax.core.mode import Mode, enter, is_traced
from expfam_jax.core.start import FixedStart
from expfam_jax.core.status import Status, warn_of_failures
from expfam_jax.core.support import Support


class Recipe(NamedTuple):
    """The static part of a family made by `family_factory`: who made it, and from what."""

    factory: Callable[..., "Family"]
    static: tuple[tuple[str, Hashable], ...]
    fixed_names: tuple[str, ...]
    starred: str  # the name of the factory's *arguments, if it has any


def _build(recipe: Recipe, *fixed: Any) -> Definition:
    given: dict[str, Any] = dict(recipe.static) | dict(zip(recipe.fixed_names, fixed, strict=True))
    starred = given.pop(recipe.starred, ())
    return recipe.factory.__wrapped__(*starred, **given).definition  # type: ignore[attr-defined]


_build_once = functools.lru_cache(maxsize=256)(_build)


def _uniform(x: Array) -> float:
    return 0.0


def _show(name: str, value: Any) -> str:
    if isinstance(value, Family):
        return repr(value)
    if isinstance(value, tuple) and value and isinstance(value[0], Family):
        return ", ".join(map(repr, value))
    return f"{name}=array{value.shape}" if getattr(value, "size", 1) != 1 else f"{name}={value}"


@jax.tree_util.register_pytree_node_class
class Family:
    """The family p(x; η) = h(x) exp(⟨η, T(x)⟩ − A(η)).

    Every function handles one parameter and one observation; the library batches them.

    Args:
        log_partition: A(η), where η has the pytree structure of T(x). It should be NaN or +inf
            outside its domain.
        statistic: T(x).
        event_ndim: the number of axes of one observation.
        name: what results call the family.
        log_base_measure: log h(x). Without it h = 1, so log-likelihoods are up to a constant.
        support: a set from `ef.support`. Data outside it are refused.
        domain: η to whether it is in the domain, for an A that is finite outside.
        sampler: `(key, eta, shape)` to draws of shape `(*shape, *event)`.
        mean_sampler: `(key, eta, n, shape)` to draws of the mean of T over n rows, or n trials if
            there is an `exposure`. It spares `bootstrap` the rows.
        to_params: η to a dict of named parameters.
        to_natural: its inverse, which takes them as keywords.
        ranges: for a named parameter, "positive", "probability" or "covariance". Its confidence
            intervals then stay in that range. An "angle" is known only up to whole turns.
        exposure: m(x), for the family h(x) exp(m(x) (⟨η, T(x)⟩ − A(η))), in which a row is the
            mean of m(x) trials.
        start: an η in the domain, or a function from the mean of T to an η near the answer.
        minimal: a promise that no statistic is redundant and that `start` is always in the
            domain, which saves a search.
        closed_form: the mean of T to the named parameters, exactly. There is then no iteration.
        boundary: an `ef.Boundary`, which says where no estimate exists.
        centring: an `ef.Centring`, which lets the fit run in the data's own frame.
        log_density: `(eta, x)` to the log-density, in a form whose terms do not cancel. T must be
            linear in x, and the form must hold between the points of the support too.
        weighted_sum: `(rows, weights)` to Σ wᵢ T(xᵢ), where that is faster than row by row.
        log_tails: `(eta, x)` to log P(X ≤ x) and log P(X > x), for an x of the support that is
            below its upper end. Where it gives NaN, the tails are summed or integrated.
        sure_tails: a promise that it never does, which under `jit` saves compiling the quadrature.
        inverse_cdf: `(eta, q)` to the quantile, for 0 < q < 1.
        entropy: η to the entropy. Only a family of vectors with a varying h needs it.
        regression: an `ef.MeanForm`, the family as `glm` sees it.
        steep: False if the mean can stay finite at the edge of a `minimal` family's domain.
        work: about how many numbers one evaluation of A holds, if it is a long sum; or a
            function from the number of parameters to that.
        row_work: the same for one evaluation of log h or `log_density`.
        summed: A is a sum or an integral of the density, as from `from_support`.
        is_complex: an observation is a complex number, which the functions see as a pair.

    >>> import expfam_jax as ef, jax.numpy as jnp
    >>> poisson = ef.Family(log_partition=jnp.exp, statistic=lambda x: x)
    >>> float(poisson.mean(ef.fit(poisson, [1, 2, 6]).eta).round(9))
    3.0
    """

    _source: Definition | Recipe
    _fixed: tuple[Any, ...]
    name: str

    def __init__(
        self,
        log_partition: Callable[[PyTree], Float[Array, ""]],
        statistic: Callable[[Float[Array, "*event"]], PyTree],
        *,
        name: str = "family",
        start: PyTree | Callable[[PyTree], PyTree] = None,
        ranges: Mapping[str, ParameterRange] | None = None,
        **optional: Any,
    ) -> None:
        if start is not None and not callable(start):
            flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(start)])
            start = FixedStart(tuple(flat.astype(float).tolist()))
        pairs = tuple((ranges or {}).items())
        source = Definition(log_partition, statistic, start=start, ranges=pairs, **optional)
        vars(self).update(_source=source, _fixed=(), name=name)

    @classmethod
    def from_support(
        cls,
        statistic: Callable[[Float[Array, "*event"]], PyTree],
        support: Support,
        log_base_measure: Callable[[Float[Array, "*event"]], Any] | None = None,
        **optional: Any,
    ) -> "Family":
        """The family with this T and h, whose A is a sum or an integral over `support`.

        Its domain is wherever that converges. The other arguments are those of `Family`.

        >>> import expfam_jax as ef
        >>> die = ef.Family.from_support(lambda x: x, ef.support.integers(1, 6))
        >>> die.natural_from_mean(4.5).round(5).item()
        0.37105
        """
        measure.require_measurable(support, "from_support")
        points = measure.listed(support)
        fields = measure.LogPartition(statistic, log_base_measure, support).fields()
        fields["event_ndim"] = 0 if points is None else points.ndim - 1
        base = log_base_measure or _uniform
        return cls(statistic=statistic, log_base_measure=base, **fields | optional)

    @classmethod
    def defined_by(cls, definition: Definition) -> "Family":
        return cls.tree_unflatten((definition, "family"), ())

    def tree_flatten(self) -> tuple[tuple[Any, ...], Hashable]:
        return self._fixed, (self._source, self.name)

    @classmethod
    def tree_unflatten(cls, static: Any, fixed: Any) -> "Family":
        family = object.__new__(cls)
        vars(family).update(_source=static[0], _fixed=tuple(fixed), name=static[1])
        return family

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Family is immutable.")

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # plain pickle cannot carry a lambda

        return _unpickle, (cloudpickle.dumps(self.tree_flatten()),)

    def __repr__(self) -> str:
        static: dict[str, Any] = (
            dict(self._source.static) if isinstance(self._source, Recipe) else {}
        )
        given = self.fixed | static if "family" in self.fixed else static | self.fixed
        hidden = (type(None), Callable, Layout)
        shown = (_show(k, v) for k, v in given.items() if not isinstance(v, hidden))  # type: ignore[arg-type]
        return f"{self.name}({', '.join(shown)})"

    @property
    def fixed(self) -> dict[str, Any]:
        """The fixed numbers, such as `trials`. They are the pytree's leaves."""
        names = self._source.fixed_names if isinstance(self._source, Recipe) else ()
        return dict(zip(names, self._fixed, strict=True))

    @property
    def factory(self) -> Callable[..., "Family"] | None:
        """The function that made it, such as `ef.families.gamma`, if there is one."""
        return self._source.factory if isinstance(self._source, Recipe) else None

    @functools.cached_property
    def definition(self) -> Definition:
        """The defining functions, for one parameter and one observation."""
        if isinstance(self._source, Definition):
            return self._source
        # Each copy of a pytree comes here. What is built under a trace may hold its tracers.
        build = _build if self._fixed or is_traced() else _build_once
        return build(self._source, *self._fixed)

    @property
    def log_partition(self) -> Callable[[PyTree], Float[Array, ""]]:
        return self.definition.log_partition

    @property
    def statistic(self) -> Callable[[Float[Array, "*event"]], PyTree]:
        return self.definition.statistic

    @property
    def log_base_measure(self) -> Callable[[Float[Array, "*event"]], Any] | None:
        return self.definition.log_base_measure

    @property
    def event_ndim(self) -> int:
        return self.definition.event_ndim

    @property
    def support(self) -> Support | None:
        return self.definition.support

    def _at(self, function: Callable[..., PyTree], *etas: PyTree, static: Any = ()) -> PyTree:
        require_family(self)
        with enter(self, etas) as mode:
            points = (parameters(mode, self, eta, "eta") for eta in etas)
            return apply(mode, function, self, *points, static=static)

    def _at_data(self, function: Callable[..., PyTree], eta: PyTree, x: ArrayLike) -> PyTree:
        with enter(self, eta, x) as mode:
            rows, event = observations(mode, self.definition, x)
            return apply(
                mode,
                function,
                self,
                parameters(mode, self, eta, "eta", event=event),
                rows,
            )

    def mean(self, eta: PyTree) -> PyTree:
        """The mean parameters E[T] = ∇A(η)."""
        return self._at(calculus.mean, eta)

    def fisher(self, eta: PyTree) -> Float[Array, "*batch d d"]:
        """The information in one observation: ∇²A(η) in flattened order, or that about θ."""
        return self._at(calculus.fisher, eta)

    def covariance(self, eta: PyTree) -> Float[Array, "*batch d d"]:
        """The covariance of T, which for a full family is the Fisher information."""
        return self.cumulant(eta, 2)

    def cumulant(self, eta: PyTree, order: int) -> Float[Array, "..."]:
        """A's derivative of this order, with `order` trailing axes of size d."""
        if operator.index(order) < 1:
            raise ValueError(f"order must be at least 1, not {order}.")
        return self._at(calculus.cumulant, eta, static=(int(order),))

    def kl(self, eta_p: PyTree, eta_q: PyTree) -> Float[Array, "*batch"]:
        """The Kullback-Leibler divergence KL(p ‖ q)."""
        return self._at(calculus.kl, eta_p, eta_q)

    def log_prob(self, eta: PyTree, x: ArrayLike) -> Float[Array, "*batch"]:
        """The log-density; −inf outside the support. The batch axes of η and x broadcast."""
        return self._at_data(calculus.log_prob, eta, x)

    def score(self, eta: PyTree, x: ArrayLike) -> PyTree:
        """The gradient of `log_prob` in η: T(x) − ∇A(η)."""
        return self._at_data(calculus.score, eta, x)

    def entropy(self, eta: PyTree) -> Float[Array, "*batch"]:
        """A − ⟨η, ∇A⟩ − E[log h], in nats."""
        with enter(self, eta) as mode:
            point, event = parameters_and_event(mode, self, eta, "eta")
            return apply(mode, calculus.entropy, self, point, static=(event,), work=measure.WORK)

    def _on_line(
        self, function: Callable[..., Array], eta: PyTree, x: ArrayLike, *choices: bool
    ) -> Array:
        if self.event_ndim:
            raise TypeError(f"Tails and quantiles are of numbers, and {self!r} is of vectors.")
        measure.require_measurable(self.support, "A tail or a quantile")
        with enter(self, eta, x) as mode:
            given = parameters(mode, self, eta, "eta"), observations(mode, self.definition, x)[0]
            given += tuple(Batched.scalars(np.bool_(choice)) for choice in choices)  # type: ignore[assignment]
            # Quadrature is slow to compile, so it waits until a closed form has failed.
            if self.definition.log_tails and not mode.traced:
                found = apply(mode, function, self, *given, static=(False,), work=tails.WORK)
                if self.definition.full.sure_tails or not mode.xp.isnan(found).any():
                    return found
            mend = not (mode.traced and self.definition.full.sure_tails)
            work = measure.WORK if mend else tails.WORK
            return apply(mode, function, self, *given, static=(mend,), work=work)

    def cdf(self, eta: PyTree, x: ArrayLike) -> Float[Array, "*batch"]:
        """P(X ≤ x)."""
        return self._on_line(tails.tail, eta, x, False, False)

    def sf(self, eta: PyTree, x: ArrayLike) -> Float[Array, "*batch"]:
        """P(X > x), computed directly and not as 1 − cdf."""
        return self._on_line(tails.tail, eta, x, True, False)

    def log_cdf(self, eta: PyTree, x: ArrayLike) -> Float[Array, "*batch"]:
        """log P(X ≤ x), also where the probability itself would underflow."""
        return self._on_line(tails.tail, eta, x, False, True)

    def log_sf(self, eta: PyTree, x: ArrayLike) -> Float[Array, "*batch"]:
        """log P(X > x), also where the probability itself would underflow."""
        return self._on_line(tails.tail, eta, x, True, True)

    def quantile(self, eta: PyTree, q: ArrayLike) -> Float[Array, "*batch"]:
        """The least x with P(X ≤ x) ≥ q. At 0 and 1 it is the support's end; beyond, NaN."""
        return self._on_line(tails.quantile, eta, q)

    def params(self, eta: PyTree) -> Params:
        """The named parameters, or `{"eta": eta}` if the family has none."""
        return dict(self._at(Definition.params, eta))

    def natural(self, **params: Any) -> PyTree:
        """η from the named parameters."""
        require_family(self)
        with enter(self, params) as mode:
            given = parameters(mode, self, params, "The keywords", kind="named")
            eta, inside = apply(mode, calculus.natural, self, given)
            if not mode.traced and not inside.all():
                raise ValueError(f"A parameter is out of range: {dict(self.definition.ranges)}.")
            return eta

    def sample(
        self, key: PRNGKeyArray | int, eta: PyTree, shape: int | tuple[int, ...] = ()
    ) -> Float[Array, "..."]:
        """Draws of shape `(*batch, *shape, *event)`, as `fit` takes them.

        `key` is a JAX key, or an integer seed where NumPy should come out.
        """
        sizes = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))  # type: ignore[arg-type]
        if min(sizes, default=0) < 0:
            raise ValueError(f"shape must not be negative, but is {shape}.")
        with enter(self, key, eta) as mode:
            x = sampling.sample(mode, self, key, parameters(mode, self, eta, "eta"), sizes)
            return x[..., 0] + 1j * x[..., 1] if self.definition.is_complex else x

    def natural_from_mean(self, mean: PyTree) -> PyTree:
        """The η at which ∇A(η) = `mean`: its limit on the boundary, else NaN with a warning."""
        require_family(self)
        with enter(self, mean) as mode:
            given = parameters(mode, self, mean, "mean", kind="mean")
            eta, status, n_iter = invert_mean(mode, self, given)
            if not mode.traced:
                require_a_start(np.asarray(status), np.asarray(n_iter))
                warn_of_failures(np.asarray(status))
            return mode.output(eta)


def require_family(family: Any, profile: bool = False) -> None:
    """Raise unless this is a family with an A or, if that is allowed, a `profile`."""
    if not isinstance(family, Family):
        hint = " Call it, as in ef.families.gamma()." if callable(family) else ""
        raise TypeError(f"family must be an ef.Family, not {type(family).__name__}.{hint}")
    if family.definition.profile and not profile:
        raise ValueError(family.definition.profile)


def invert_mean(mode: Mode, family: Family, mean: Batched) -> tuple[PyTree, Array, Array]:
    """η, the status and the trials, for a batch of mean parameters."""
    fixed = Batched.scalars(mode.floats(family))
    batch = batch_shape(*mean.shapes(), *fixed.shapes())
    fits = fixed.spread(mode, batch), mean.spread(mode, batch)
    fits = reshape_batch(fits, len(batch), (math.prod(batch),))
    cost = inversion.cost(family.definition, Layout.of(fits[1], batch_ndim=1))
    found = map_fits(mode, inversion.from_mean, fits, cost=cost, static=(mode.traced,))
    return reshape_batch(found, 1, batch)


def require_a_start(status: np.ndarray, n_iter: np.ndarray) -> None:
    """Raise if the search had no start for any of the fits that have data."""
    unstarted = (status == Status.MAX_ITER) & (n_iter == 0)
    if unstarted.any() and (unstarted | (status == Status.BAD_DATA)).all():
        raise ValueError(
            "No point was found at which log_partition is finite and strictly convex. Check its "
            "signs, and give the Family a start= inside its domain. On a curve, η(init) must be "
            "in the domain, and θ must be identified there."
        )


def _unpickle(payload: bytes) -> Family:
    import cloudpickle

    fixed, static = cloudpickle.loads(payload)
    return Family.tree_unflatten(static, fixed)

"""The functions that define a family, for one parameter and one observation."""

import dataclasses
import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from expfam_jax.core.centring import Centring, Frame, Params
from expfam_jax.core.form import Categories, MeanForm
from expfam_jax.core.support import Support
from expfam_jax.numerics import linalg
from expfam_jax.numerics.linalg import Matrix, Vector

MAX_DENSE = 2048  # parameters: past this, a dense Hessian and its temporaries outgrow a gigabyte

ParameterRange = Literal["positive", "probability", "covariance", "angle"]
_Limit = Callable[[PyTree], dict[str, Any]]


class Layout(NamedTuple):
    """The pytree structure of T and η, and their flattened order."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree, batch_ndim: int = 0) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(np.shape(leaf)[batch_ndim:] for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unravel(self, flat: Vector) -> PyTree:
        """One member of the batch, from its entries in flattened order."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        return self.structure.unflatten(
            linalg.stack(flat[begin:end]).reshape(shape) if shape else flat[begin]
            for begin, end, shape in zip([0, *ends], ends, self.shapes, strict=False)
        )

    def from_vectors(self, vector: Vector) -> PyTree:
        """A pytree that leads with the axis of fits, from a vector that ends with it."""
        return jax.vmap(self.unravel, -1)(vector)

    def describe(self) -> str:
        parts = [f"an array of shape {shape}" if shape else "a number" for shape in self.shapes]
        return str(self.structure.unflatten(parts)).replace("'", "")

    def require_dense(self) -> None:
        if self.size > MAX_DENSE:
            raise ValueError(
                f"This needs a dense Hessian, which is limited to {MAX_DENSE:,} parameters; "
                f"the family has {self.size:,}."
            )


def is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] == shape[1] > 1


def ravel(tree: PyTree) -> Float[Array, " d"]:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def to_vectors(tree: PyTree) -> Vector:
    """The inverse of `Layout.from_vectors`."""
    return linalg.join(
        [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])).T for leaf in jax.tree.leaves(tree)]
    )


def inner(u: PyTree, v: PyTree) -> Float[Array, ""]:
    pairs = zip(jax.tree.leaves(u), jax.tree.leaves(v), strict=True)
    return functools.reduce(jnp.add, (linalg.add_entries(a * b) for a, b in pairs))


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    checks = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, checks)


def cast(tree: PyTree, like: PyTree) -> PyTree:
    """A user's function may return booleans or promote to float64; the fit's dtype rules."""
    dtype = jax.tree.leaves(like)[0].dtype
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def _of_mean(limit: _Limit | None) -> Callable[[PyTree, Array, Array], dict[str, Any]] | None:
    return None if limit is None else lambda t, low, high: limit(t)


class Boundary(NamedTuple):
    """Where a family has no maximum likelihood estimate, said exactly so that no search is needed.

    Attributes:
        reached: `(mean T, low, high)` to whether the data lie there. `low` and `high` are the
            range of x. They are +inf and −inf where the mean of T alone must decide, and NaN
            where a proper prior rules the boundary out.
        limit: the same to the limits of the named parameters; by default the closed form.
    """

    reached: Callable[[PyTree, Array, Array], Bool[Array, ""]]
    limit: Callable[[PyTree, Array, Array], dict[str, Any]] | None = None

    @classmethod
    def constant_data(cls, limit: _Limit | None = None) -> "Boundary":
        """There is no estimate when all rows are equal. `limit` takes the mean of T alone."""
        return cls(lambda t, low, high: (low == high).all(), _of_mean(limit))

    @classmethod
    def least(cls, x: float, limit: _Limit | None = None) -> "Boundary":
        """For T(x) = x: there is no estimate when all rows have the support's least value."""
        return cls(lambda t, low, high: (t == x) & (high <= x), _of_mean(limit))


class Curve(NamedTuple):
    """The part η = natural(θ) of a full family."""

    full: "Definition"
    natural: Callable[[PyTree], PyTree]
    layout: Layout  # of θ
    init: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Definition:
    """The arguments of `Family`, which documents them, and what follows from them directly."""

    log_partition: Callable[[PyTree], Float[Array, ""]]
    statistic: Callable[[Float[Array, "*event"]], PyTree]
    _: dataclasses.KW_ONLY
    event_ndim: int = 0
    log_base_measure: Callable[[Float[Array, "*event"]], Any] | None = None
    support: Support | None = None
    domain: Callable[[PyTree], Bool[Array, ""]] | None = None
    sampler: Callable[[PRNGKeyArray, PyTree, tuple[int, ...]], Array] | None = None
    mean_sampler: Callable[[PRNGKeyArray, PyTree, Array, tuple[int, ...]], PyTree] | None = None
    to_params: Callable[[PyTree], Params] | None = None
    to_natural: Callable[..., PyTree] | None = None
    ranges: tuple[tuple[str, ParameterRange], ...] = ()
    exposure: Callable[[Float[Array, "*event"]], Float[Array, ""]] | None = None
    start: Callable[[PyTree], PyTree] | None = None
    minimal: bool = False
    closed_form: Callable[[PyTree], Params] | None = None
    boundary: Boundary | None = None
    centring: Centring | None = None
    log_density: Callable[[PyTree, Float[Array, "*event"]], Float[Array, ""]] | None = None
    weighted_sum: Callable[[Float[Array, "n *event"], Float[Array, " n"]], PyTree] | None = None
    log_tails: Callable[[PyTree, Float[Array, ""]], tuple[Array, Array]] | None = None
    sure_tails: bool = False
    inverse_cdf: Callable[[PyTree, Float[Array, ""]], Float[Array, ""]] | None = None
    entropy: Callable[[PyTree], Float[Array, ""]] | None = None
    regression: MeanForm | Categories | None = None
    steep: bool = True
    work: int | Callable[[int], int] = 0
    row_work: int = 0
    summed: bool = False
    is_complex: bool = False
    # The rest belong to families that are made from others.
    reframe: Callable[[Frame], dict[str, Any]] | None = None  # the fields that a frame changes
    curve: Curve | None = None
    profile: str | None = None  # for a profile over families, which has no A: how to refuse
    factors: Any = None  # the family of every column, or a tuple with that of each

    def __post_init__(self) -> None:
        if not (callable(self.log_partition) and callable(self.statistic)):
            raise TypeError("log_partition and statistic must be functions.")
        if self.event_ndim not in range(33):
            raise ValueError(f"event_ndim must be 0, 1, 2, ..., not {self.event_ndim!r}.")
        named = self.to_params and self.to_natural
        if (self.closed_form or self.centring or self.boundary) and not named:
            raise ValueError("closed_form, boundary and centring need to_params and to_natural.")
        if self.log_density and (self.centring or not self.closed_form):
            raise ValueError("log_density needs a closed_form, and cannot go with centring.")
        if self.boundary and not (self.boundary.limit or self.closed_form):
            raise ValueError("A boundary needs a limit, unless the family has a closed_form.")

    @property
    def limits_are_spikes(self) -> bool:
        """Whether the density is known to be unbounded wherever there is no estimate."""
        return self.boundary is not None and not (self.support and self.support.discrete)

    @property
    def full(self) -> "Definition":
        return self.curve.full if self.curve else self

    def work_at(self, parameters: int) -> int:
        return self.work(parameters) if callable(self.work) else self.work

    def eta(self, point: PyTree) -> PyTree:
        """η at the parameter that methods and fits work in, which on a curve is θ."""
        return self.curve.natural(point) if self.curve else point

    def move(self, eta: PyTree, frame: Frame) -> PyTree:
        """The η of the frame's local variable, found without the named parameters."""
        centring = self.centring
        assert centring is not None

        def exponent(t: PyTree) -> Array:
            return inner(eta, centring.statistic(t, *frame)) + centring.log_base_measure(t, *frame)

        return jax.grad(exponent)(jax.tree.map(jnp.zeros_like, eta))

    def within(self, frame: Frame) -> "Definition":
        """The family of the frame's local variable. Most families are their own."""
        if self.curve and self.centring:
            full = self.full.within(frame)
            curve = self.curve._replace(full=full, natural=lambda p: self.move(self.eta(p), frame))
            return dataclasses.replace(self, log_partition=full.log_partition, curve=curve)
        return dataclasses.replace(self, **self.reframe(frame)) if self.reframe else self

    def symmetrise(self, eta: PyTree) -> PyTree:
        """η with each matrix made symmetric whose statistic is, such as xxᵀ.

        The density ignores the other part. A formula for A does not, and is not convex in it.
        """
        sizes = [len(leaf) for leaf in jax.tree.leaves(eta) if is_square(leaf.shape)]
        if self.event_ndim != 1 or not sizes:
            return eta
        try:
            example = self.T(jnp.sqrt(jnp.arange(2, sizes[0] + 2, dtype=ravel(eta).dtype)))
        except (TypeError, ValueError, IndexError):  # the matrix is not of the whole observation
            return eta

        def one(leaf: Array, t: Array) -> Array:
            if not is_square(leaf.shape) or t.shape != leaf.shape:
                return leaf
            return jnp.where(((t == t.T) & (t != 0)).all(), (leaf + leaf.T) / 2, leaf)

        return jax.tree.map(one, eta, example)

    def A(self, eta: PyTree) -> Float[Array, ""]:
        if self.profile:
            raise ValueError(self.profile)
        value = cast(self.log_partition(self.symmetrise(eta)), eta)
        if not isinstance(value, jax.Array) or value.size != 1:
            raise ValueError(
                "log_partition must return one number for one eta, but it returned shape "
                f"{jax.tree.map(jnp.shape, value)}."
            )
        value = value.reshape(())
        return value if self.domain is None else jnp.where(self.domain(eta), value, jnp.nan)

    def T(self, x: Float[Array, "*event"]) -> PyTree:
        return cast(self.statistic(x), x)

    def log_h(self, x: Float[Array, "*event"]) -> Float[Array, ""]:
        return cast(self.log_base_measure(x) if self.log_base_measure else 0.0, x)

    def constant_log_h(self, x: Float[Array, "*event"]) -> Float[Array, ""] | None:
        """log h, if its formula does not read the values of x."""
        try:
            return jax.vmap(self.log_h, out_axes=None)(x[None])
        except ValueError:  # the result has the mapped axis
            return None

    def contains(self, x: Float[Array, "*event"]) -> Bool[Array, ""]:
        return jnp.asarray(True) if self.support is None else self.support.contains(x).all()

    def params(self, eta: PyTree) -> Params:
        eta = eta if self.curve else self.symmetrise(eta)
        # JAX sorts the keys of a plain dict; the author's order is the one to show.
        return OrderedDict(self.to_params(eta) if self.to_params else {"eta": eta})

    def natural(self, params: Params) -> PyTree:
        if self.to_params and not self.to_natural:
            raise TypeError("This family has to_params but no to_natural to undo it.")
        return cast(self.to_natural(**params), params) if self.to_natural else params["eta"]

    def in_range(self, params: Params) -> Bool[Array, ""]:
        """Whether no named parameter lies outside the closure of its declared range."""
        inside = jnp.asarray(True)
        for name, kind in (
            pair for pair in self.ranges if pair[0] in params and pair[1] != "angle"
        ):
            value = jnp.diagonal(params[name]) if kind == "covariance" else params[name]
            inside &= ~((value < 0) | (value > 1) & (kind == "probability")).any()
        return inside

    def carry(self, params: Params, frame: Frame) -> Params:
        """The named parameters of shift + scale · X, from those of X."""
        centring = None if self.curve else self.centring
        return OrderedDict(centring.params(params, *frame) if centring else params)

    def log_prob(self, eta: PyTree, frame: Frame, x: Float[Array, "*event"]) -> Float[Array, ""]:
        """The log-density at x, where `eta` describes x in `frame`."""
        if self.curve:
            return self.full.log_prob(self.within(frame).eta(eta), frame, x)
        local, partition = frame.local(x), self.within(frame).A(eta)
        if self.log_density:
            value = self.log_density(eta, local)
        else:
            exposure = self.exposure(local) if self.exposure else 1
            value = exposure * (inner(eta, self.T(local)) - partition) + self.log_h(local)
        value = jnp.where(self.contains(x), value - jnp.log(frame.scale).sum(), -jnp.inf)
        return jnp.where(jnp.isfinite(partition) & ~jnp.isnan(x).any(), value, jnp.nan)


class Defined(Protocol):
    """A family as the kernels see it: a pytree whose leaves are its fixed numbers."""

    @property
    def definition(self) -> Definition: ...


class Framed(NamedTuple):
    """A family as its fit sees it: that of the local variable."""

    family: Defined
    frame: Frame

    @property
    def definition(self) -> Definition:
        return self.family.definition.within(self.frame)


def each_fit(function: Callable[..., Any], family: Defined, *per_fit: PyTree) -> Any:
    """`function(definition, ...)` for each fit of a block."""
    return jax.vmap(lambda family, *rest: function(family.definition, *rest))(family, *per_fit)


def expand(
    family: Defined,
    layout: Layout,
    eta: Vector,
    function: Callable[..., Float[Array, ""]] = Definition.A,
    extra: PyTree = None,
) -> tuple[Float[Array, " fits"], Vector, Matrix]:
    """A, ∇A and ∇²A for a block of fits; or the same of `function(definition, point, extra)`."""
    layout.require_dense()

    def on_one(family: Defined, rest: tuple[PyTree, ...], flat: Vector) -> tuple[Array, Vector]:
        return jax.value_and_grad(
            lambda at: function(family.definition, layout.unravel(at), *rest)
        )(flat)

    rest = () if extra is None else (extra,)
    (value, gradient), push = jax.linearize(
        lambda eta: jax.vmap(on_one, (0, 0, -1), -1)(family, rest, eta), eta
    )
    return value, gradient, linalg.columns(lambda unit: push(unit)[1], eta)

"""Sums and integrals over a support, which give A to a family that has no formula for it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from expfam_jax.core.definition import Definition, cast, inner, ravel
from expfam_jax.core.support import Circle, Part, Points, Range, Support, untruncated
from expfam_jax.numerics.quadrature import sampling
from expfam_jax.numerics.quadrature.chart import Chart
from expfam_jax.numerics.quadrature.integrand import Integrand
from expfam_jax.numerics.quadrature.march import Integral, integrate

WORK = 256  # about how many numbers the quadrature holds for one integral
_HOPELESS = 0.1  # an A with more rounding than this is no guide to a search
_LISTED = 256  # a range of so few integers is summed without a search


def unless_rough(value: Float[Array, ""], rounding: Float[Array, ""]) -> Float[Array, ""]:
    """A logarithm, or NaN if rounding may have left it under a third of its dtype's digits."""
    allowed = jnp.finfo(value.dtype).eps ** (1 / 3) * jnp.maximum(1, jnp.abs(value))
    return value + jnp.where(rounding <= allowed, 0, jnp.nan)


def require_measurable(support: Support | None, purpose: str) -> None:
    if support is None or not isinstance(untruncated(support), Range | Points | Circle):
        has = "none" if support is None else f"“{support}”"
        raise TypeError(
            f"{purpose} needs a support= from ef.support.interval, integers, points or circle, "
            f"but the family has {has}."
        )


def is_measurable(definition: Definition) -> bool:
    """Whether its observations are numbers on a known support, or the points of a list."""
    support = definition.support
    if support is None or not isinstance(untruncated(support), Range | Points | Circle):
        return False
    points = listed(support)
    return definition.event_ndim == (0 if points is None else points.ndim - 1)


def has_atom(support: Support) -> bool:
    return getattr(untruncated(support), "atom", False)


def listed(support: Support) -> Float[np.ndarray, "points *event"] | None:
    """All the points of a small support, before any truncation."""
    whole = untruncated(support)
    if isinstance(whole, Points):
        return np.array(whole.values)
    if isinstance(whole, Range) and whole.discrete:
        known = not any(isinstance(end, jax.core.Tracer) for end in (whole.low, whole.high))
        if known and np.max(whole.high - whole.low) < _LISTED:
            return np.arange(math.ceil(np.min(whole.low)), math.floor(np.max(whole.high)) + 1.0)
    return None


def work(support: Support) -> int:
    points = listed(support)
    return WORK if points is None else points.size


def ends(support: Support, dtype: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The least and the greatest value, or the bounds of an open interval."""
    whole = untruncated(support)
    if isinstance(whole, Points):
        points = jnp.asarray(whole.values, dtype)
        inside = jax.vmap(lambda x: support.contains(x).all())(points)
        return tuple(sign * jnp.where(inside, sign * points.T, jnp.inf).min() for sign in (1, -1))  # type: ignore[return-value]
    assert isinstance(whole, Range | Circle)
    low, high = jnp.asarray(whole.low, dtype), jnp.asarray(whole.high, dtype)
    if isinstance(support, Part):
        first, last = jnp.asarray(support.low, dtype), jnp.asarray(support.high, dtype)
        arc = isinstance(whole, Circle) & jnp.isfinite(last - first)  # it may straddle ±π
        low, high = (
            jnp.where(arc | (first > low), first, low),
            jnp.where(arc | (last < high), last, high),
        )
    return (jnp.ceil(low), jnp.floor(high)) if support.discrete else (low, high)


def held_within(support: Support, x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """x on its way out of a frame, which can round it past a bound of truncation."""
    low, high = ends(support, x.dtype)
    return jnp.where(x < low, low, jnp.where(x > high, high, x)) if isinstance(support, Part) else x


class Density(NamedTuple):
    """exp(⟨coefficients, terms(x)⟩ + base(x)) on a support."""

    support: Support
    coefficients: PyTree
    terms: Callable[[Array], PyTree]
    base: Callable[[Array], Float[Array, ""]]
    dtype: Any

    @classmethod
    def of(cls, definition: Definition, eta: PyTree) -> tuple["Density", Float[Array, ""]]:
        """A member of a family, and the logarithm of this form's total."""
        support, dtype, exact = definition.support, ravel(eta).dtype, definition.log_density
        assert support is not None
        if exact is not None:
            return cls(support, (), lambda x: (), lambda x: exact(eta, x), dtype), 0 * definition.A(
                eta
            )
        return cls(support, eta, definition.T, definition.log_h, dtype), definition.A(eta)

    def log(self, x: Array) -> Float[Array, ""]:
        return self.base(x) + inner((self.coefficients, x), (self.terms(x), jnp.zeros_like(x)))

    def integrand(self, low: Any = None, high: Any = None) -> Integrand:
        whole, (first, last) = untruncated(self.support), ends(self.support, self.dtype)
        singular = isinstance(whole, Range) and not whole.discrete
        chart = Chart.between(whole.low, whole.high, self.dtype) if singular else Chart()  # type: ignore[attr-defined]
        limits = first if low is None else low, last if high is None else high
        return Integrand(self.coefficients, self.terms, self.base, chart, *limits, whole.discrete)

    def by_point(self) -> tuple[Float[Array, "points *event"], Float[Array, " points"]]:
        """The points of a listed support, and the log-density at each."""
        x = jnp.asarray(listed(self.support), self.dtype)
        inside = jax.vmap(lambda x: self.support.contains(x).all())(x)
        return x, jnp.where(inside, jax.vmap(self.log)(x), -jnp.inf)

    def log_atom(self) -> Float[Array, ""]:
        """The mass of the low end of a support that `has_atom`, unless it is truncated away."""
        point = jnp.asarray(untruncated(self.support).low, self.dtype)  # type: ignore[attr-defined]
        return jnp.where(self.support.contains(point), self.log(point), -jnp.inf)

    def total(self, low: Any = None, high: Any = None) -> Integral:
        """Over the support; or over its part from `low` to `high`, without any atom."""
        if listed(self.support) is None:
            found = integrate(self.integrand(low, high))
            if low is None and has_atom(self.support):
                return found._replace(log=jnp.logaddexp(found.log, self.log_atom()))
            return found
        x, logs = lax.stop_gradient(self.by_point())
        logs = logs if low is None else jnp.where((x >= low) & (x <= high), logs, -jnp.inf)
        # Measured from the likeliest point, a variance does not cancel however small it is.
        origin = x[logs.argmax()]

        def beyond(x: Array) -> Array:
            moved = jax.tree.map(jnp.subtract, self.terms(x), self.terms(origin))
            return self._replace(terms=lambda _: moved).log(x) - self.base(origin)

        counted = logs != -jnp.inf
        safe = jnp.where(jnp.expand_dims(counted, range(1, x.ndim)), x, origin)
        shares = jnp.where(counted, jnp.exp(jax.vmap(beyond)(safe)), 0)
        size = jnp.abs(self.base(origin)) * jnp.finfo(self.dtype).eps
        return Integral(self.log(origin) + jnp.log(shares.sum()), lax.stop_gradient(size))

    def mean(self, function: Callable[[Array], PyTree]) -> PyTree:
        return self.total_and_mean(function)[1]

    def total_and_mean(
        self, function: Callable[[Array], PyTree]
    ) -> tuple[Float[Array, ""], PyTree]:
        """A function's mean is the slope of the log of the total, when it is one more term."""
        points = listed(self.support)
        example = jax.ShapeDtypeStruct(() if points is None else points.shape[1:], self.dtype)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, example))

        def tilted(tilt: PyTree) -> tuple[Array, Array]:
            def terms(x: Array) -> PyTree:
                return self.terms(x), function(x)

            return self._replace(coefficients=(self.coefficients, tilt), terms=terms).total()[:2]

        both, means = jax.value_and_grad(tilted, has_aux=True)(zeros)
        log = unless_rough(*both)
        return log, jax.tree.map(lambda mean: mean + 0 * log, means)

    def draw(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
        if listed(self.support) is None:
            first, second = random.split(key)
            x = sampling.draw(first, self.integrand(), math.prod(shape)).reshape(shape)
            if not has_atom(self.support):
                return x
            on_atom = random.bernoulli(second, jnp.exp(self.log_atom() - self.total().log), shape)
            return jnp.where(on_atom, ends(self.support, self.dtype)[0], x)
        x, logs = self.by_point()
        return random.choice(key, x, shape, p=jax.nn.softmax(logs))


@dataclasses.dataclass(frozen=True)
class LogPartition:
    """A(η) = log ∫ h(x) exp⟨η, T(x)⟩. Two made from the same parts share their compiled code."""

    statistic: Callable[[Array], PyTree]
    log_base_measure: Callable[[Array], Any] | None
    support: Support

    def __call__(self, eta: PyTree) -> Float[Array, ""]:
        def base(x: Array) -> Array:
            return cast(self.log_base_measure(x) if self.log_base_measure else 0.0, x)

        dtype = ravel(eta).dtype
        found = Density(
            self.support, eta, lambda x: cast(self.statistic(x), x), base, dtype
        ).total()
        return found.log + jnp.where(found.error < _HOPELESS, 0, jnp.nan)

    def fields(self) -> dict[str, Any]:
        """The arguments of `Family` that make this its A."""
        return {
            "log_partition": self,
            "summed": True,
            "support": self.support,
            "work": work(self.support),
            "steep": listed(self.support) is not None,
        }

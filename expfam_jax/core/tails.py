"""The two tails of a scalar family and their inverse, for one parameter and one point."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from expfam_jax.core import measure
from expfam_jax.core.calculus import centred
from expfam_jax.core.definition import Definition
from expfam_jax.core.gradients import gate
from expfam_jax.core.measure import Density
from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.quadrature.survey import Bulk, find_bulk
from expfam_jax.numerics.refine import as_root
from expfam_jax.numerics.special.logexp import log1mexp

WORK = 16  # about how many numbers a closed form of the tails holds
_MAX_TRIALS = 200

_Number = Float[Array, ""]


def _by_quadrature(definition: Definition, eta: PyTree, x: _Number) -> tuple[_Number, _Number]:
    """The tail that leads away from the mass is added up, and the other is the rest."""
    density, log_total = Density.of(definition, eta)
    low, high = measure.ends(density.support, x.dtype)
    after = x + 1 if density.support.discrete else x
    if measure.listed(density.support) is None:
        whole = density.integrand().held()
        upper = x >= whole.chart.x(find_bulk(whole).centre)[0]
    else:
        points, logs = lax.stop_gradient(density.by_point())
        upper, after = x >= points[logs.argmax()], jnp.where(points > x, points, high).min()
    atom = measure.has_atom(density.support)
    if atom:
        upper |= (x == low) | (density.log_atom() > log_total - 0.7)
    log, error, _ = density.total(jnp.where(upper, after, low), jnp.where(upper, high, x))
    if atom:
        log = jnp.where(upper, log, jnp.logaddexp(log, density.log_atom()))
    near = measure.unless_rough(log - log_total, error)
    near = jnp.where(near > 0, 0, near)
    if atom:  # on it, the lower tail is known without any sum
        alone = (x == low) & (density.log_atom() < log_total - 0.7)
        upper, near = upper & ~alone, jnp.where(alone, density.log_atom() - log_total, near)
    return jnp.where(upper, log1mexp(near), near), jnp.where(upper, near, log1mexp(near))


def log_tails(
    definition: Definition, mend: bool, eta: PyTree, x: _Number
) -> tuple[_Number, _Number]:
    support = definition.support
    assert support is not None
    low, high = measure.ends(support, x.dtype)
    if support.discrete:
        points = measure.listed(support)
        x = jnp.floor(x) if points is None or (points == points.round()).all() else x
    below, above = x < low if support.discrete or measure.has_atom(support) else x <= low, x >= high
    known = jnp.isfinite(definition.A(eta)) & ~jnp.isnan(x)
    inside = known & ~below & ~above
    # Elsewhere a plain point stands in, so that no NaN reaches a gradient.
    plain = jnp.where(low > -jnp.inf, low + 1, jnp.minimum(high - 1, 0))
    plain = jnp.where(
        jnp.isfinite(high - low), low if support.discrete else (low + high) / 2, plain
    )
    x = jnp.where(inside, x, lax.stop_gradient(plain))
    tails: tuple[Array, ...]
    if definition.log_tails is None:
        tails = _by_quadrature(definition, eta, x)
    else:
        closed = tuple(jnp.asarray(tail, x.dtype) for tail in definition.log_tails(eta, x))
        failed = inside & jnp.isnan(closed[0] + closed[1])

        def mended() -> tuple[Array, ...]:
            pairs = zip(_by_quadrature(definition, eta, x), closed, strict=True)
            return tuple(jnp.where(failed, *pair) for pair in pairs)

        tails = lax.cond(anywhere(failed), mended, lambda: closed) if mend else closed
    lower = jnp.where(below, -jnp.inf, jnp.where(above, 0, tails[0]))
    upper = jnp.where(below, 0, jnp.where(above, -jnp.inf, tails[1]))
    return jnp.where(known, lower, jnp.nan), jnp.where(known, upper, jnp.nan)


def tail(
    definition: Definition, mend: bool, eta: PyTree, x: _Number, upper: Array, log: Array
) -> _Number:
    """P(X ≤ x) or P(X > x), or its logarithm. The four share one compilation.

    Only with `mend` does quadrature step in where the family's `log_tails` gives NaN.
    """
    definition, eta, frame = centred(definition, eta, definition.full.log_tails is None)
    found = jnp.where(upper, *log_tails(definition, mend, eta, frame.local(x))[::-1])
    return jnp.where(log, found, jnp.exp(found))


class _Search(NamedTuple):
    trial: Int[Array, ""]
    active: Bool[Array, ""]
    y: _Number
    left: _Number  # here the distribution function is below q
    right: _Number


def _between(bulk: Bulk, left: _Number, right: _Number) -> _Number:
    """Halfway in orders of magnitude from the bulk, but never more than twice as many out."""
    near, far = (jnp.arcsinh((end - bulk.centre) / bulk.width) for end in (left, right))
    near, far = jnp.maximum(near, -3 * jnp.abs(far) - 3), jnp.minimum(far, 3 * jnp.abs(near) + 3)
    middle = bulk.centre + bulk.width * jnp.sinh((near + far) / 2)
    return jnp.where((middle > left) & (middle < right), middle, left / 2 + right / 2)


def _excess(
    definition: Definition, mend: bool, eta: PyTree, q: _Number, x: _Number
) -> tuple[_Number, _Number]:
    """How far x is past the quantile, and the log of the tail that this is measured in.

    The scale is log(−log tail), in which nearly every tail is nearly straight.
    """
    lower, upper = log_tails(definition, mend, eta, x)
    log = jnp.where(q > 0.5, upper, lower)
    excess = jnp.log(log / jnp.log(jnp.where(q > 0.5, 1 - q, q)))
    return jnp.where(q > 0.5, excess, -excess), log


def _search(definition: Definition, mend: bool, eta: PyTree, q: _Number, near: Any) -> _Number:
    """Newton's method within a bracket, in the chart's variable."""
    density, log_total = Density.of(definition, eta)
    whole, info = density.integrand().held(), jnp.finfo(q.dtype)
    bulk, chart, discrete = near or find_bulk(whole), whole.chart, whole.discrete
    # A probability that came from `cdf` gives its own count back, whatever its rounding.
    slack = 32 * info.eps * jnp.maximum(1, q / (1 - q) / 16 / -jnp.log1p(-q)) if discrete else 0
    slack = jnp.minimum(slack, 0.01)

    def refine(state: _Search) -> _Search:
        x, log_slope = chart.x(state.y)
        excess, log = _excess(definition, mend, eta, q, x)
        past = excess >= -slack
        left, right = jnp.where(past, state.left, state.y), jnp.where(past, state.y, state.right)
        newton = state.y + excess * log * jnp.exp(log + log_total - density.log(x) - log_slope)
        closed = right - left <= jnp.maximum(2 * info.eps * jnp.abs(state.y), discrete)
        wary = (state.trial > 8) & (state.trial % 2 == 1)
        if discrete:
            trusted = (newton > left - 1) & (newton < right + 1) & ~wary
            y = jnp.where(trusted, jnp.ceil(newton), _between(bulk, left, right).round())
            y, done = jnp.where(closed, right, jnp.clip(y, left + 1, right - 1)), closed
        else:
            trusted, done = (newton >= left) & (newton <= right), jnp.abs(excess) < info.eps**0.6
            y = jnp.where(trusted & (done | ~wary), newton, _between(bulk, left, right))
            y, done = jnp.where(done & ~trusted, state.y, y), done | closed
        y = jnp.where(state.active, jnp.where(jnp.isnan(excess), jnp.nan, y), state.y)
        return _Search(state.trial + 1, state.active & ~done & ~jnp.isnan(y), y, left, right)

    outermost = jnp.stack(chart.inner_ends(q.dtype))
    left, right = jnp.clip(whole.limits, *chart.y(outermost))
    on_atom = measure.has_atom(density.support) and jnp.log(q) <= density.log_atom() - log_total
    found = lax.while_loop(
        lambda state: anywhere(state.active) & (state.trial < _MAX_TRIALS),
        refine,
        _Search(jnp.int32(0), ~jnp.asarray(on_atom), bulk.centre, left - discrete, right),
    )
    x = jnp.clip(chart.x(found.y)[0], whole.low, whole.high)
    # The bracket closes on an outermost float only if the quantile lies beyond it.
    beyond = jnp.abs(found.y - chart.y(outermost)) <= 8 * info.eps * jnp.abs(found.y)
    x = jnp.where(beyond[0] | on_atom, whole.low, jnp.where(beyond[1], whole.high, x))
    return jnp.where(found.active, jnp.nan, x)


def _among_points(definition: Definition, eta: PyTree, q: _Number) -> _Number:
    x, logs = Density.of(definition, eta)[0].by_point()
    shares = jnp.exp(logs - logs.max())
    shares, slack = shares / shares.sum(), 32 * jnp.finfo(q.dtype).eps
    after = jnp.append(lax.cumsum(shares, reverse=True)[1:], 0)
    reached = jnp.where(
        q > 0.5, after <= (1 - q) * (1 + slack) + slack / 32, shares.cumsum() >= q * (1 - slack)
    )
    return x[reached.argmax()]


def quantile(
    definition: Definition, mend: bool, eta: PyTree, q: _Number, near: Bulk | None = None
) -> _Number:
    """The least x at which the distribution function reaches q. The search may start `near` it."""
    full = definition.full
    assert full.support is not None
    low, high = measure.ends(full.support, q.dtype)
    definition, eta, frame = centred(definition, eta, not (full.log_tails or full.inverse_cdf))
    inner = jnp.where((q > 0) & (q < 1), q, 0.5)
    if definition.inverse_cdf:
        x = jnp.asarray(definition.inverse_cdf(eta, inner), q.dtype)
    elif measure.listed(full.support) is not None:
        x = _among_points(definition, eta, inner)
    elif full.support.discrete:
        x = lax.stop_gradient(_search(definition, mend, *lax.stop_gradient((eta, inner, near))))
    else:
        found = lax.stop_gradient(_search(definition, mend, *lax.stop_gradient((eta, inner, near))))
        first, last = measure.ends(definition.support, q.dtype)  # type: ignore[arg-type]
        moves = (found > first) & (found < last)

        def excess(x: _Number) -> _Number:
            gated, share = gate(moves, (eta, inner))
            return jnp.where(moves, _excess(definition, mend, gated, share, x)[0], x - found)

        x = as_root(excess, found)
    x = measure.held_within(full.support, frame.shift + frame.scale * x)
    x = jnp.where(q == 0, low, jnp.where(q == 1, high, x))
    return jnp.where((q >= 0) & (q <= 1) & jnp.isfinite(definition.A(eta)), x, jnp.nan)

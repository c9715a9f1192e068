"""What a kernel is given for a block of fits, and the checked form in which it uses it."""

import functools
import operator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core import inversion
from expfam_jax.core.blocks import each
from expfam_jax.core.family import Family
from expfam_jax.core.form import Categories
from expfam_jax.core.sharding import Across, pooled
from expfam_jax.numerics import backend
from expfam_jax.regression.declared import Declared
from expfam_jax.regression.derived import Derived
from expfam_jax.regression.models import Centre, Limit, LinkChoice
from expfam_jax.regression.multinomial import Multinomial
from expfam_jax.regression.rows import Rows

Model = Any  # Declared, Derived or Multinomial
Method = Literal["pearson", "ml", "cox_reid"]


class Plan(NamedTuple):
    """The choices that a kernel is compiled for."""

    link: LinkChoice
    event: tuple[int, ...] = ()
    omit: bool = False
    estimated: bool = False  # the dispersion is to be estimated
    size: Method | None = None  # how the negative binomial's is, if it is
    firth: bool = False
    skips: bool = False  # sums end at the last row that is in, and have no reverse derivative


class Data(NamedTuple):
    """The per-row arguments. Where x was not finite it is 0, and the offset is not finite."""

    x: Float[Any, "#fits n p"]
    y: Float[Any, "#fits n *event"]
    offset: Float[Any, "#fits n #predictors"] | None = None
    weights: Float[Any, "#fits n"] | None = None
    var_weights: Float[Any, "#fits n"] | None = None
    trials: Float[Any, "#fits n"] | None = None
    cluster: Int[Any, "#fits n"] | None = None
    limit: Int[Any, "#fits n outcomes"] | None = None
    across: Across | None = None


class Given(NamedTuple):
    """The per-fit arguments."""

    family: Family
    dispersion: Float[Any, " #fits"]  # 1 if it is to be estimated
    l2: Float[Any, "#fits p"] | None
    columns: Bool[Any, "#fits p"]  # those that are not padding
    whole: Bool[Any, " #fits"]  # counts must be whole numbers
    tol: Float[Any, " #fits"]
    max_iter: Int[Any, " #fits"]


class Fit(NamedTuple):
    """All that the objective of one fit depends on."""

    model: Model
    rows: Rows
    centre: Centre
    dispersion: Float[Array, ""]
    ridge: Float[Array, "p p"] | None  # the penalty is half the squared length of this times β
    n: Float[Array, ""]  # the sum of the frequencies
    unit: Float[Array, ""]  # the dispersion, or what it would be with no columns
    share: Float[Array, ""]  # the part of the rows' variance that is noise, at most a half
    rounding: Float[Array, ""]  # the rows' size, over their standard deviation and √count

    def state(self, rows: Rows, point: Float[Array, " d"]) -> Array:
        """What the model's methods take, at some of this fit's rows."""
        z = rows.predict(point)
        z = z if rows.offset is None else z + rows.offset
        # A row that is out may hold anything, and even a predictor of 0 may lie beyond a wall.
        if rows.weight is not None and (self.model.walled or not rows.zeroed):
            z = jnp.where(rows.kept, z, self.centre.predictor)
        limit: Limit = None if rows.limit is None else rows.limit * rows.kept
        return self.model.at_limit(z, limit)

    def without_spent_rows(self) -> "Fit":
        """A row whose only predictor is infinite has no part in the fit of the others."""
        if self.rows.limit is None:
            return self
        live = (self.rows.limit == 0).any(-2).astype(self.n.dtype)
        return self._replace(rows=self.rows.replace(weight=self.rows.weigh(live)))


class Block(NamedTuple):
    fit: Fit
    valid: Bool[Array, " fits"]
    frequency: Float[Array, "#fits n"]  # 0 for a row that is out
    trials: Float[Array, "#fits n"] | None
    precision: Float[Array, "#fits n"] | None

    def with_rows(self, rows: Rows) -> "Block":
        return self._replace(fit=self.fit._replace(rows=rows))

    def tolerance(self, given: Given) -> Float[Array, " fits"]:
        return jnp.broadcast_to(inversion.tolerance(given.tol, self.fit.n), self.valid.shape)


def model_of(family: Family, plan: Plan) -> Model:
    form = family.definition.regression
    if isinstance(form, Categories):
        return Multinomial(family)
    if form is None:
        return Derived(family, plan.link, event=plan.event)
    return Declared(family, plan.link)


def explore(plan: Plan, family: Family, like: Float[Array, "..."]) -> Model:
    return each(lambda family: model_of(family, plan).explored(like.dtype), family)


def _product(*factors: Array | None) -> Any:
    given = [factor for factor in factors if factor is not None]
    return functools.reduce(operator.mul, given) if given else None


def kept_rows(plan: Plan, model: Model, data: Data, present: Array | None) -> Array | None:
    conditions = [present, *(w != 0 for w in (data.weights, data.var_weights) if w is not None)]
    if data.trials is not None:
        conditions.append((data.trials != 0) | (jnp.abs(data.y) > 0))
    if data.y.ndim > 2 and isinstance(model, Multinomial):
        conditions.append((data.y != 0).any(-1))
    if plan.omit:
        floats = data.y, data.offset, data.weights, data.var_weights, data.trials
        conditions += [~jnp.isnan(a).any(range(2, a.ndim)) for a in jax.tree.leaves(floats)]
    return _product(*conditions)


def _summarise(
    plan: Plan,
    across: Across | None,
    model: Model,
    t: Array,
    weight: Array | None,
    count: Array,
    dispersion: Array,
) -> tuple[Centre, Array, Array, Array]:
    mass = pooled(across, t.shape[1] if weight is None else weight.sum())

    def mean(terms: Array) -> Array:
        terms = backend.unfused(terms if weight is None else terms * weight)
        return pooled(across, terms.sum(1, keepdims=True)) / mass

    first = mean(t)
    variance = mean((t - first) ** 2)
    size = jnp.sqrt(variance + first**2)
    centre = model.centre(first, size)
    if isinstance(model, Multinomial):
        return centre, dispersion, dispersion, 0 * dispersion
    deviation = model.at_centre(centre)[0]
    spread, size = ((a / deviation)[0, 0] ** 2 * mass / count for a in (jnp.sqrt(variance), size))
    if plan.estimated:
        # Rows that are all equal leave only their rounding as a unit.
        dispersion = jnp.maximum(spread, size * jnp.finfo(t.dtype).eps)
        dispersion = jnp.where(dispersion > 0, dispersion, 1)
    share = jnp.minimum(dispersion / spread, 0.5)
    return centre, dispersion, share, jnp.sqrt(size / dispersion / jnp.maximum(count, 1))


def prepare(plan: Plan, data: Data, present: Array | None, given: Given) -> Block:
    model = explore(plan, given.family, data.y)
    t, trials, good = each(lambda m, *rest: m.read(*rest), model, data.y, data.trials, given.whole)
    good &= jnp.isfinite(t).all(1)
    offset = None if data.offset is None else data.offset.mT
    if offset is not None:
        good &= jnp.isfinite(offset).all(1)
    for factor in jax.tree.leaves((data.weights, data.var_weights, trials)):
        good &= (factor > 0) & (factor < jnp.inf)
    precision = _product(data.var_weights, trials)
    frequency, weight = jnp.ones_like(data.x[:1, :, 0]), None
    if (keep := kept_rows(plan, model, data, present)) is not None or precision is not None:
        keep = frequency > 0 if keep is None else keep
        frequency = jnp.where(keep, _product(frequency, data.weights), 0)
        precision = None if precision is None else jnp.where(keep, precision, 1)
        weight, good = _product(frequency, precision), good | ~keep
        t = jnp.where(keep[:, None], t, 0)
        offset = None if offset is None else jnp.where(keep[:, None], offset, 0)
    count = pooled(data.across, frequency.sum(1))
    centre, unit, share, rounding = each(
        lambda *a: _summarise(plan, data.across, *a), model, t, weight, count, given.dispersion
    )
    if keep is not None:
        t = backend.unfused(jnp.where(keep[:, None], t, centre.mean))
    fits = max(map(len, jax.tree.leaves((data, present, given))))
    limit = None if data.limit is None else data.limit.mT
    packed = len(data.x) == 1 and fits > 2
    rows = Rows(data.x, t, weight, offset, limit, across=data.across, packed=packed, fits=fits)
    if plan.skips and weight is not None and data.across is None:
        rows = rows.up_to_the_last_kept()
    ridge = None
    if given.l2 is not None:
        ridge = jnp.sqrt(given.l2)[..., None] * jnp.eye(given.l2.shape[1], dtype=t.dtype)
    fit = Fit(model, rows, centre, given.dispersion, ridge, count, unit, share, rounding)
    good = pooled(data.across, good.all(1), jnp.logical_and)
    valid = jnp.broadcast_to(good & (count > 0) & (count < jnp.inf), (fits,))
    return Block(fit, valid, frequency, trials, precision)

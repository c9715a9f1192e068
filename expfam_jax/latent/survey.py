"""One pass over a fit's rows before EM: which are kept, whether they can occur, and their frame."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each
from expfam_jax.core.centring import frame_of
from expfam_jax.core.prior import Prior
from expfam_jax.core.sharding import from_all, pooled
from expfam_jax.latent.maximisation import interior
from expfam_jax.latent.records import Model, Rows, Setting
from expfam_jax.numerics import backend

_CHUNK = 4096


def by_row(truths: Bool[Array, " n"], like: Array) -> Array:
    return jnp.expand_dims(truths, range(1, like.ndim))


def weights_of(omit: bool, model: Model, rows: Rows, present: Bool[Array, " n"] | None) -> Rows:
    """With a weight of 0 for each row that is out; None if all count alike."""
    conditions = [present, None if rows.weight is None else rows.weight != 0]
    if omit or model.has_gaps:
        conditions.append(~jax.vmap(model.is_missing)(rows.x))
    if omit and rows.weight is not None:
        conditions.append(~jnp.isnan(rows.weight))
    if not (conditions := jax.tree.leaves(conditions)):
        return rows
    weight = jnp.ones(len(rows.x), rows.x.dtype) if rows.weight is None else rows.weight
    rows = rows._replace(weight=jnp.where(jnp.all(jnp.stack(conditions), 0), weight, 0))
    if rows.first is None or present is None:
        return rows
    repeats = present if rows.repeats is None else jnp.where(present, rows.repeats, 0)
    return rows._replace(
        first=jnp.where(present, rows.first, 1), repeats=repeats.astype(weight.dtype)
    )


def tidy(omit: bool, model: Model, setting: Setting, rows: Rows, present: Any) -> Rows:
    """The rows as the E-step takes them. One that is out may hold anything, so it is replaced."""
    rows = weights_of(omit, model, rows, present)
    if rows.weight is None:
        return rows
    return rows._replace(x=jnp.where(by_row(rows.weight != 0, rows.x), rows.x, setting.typical))


class Extent(NamedTuple):
    """What some rows say before any model is fitted."""

    n: Float[Array, ""]
    bad: Int[Array, ""]
    base: Float[Array, ""]
    typical: Float[Array, "*event"]
    mass: Float[Array, "*event"]  # of the places, of which the next three are
    centre: Float[Array, "*event"]
    low: Float[Any, "*event"]
    high: Float[Any, "*event"]
    unseen: dict[str, Array]

    def joined(self, other: "Extent") -> "Extent":
        """In NumPy, for the blocks of a pass. Each must have some rows."""
        mass = self.mass + other.mass
        share = other.mass / np.where(mass > 0, mass, 1)
        return self._replace(
            n=self.n + other.n,
            bad=self.bad + other.bad,
            base=self.base + other.base,
            mass=mass,
            centre=(1 - share) * self.centre + share * other.centre,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            unseen=jax.tree.map(np.logical_and, self.unseen, other.unseen),
        )

    def setting(self, model: Model, prior: Prior | None, allowed: Array) -> Setting:
        frame = frame_of(model.centring, self.centre, self.low, self.high)
        valid = (self.bad == 0) & (self.n > 0) & jnp.isfinite(self.n + self.base)
        inside = interior(model, self.centre)
        return Setting(
            valid, self.n, frame, self.typical, self.base, inside, allowed, prior, self.unseen
        )


def extent(omit: bool, model: Model, rows: Rows, present: Any) -> Extent:
    rows = weights_of(omit, model, rows, present)
    typical = rows.x[0 if rows.weight is None else (rows.weight != 0).argmax()]
    if rows.across is not None:  # that of the first device which has one
        has_one = rows.weight is None or (rows.weight != 0).any()
        found, candidates = from_all(rows.across, (jnp.asarray(has_one), typical))
        typical = candidates[found.argmax()]
    origin = jnp.nan_to_num(model.places(typical)[0], posinf=0, neginf=0)

    def of(rows: Rows) -> tuple[Any, Any]:
        weight = rows.weigh(jnp.ones(len(rows.x), rows.x.dtype))
        kept = weight != 0
        x = jnp.where(by_row(kept, rows.x), rows.x, typical)
        places = jax.vmap(model.places)(x).reshape(-1, *model.event)
        known = jnp.isfinite(places)
        shares = by_row(weight.repeat(len(places) // len(x)), places) * known
        bad = kept & ~(jax.vmap(model.is_possible)(x) & (weight > 0) & (weight < jnp.inf))
        base = jnp.where(kept, weight * jax.vmap(model.base)(x), 0).sum()
        offsets = jnp.where(known, places - origin, 0)
        sums = weight.sum(), bad.sum(), base, shares.sum(0), (shares * offsets).sum(0)
        return sums, ((-offsets).max(0), offsets.max(0))

    def join(a: Any, b: Any) -> Any:
        return jax.tree.map(jnp.add, a[0], b[0]), jax.tree.map(jnp.maximum, a[1], b[1])

    chunk = backend.current().rows_at_once(_CHUNK, typical.size)
    (n, bad, base, mass, moment), (below, above) = pooled(
        rows.across, rows.total(of, chunk, join), join
    )
    centre = origin + moment / jnp.where(mass > 0, mass, 1)
    ends = origin - below, origin + above
    return Extent(n, bad, base, typical, mass, centre, *ends, model.unidentified(rows))


def of_one(
    omit: bool, model: Model, rows: Rows, present: Any, prior: Prior | None, allowed: Array
) -> Setting:
    return extent(omit, model, rows, present).setting(model, prior, allowed)


def survey(omit: bool, rows: Rows, present: Any, per_fit: Any) -> tuple[Setting, None]:
    model, *rest = per_fit
    return each(lambda *one: of_one(omit, *one), model, rows, present, *rest), None

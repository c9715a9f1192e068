"""Where the runs of one fit begin: at given parameters, or at a clustering of the rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from expfam_jax.core.centring import Frame, Params, frame_of
from expfam_jax.core.definition import ravel
from expfam_jax.latent import members
from expfam_jax.latent.maximisation import (
    amounts,
    bounded,
    floors,
    imagined,
    maximise,
    off_the_edge,
)
from expfam_jax.latent.records import At, Model, Rows, Setting, Start, Totals

_Shares = Float[Array, "k n"]

_LLOYD = 6  # steps of k-means
_PIVOTS = 128  # rows, against which all are ranked
MOST_ROWS = 4096


def shared_frames(model: Model, setting: Setting) -> Frame:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (model.k, *a.shape)), setting.frame)


def _around(model: Model, setting: Setting, places: Float[Array, "k *event"]) -> Frame:
    shifts = jax.vmap(lambda place: frame_of(model.centring, place, place, place).shift)(places)
    return shared_frames(model, setting)._replace(shift=shifts)


def from_params(model: Model, setting: Setting, params: Params) -> tuple[Array, Array]:
    """The flat point and the shifts. The members share a frame unless that would cost digits."""
    named, probabilities = model.split(params)
    definition, frames = model.family.definition, shared_frames(model, setting)

    def local(named: Params, frame: Frame) -> Array:
        framed = model.centring is not None
        return ravel(
            definition.natural(definition.carry(named, frame.inverse()) if framed else named)
        )

    def terms(point: Array, frame: Frame) -> Array:
        return jnp.abs(point * jax.grad(lambda p: members.natural(model, p, frame)[1])(point)).sum()

    if members.can_move(model):
        places = jax.vmap(definition.centring.location)(lax.stop_gradient(named))
        own = _around(model, setting, places).shift
        sizes = jax.vmap(terms)(jax.vmap(local)(named, frames), frames)
        fine = sizes.max() * jnp.finfo(own.dtype).eps < (1e-11 if own.dtype.itemsize == 8 else 1e-4)
        frames = frames._replace(shift=jnp.where(fine, frames.shift, own))
    points = jax.vmap(local)(named, frames)
    if definition.curve is None and bounded(model).any():  # as from a probability of 0
        tiny = float(jnp.finfo(points.dtype).tiny)
        far = np.where(amounts(model), tiny**-0.5, -0.99 * np.log(tiny)).astype(points.dtype)
        points = jnp.where(bounded(model), jnp.clip(points, -far, far), points)
    logs = jnp.log(jnp.where(probabilities > 0, probabilities, floors(points.dtype)[1]))
    return setting.flat(points, logs), frames.shift


def from_totals(
    model: Model, setting: Setting, totals: Totals, frames: Frame | None = None
) -> Start:
    """The start that an M-step gives, from totals in these frames or the shared one."""
    own, dtype = frames is not None, totals.mass.dtype
    frames = shared_frames(model, setting) if frames is None else frames
    if setting.prior is not None:
        totals = jax.tree.map(jnp.add, totals, imagined(model, setting, frames))
    blank = At(
        jnp.zeros((model.k, model.layout.size), dtype), jnp.zeros_like(totals.counts), frames
    )
    top = maximise(model, setting, blank, off_the_edge(model, setting, totals))
    point, shifts = setting.flat(top.members, top.logs), frames.shift
    if own and members.gain_by_sharing(model):
        point, shifts = from_params(model, setting, model.params(At(top.members, top.logs, frames)))
    return jnp.where(top.status == 0, point, jnp.nan), shifts


def _evenly(weight: Float[Array, " n"], count: int) -> Int[Array, " count"]:
    """Rows in proportion to their weights, by steps that no period in them matches."""
    so_far = jnp.cumsum(weight)
    wanted = jnp.asarray((np.arange(count) * 0.6180339887 + 0.5) % 1, weight.dtype) * so_far[-1]
    method = "compare_all" if count <= _PIVOTS else "scan"
    return jnp.searchsorted(so_far, wanted, side="right", method=method)


def thinned(rows: Rows) -> Rows:
    """Enough rows to start from, each with a weight."""
    weight = jnp.ones(len(rows.x), rows.x.dtype) if rows.weight is None else rows.weight
    if len(weight) <= 2 * MOST_ROWS:
        return Rows(rows.x, weight)
    index = _evenly((weight > 0).astype(weight.dtype), MOST_ROWS)
    return Rows(rows.x[index], weight[index])


def _features(model: Model, setting: Setting, rows: Rows) -> Float[Array, "features n"]:
    """The first part of T, as x is for a normal and log x for a gamma, with unit variances."""
    definition = model.family.definition.full

    def of(x: Array) -> Array:
        t = definition.T(setting.frame.local(x))
        parts = t if isinstance(definition.factors, tuple) else [t]
        return ravel([jax.tree.leaves(part)[0] for part in parts])

    z, share = jax.vmap(of, 0, -1)(rows.x), rows.weight / rows.weight.sum()
    z -= (z @ share)[:, None]
    spread = jnp.sqrt(z**2 @ share)
    return z / jnp.where(spread > 0, spread, 1)[:, None]


def _ranks(z: Float[Array, "features n"], pivots: Int[Array, " some"]) -> Array:
    """The share of the pivots below each value. No scale hides another in these.

    A sort would take longer to run, and much longer to compile.
    """

    def count(index: Array, so_far: Array) -> Array:
        return so_far + jnp.sign(z - z[:, pivots[index], None])

    return 0.5 + lax.fori_loop(0, len(pivots), count, jnp.zeros_like(z)) / (2 * len(pivots))


def _cluster(
    z: Float[Array, "features n"], weight: Array, uniforms: Float[Array, "k 3"], kind: Array
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """Memberships from k-means++ seeds, and the squared distances to the centres.

    Even kinds choose their seeds greedily, and go on to k-means.
    """
    k, squares = len(uniforms), (z**2).sum(0)

    def distances(centres: Array) -> Array:
        return jnp.maximum(squares - 2 * centres @ z + (centres**2).sum(1)[:, None], 0)

    def seed(nearest: Array, uniforms: Array) -> tuple[Array, Array]:
        odds = weight * jnp.where(jnp.isinf(nearest), 1, nearest + 1e-12)
        total = jnp.cumsum(odds)
        index = jnp.minimum((total < uniforms[:, None] * total[-1]).sum(1), len(total) - 1)
        # Of a few candidates the best is taken, except by the kinds that are meant to vary.
        options = jnp.minimum(nearest, distances(z[:, index].T))
        best = jnp.where(kind % 2 == 0, (options @ weight).argmin(), 0)
        return options[best], z[:, index[best]]

    _, centres = lax.scan(seed, jnp.full_like(weight, jnp.inf), uniforms)

    def assign(centres: Array) -> Array:
        return weight * (distances(centres).argmin(0) == jnp.arange(k)[:, None])

    def improve(_: int, centres: Array) -> Array:
        shares = assign(centres)
        mass = shares.sum(1, keepdims=True)
        return jnp.where((mass > 0) & (kind % 2 == 0), shares @ z.T / mass, centres)

    centres = lax.fori_loop(0, _LLOYD, improve, centres)
    return assign(centres), distances(centres)


def clustered(
    model: Model, setting: Setting, rows: Rows, key: PRNGKeyArray, index: Array
) -> _Shares:
    """Each restart's shares, of a kind that its index picks.

    Half the restarts cut the rows into clusters. Members that differ in scale need the others,
    which work on ranks: clusters again, overlapping patches of any width, and nested shells.
    """
    k, weight = model.k, rows.weight
    uniforms = random.uniform(key, (k, 4), weight.dtype, 1e-6)  # at once, since each call compiles
    z, kind = _features(model, setting, rows), index % 8
    pivots, by_rank = _evenly(weight, _PIVOTS), (kind == 2) | (kind > 2) & (kind % 2 == 1)
    ranks = _ranks(z, pivots)
    shares, far = _cluster(jnp.where(by_rank, ranks, z), weight, uniforms[:, :3], kind)
    widths = len(z) * 10 ** (1.5 * uniforms[:, 3:] - 2.5) / k
    # The last patch of one kind takes all the rows, to catch the outliers.
    member = np.arange(k)[:, None]
    patches = jnp.where((kind == 5) & (member == k - 1), 1, jnp.exp(-((far / widths) ** 2)))
    [depth] = _ranks(((ranks - 0.5) ** 2).sum(0)[None], pivots)
    shells = jnp.floor(jnp.where(index // 8 % 2, depth**2, depth) * k * 0.999) == member
    shares = jnp.select(
        [kind == 7, by_rank & (kind != 2)], [weight * shells, weight * patches], shares
    )
    # One row's worth of the whole sample keeps a small cluster from starting as a spike. But it
    # blurs clusters that are far apart, so some restarts get little or none.
    trace = jnp.select([kind == 4, by_rank], [0, 1e-4], 1).astype(z.dtype)
    return shares + trace * weight / jnp.maximum((weight > 0).sum(), 1)


def regrouped(
    model: Model, setting: Setting, rows: Rows, shares: _Shares, key: PRNGKeyArray, index: Array
) -> _Shares:
    """A fit's shares, with two members merged and a third split along its longest axis.

    With many members, EM often ends with two in one cluster and one across two.
    """
    keen = jnp.where(index % 4 < 2, 3, 1)  # on the likeliest choice
    z, mass, eye = _features(model, setting, rows), shares.sum(1), jnp.eye(model.k, dtype=bool)
    noise = random.gumbel(key, (2 * model.k + len(z),), z.dtype)
    first, second, axis = jnp.split(noise, [model.k, 2 * model.k])
    lengths = jnp.sqrt((shares**2).sum(1))
    overlap = jnp.where(eye, 0, shares @ shares.T / jnp.outer(lengths, lengths))
    odds = jnp.where(index % 2 == 0, overlap.max(1), 1 / mass)
    freed = (first + keen * jnp.log(jnp.nan_to_num(odds))).argmax()
    # A member with very few rows is likely to be spare, so most restarts give it a turn at each of
    # the others, from the largest down.
    in_turn = (mass.min() < 0.2 * mass.mean()) & (index % 4 > 0)
    freed = jnp.where(in_turn, mass.argmin(), freed)
    shares = shares.at[overlap[freed].argmax()].add(shares[freed])
    turn = (mass > mass[:, None]).sum(1) == index - index // 4 - 1
    odds = jnp.where(
        in_turn & (turn & ~eye[freed]).any(), jnp.log(turn.astype(z.dtype)), keen * jnp.log(mass)
    )
    split = jnp.where(eye[freed], -jnp.inf, second + odds).argmax()
    own = shares[split]
    z -= (z @ own / own.sum())[:, None]
    axis = lax.fori_loop(0, 4, lambda _, axis: z @ (own * (axis @ z)) / own.sum(), axis)
    side = jax.nn.sigmoid(3 * (axis @ z) * lax.rsqrt((axis @ z) ** 2 @ own / own.sum()))
    return shares.at[freed].set(own * side).at[split].set(own * (1 - side))


def from_shares(
    model: Model, setting: Setting, rows: Rows, shares: _Shares, counts: Array
) -> Start:
    """`shares` are each member's part of each row's weight, and `counts` give the probabilities."""
    frames = None
    if members.can_move(model):
        places = jnp.tensordot(
            shares / shares.sum(1, keepdims=True), setting.frame.local(rows.x), 1
        )
        frames = _around(model, setting, setting.frame.shift + setting.frame.scale * places)

        def own_sums(frame: Frame, shares: Array) -> tuple[Array, Array]:
            return members.sums_in_frame(model, frame, rows.x, shares[None])

        found = members.by_member(model.statistic.size, own_sums, frames, shares)
        mass, sums = (a[:, 0] for a in found)
    else:
        mass, sums = members.sums_in_frame(model, setting.frame, rows.x, shares)
    return from_totals(model, setting, Totals(mass, sums, counts), frames)

"""Rows of independent columns, of one scalar family or of several."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, PRNGKeyArray, PyTree

from expfam_jax.core import calculus
from expfam_jax.core.centring import Centring, Frame, Params
from expfam_jax.core.definition import Definition
from expfam_jax.core.factors import numbered, of_column
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.inversion import closed_fit
from expfam_jax.core.support import Each

_UNMOVED = Centring(
    None,  # type: ignore[arg-type]
    params=lambda p, *_: p,
    statistic=lambda t, *_: t,
    location=lambda p: 0 * jax.tree.leaves(p)[0].sum(),
)


class _Alike:
    """Maps a function of one column over an array axis."""

    def __init__(self, family: Family) -> None:
        self.parts = [family.definition]

    def map(self, function: Callable[..., PyTree], *by_column: PyTree) -> PyTree:
        count = len(jax.tree.leaves(by_column)[0])
        spread = jax.tree.map(lambda a: a if jnp.ndim(a) else jnp.full(count, a), by_column)
        return jax.vmap(lambda *one: function(self.parts[0], *one))(*spread)

    stack = map

    def row(self, x: Any) -> Any:
        return x

    split_names = join_names = row


class _Several:
    """Maps it over a tuple."""

    def __init__(self, families: Sequence[Family]) -> None:
        self.parts = [family.definition for family in families]

    def map(self, function: Callable[..., PyTree], *by_column: PyTree) -> PyTree:
        return tuple(function(*one) for one in zip(self.parts, *by_column, strict=True))

    def stack(self, function: Callable[..., Any], *by_column: PyTree) -> Array:
        return jnp.stack(self.map(function, *by_column))

    def row(self, x: Array) -> list[Array]:
        if x.shape not in ((), (len(self.parts),)):
            raise ValueError(f"Each row must have {len(self.parts)} columns, not shape {x.shape}.")
        return list(jnp.broadcast_to(x, len(self.parts)))

    def split_names(self, params: Params) -> list[Params]:
        return [of_column(params, k) for k in range(len(self.parts))]

    join_names = staticmethod(numbered)


def _centring(columns: _Alike | _Several, kind: Any) -> Centring:
    def of(part: Definition) -> Centring:
        return part.centring or _UNMOVED

    def params(named: Params, *frame: Array) -> Params:
        given = columns.split_names(named), *map(columns.row, frame)
        return columns.join_names(columns.map(lambda part, p, *f: part.carry(p, Frame(*f)), *given))

    def statistic(t: PyTree, *frame: Array) -> PyTree:
        return columns.map(lambda part, *one: of(part).statistic(*one), t, *map(columns.row, frame))

    def location(named: Params) -> Array:
        return columns.stack(lambda part, p: of(part).location(p), columns.split_names(named))

    def rise(t: PyTree, *frame: Array) -> Array:
        given = t, *map(columns.row, frame)
        return columns.stack(lambda part, *one: of(part).log_base_measure(*one), *given).sum()

    return Centring(kind, params, statistic, location, rise)


def _family(columns: _Alike | _Several, kind: Any, **particular: Any) -> Family:
    parts = columns.parts
    if any(part.event_ndim or part.curve or part.exposure for part in parts):
        raise TypeError(
            "Each column needs a full family of numbers. For a curve, apply ef.curved to the whole."
        )

    def draw(key: PRNGKeyArray, eta: PyTree, shape: tuple[int, ...]) -> Array:
        count = len(parts) if isinstance(columns, _Several) else len(jax.tree.leaves(eta)[0])
        keys = random.split(key, count)
        draws = columns.stack(lambda part, *one: calculus.sample(part, shape, *one), keys, eta)
        return jnp.moveaxis(draws, 0, -1)

    def reframe(frame: Frame) -> dict[str, Any]:
        def one(part: Definition, eta: PyTree, *frame: Array) -> Array:
            return part.within(Frame(*frame)).A(eta)

        return {
            "log_partition": lambda eta: columns.stack(one, eta, *map(columns.row, frame)).sum()
        }

    def if_all(field: str, function: Callable[..., Any]) -> Any:
        return function if all(getattr(part, field) for part in parts) else None

    return Family(
        log_partition=lambda eta: columns.stack(Definition.A, eta).sum(),
        statistic=lambda x: columns.map(Definition.T, columns.row(x)),
        event_ndim=1,
        log_base_measure=lambda x: columns.stack(Definition.log_h, columns.row(x)).sum(),
        sampler=draw,
        to_params=lambda eta: columns.join_names(columns.map(Definition.params, eta)),
        to_natural=lambda **p: columns.map(Definition.natural, columns.split_names(p)),
        closed_form=if_all(
            "closed_form",
            lambda t: columns.join_names(columns.map(lambda part, t: closed_fit(part, t)[0], t)),
        ),
        log_density=if_all(
            "log_density",
            lambda eta, x: columns.stack(
                lambda part, *one: part.log_density(*one), eta, columns.row(x)
            ).sum(),
        ),
        entropy=lambda eta: columns.stack(
            lambda part, eta: calculus.entropy(part, (), eta), eta
        ).sum(),
        centring=_centring(columns, kind) if any(part.centring for part in parts) else None,
        reframe=reframe if any(part.reframe for part in parts) else None,
        work=lambda size: sum(part.work_at(1) for part in parts) * max(1, size // 2 // len(parts)),
        row_work=max(part.row_work for part in parts),
        **particular,
    )


@family_factory()
def independent(family: Family) -> Family:
    """Rows of any number of independent columns, each with its own member of a scalar family.

    Each part of η and each named parameter gains a first axis of columns, after the batch's.

    >>> import expfam_jax as ef
    >>> ef.fit(ef.independent(ef.families.poisson()), [[1, 10], [3, 20]]).params
    {'rate': array([ 2., 15.])}
    """
    require_family(family)
    part = family.definition
    kind = part.centring and part.centring.kind
    return _family(
        _Alike(family), kind, factors=family, support=part.support, ranges=dict(part.ranges)
    )


@family_factory()
def product(*families: Family) -> Family:
    """Rows with one independent column for each of these scalar families.

    η is the tuple of theirs. Each named parameter ends in the number of its column.

    >>> import expfam_jax as ef
    >>> both = ef.product(ef.families.poisson(), ef.families.bernoulli())
    >>> {name: p.item() for name, p in ef.fit(both, [[1, 0], [3, 1]]).params.items()}
    {'rate_0': 2.0, 'p_1': 0.5}
    """
    for family in families or [None]:
        require_family(family)
    columns = _Several(families)
    return _family(
        columns,
        tuple(part.centring and part.centring.kind for part in columns.parts),
        factors=families,
        support=Each(tuple(part.support for part in columns.parts)),
        ranges=numbered([dict(part.ranges) for part in columns.parts]),
    )

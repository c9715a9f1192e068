"""`check_family`: telling the author of a family what is wrong with it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core import measure, start
from expfam_jax.core.broadcasting import events, layout_of, parameters_and_event
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, Layout, ravel
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.measure import Density
from expfam_jax.core.mode import FLOAT64, enter
from expfam_jax.inference._bridge import log_total
from expfam_jax.numerics.linalg import independent_rows

_RAYS, _STEPS, _STEP = 8, 10, 0.2  # a step is in standard deviations of T
_DRAWS = 20_000
_SURPRISE = 6  # standard errors of a simulation
_TOLERANCE = 1e-6

_Flat = Float[np.ndarray, " d"]


@dataclasses.dataclass(frozen=True)
class FamilyCheck:
    """What `check_family` found. Print it for a report.

    Attributes:
        full_rank: whether η fills an open set and no statistic is redundant.
        problems: one sentence for each kind of fault.
        unchecked: what could not be checked, and what the family would need for it.
    """

    full_rank: bool
    problems: list[str]
    unchecked: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"Problem: {problem}" for problem in self.problems] or ["No problem was found."]
        return "\n".join(lines + [f"Not checked: {note}" for note in self.unchecked])


class _Point(NamedTuple):
    eta: _Flat
    value: float
    mean: _Flat
    hessian: Float[np.ndarray, "d d"]

    @property
    def finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self)

    @property
    def scale(self) -> _Flat:
        return np.sqrt(np.abs(np.diagonal(self.hessian)))

    @property
    def convex(self) -> bool:
        scale = np.where(self.scale > 0, self.scale, 1)
        return bool(np.linalg.eigvalsh(self.hessian / scale / scale[:, None])[0] > -_TOLERANCE)

    def __str__(self) -> str:
        return f"η = {_show(self.eta)}"


def _show(numbers: Any) -> str:
    flat = [f"{number:.6g}" for number in np.ravel(numbers)]
    return flat[0] if len(flat) == 1 else f"({', '.join(flat[:8])}{', ...' * (len(flat) > 8)})"


class _Subject:
    """A full family's functions of the flattened η, each compiled once."""

    def __init__(self, family: Family, event: tuple[int, ...]) -> None:
        self.definition, self.event = family.definition.full, event
        self.layout = layout_of(family, event)
        self.layout.require_dense()

    def compiled(self, function: Callable[..., PyTree]) -> Callable[..., Any]:
        run = jax.jit(
            lambda flat, *rest: function(self.definition, self.layout.unravel(flat), *rest)
        )
        return lambda *given: jax.tree.map(np.asarray, run(*given))

    @functools.cached_property
    def _expand(self) -> Callable[..., Any]:
        def expand(definition: Definition, eta: PyTree) -> tuple[Array, ...]:
            both = jax.value_and_grad(lambda flat: definition.A(self.layout.unravel(flat)))
            hessian, (value, mean) = jax.jacfwd(lambda a: (both(a)[1], both(a)), has_aux=True)(
                ravel(eta)
            )
            return value, mean, hessian

        return self.compiled(expand)

    def at(self, eta: _Flat) -> _Point:
        return _Point(eta, *self._expand(eta))


def _first_point(subject: _Subject) -> _Point | None:
    """A plain point at which A is smooth and convex; failing that, one at which it is finite."""
    fallback = None
    for eta in start.ladder(subject.layout).astype(float):
        if (point := subject.at(eta)).finite:
            step = 0.003 / len(eta) / np.maximum(point.scale, 0.003)
            sides = [subject.at(eta + side * step) for side in (-1, 1)]
            change = (sides[1].mean - sides[0].mean) / 2 - point.hessian @ step
            if (
                not all(side.finite for side in sides)
                or (abs(change) > 1e-3 * point.scale + 1e-12).any()
            ):
                continue  # an edge of the domain, or a kink in the formula
            if point.convex and point.scale.any():
                return point
            fallback = fallback or point
    return fallback


def _walk(subject: _Subject, origin: _Point, rng: np.random.Generator) -> list[_Point]:
    """The ends of rays from the origin, walked in steps too short to cross a pole."""
    directions = rng.normal(size=(_RAYS // 2, len(origin.eta)))
    ends = []
    for direction in (*directions, *-directions):
        point, step = origin, direction / np.where(origin.scale > 0, origin.scale, 1)
        for _ in range(_STEPS):
            length = np.sqrt(abs(step @ point.hessian @ step)) / _STEP
            length = max(length, np.max(abs(step) / np.maximum(abs(point.eta), 1)) / _STEP)
            # Looking a step further keeps the end away from the domain's edge.
            if not point.convex or not subject.at(point.eta + 3 * step / length).finite:
                break
            point = subject.at(point.eta + step / length)
        ends.append(point)
    return [point for point in ends if point.finite]


def _no_total(point: _Point, log: float, definition: Definition) -> str:
    advice = "" if definition.log_base_measure else " If h is not 1, give log_base_measure=."
    fault = f"The density does not normalise: at {point}"
    if not np.isfinite(log):
        return f"{fault} A is finite, but the density has no finite total over the support.{advice}"
    return (
        f"{fault} its total is {np.exp(log):.6g}, not 1, so A should be {point.value + log:.6g} "
        f"there and is {point.value:.6g}.{advice}"
    )


def _wrong_mean(point: _Point, mean: _Flat, source: str) -> str:
    found = f"at {point} it is {_show(point.mean)}, but {source} {_show(mean)}"
    return f"∇A is not the mean of T: {found}."


def _by_quadrature(subject: _Subject, points: list[_Point]) -> Iterator[tuple[str, str]]:
    def totals(definition: Definition, eta: PyTree) -> tuple[Array, Array]:
        density, _ = Density.of(dataclasses.replace(definition, log_density=None), eta)
        log, mean = density.total_and_mean(definition.T)
        return log, ravel(mean)

    compute = subject.compiled(totals)
    for point in points:
        log, mean = compute(point.eta)
        if not abs(log - point.value) <= _TOLERANCE * max(1, abs(point.value)):
            yield "total", _no_total(point, log - point.value, subject.definition)
        if (abs(mean - point.mean) > _TOLERANCE * (point.scale + abs(mean))).any():
            yield "mean", _wrong_mean(point, mean, "the density gives")


def _wrong_spread(point: _Point, t: Float[np.ndarray, "draws d"]) -> str | None:
    squares, variance = (t - point.mean) ** 2, point.scale**2
    allowed = np.maximum(_SURPRISE * squares.std(0) / np.sqrt(len(t)), variance / 2)
    if (abs(squares.mean(0) - variance) <= allowed + 1e-20 * point.mean**2).all():
        return None
    found = f"at {point} they are {_show(variance)}, but the sampler's draws give"
    return f"∇²A does not hold the variances of T: {found} {_show(squares.mean(0))}."


def _by_simulation(
    subject: _Subject, points: list[_Point], rng: np.random.Generator, with_total: bool
) -> Iterator[tuple[str, str]]:
    def draw(definition: Definition, eta: PyTree, seed: Array) -> tuple[Array, Array]:
        assert definition.sampler is not None
        x = definition.sampler(jax.random.key(seed), eta, (_DRAWS,)).astype(float)
        return x, jax.vmap(lambda x: ravel(definition.T(x)))(x)

    def log_prob(definition: Definition, eta: PyTree, x: Array) -> Array:
        plain = dataclasses.replace(definition, log_density=None, reframe=None)
        frame = Frame(jnp.zeros(()), jnp.ones(()))
        return jax.vmap(lambda x: plain.log_prob(eta, frame, x))(x)

    sample, density = subject.compiled(draw), subject.compiled(log_prob)
    for point in points:
        x, t = sample(point.eta, rng.integers(2**31))
        if 0.9 < np.isfinite(t).all(1).mean() < 1:
            continue  # some draws were rounded onto the edge of the support
        error = np.maximum(t.std(0), point.scale) / np.sqrt(_DRAWS)
        if not (abs(t.mean(0) - point.mean) <= _SURPRISE * error + 1e-12 * abs(point.mean)).all():
            yield "draws", _wrong_mean(point, t.mean(0), "the sampler's draws give")
        elif (off := _wrong_spread(point, t)) is not None:
            yield "draws", off
        elif with_total and subject.definition.support is not None:
            at = functools.partial(density, point.eta)
            log, error = log_total(at, x, subject.definition.support, rng)
            if abs(log) > _SURPRISE * error:
                yield "total", _no_total(point, log, subject.definition)


def _round_trip(subject: _Subject, points: list[_Point]) -> Iterator[tuple[str, str]]:
    definition = subject.definition
    there_and_back = subject.compiled(lambda d, eta: ravel(d.natural(d.params(eta))))
    closed = subject.compiled(lambda d, t: ravel(d.natural(d.closed_form(t))))
    for point in points:
        tries = {"to_natural does not undo to_params": lambda p=point: there_and_back(p.eta)}
        if definition.closed_form:
            tries["closed_form does not invert ∇A"] = lambda p=point: closed(p.mean)
        for fault, attempt in tries.items():
            # NaN stands for no answer, as where a truncated family outgrows its parent.
            if (abs((eta := attempt()) - point.eta) * point.scale > _TOLERANCE).any():
                yield fault, f"{fault}: {point} comes back as {_show(eta)}."


def _rank(family: Family, subject: _Subject, origin: _Point, theta: PyTree) -> Iterator[str]:
    free = np.asarray(independent_rows(jnp.asarray(origin.hessian)))
    if origin.convex and not free.all():
        yield (
            f"The family is not of full rank: entry {np.argmin(free)} of T (from 0, flattened) is "
            f"constant or follows from those before it, so η is not identified. Fits still work."
        )
    if family.definition.curve:
        layout = Layout.of(theta)
        slopes = jax.jacfwd(lambda a: ravel(family.definition.eta(layout.unravel(a))))(ravel(theta))
        rank = int(np.linalg.matrix_rank(np.asarray(slopes) * origin.scale[:, None]))
        if rank < len(free):
            yield (
                f"The family is not of full rank: η(θ) fills {rank} of the {len(free)} dimensions "
                "of η, so it is curved. Fits still work."
            )
        if rank < layout.size:
            yield f"θ is not identified: its {layout.size} entries move η in {rank} directions."


def _check(family: Family, given: PyTree, seed: int) -> FamilyCheck:
    definition, rng = family.definition, np.random.default_rng(seed)
    if given is None:
        event = next(events(family, (3,)), None)
        if event is None:
            raise ValueError("The statistic accepts no observation of the sizes that were tried.")
        curve = definition.curve
        given = curve.layout.unravel(jnp.array(curve.init)) if curve else None
    else:
        point, event = parameters_and_event(FLOAT64, family, given, "eta")
        if any(point.shapes()):
            raise ValueError("eta must be one parameter, not a batch.")
        given = point.tree
    subject = _Subject(family, event)
    if given is None and isinstance(definition.start, start.FixedStart):
        given = subject.layout.unravel(jnp.array(definition.start.flat))
    origin = (
        _first_point(subject)
        if given is None
        else subject.at(np.asarray(ravel(definition.eta(given))))
    )
    if origin is None or not origin.finite:
        where = (
            "any plain point that was tried. Pass eta= inside the domain"
            if origin is None
            else origin
        )
        return FamilyCheck(False, [f"A or a derivative is not finite at {where}."], [])

    points = [origin, *_walk(subject, origin, rng)]
    found, unchecked = {}, []
    if bent := [point for point in points if not point.convex]:
        found["convex"] = f"A is not convex: at {bent[0]} its Hessian has a negative eigenvalue."
    full = subject.definition
    exact = measure.is_measurable(full) and not full.exposure
    checks = [_by_quadrature(subject, points)] if exact else []
    if full.sampler:
        checks.append(_by_simulation(subject, points[:4], rng, with_total=not exact))
    if full.to_params and full.to_natural:
        checks.append(_round_trip(subject, points))
    for check in checks:
        for kind, problem in check:
            found.setdefault(kind, problem)
    needs = "a support= and a sampler=" if event else "a support="
    if not exact and not (full.sampler and full.support):
        also = "" if full.sampler else ", and whether ∇A is the mean of T"
        unchecked.append(f"whether the density normalises{also}. That needs {needs}.")
    ranks = list(_rank(family, subject, origin, given))
    full_rank = origin.convex and not any("full rank" in problem for problem in ranks)
    return FamilyCheck(full_rank, [*found.values(), *ranks], unchecked)


def check_family(family: Family, eta: PyTree = None, *, seed: int = 0) -> FamilyCheck:
    """Check that A is convex, that it normalises the density, and that ∇A is the mean of T.

    The rank, the sampler, the named parameters and the closed form are checked too. The points
    tried lie within about two standard deviations of `eta`, by default a plain point of the
    domain. Over numbers or a list of points the checks are exact to 1e-6. For other vectors they
    use the sampler, and see errors of a few percent.

    >>> import expfam_jax as ef, jax.numpy as jnp
    >>> wrong = ef.Family(jnp.exp, lambda x: x, support=ef.support.integers(0, 1))
    >>> print(check_family(wrong).problems[1])
    ∇A is not the mean of T: at η = 0 it is 1, but the density gives 0.5.
    """
    require_family(family)
    if any(np.size(leaf) != 1 for leaf in jax.tree.leaves(family)):
        raise ValueError(
            f"check_family takes one family, but {family!r} has several fixed numbers."
        )
    family, eta = jax.tree.map(lambda leaf: np.asarray(leaf).item(), family), jax.device_get(eta)
    with enter(), np.errstate(all="ignore"):
        return _check(family, eta, seed)

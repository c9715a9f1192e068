"""The distribution of one row under a fit, as a weighted sum of members of a family."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from expfam_jax.core.broadcasting import Batched, apply, reshape_batch
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition
from expfam_jax.core.family import Family
from expfam_jax.core.mode import enter
from expfam_jax.core.problem import publish
from expfam_jax.core.support import interval
from expfam_jax.latent._exponential_sum import ExponentialSum
from expfam_jax.latent.conditional import Unframed
from expfam_jax.latent.result import EMResult
from expfam_jax.mle import uncertainty
from expfam_jax.mle.result import FitResult
from expfam_jax.plot import _reading
from expfam_jax.plot._canvas import MOST_ENTRIES, Numbers

POINTS = 1024  # at which a curve is evaluated: always as many, so that it is compiled once

_HALVINGS = 48


def _eta(definition: Definition, local: PyTree, frame: Frame) -> PyTree:
    return publish(definition, frame, definition.params(local), local)[1]


def _log_density(definition: Definition, local: PyTree, frame: Frame, x: Any) -> Any:
    return uncertainty.log_prob(definition, local, None, frame, x)


def _padded(x: Float[np.ndarray, "n *event"]) -> Float[np.ndarray, "more *event"]:
    return np.resize(x, (len(x) + -len(x) % POINTS, *x.shape[1:]))


def _bisect(cdf: Any, q: Numbers, low: Numbers, high: Numbers) -> Numbers:
    for _ in range(_HALVINGS):
        middle = np.where(low > 0, np.sqrt(abs(low)) * np.sqrt(abs(high)), low / 2 + high / 2)
        shares = cdf(middle)
        low, high = np.where(shares < q, middle, low), np.where(shares < q, high, middle)
    return np.where(np.isnan(shares), np.nan, high)


class Members(NamedTuple):
    family: Family
    local: PyTree  # each member's η in its frame
    frames: Frame
    shares: Float[np.ndarray, " k"]

    @property
    def support(self) -> Any:
        return self.family.support

    @property
    def is_normalised(self) -> bool:
        """Whether that is known. With no base measure, a factor may be missing."""
        return self.family.log_base_measure is not None

    def _apply(self, function: Any, *more: Batched) -> PyTree:
        """With the batch (k, rows)."""
        own = reshape_batch((self.local, self.frames), 1, (len(self.shares), 1))
        with enter() as mode:
            return apply(mode, function, self.family, *(Batched.leading(a, 2) for a in own), *more)

    @property
    def etas(self) -> PyTree:
        return self._apply(_eta)

    def log_densities(self, x: Float[np.ndarray, "n *event"]) -> Float[np.ndarray, "k n"]:
        rows = _padded(x).reshape(-1, *self.frames.shift.shape[1:])
        return self._apply(_log_density, Batched.leading(rows, 1))[:, : len(x)]

    def log_parts(self, x: Float[np.ndarray, "n *event"]) -> Float[np.ndarray, "k n"]:
        """The logarithms of the density's terms."""
        with np.errstate(divide="ignore"):
            return np.log(self.shares)[:, None] + self.log_densities(x)

    def quantile(self, q: Numbers) -> Numbers:
        """It lies between the least and the greatest of the members' own."""
        etas, wide = self.etas, _padded(q)
        own = np.asarray(self.family.quantile(etas, wide))
        if len(own) == 1:
            return own[0, : len(q)]
        found = _bisect(
            lambda x: self.shares @ self.family.cdf(etas, x), wide, own.min(0), own.max(0)
        )
        return found[: len(q)]


class Observed(NamedTuple):
    """The same for a model whose rows are not of its family, such as a sum."""

    result: EMResult

    @property
    def support(self) -> Any:
        return interval(0) if self.is_normalised else None

    @property
    def is_normalised(self) -> bool:
        return isinstance(self.result.model, ExponentialSum)

    def log_parts(self, x: Numbers) -> Float[np.ndarray, "1 n"]:
        return self.result.log_prob(_padded(x))[None, : len(x)]

    def quantile(self, q: Numbers) -> Numbers:
        model, params = self.result.model, self.result.params
        if not isinstance(model, ExponentialSum):
            raise TypeError(f"{model!r} does not say what its rows' quantiles are.")
        first, second = params["rate1"], params.get("rate2", model.rate2)

        def cdf(x: Numbers) -> Numbers:
            """The second part has ended by x, and the first is not still running."""
            return -np.expm1(-second * x) - np.exp(self.log_parts(x)[0]) / first

        return _bisect(cdf, q, 0 * q, -np.log((1 - q) / 2) * (1 / first + 1 / second))


def _occupancy(result: EMResult) -> Float[np.ndarray, " k"]:
    """The share of the fitted rows that each state of a chain emitted."""
    rows = result._rows
    weights = np.ones(len(rows.x)) if rows.weight is None else np.nan_to_num(rows.weight)
    x = rows.x.copy()
    x[weights == 0] = np.nan
    weights = np.where(np.isnan(x).reshape(len(x), -1).any(1), 0, weights)
    lengths = np.diff(np.flatnonzero(rows.first), append=len(x))
    return weights @ result.posterior(x, lengths=lengths) / weights.sum()


def distribution(result: Any) -> Members | Observed:
    """Of one fit on the host. A limit is drawn too, if it has a density."""
    if not np.isfinite(result.log_likelihood):
        raise _reading.failure(result)
    if isinstance(result, FitResult):
        own = jax.tree.map(lambda a: a[None], (result._fit.local, result._fit.frame))
        return Members(result.family, *own, np.ones(1))  # type: ignore[call-arg]
    model, at = result.model, result._solution.at
    if not np.isfinite(members := np.asarray(at.members)).all():
        raise _reading.failure(result)
    if isinstance(model, Unframed):
        return Observed(result)
    with enter():
        local = jax.tree.map(np.asarray, model.layout.from_vectors(list(members.T)))
    if model.has_sequences:
        return Members(model.family, local, at.frames, _occupancy(result))
    shares = np.exp(at.logs[0]) if model.simplices else np.ones(1)
    return Members(model.family, local, at.frames, shares)


def member_names(result: EMResult, fitted: Any) -> list[str]:
    """For a legend, which has no room for many."""
    kind = "state" if result.model.has_sequences else "member"
    names = [f"{kind} {k} ({share:.1%})" for k, share in enumerate(fitted.shares)]
    return names if len(names) <= MOST_ENTRIES else [""] * len(names)

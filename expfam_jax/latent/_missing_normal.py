"""Normal vectors with entries that are missing at random."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.core.centring import Frame
from expfam_jax.families import multivariate_normal
from expfam_jax.families._multivariate_normal import to_precision
from expfam_jax.latent import starts, stopping
from expfam_jax.latent.model import Model
from expfam_jax.latent.records import At, Rows, Setting, Start, Totals
from expfam_jax.numerics import backend, definite, triangular

_HELD = 2**17  # entries of the rows' conditional covariances
_PIECE = 2**16  # rows that are condensed at once


def _with_the_same_moments(x: np.ndarray, weight: np.ndarray) -> tuple[Any, Any] | None:
    """Two rows for each column that was seen, and their weights; None if rounding would show."""
    seen, mass = ~np.isnan(x[0]), weight.sum(dtype=float)
    count, share = seen.sum(), weight / mass
    if not count:
        return None
    offsets = np.subtract(x[:, seen], origin := x[0, seen], dtype=float)
    centre = share @ offsets
    root: Any = np.linalg.qr((offsets - centre) * np.sqrt(share)[:, None], "r")
    found = np.full((2 * count, len(seen)), np.nan)
    found[:, seen] = origin + (centre + np.sqrt(count) * np.vstack([root, -root]))
    # In standard errors. That of each of so many rows would have averaged out.
    rounding = np.finfo(x.dtype).eps * np.abs(found[:, seen]).max(0) * np.sqrt(mass)
    if (rounding > 0.1 * stopping.default_distance(x.dtype) * np.abs(root.diagonal())).any():
        return None
    return found, np.full(len(found), mass / len(found))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class MissingNormal(Model):
    has_gaps = True

    def __repr__(self) -> str:
        return "missing_normal()"

    @property
    def row_work(self) -> int:
        return math.prod(self.event) ** 2

    @property
    def requirement(self) -> str:
        return "finite numbers, or NaN for a gap"

    def is_missing(self, x: Array) -> Bool[Array, ""]:
        return jnp.isnan(x).all()

    def is_possible(self, x: Array) -> Bool[Array, ""]:
        return ~jnp.isinf(x).any()

    def _given(self, at: At, x: Float[Array, "n p"]) -> tuple[Array, Array, Array]:
        """Each row's log-density, its filled form, and the root of the gaps' covariance.

        The rows are last, and all is in the frame.
        """
        frame = Frame(at.frames.shift[0], at.frames.scale[0])
        linear, packed = self.layout.unravel(at.members[0])
        precision, gaps = to_precision(packed), jnp.isnan(x).T
        mean = definite.solve(precision, linear)
        seen = jnp.where(gaps, 0, (frame.local(jnp.nan_to_num(x)) - mean).T)
        found = triangular.reduce(
            jnp.broadcast_to(precision[..., None], (len(mean), *gaps.shape)), gaps
        )
        pull = (found.root * (precision @ seen)[:, None]).sum(0)
        filled = seen - (found.root * pull).sum(1)
        log_det = definite.log_det(precision) - found.log_det
        units = (jnp.log(frame.scale) + math.log(2 * math.pi) / 2) @ (~gaps).astype(x.dtype)
        logs = (log_det - (filled * (precision @ filled)).sum(0)) / 2 - units
        return logs, filled + mean[:, None], found.root

    @property
    def _chunk(self) -> int:
        in_cache = max(16, min(512, _HELD // self.row_work))
        return backend.current().rows_at_once(in_cache, 8 * self.row_work)

    def expect(self, at: At, rows: Rows) -> tuple[Float[Array, ""], Totals]:
        def of(rows: Rows) -> tuple[Array, Totals]:
            logs, filled, root = self._given(at, rows.x)
            squares = rows.weigh(filled) @ filled.T + jnp.einsum(
                "ikn,jkn->ij", rows.weigh(root), root
            )
            sums = jnp.concatenate([rows.weigh(filled).sum(1), definite.pack(squares)])
            mass = rows.weigh(jnp.ones_like(logs)).sum()
            return rows.weigh(logs).sum(), Totals(mass[None], sums[None], jnp.zeros_like(at.logs))

        return rows.total(of, self._chunk)

    def condensed(self, rows: Rows) -> Rows:
        """The E-step is quadratic in a row, so rows with the same gaps count by two moments."""
        x, weight = rows.weighted()
        patterns = np.packbits(np.isnan(x), axis=1)
        order = np.lexsort(patterns.T)
        changes = np.diff(patterns[order], axis=0).any(1) | (np.arange(1, len(x)) % _PIECE == 0)
        edges = np.r_[0, 1 + np.flatnonzero(changes), len(x)]
        alone, parts = np.ones(len(x), bool), []
        for run in np.flatnonzero(np.diff(edges) > 32 * x.shape[1]):
            index = order[edges[run] : edges[run + 1]]
            if part := _with_the_same_moments(x.take(index, 0), weight[index]):
                alone[index] = False
                parts.append(part)
        xs, weights = zip(*parts, (x[alone], weight[alone]), strict=True)
        return Rows(np.concatenate(xs, dtype=x.dtype), np.concatenate(weights, dtype=x.dtype))

    def start(self, setting: Setting, rows: Rows, key: PRNGKeyArray, index: Array) -> Start:
        """Independent columns, each with the variance of its own entries."""
        local = setting.frame.local(rows.x).T
        seen = rows.weigh(~jnp.isnan(local)).sum(1)
        variance = rows.weigh(jnp.nan_to_num(local) ** 2).sum(1) / seen
        squares = definite.pack(jnp.diag(jnp.where(variance > 0, variance, 1)))
        sums = jnp.concatenate([jnp.zeros_like(variance), squares])[None]
        return starts.from_totals(
            self, setting, Totals(jnp.ones_like(sums[:, 0]), sums, sums[:0, :1])
        )

    def _by_row(self, at: At, rows: Rows) -> Any:
        def of(x: Array) -> tuple[Array, Array]:
            logs, filled, _ = self._given(at, x[None])
            return logs[0], jnp.where(
                jnp.isnan(x), at.frames.shift[0] + at.frames.scale[0] * filled[:, 0], x
            )

        return jax.lax.map(of, rows.x, batch_size=self._chunk)

    def log_probs(self, at: At, rows: Rows) -> Float[Array, " n"]:
        return self._by_row(at, rows)[0]

    def predictions(self, at: At, rows: Rows) -> Float[Array, "n p"]:
        """The rows, with each gap filled by its mean given the rest."""
        return self._by_row(at, rows)[1]

    posteriors = predictions

    def unidentified(self, rows: Rows) -> dict[str, Array]:
        seen = rows.weigh(~jnp.isnan(rows.x).T).astype(rows.x.dtype)
        together = seen @ seen.T > 0
        return {"mean": ~jnp.diagonal(together), "covariance": ~together}


def missing_normal() -> MissingNormal:
    """Normal vectors in which NaN is a gap, missing at random. A row of gaps alone is left out.

    The parameters are `mean` and `covariance`.
    """
    return MissingNormal(multivariate_normal())

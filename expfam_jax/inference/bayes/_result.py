"""The result of `posterior`."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from expfam_jax.core import tables, tails
from expfam_jax.core.broadcasting import observations, reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.prior import Prior
from expfam_jax.core.results import Result, tail_of
from expfam_jax.core.status import Status, has_gaps
from expfam_jax.inference.bayes import _failures, _solved
from expfam_jax.inference.bayes._evidence import of_update, predictive
from expfam_jax.inference.bayes._knowledge import Update, flat, in_mode
from expfam_jax.inference.bayes._solved import Method, Solved
from expfam_jax.mle.result import FitResult
from expfam_jax.numerics.draws import key_data


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior(Result):
    """A batch of posteriors. Every field leads with the batch's axes, and no rows are kept.

    After a conjugate prior it is an `ef.Prior` too, with the updated `statistic` and `count`.
    """

    _update: Update
    _solved: Solved
    method: Method = dataclasses.field(metadata={"static": True})
    _labels: Labels = dataclasses.field(metadata={"static": True})

    @property
    def family(self) -> Family:
        return self._update.now.family

    @property
    def status(self) -> Int[Array, "*batch"]:
        """How the search for each mode ended. An improper posterior has `NO_MLE`."""
        return self._solved.status

    @property
    def n(self) -> Float[Array, "*batch"]:
        """The sum of the weights of the real rows, those of earlier updates included."""
        return self._update.now.moments.count

    @property
    def eta(self) -> PyTree:
        """The mode of the density in η."""
        return self._solved.eta

    @property
    def mode(self) -> Params:
        """The named parameters at `eta`."""
        return dict(self._solved.params)

    def _flat(self, mode: Mode) -> Solved:
        return flat(in_mode(mode, self._solved), self.status.shape)

    def _integral(self, mode: Mode) -> Float[Array, " fits"]:
        return _solved.each(mode, _solved.integral, self.method, self._flat(mode).target)[0]

    def _log_total(self, mode: Mode) -> tuple[Array, ...]:
        """What a numerical method needs besides the targets."""
        if self.method == "exact":
            return ()
        return (in_mode(mode, self._on_first_use(Posterior._integral)),)

    def _ask(
        self, mode: Mode, kernel: Callable[..., Params], *given: Any, **options: Any
    ) -> Params:
        given += self._log_total(mode) if self.method == "quadrature" else ()
        found = _solved.each(mode, kernel, self.method, self._flat(mode).target, *given, **options)
        return reshape_batch(found, 1, self.status.shape)

    def _gaps(self, found: PyTree) -> np.ndarray:
        """The fits that have a NaN which their status does not explain."""
        return has_gaps(found, self.status.ndim) & (np.asarray(self.status) == Status.CONVERGED)

    def _told(self, found: PyTree, reason: str = _failures.UNRESOLVED) -> PyTree:
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(found)):
            _failures.warn({reason: self._gaps(found)}, self._labels)
        return found

    def _evidence(self, mode: Mode) -> Float[Array, "*batch"]:
        update = in_mode(mode, self._update)
        return of_update(mode, self.method, update, self._flat(mode), self._log_total(mode))

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """The log-density of this update's rows under its prior; NaN if that is improper."""
        return self._told(self._on_first_use(Posterior._evidence), _failures.NO_EVIDENCE)

    @property
    def evidence(self) -> Float[Array, "*batch"]:
        with enter(self) as mode, np.errstate(over="ignore"):
            return mode.output(mode.xp.exp(self.log_evidence))

    def _mean(self, mode: Mode) -> Params:
        return self._ask(mode, _solved.mean)

    @property
    def mean(self) -> Params:
        """The posterior means of the named parameters. Laplace's are the `mode`."""
        return self._told(dict(self._on_first_use(Posterior._mean)))

    def _ends(self, mode: Mode, tail: float) -> Params:
        q = mode.xp.broadcast_to(mode.floats(np.array([tail, 1 - tail])), (self.status.size, 2))
        searches = tails.WORK if self.method == "exact" else 1
        return self._ask(mode, _solved.ends, q, times=searches)

    def credible_interval(self, level: float = 0.95) -> Params:
        """Equal-tailed intervals for the named parameters, with the two ends on a last axis."""
        return self._told(dict(self._on_first_use(Posterior._ends, float(tail_of(level)))))

    def sample(self, key: PRNGKeyArray | int, n: int) -> Params:
        """Draws of the named parameters, each shaped `(*batch, n, ...)`.

        `key` is a JAX key, or an integer seed where NumPy should come out.
        """
        if (n := operator.index(n)) < 1:
            raise ValueError(f"n must be at least 1, not {n}.")
        with enter(self, key) as mode:
            keys = mode.xp.asarray(jax.random.split(key_data(key), self.status.size))
            found = self._ask(mode, _solved.draws, keys, static=(n,), times=n)
            return self._told(dict(mode.output(found)))

    def log_predictive(self, x: Any, groups: Any = None) -> Float[Array, "*batch rows"]:
        """The posterior predictive log-density of each new row alone.

        Rows are laid out as for `fit`, and rows without batch axes go to all. With `groups`, each
        row is scored by the posterior of its own label.
        """
        with enter(self, x) as mode:
            batch, known = self.status.shape, in_mode(mode, self._update.now)
            x = FitResult._in_fitted_columns(self, mode, x)  # type: ignore[arg-type]
            rows, event = observations(mode, self.family.definition, x)
            if event != (fitted := known.moments.centre.shape[len(batch) :]):
                raise ValueError(
                    f"The posterior is of observations of shape {fitted}, not {event}."
                )
            places: np.ndarray = np.arange(math.prod(batch)).reshape(batch)
            [row_axes] = rows.shapes()
            if groups is not None:
                places = places.take(FitResult._positions(self, groups, row_axes), -1)  # type: ignore[arg-type]
            elif row_axes:
                places = places[..., None]
            given = flat(known, batch), self._flat(mode), self._log_total(mode)
            found, lost = predictive(mode, self.method, *given, places, rows)
            if not mode.traced:
                _failures.warn({_failures.UNRESOLVED: np.asarray(lost)}, Labels())
            return mode.output(found)

    def __getitem__(self, key: Any) -> "Posterior":
        """Groups by label or mask; else columns likewise; else part of the batch by index."""
        place, labels = self._labels.choose(key, self.status.shape)
        per_fit = dataclasses.replace(self, _update=self._update._replace(before=None))
        part = jax.tree.map(lambda leaf: leaf[place], per_fit)
        update = part._update._replace(before=self._update.before)
        return dataclasses.replace(part, _update=update, _labels=labels)

    def _numbers(self, level: float) -> tuple[dict[str, tables.Table], np.ndarray]:
        """The named parameters' entries under each heading, and the log evidence."""
        ends = self._on_first_use(Posterior._ends, float(tail_of(level)))
        low, high = (jax.tree.map(operator.itemgetter((..., end)), ends) for end in (0, 1))
        parts = {"mode": self.mode, "mean": self._on_first_use(Posterior._mean)}
        parts |= {"low": low, "high": high}
        entries = {name: tables.entries(part, self.status.shape) for name, part in parts.items()}
        return entries, np.asarray(self._on_first_use(Posterior._evidence))

    def _table(self, level: float) -> tables.Table:
        entries, log_evidence = self._numbers(level)
        numbers = {"status": tables.status_names(self.status), "n": np.ravel(self.n)}
        for name in entries["mode"]:
            numbers |= {f"{name}_{heading}": part[name] for heading, part in entries.items()}
        numbers["log_evidence"] = log_evidence.ravel()
        return tables.with_labels(self._labels.table(self.status.shape), numbers)

    def to_frame(self, library: str | None = None, level: float = 0.95) -> Any:
        """One row per fit, in a frame of `library`: by default the one that came in, or pandas."""
        return tables.to_frame(self._table(level), library or self._labels.library)

    def summary(self, level: float = 0.95) -> str:
        """A report in plain text: the parameters of one posterior, or the first rows of a batch."""
        (entries, log_evidence), batch = self._numbers(level), self.status.shape
        notes = list(_failures.reasons(np.asarray(self.status)))
        notes += [_failures.NO_EVIDENCE] * bool(self._gaps(log_evidence).any())
        shaped = jax.tree.map(lambda column: column.reshape(batch), entries)
        notes += [_failures.UNRESOLVED] * bool(self._gaps(shaped).any())
        if batch:
            return tables.report(repr(self), self._table(level), notes)
        headings = "mode", "mean", f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%"
        table = {"": np.array(list(entries["mode"]))}
        for heading, part in zip(headings, entries.values(), strict=True):
            table[heading] = np.concatenate([part[name] for name in entries["mode"]])
        title = f"Posterior of {self.family!r}: {self.method}, n = {self.n:g}"
        return tables.report(title, table, [f"log evidence {log_evidence:.6g}", *notes])

    def __repr__(self) -> str:
        if not self._is_concrete:
            return "Posterior(traced)"
        head = f"Posterior({self.family!r}, {self.method}"
        if self.status.ndim:
            return f"{head}, batch={self.status.shape}, {tables.status_counts(self.status)})"
        shown = list(tables.entries(self.mode, ()).items())
        values = ", ".join(f"{name}={value[0]:.6g}" for name, value in shown[:8])
        status = f", {Status(int(self.status)).name}" * bool(self.status)
        return f"{head}{status}, mode: {values}{', ...' * (len(shown) > 8)})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ConjugatePosterior(Posterior, Prior):
    """The posterior of a conjugate prior, which is one again."""

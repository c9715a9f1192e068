"""The result of `fit`."""

import dataclasses
import functools
import math
import operator
import statistics
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core import intake, inversion, tables
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import Batched, apply, observations, reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Layout
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Labels, label_columns
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.results import Result, tail_of
from expfam_jax.core.status import Status
from expfam_jax.mle import profile, uncertainty
from expfam_jax.mle.uncertainty import Fitted

_BY_COLUMN = (uncertainty.standard_errors, profile.of_params)


class Estimate(NamedTuple):
    """A function of a fit's parameters, with its delta-method error and Wald interval."""

    value: PyTree
    stderr: PyTree
    low: PyTree
    high: PyTree


def normal_quantile(level: float) -> float:
    return -statistics.NormalDist().inv_cdf(tail_of(level))


class NamedResult(Result):
    """A result with `params`, `stderr`, `confint` and a `_title`."""

    @staticmethod
    def _in_range(scale: str) -> bool:
        if scale not in ("range", "linear"):
            raise ValueError(f"scale must be 'range' or 'linear', not {scale!r}.")
        return scale == "range"

    def to_frame(self: Any, library: str | None = None) -> Any:
        """One row per fit, in a frame of `library`: by default the one that came in, or pandas."""
        return tables.to_frame(self._table(), library or self._labels.library)

    def _table(self: Any) -> dict[str, np.ndarray]:
        batch = self.status.shape
        estimates, errors = (tables.entries(part, batch) for part in (self.params, self.stderr))
        numbers = {"status": tables.status_names(self.status), "n": np.ravel(self.n)}
        for name, values in estimates.items():
            numbers |= {name: values, f"{name}_stderr": errors[name]}
        numbers["log_likelihood"] = np.ravel(self.log_likelihood)
        return tables.with_labels(self._labels.table(batch), numbers)

    def summary(self: Any, level: float = 0.95) -> str:
        """A report in plain text: the estimates of one fit, or the first rows of a batch."""
        if self.status.ndim:
            return tables.report(repr(self), self._table(), tables.advice(self.status))
        estimates = tables.entries(self.params, ())
        ends = self.confint(level)
        columns = {"estimate": self.params, "stderr": self.stderr} | {
            f"{50 + sign * 50 * level:g}%": jax.tree.map(operator.itemgetter((..., end)), ends)
            for end, sign in enumerate((-1, 1))
        }
        table = {"": np.array(list(estimates))}
        for heading, part in columns.items():
            values = tables.entries(part, ())
            table[heading] = np.concatenate([values[name] for name in estimates])
        title = f"{self._title}: {Status(int(self.status)).name}, n = {self.n:g}"
        fit = f"log-likelihood {self.log_likelihood:.6g}, AIC {self.aic:.6g}, BIC {self.bic:.6g}"
        return tables.report(title, table, [fit, *tables.advice(self.status)])

    def __repr__(self: Any) -> str:
        if not self._is_concrete:
            return f"{type(self).__name__}(traced)"
        if self.status.ndim:
            counts = tables.status_counts(self.status)
            return f"{type(self).__name__}({self._title}, batch={self.status.shape}, {counts})"
        shown = list(tables.entries(self.params, ()).items())
        values = ", ".join(f"{name}={value[0]:.6g}" for name, value in shown[:8])
        status = Status(int(self.status)).name
        return (
            f"{type(self).__name__}({self._title}, {status}, {values}{', ...' * (len(shown) > 8)})"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult(NamedResult):
    """A batch of fits. Every field leads with the batch's axes, and no rows of data are kept."""

    family: Family
    _fit: Fitted
    _labels: Labels = dataclasses.field(metadata={"static": True})

    @property
    def status(self) -> Int[Array, "*batch"]:
        """How each fit ended, as values of `Status`."""
        return self._fit.status

    @property
    def n_iter(self) -> Int[Array, "*batch"]:
        """The trial points that Newton's method evaluated; 0 under a closed form."""
        return self._fit.n_iter

    @property
    def n(self) -> Float[Array, "*batch"]:
        """The sum of the weights of the rows that were used."""
        return self._fit.n

    @property
    def eta(self) -> PyTree:
        return self._fit.eta

    @property
    def params(self) -> Params:
        return dict(self._fit.params)

    @property
    def log_likelihood(self) -> Float[Array, "*batch"]:
        """Of the data alone, also where there is a prior."""
        return self._fit.log_likelihood

    @property
    def df(self) -> Int[Array, "*batch"]:
        """The number of free parameters: the rank of the statistic."""
        ndim, masks = self.status.ndim, jax.tree.leaves(self._fit.free)
        counts = (mask.sum(tuple(range(ndim, mask.ndim)), dtype=np.int32) for mask in masks)
        return functools.reduce(operator.add, counts)

    def _each_fit(
        self, mode: Mode, kernel: Callable[..., PyTree], *static: Hashable, shared: Any = ()
    ) -> PyTree:
        batch = self.status.shape
        layout = Layout.of(self._fit.local, len(batch))
        definition = self.family.definition
        cost = 2 * layout.size**2 + inversion.expansion_work(definition, layout)
        if definition.factors is not None and kernel in _BY_COLUMN:
            cost = inversion.cost(definition, layout)
        else:
            layout.require_dense()
        fits = jax.tree.map(mode.xp.asarray, (self.family, self._fit))
        fits = reshape_batch(fits, len(batch), (math.prod(batch),))
        found = map_fits(mode, kernel, fits, cost=cost, static=static, shared=shared)
        return reshape_batch(found, 1, batch)

    @property
    def stderr(self) -> Params:
        """The standard errors of `params`, from the information at the fit."""
        return dict(self._on_first_use(FitResult._each_fit, uncertainty.standard_errors))

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        """The covariance of the flattened `eta`. A redundant entry is held fixed, so has zeros."""
        return self._on_first_use(FitResult._each_fit, uncertainty.covariance_of_eta)

    def confint(
        self,
        level: float = 0.95,
        *,
        method: Literal["wald", "profile"] = "wald",
        scale: Literal["range", "linear"] = "range",
    ) -> Params:
        """Intervals for `params`, with the two ends on a last axis.

        Wald's interval of a positive parameter is made on the log scale and that of a probability
        on the logit scale, so each stays in its range. `scale="linear"` gives
        estimate ± z · stderr.

        A profile interval follows the likelihood, with any prior, and is the same on every scale.
        It also bounds an estimate at the edge, such as a rate of 0, on one side.
        """
        if method not in ("wald", "profile"):
            raise ValueError(f"method must be 'wald' or 'profile', not {method!r}.")
        static = (self._in_range(scale),)
        with enter(self) as mode:
            if method == "profile":
                roots = mode.floats(normal_quantile(level) * np.array([-1, 1]))
                return dict(mode.output(self._profile(mode, profile.of_params, shared=(roots,))))
            z = Batched.scalars(mode.dtype.type(normal_quantile(level)))
            both = (self._fit.params, OrderedDict(self.stderr))
            given = (Batched.leading(part, self.status.ndim) for part in both)
            return dict(apply(mode, uncertainty.intervals, self.family, *given, z, static=static))

    def _profile(
        self, mode: Mode, kernel: Callable[..., PyTree], *static: Hashable, shared: Any
    ) -> PyTree:
        """A kernel of `mle.profile`, and a warning of what it did not find."""
        if self.is_profile:
            raise ValueError(
                "With its size free, the negative binomial's likelihood needs the rows, which a "
                "result does not keep. Use Wald's intervals, or fit with size= to profile the mean."
            )
        found = self._each_fit(mode, kernel, *static, shared=shared)
        if not mode.traced:
            profile.warn_of_gaps(found, self._fit, self._labels.name)
        return found

    def estimate(self, fn: Callable[[PyTree], PyTree], level: float = 0.95) -> Estimate:
        """Any JAX function of one fit's `eta`, with its standard error and interval."""
        z = normal_quantile(level)
        with enter(self) as mode:
            value, error = mode.output(self._each_fit(mode, uncertainty.function_of_eta, fn))
            low, high = (jax.tree.map(lambda v, e, k=k: v + k * e, value, error) for k in (-z, z))
            return Estimate(value, error, low, high)

    def log_prob(self, x: Any, groups: Any = None) -> Float[Array, "*batch rows"]:
        """The log-density of new rows, laid out as for `fit`; rows without batch axes go to all.

        With `groups`, each row is scored by the fit of its own label.
        """
        with enter(self, x) as mode:
            x = self._in_fitted_columns(mode, x)
            rows, event = observations(mode, self.family.definition, x)
            fit, ndim = self._fit, self.status.ndim
            if event != (fitted := fit.frame.shift.shape[ndim:]):
                raise ValueError(f"The fit is of observations of shape {fitted}, not {event}.")
            model = mode.floats((self.family, fit.local, fit.drift, fit.frame))
            row_axes = rows.shapes()[0]
            if groups is not None:
                place = (slice(None),) * (ndim - 1) + (self._positions(groups, row_axes),)
                model = jax.tree.map(lambda leaf: leaf[place], model)
            elif row_axes:
                model, ndim = reshape_batch(model, ndim, (*self.status.shape, 1)), ndim + 1
            parts = (Batched.leading(part, ndim) for part in model[1:])
            return apply(mode, uncertainty.log_prob, model[0], *parts, rows)

    def _in_fitted_columns(self, mode: Mode, x: Any) -> Any:
        """A frame as an array laid out like the fitted one, its columns matched by name."""
        table = intake.as_table(x)
        if not intake.is_frame(table):
            return x
        names = self._labels.parts if self.columns is None else self.columns.tolist()
        values = intake.numbers(mode, intake.in_order(table, names, "x") if names else table, "x")
        return values if self.family.event_ndim else values.T

    def _positions(self, groups: Any, row_axes: tuple[int, ...]) -> Int[np.ndarray, " rows"]:
        if self._labels.groups is None or not row_axes:
            raise ValueError("groups= needs a result that was fitted by groups, and rows in x.")
        return self._labels.groups.locate(label_columns(groups, row_axes[-1]))

    def _part(self, key: Any) -> "FitResult":
        place, labels = self._labels.choose(key, self.status.shape)
        family, fit = jax.tree.map(lambda leaf: leaf[place], (self.family, self._fit))
        return FitResult(family, fit, labels)

    @property
    def is_profile(self) -> bool:
        """Whether `family` holds an estimate too, as after `negative_binomial()` with no size."""
        return self._fit.errors is not None

    @property
    def _title(self) -> str:
        """The family as it was given."""
        return f"{self.family.name}()" if self.is_profile else repr(self.family)

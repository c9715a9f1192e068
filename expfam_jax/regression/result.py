"""The result of `glm`."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core import tables
from expfam_jax.core.arrangement import flatten
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.results import Result, tail_of
from expfam_jax.regression import measures, prediction, profile, report, solving, student
from expfam_jax.regression.arguments import one_of
from expfam_jax.regression.measures import Measures, Residual
from expfam_jax.regression.prediction import Interval, Scale
from expfam_jax.regression.problem import Problem
from expfam_jax.regression.solution import Solution

_PerFit = Float[Array, "*batch"]
_PerCoefficient = Float[Array, "*batch p"]  # a multinomial has an axis of classes before the last


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GLMResult(Result):
    """A batch of regressions. Every field leads with the batch's axes.

    It keeps a copy of the rows, from which deviances and residuals are computed on first use.
    """

    _solution: Solution
    _problem: Problem

    @property
    def status(self) -> Int[Array, "*batch"]:
        """How each fit ended, as values of `Status`."""
        return self._solution.status

    @property
    def _labels(self) -> Labels:
        return self._problem.about.labels

    @property
    def n_iter(self) -> Int[Array, "*batch"]:
        """The trial points that Newton's method evaluated."""
        return self._solution.n_iter

    @property
    def n(self) -> _PerFit:
        """The sum of the frequencies of the rows that were used."""
        return self._solution.n

    @property
    def family(self) -> Family:
        """The family; for a negative binomial, with its fitted size."""
        return self._problem.given.family

    @property
    def names(self) -> tuple[str, ...]:
        """Of the columns."""
        return self._problem.about.names

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """Of a multinomial response. `coef` has a row for each but the first."""
        return self._problem.about.classes

    @property
    def has_sandwich(self) -> bool:
        """Whether `cov` is a sandwich, which does not trust the model's variance."""
        return self._problem.about.options.cov != "model" or self._problem.data.cluster is not None

    @property
    def is_quasi(self) -> bool:
        """Whether `dispersion=` has overruled the family's own, which leaves no likelihood."""
        return self._problem.about.quasi

    @property
    def _terms(self) -> list[str]:
        """The names of the flattened coefficients."""
        classes = [f"[{label}]" for label in self.classes[1:]] if self.classes else [""]
        return [f"{name}{label}" for label in classes for name in self.names]

    def _by_coefficient(self, flat: Any) -> Any:
        """An array whose first axis after the batch runs over the padded coefficients."""
        batch, width = self.status.shape, self._problem.data.x.shape[-1]
        if self.classes:
            flat = flat.reshape(*batch, len(self.classes) - 1, width, *flat.shape[len(batch) + 1 :])
        place = (slice(None),) * (len(batch) + bool(self.classes)) + (slice(len(self.names)),)
        return flat if width == len(self.names) else flat[place]

    @property
    def coef(self) -> _PerCoefficient:
        return self._by_coefficient(self._solution.coef)

    @property
    def stderr(self) -> _PerCoefficient:
        return self._by_coefficient(self._solution.stderr)

    def _covariance_root(self, mode: Mode) -> Float[Any, "*batch d _"]:
        s, size = jax.tree.map(mode.xp.asarray, self._solution), self._problem.predictors
        root = mode.xp.where(mode.xp.isnan(s.stderr)[..., None], np.nan, s.spread)
        shape = *self.status.shape, size * len(self.names), root.shape[-1]
        return self._by_coefficient(root).reshape(shape)

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        """Of the flattened `coef`; NaN in the row and column of one that has no error."""
        with (
            enter(self) as mode,
            jax.default_matmul_precision("highest"),
            np.errstate(all="ignore"),
        ):
            root = self._covariance_root(mode)
            return mode.output(root @ root.mT)

    @property
    def dispersion(self) -> _PerFit:
        return self._solution.dispersion

    def _of_size(self, value: Any) -> Any:
        if not self._problem.about.plan.size:
            raise AttributeError("Only a fit of negative_binomial(), with no size given, has this.")
        return value

    @property
    def size(self) -> _PerFit:
        """The negative binomial's estimated size, R's θ: the variance is mean + mean² / size."""
        return self._of_size(self._solution.size)

    @property
    def size_stderr(self) -> _PerFit:
        return self._of_size(self._solution.size_stderr)

    @property
    def df(self) -> _PerFit:
        """The number of parameters, with a size or dispersion. Under a ridge, the effective one."""
        plan = self._problem.about.plan
        extra = bool(plan.size) or plan.estimated and measures.has_dispersion(self._problem.given)
        return self._solution.df + int(extra)

    @property
    def df_residual(self) -> _PerFit:
        return self.n - self._solution.df

    def _measure(self, mode: Mode, function: Any, *static: Any) -> tuple[PyTree, PyTree]:
        return solving.measure(mode, self._problem, self._solution, function, *static)

    def _measures(self, mode: Mode) -> Measures:
        return self._measure(mode, measures.totals, self._problem.about.options)[0]

    @property
    def deviance(self) -> _PerFit:
        return self._on_first_use(type(self)._measures).deviance

    @property
    def pearson_chi2(self) -> _PerFit:
        return self._on_first_use(type(self)._measures).pearson_chi2

    @property
    def log_likelihood(self) -> _PerFit:
        """Without any penalty; NaN for a quasi-likelihood."""
        return self._on_first_use(type(self)._measures).log_likelihood

    def _null_deviance(self, mode: Mode) -> _PerFit:
        return solving.null_deviance(mode, self._problem, self._solution)

    @property
    def null_deviance(self) -> _PerFit:
        """That of the offset and, if the design has a constant column, an intercept."""
        return self._on_first_use(type(self)._null_deviance)

    @property
    def _degrees(self) -> Any:
        """Of Student's t where the dispersion is estimated, and otherwise None."""
        return self.df_residual if self._problem.about.plan.estimated else None

    def _quantile(self, mode: Mode, level: float) -> Any:
        found = student.quantile(mode, self._degrees, tail_of(level))
        return mode.xp.broadcast_to(found, self.status.shape)

    def _spread(self, per_fit: Any) -> Any:
        return per_fit.reshape(per_fit.shape + (1,) * (self.coef.ndim - per_fit.ndim))

    @property
    def statistic(self) -> _PerCoefficient:
        """Each coefficient over its standard error."""
        with np.errstate(all="ignore"):
            return self.coef / self.stderr

    @property
    def pvalues(self) -> _PerCoefficient:
        """Two-sided, from t where the dispersion is estimated and otherwise from the normal."""
        with enter(self) as mode:
            degrees = jax.tree.map(self._spread, self._degrees)
            return mode.output(student.both_tails(mode, degrees, self.statistic))

    def confint(
        self, level: float = 0.95, *, method: Literal["wald", "profile"] = "wald"
    ) -> Float[Array, "*batch p 2"]:
        """Intervals for `coef`, with the two ends on a last axis.

        A profile interval follows the likelihood, with any penalty, so it also bounds an infinite
        coefficient on one side. It costs about ten refits for each coefficient.
        """
        one_of("method", method, ("wald", "profile"))
        with enter(self) as mode:
            quantile = self._quantile(mode, level)
            if method == "wald":
                half = self._spread(mode.xp.asarray(quantile)) * self.stderr
                return mode.output(mode.xp.stack([self.coef - half, self.coef + half], -1))
            batch = self.status.shape
            ends = self._profiles(mode).intervals(np.ravel(quantile))
            return mode.output(mode.xp.asarray(self._by_coefficient(reshape_batch(ends, 1, batch))))

    def _require_rows(self, purpose: str) -> None:
        """A streamed result, which keeps none, raises here."""

    def _profiles(self, mode: Mode) -> profile.Profiles:
        self._require_rows("A profile")
        batch, about = self.status.shape, self._problem.about
        if mode.traced:
            raise TypeError("Profile intervals cannot be computed inside jit, vmap or grad.")
        if self.has_sandwich:
            raise ValueError("A profile trusts the likelihood, and a sandwich does not. Use one.")
        table, given = self._problem.table(mode, batch)
        return profile.Profiles(about.plan, table, given, flatten(mode, self._solution, batch))

    def _rows_of_kind(self, mode: Mode, kind: str) -> Any:
        found = self._measure(mode, measures.by_row, kind)[1]
        return self._problem.about.arrangement.in_users_order(found, self.status.shape)

    def _by_row(self, kind: str) -> Any:
        with enter(self) as mode:
            found = self._rows_of_kind(mode, kind)
            return mode.output(found if self.classes and kind != "deviance" else found[..., 0])

    def residuals(self, kind: Residual = "deviance") -> Float[Array, "*lanes n"]:
        """One for each row, in the rows' own order; NaN for a row that was left out."""
        one_of("kind", kind, get_args(Residual)[: 3 if self.classes else 4])
        return self._by_row(kind)

    @property
    def fitted(self) -> Float[Array, "*lanes n"]:
        """The mean of each row, laid out like the residuals."""
        return self._by_row("mean")

    def predict(
        self,
        X: Any,
        *,
        offset: Any = None,
        interval: Interval | float | bool | None = None,
        level: float = 0.95,
        groups: Any = None,
        scale: Scale = "response",
    ) -> Any:
        """The mean at new rows; NaN where the fit does not determine it.

        Args:
            X: a design, or a frame with the columns that the fit used.
            offset: needed if the fit had one, unless the frame holds its column.
            interval: "confidence", True or a level gives an `Estimate`, whose ends come from those
                of the predictor. For the normal, "prediction" gives one for a new observation.
            groups: the group of each row; by default the frame's columns of the same names.
                Without any, every fit predicts every row.
            scale: "link" gives the predictor.
        """
        kind, level = prediction.choose(self.family, scale, interval, level)
        with enter(self, X, offset) as mode:
            problem, solution = jax.tree.map(
                lambda a: mode.floats(a) if a.dtype.kind == "f" else a,
                (self._problem, self._solution),
            )
            new, groups = prediction.read_rows(mode, problem, X, offset, groups)
            quantile = self._quantile(mode, level) if kind else solution.n
            return prediction.predict(mode, problem, solution, new, groups, quantile, scale, kind)

    def _part(self, key: Any) -> "GLMResult":
        problem, about = self._problem, self._problem.about
        per_fit = self._solution, problem.given
        arrangement, data, (solution, given) = about.arrangement.part(
            key, self.status.shape, problem.data, per_fit
        )
        return GLMResult(solution, Problem(data, given, about._replace(arrangement=arrangement)))

    def to_frame(self, library: str | None = None) -> Any:
        """One row per coefficient of each fit, in a frame of the library that came in."""
        about = self._problem.about
        return tables.to_frame(report.long_table(self, about), library or about.labels.library)

    def summary(self) -> str:
        """A report in plain text: one fit as R shows it, or the first rows of a batch."""
        return report.summary(self, self._problem)

    def __repr__(self) -> str:
        return report.headline(self, self._problem.about)

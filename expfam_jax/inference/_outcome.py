"""What a test returns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from expfam_jax.core import tables
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.status import first_few, warn

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class HypothesisTest:
    """One test for each fit of a batch; NaN where a fit allows none.

    `df` is None where the p-value comes from resampling.
    """

    statistic: Float[Array, "*batch"]
    df: Float[Array, "*batch"] | None
    pvalue: Float[Array, "*batch"]
    _title: str = dataclasses.field(metadata=_STATIC)
    _labels: Labels = dataclasses.field(metadata=_STATIC)

    def _table(self) -> tables.Table:
        fields = {"statistic": self.statistic, "df": self.df, "pvalue": self.pvalue}
        numbers = {name: np.ravel(a) for name, a in fields.items() if a is not None}
        return tables.with_labels(self._labels.table(self.pvalue.shape), numbers)

    def to_frame(self, library: str | None = None) -> Any:
        """One row per test, in a frame of `library`: by default the one that came in."""
        return tables.to_frame(self._table(), library or self._labels.library)

    def summary(self) -> str:
        return tables.report(self._title, self._table(), [])

    def __repr__(self) -> str:
        is_traced = isinstance(self.pvalue, jax.core.Tracer)
        return "HypothesisTest(traced)" if is_traced else str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()  # type: ignore[attr-defined]


def upper_tail(mode: Mode, statistic: Any, df: Any, df_residual: Any = None) -> Any:
    """That of χ²; or of df times Fisher's F, given the residual degrees of a dispersion.

    SciPy compiles nothing, but a trace needs JAX.
    """
    import scipy.special

    special: Any = jax.scipy.special if mode.traced else scipy.special
    xp: Any = jnp if mode.traced else np
    if not mode.traced:
        statistic = np.asarray(statistic, np.float64)
    df = xp.where(df > 0, df, np.nan)
    with np.errstate(all="ignore"):
        if df_residual is None:
            return mode.floats(special.gammaincc(df / 2, statistic / 2))
        share = df_residual / (df_residual + statistic)
        return mode.floats(special.betainc(df_residual / 2, df / 2, share))


def conclude(
    mode: Mode,
    title: str,
    labels: Labels,
    statistic: Any,
    df: Any,
    pvalue: Any,
    usable: Bool[Any, "*#batch"],
    cause: str,
) -> HypothesisTest:
    """The fits have warned of their own failures. The `cause` is that of a NaN for a usable one."""
    statistic, df, pvalue = mode.xp.broadcast_arrays(*mode.floats((statistic, df, pvalue)))
    if not mode.traced and (failed := np.asarray(usable) & np.isnan(pvalue)).any():
        if not failed.ndim:
            raise ValueError(f"The test cannot be made. {cause}")
        first = first_few(failed, labels.name)
        warn(f"{failed.sum():,} of {failed.size:,} tests are NaN, first at {first}. {cause}")
    return mode.output(HypothesisTest(statistic, df, pvalue, title, labels))

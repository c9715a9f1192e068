"""What the results of all three verbs have in common."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode, enter, is_traced
from expfam_jax.core.status import Status


def tail_of(level: float) -> float:
    """The probability that a two-sided interval leaves out on each side."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
    return (1 - level) / 2


class Result:
    """A subclass is a pytree with `status`, `n`, `df`, `log_likelihood` and `_labels`."""

    __iter__ = None  # a label need not be an integer, so indexing must not imply iteration

    def _part(self, key: Any) -> Self:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Self:
        """Groups by label or mask; else columns likewise; else part of the batch by index."""
        with enter(self) as mode:
            if mode.split is None:
                return self._part(key)
            return mode.output(jax.tree.map(mode.split.admit, self)._part(key))

    @property
    def converged(self: Any) -> Bool[Array, "*batch"]:
        return self.status == int(Status.CONVERGED)

    @property
    def aic(self: Any) -> Float[Array, "*batch"]:
        return 2 * self.df.astype(self.n.dtype) - 2 * self.log_likelihood

    @property
    def bic(self: Any) -> Float[Array, "*batch"]:
        with np.errstate(all="ignore"):
            log_n = self.n.__array_namespace__().log(self.n)
            return self.df.astype(self.n.dtype) * log_n - 2 * self.log_likelihood

    @property
    def groups(self: Any) -> np.ndarray | None:
        """The sorted labels of the last batch axis; tuples, if there were several columns."""
        labels: Labels = self._labels
        return None if labels.groups is None else labels.groups.labels

    @property
    def columns(self: Any) -> np.ndarray | None:
        """The names of the columns, if each column of a data frame was a fit."""
        labels: Labels = self._labels
        return None if labels.columns is None else labels.columns.labels

    @property
    def _is_concrete(self: Any) -> bool:
        arrays = np.ndarray | np.generic | jax.Array
        return isinstance(self.status, arrays) and not isinstance(self.status, jax.core.Tracer)

    def _repr_html_(self: Any) -> str | None:
        """The summary as a table. Given None, a notebook shows the `repr`."""
        if not self._is_concrete or is_traced():
            return None
        try:
            return self.summary()._repr_html_()
        except ValueError:  # there are too many parameters for standard errors
            return None

    def _on_first_use(self, compute: Callable[..., PyTree], *static: Hashable) -> PyTree:
        """`compute(self, mode, *static)`, which is kept unless a trace is active."""
        cache, key = vars(self).setdefault("_computed", {}), (compute, *static)
        if key not in cache:
            mode: Mode
            with enter(self) as mode:
                found = mode.output(compute(self, mode, *static))
            if mode.traced:
                return found
            cache[key] = found
        return cache[key]

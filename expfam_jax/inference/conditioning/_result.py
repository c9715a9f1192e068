"""The result of `rao_blackwell`."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Conditioned:
    """The mean of an estimator given T. Each field leads with the batch's axes.

    Attributes:
        value: that mean, with the structure of the estimator's result; NaN for bad data.
        error: its Monte Carlo standard error, with the same structure; 0 where it is exact.
        exact: whether it was found without sampling.
    """

    value: PyTree
    error: PyTree
    exact: Bool[Array, "*batch"]
    _exact_method: str = dataclasses.field(metadata={"static": True})

    @property
    def method(self) -> Any:
        """How: "unchanged", "symmetry", "sum" or "sampling". For a batch, an array of those."""
        names = np.where(self.exact, self._exact_method, "sampling")
        return names if names.ndim else names.item()

    def __repr__(self) -> str:
        known = isinstance(self.exact, np.ndarray | np.generic | jax.Array)
        if not known or isinstance(self.exact, jax.core.Tracer):
            return f"Conditioned(value={self.value}, error={self.error})"
        methods = " and ".join(np.unique(self.method))
        return f"Conditioned(value={self.value}, error={self.error}, method={methods})"

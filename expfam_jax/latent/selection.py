"""Choosing the number of members by BIC."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from expfam_jax.core.family import Family
from expfam_jax.core.status import FitWarning, warn_of_failures
from expfam_jax.latent._mixture import mixture
from expfam_jax.latent.em import em
from expfam_jax.latent.model import Model
from expfam_jax.latent.result import EMResult


class Choice(NamedTuple):
    k: Int[np.ndarray, "*batch"]  # 0 where no fit converged
    bic: Float[np.ndarray, "*batch ks"]  # NaN where a fit did not converge
    results: dict[int, EMResult]

    @property
    def best(self) -> EMResult:
        if np.ndim(self.k) or not self.k:
            raise ValueError("There is no one best fit. Look each k up in results.")
        return self.results[int(self.k)]


def choose_k(
    family: Family,
    x: Any,
    ks: Iterable[int] = range(1, 7),
    *,
    model: Callable[[Family, int], Model] = mixture,
    **options: Any,
) -> Choice:
    """Fit `model(family, k)` for each k, and choose for each sample the one with the least BIC.

    `options` go to `em`. A k whose fit fails is passed over, and only a sample with none warns.
    """
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        results = {int(k): em(model(family, k), x, **options) for k in ks}
    if not results:
        raise ValueError("ks is empty.")
    bic = np.stack([np.where(r.converged, r.bic, np.nan) for r in results.values()], axis=-1)
    none, first = np.isnan(bic).all(-1), next(iter(results.values()))
    warn_of_failures(np.asarray(first.status) * none, first._labels.name)
    k = np.array(list(results))[np.nan_to_num(bic, nan=np.inf).argmin(-1)]
    return Choice(k * ~none, bic, results)

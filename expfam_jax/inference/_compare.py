"""`compare`: which of several models suits each sample best."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from expfam_jax.core import tables
from expfam_jax.core.status import has_supremum
from expfam_jax.inference._comparable import (
    AnyResult,
    require_base_measure,
    require_result,
    require_same_rows,
)
from expfam_jax.regression.result import GLMResult


def compare(results: Mapping[Hashable, AnyResult], *, library: str | None = None) -> Any:
    """A data frame of information criteria for models of the same data, with each fit's best first.

    There is a row for each model of each fit. `delta_aic` and `delta_bic` are measured from the
    least, `weight` is Akaike's, and `best` marks the least AIC. A model that failed, or whose
    likelihood is unbounded, has NaN and is not in the contest.

    >>> import expfam_jax as ef
    >>> x, F = [0.1, 0.3, 0.4, 1.2, 2.6, 9.0], ef.families
    >>> table = compare({"normal": ef.fit(F.normal(), x), "gamma": ef.fit(F.gamma(), x)})
    >>> table["model"].tolist(), table["delta_aic"].round(1).tolist()
    (['gamma', 'normal'], [0.0, 10.0])
    """
    if not isinstance(results, Mapping) or not results:
        raise TypeError("results must be a dict from a name to the result of fit, glm or em.")
    (first_name, first), *_ = results.items()
    for name, result in results.items():
        require_result(result, repr(name))
        require_base_measure(result, repr(name))
        if isinstance(result, GLMResult) and result.is_quasi:
            raise ValueError(f"{name!r} is a quasi-likelihood, which has no AIC.")
        require_same_rows(first, result, f"{first_name!r} and {name!r}", traced=False)
    batch = np.broadcast_shapes(*(result.status.shape for result in results.values()))
    labels = max(results.values(), key=lambda result: result.status.ndim)._labels

    def by_model(field: Any) -> np.ndarray:
        return np.stack([np.broadcast_to(field(r), batch).ravel() for r in results.values()], 1)

    usable, names = by_model(has_supremum), np.fromiter(results, object)
    numbers = {
        "model": np.broadcast_to(names, usable.shape),
        "status": tables.status_names(by_model(lambda r: r.status)).reshape(usable.shape),
        "df": by_model(lambda r: r.df),
        "log_likelihood": by_model(lambda r: r.log_likelihood),
    }
    for name in ("aic", "bic"):
        value = np.where(usable, by_model(lambda r, name=name: getattr(r, name)), np.nan)
        numbers |= {name: value, f"delta_{name}": value - np.fmin.reduce(value, 1, keepdims=True)}
    odds = np.exp(-numbers["delta_aic"] / 2)
    numbers["weight"] = odds / np.nansum(odds, 1, keepdims=True)
    order = np.argsort(numbers["aic"], 1, kind="stable")
    numbers["best"] = usable & (order[:, :1] == np.arange(len(names)))
    numbers = {name: np.take_along_axis(a, order, 1).ravel() for name, a in numbers.items()}
    known_as = {name: a.repeat(len(names)) for name, a in labels.table(batch).items()}
    return tables.to_frame(tables.with_labels(known_as, numbers), library or labels.library)

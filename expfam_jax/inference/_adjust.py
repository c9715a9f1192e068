"""`adjust_pvalues`: what a p-value is worth among many."""

from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Array, Float

from expfam_jax.core import intake
from expfam_jax.core.mode import enter
from expfam_jax.regression.arguments import one_of

Method = Literal["bh", "by", "holm", "bonferroni"]


def _adjusted(xp: Any, method: Method, p: Float[Any, "... tests"]) -> Float[Any, "... tests"]:
    count = (~xp.isnan(p)).sum(-1, keepdims=True).astype(p.dtype)
    if method == "bonferroni":
        return p * count
    order, rank = xp.argsort(p, -1), xp.arange(1, p.shape[-1] + 1, dtype=p.dtype)
    ordered = xp.take_along_axis(p, order, -1)  # with NaN last
    if method == "holm":
        found = xp.maximum.accumulate(ordered * (count + 1 - rank), -1)
    else:
        dependence = ((rank <= count) / rank).sum(-1, keepdims=True) if method == "by" else 1
        scaled = xp.where(rank <= count, ordered * (count * dependence / rank), np.inf)
        found = xp.minimum.accumulate(scaled[..., ::-1], -1)[..., ::-1]
    if xp is not np:
        return xp.put_along_axis(p, order, found + 0 * ordered, -1, inplace=False)
    np.put_along_axis(ordered, order, found + 0 * ordered, -1)
    return ordered


def adjust_pvalues(p: Any, method: Method = "bh", *, axis: int | None = None) -> Float[Array, "*b"]:
    """P-values adjusted for the number of tests. A NaN stays NaN, and is not counted.

    Args:
        method: for the false discovery rate, Benjamini and Hochberg's "bh" or, under any
            dependence, Benjamini and Yekutieli's "by". For the chance of any false discovery,
            "holm" or "bonferroni".
        axis: that along which the tests belong together. By default all do.

    >>> adjust_pvalues([0.01, float("nan"), 0.04])
    array([0.02,  nan, 0.04])
    """
    one_of("method", method, get_args(Method))
    with enter(p) as mode:
        xp, p = mode.xp, intake.floats(mode, p, "p")
        if not mode.traced and (outside := (p < 0) | (p > 1)).any():
            raise ValueError(f"A p-value must lie in [0, 1], but one is {p[outside].ravel()[0]}.")
        if axis is None:
            found = _adjusted(xp, method, p.ravel()).reshape(p.shape)
        else:
            found = xp.moveaxis(_adjusted(xp, method, xp.moveaxis(p, axis, -1)), -1, axis)
        return mode.output(xp.minimum(found, 1))

"""The maximum of a case's likelihood, by Newton's method in long doubles."""

from typing import NamedTuple

import numpy as np

from tests.stress.hard_fits.jets import LONG, Jet, total

_TRIALS = 60
_NEAR = 1e-3  # standard errors: from here one more step leaves nothing
_SINGULAR = 1e-17


class Point(NamedTuple):
    at: np.ndarray  # (fits, parameters)
    value: np.ndarray
    step: np.ndarray
    decrement: np.ndarray  # the step's length, in standard errors
    information: np.ndarray
    variance: np.ndarray  # NaN unless the information is positive definite

    @property
    def inflation(self):
        return (self.variance * self.information.diagonal(0, 1, 2)).max(1)


def _inverse(correlations):
    """By sweeping, since LAPACK has no long doubles. NaN unless they are positive definite."""
    swept = correlations.copy()
    for k in range(swept.shape[1]):
        pivot = np.where(swept[:, k, k] > _SINGULAR, swept[:, k, k], np.nan)
        column = swept[:, k].copy()
        column[:, k], swept[:, k], swept[:, :, k] = -1, 0, 0
        swept -= column[:, None] * column[..., None] / pivot[:, None, None]
    return -swept


def _expand(case, given, fits, at):
    """Fits of like length go together, so that little padding is computed."""
    rows = given.weights.shape[1] - (given.weights[fits, ::-1] > 0).argmax(1)
    widths, size = 2 ** np.ceil(np.log2(np.maximum(rows, 8))).astype(int), at.shape[1]
    value, score, hessian = (np.empty((len(fits), *[size] * k), LONG) for k in range(3))
    for width in np.unique(widths):
        some = widths == width
        part = given.of(fits[some], width)
        terms = case.log_density(part, *Jet.variables(at[some]))
        found = total(terms.map(lambda a, w=part.weights: np.where(w > 0, w * a, 0)))
        value[some], score[some], hessian[some] = (a[..., 0].T for a in vars(found).values())
    return value, score, -hessian


def _examine(case, given, fits, at):
    value, score, information = _expand(case, given, fits, at)
    unit = 1 / np.sqrt(np.abs(information.diagonal(0, 1, 2)))
    correlations = information * unit[:, None] * unit[..., None]
    inverse = _inverse(correlations)
    variance = inverse.diagonal(0, 1, 2) * unit**2
    # Where the likelihood is not concave, its curvatures' sizes still give a step that climbs.
    sizes, axes = np.linalg.eigh(np.nan_to_num(correlations.astype(float), posinf=0, neginf=0))
    stand_in = axes / np.maximum(np.abs(sizes), 1e-6)[:, None] @ axes.mT
    unit = np.where(np.isinf(unit), 0, unit)
    step = unit * (np.where(np.isnan(inverse), stand_in, inverse) * (unit * score)[:, None]).sum(2)
    return Point(at, value, step, np.sqrt(np.abs((step * score).sum(1))), information, variance)


def climb(case, given, start):
    """The first point, the last, and whether that is a maximum.

    On the way to infinity the decrement vanishes too, but the variances never settle.
    """
    first = _examine(case, given, np.arange(len(start)), start)
    last = Point(*map(np.copy, first))
    share, settled = np.ones(len(start)), np.zeros(len(start), bool)
    active = np.isfinite(last.value + last.decrement)
    for _ in range(_TRIALS):
        if not (fits := np.flatnonzero(active)).size:
            break
        old = Point(*(a[fits] for a in last))
        new = _examine(case, given, fits, old.at + share[fits, None] * old.step)
        near = old.decrement < _NEAR
        accept = np.isfinite(new.value + new.decrement) & (
            (new.value > old.value) | (old.decrement < 0.3) & (new.decrement < old.decrement) | near
        )
        steady = (np.abs(new.variance / old.variance - 1) < 0.01).all(1)
        settled[fits] = accept & near & steady & (share[fits] == 1)
        for whole, part in zip(last, new, strict=True):
            whole[fits[accept]] = part[accept]
        share[fits] = np.where(accept, np.minimum(4 * share[fits], 1), share[fits] / 4)
        active[fits] = ~settled[fits] & (share[fits] > 1e-12) & ~(accept & (old.decrement < 1e-8))
    return first, last._replace(at=last.at + last.step), settled

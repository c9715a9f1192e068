"""One batch of a case: fit it, find the truth, and say which fits were wrong or were refused."""

import warnings
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits.case import Given, hard_batch
from tests.stress.hard_fits.jets import LONG
from tests.stress.hard_fits.truth import climb


class Bounds(NamedTuple):
    estimate: float  # in standard errors
    stderr: float  # as a share of itself
    log_likelihood: tuple[float, float]  # times √n, and as a share of itself


BOUNDS = {"float64": Bounds(1e-5, 0.05, (1e-4, 1e-10)), "float32": Bounds(0.05, 0.1, (0.5, 1e-4))}
_ULPS = 2  # of rounding in each number that is returned


class Verdicts(NamedTuple):
    given: Given
    status: np.ndarray
    found: np.ndarray
    truth: np.ndarray
    errors: dict  # of a converged fit, each as a multiple of its bound
    exists: np.ndarray  # a maximum was found
    plain: np.ndarray  # and rounding is far from hiding it
    judged: np.ndarray

    @property
    def wrong(self):
        return ~(np.max(list(self.errors.values()), 0) <= 1)

    @property
    def refused(self):
        return self.status != ef.Status.CONVERGED


def _fit(case, given, dtype):
    arrays = {name: a if dtype == "float64" else jnp.asarray(a, dtype) for name, a in given.items()}
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", ef.FitWarning)
        result = case.fit(Given(arrays))
        parts = result.status, result.log_likelihood, case.read(result)
    return jax.tree.map(lambda a: np.asarray(a).astype(LONG), parts)


def _distance(found, truth, rounding):
    """In standard errors, jointly and for each parameter, beyond the rounding of the output."""
    gap = found - truth.at
    joint = np.sqrt(np.abs((gap[:, None] * truth.information * gap[..., None]).sum((1, 2))))
    joint -= (rounding * np.sqrt(truth.information.diagonal(0, 1, 2))).sum(1)
    return np.maximum(joint, ((np.abs(gap) - rounding) / np.sqrt(truth.variance)).max(1)).clip(0)


def _is_plain(given, truth, dtype):
    """Whether the rounding of plain sums would stay under a hundredth of the bound."""
    limits, x = np.finfo(dtype), given.x.reshape(*given.weights.shape, -1).astype(LONG).T
    count = given.weights.sum(1)
    centres = [given.mean(column.T) for column in x]
    constancy = [m**2 / given.mean((c.T - m) ** 2) for c, m in zip(x, centres, strict=True)]
    magnified = np.maximum(truth.inflation, np.nanmax(np.hstack(constancy), 1, initial=1))
    reach = np.abs(np.log2(np.c_[truth.variance, np.abs(truth.at).clip(1) ** 2])).max(1)
    rounding = limits.eps * magnified * np.sqrt(count.clip(25))
    return (rounding < BOUNDS[dtype].estimate / 100) & (reach < limits.maxexp / 2)


def judge(name, case, dtype, seed, batch):
    rng = np.random.default_rng([seed, zlib.crc32(f"{name} {dtype}".encode()), batch])
    with np.errstate(all="ignore"):
        given, start = hard_batch(case, rng, dtype)
    status, log_likelihood, (found, stderr) = _fit(case, given, dtype)
    converged, bounds, eps = status == ef.Status.CONVERGED, BOUNDS[dtype], np.finfo(dtype).eps
    with np.errstate(all="ignore"):
        first, truth, exists = climb(case, given, np.where(converged[:, None], found, start))
        size = np.abs(found) + np.isin(np.arange(found.shape[1]), case.logged)
        rounding = _ULPS * eps * size
        distance = np.where(exists, _distance(found, truth, rounding), np.inf)
        blur = 0
        if case.may_be_flat:  # then it need only be stationary, or leave next to nothing to gain
            blur = np.nansum(rounding * np.sqrt(np.abs(first.information.diagonal(0, 1, 2))), 1)
            gain = np.sqrt(2 * (truth.value - first.value).clip(0))
            left = np.where(truth.decrement < 0.1, np.fmin(first.decrement, gain), first.decrement)
            distance = np.fmin(distance, (left - blur).clip(0))
            exists &= ~converged | (first.decrement < 1) & (np.abs(truth.value - first.value) < 1)
        errors = {"estimate": distance / case.bound.get(dtype, bounds.estimate)}
        if stderr is not None:
            overflows = np.abs(np.log2(truth.variance)) > 0.8 * np.finfo(dtype).maxexp
            ratio = np.abs(stderr / np.sqrt(truth.variance) - 1)
            withheld = overflows & case.from_cov | np.isnan(stderr) & case.may_lack_errors
            ratio = np.where(withheld, 0, ratio).max(1)
            errors["stderr"] = np.where(exists, ratio, 0) / bounds.stderr
        if case.has_likelihood:
            value = np.where(exists, truth.value, first.value)
            count, (absolute, relative) = given.weights.sum(1), bounds.log_likelihood
            allowed = absolute * np.sqrt(count.clip(1)) + relative * (np.abs(value) + count)
            allowed += 8 * eps * (given.weights * case.terms(given)).sum(1)
            allowed += np.where(exists, 0, blur**2)  # `first` is at the rounded estimate
            errors["log-likelihood"] = np.abs(log_likelihood - value) / allowed
        plain = exists & _is_plain(given, truth, dtype)
        judged = ~converged | np.ravel(case.judged(given.of(slice(None)), eps, *found.T[..., None]))
        # Long doubles can be too short for an information that an orthogonal basis resolves.
        singular = np.isfinite(found.sum(1) + first.value) & ~(first.inflation < 1e16)
        judged &= ~(converged & singular & (first.decrement < 1e-3)) | case.may_be_flat
    errors = {kind: np.where(converged & judged, error, 0) for kind, error in errors.items()}
    return Verdicts(given, status.astype(int), found, truth.at, errors, exists, plain, judged)

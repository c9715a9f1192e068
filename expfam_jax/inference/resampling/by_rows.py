"""Resamples of a plain fit as rows, a few million at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from expfam_jax.core import calculus, inversion, measure
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import Batched, reshape_batch
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, each_fit
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Axis, Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.tiles import Runs
from expfam_jax.families import negative_binomial
from expfam_jax.inference.resampling.refits import Job, Key, pick, require_few_draws
from expfam_jax.mle.fit import fit_sample
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.sample import Sample

_AT_ONCE = 2**20  # numbers
_LONGEST = 2**26  # numbers in one sample, of which a dozen copies are held
_LEAST_SIZE = 16  # a refit holds as many numbers as so many rows

_Sizes = Int[np.ndarray, " runs"]


def ranks(sizes: _Sizes) -> Int[np.ndarray, " rows"]:
    """The place of each row in its own run."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


def pieces(
    sizes: _Sizes, width: int
) -> tuple[
    Int[np.ndarray, " pieces"], Int[np.ndarray, " pieces"], Bool[np.ndarray, "pieces width"]
]:
    """Runs cut to one width: the run of each piece, its first row, and the places that it fills."""
    counts = -(-sizes // width)
    run, before = np.arange(len(sizes)).repeat(counts), width * ranks(counts)
    filled = np.arange(width) < (sizes[run] - before)[:, None]
    return run, (sizes.cumsum() - sizes)[run] + before, filled


def _draw(rows: int, family: Family, *per_piece: Any) -> Float[Array, "pieces rows *event"]:
    def one(definition: Definition, local: PyTree, frame: Frame, key: Key) -> Array:
        x = calculus.sample(definition.within(frame), (rows,), key, local)
        x = frame.shift + frame.scale * x
        return measure.held_within(definition.support, x)  # type: ignore[arg-type]

    return each_fit(one, family, *per_piece)


def _new_rows(job: Job, fits: FitResult, sizes: _Sizes) -> Float[np.ndarray, "rows *event"]:
    """So many from each fit. Without a sampler, each piece first lays out the density."""
    size = math.prod(fits._fit.frame.shift.shape[1:])
    width = max((512 if fits.family.definition.sampler else 2048) // size, 16)
    fit, _, filled = pieces(sizes, width)
    x = map_fits(
        job.mode,
        _draw,
        (fit, job.keys(len(fit))),
        cost=16 * width * size,
        static=(width,),
        gather=pick,
        source=(fits.family, fits._fit.local, fits._fit.frame),
        one_shape=True,
    )
    return x[filled]


class Samples(NamedTuple):
    """Samples that lie end to end, in order of size."""

    mode: Mode
    fits: FitResult  # a flat batch
    fit: Int[np.ndarray, " samples"]  # that each is drawn from
    number: Int[np.ndarray, " samples"]  # among the samples of that fit
    sizes: Int[np.ndarray, " samples"]
    x: Float[np.ndarray, "rows *event"]

    def refit(self) -> FitResult:
        family, prior = pick((self.fits.family, self.fits._fit.prior), self.fit)
        labels = Labels(groups=Axis(("sample",), (np.arange(len(self.sizes)),)))
        return fit_sample(
            self.mode,
            negative_binomial() if self.fits.is_profile else family,
            Sample(self.x, None, False, Runs(self.sizes), labels, (), self.x.shape[1:]),
            None if prior is None else Batched.leading(prior, 1),
            inversion.settings(self.mode.dtype, None, inversion.DEFAULT_MAX_ITER),
        )


def sizes_of(fits: FitResult, count: int, work: int = 1) -> Int[np.ndarray, " fits"]:
    """The rows in each fit's samples, if `count` of those can be drawn and given such `work`."""
    if fits.family.definition.exposure:
        raise TypeError(f"The rows of {fits.family!r} cannot be drawn without their trials.")
    numbers = fits.n * float(math.prod(fits._fit.frame.shift.shape[1:]))
    if numbers.max(initial=0) > _LONGEST:
        raise ValueError(
            f"A sample that is drawn whole is limited to {_LONGEST:,} numbers, and one has "
            f"{numbers.max():,.0f}."
        )
    require_few_draws(count * float(np.maximum(numbers, _LEAST_SIZE).sum()), work)
    return np.rint(fits.n).astype(int)


def map_samples(
    job: Job, fits: FitResult, count: int, function: Callable[[Samples], PyTree]
) -> PyTree:
    """`function` of `count` new samples from each fit, whose results then lead with both.

    The fits are a flat batch in order of size.
    """
    sizes, event = sizes_of(fits, count), fits._fit.frame.shift.shape[1:]
    work = np.maximum(sizes * math.prod(event), _LEAST_SIZE)
    at_once = _AT_ONCE // max(fits.family.definition.row_work // 8, 1)
    ends = np.r_[0, count * work.cumsum()]
    marks = np.linspace(0, ends[-1], -(-ends[-1] // at_once) + 1)
    edges = np.unique(np.interp(marks, ends, count * np.arange(len(ends))).round().astype(int))

    def run(begin: int, end: int) -> PyTree:
        fit, number = np.divmod(np.arange(begin, end), count)
        x = _new_rows(job, fits, np.bincount(fit, minlength=len(sizes)) * sizes)
        return function(Samples(job.mode, fits, fit, number, sizes[fit], x))

    return reshape_batch(job.in_turns(edges, run), 1, (len(sizes), count))

"""Resamples of a plain fit as rows. The samples of all the fits lie end to end, in tiles."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core import calculus, inversion, measure
from expfam_jax.core.batching import map_fits
from expfam_jax.core.broadcasting import Batched
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, each_fit
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Axis, Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.tiles import Runs
from expfam_jax.families import negative_binomial
from expfam_jax.inference.resampling.refits import Key, in_turns
from expfam_jax.mle.fit import fit_sample
from expfam_jax.mle.result import FitResult
from expfam_jax.mle.sample import Sample

TILE = 16  # rows


def _draw(lanes: int, family: Family, *per_tile: Any) -> Float[Array, "tiles lanes rows *event"]:
    def one(definition: Definition, local: PyTree, frame: Frame, key: Key) -> Array:
        x = calculus.sample(definition.within(frame), (lanes, TILE), key, local)
        x = frame.shift + frame.scale * x
        return measure.held_within(definition.support, x)  # type: ignore[arg-type]

    return each_fit(one, family, *per_tile)


class Samples:
    """The layout of samples like those of a flat batch of fits, which are in order of size."""

    def __init__(self, mode: Mode, fits: FitResult) -> None:
        if fits.family.definition.exposure:
            raise TypeError(f"The rows of {fits.family!r} cannot be drawn without their trials.")
        self.mode, self.fits = mode, fits
        self.event = fits._fit.frame.shift.shape[1:]
        self.sizes = np.rint(fits.n).astype(int)
        self.tiles = np.maximum(-(-self.sizes // TILE), 1)  # of each fit
        self.first_tile = self.tiles.cumsum() - self.tiles
        self.owner: Int[np.ndarray, " tiles"] = np.arange(len(self.sizes)).repeat(self.tiles)
        self.rank = np.arange(len(self.owner) * TILE).reshape(-1, TILE)  # of a row in its sample
        self.rank -= TILE * self.first_tile[self.owner, None]
        self.present = (self.rank < self.sizes[self.owner, None]).ravel()

    def _draw(self, lanes: int, keys: np.ndarray) -> Float[np.ndarray, "lanes rows *event"]:
        model = self.fits.family, self.fits._fit.local, self.fits._fit.frame
        work = 0 if self.fits.family.definition.sampler else 16 * measure.WORK
        x = map_fits(
            self.mode,
            _draw,
            (*jax.tree.map(lambda a: a[self.owner], model), keys),
            cost=4 * lanes * TILE * math.prod(self.event) + work,
            static=(lanes,),
        )
        return np.array(np.swapaxes(x, 0, 1), order="C").reshape(lanes, -1, *self.event)

    def refit(self, x: Float[np.ndarray, "lanes rows *event"]) -> FitResult:
        """With the batch (lanes, fits)."""
        mode, fit = self.mode, self.fits._fit
        sample = Sample(
            x=mode.xp.asarray(x),
            weights=mode.xp.broadcast_to(self.present, x.shape[:2]),
            omit=False,
            runs=Runs(self.tiles * TILE),
            labels=Labels(groups=Axis(("fit",), (np.arange(len(self.sizes)),))),
            lanes=x.shape[:1],
            event=self.event,
        )
        family = negative_binomial() if self.fits.is_profile else self.fits.family
        prior = None if fit.prior is None else Batched.leading(fit.prior, 1)
        settings = inversion.settings(mode.dtype, None, inversion.DEFAULT_MAX_ITER)
        return fit_sample(mode, family, sample, prior, settings)

    def map(self, function: Callable[[int, np.ndarray], PyTree], count: int, key: Key) -> PyTree:
        """`function(turn, x)` for `count` lanes of new samples, a few in each turn."""
        return in_turns(
            count,
            len(self.present) * math.prod(self.event),
            key,
            lambda _: len(self.owner),
            lambda turn, lanes, keys: function(turn, self._draw(lanes, keys)),
        )

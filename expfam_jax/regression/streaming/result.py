"""The result of a streamed regression, which reads the stream again for what needs the rows."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core.mode import Mode
from expfam_jax.core.status import Status
from expfam_jax.regression import errors, measures
from expfam_jax.regression.block import Block, Data, Given
from expfam_jax.regression.measures import Measures
from expfam_jax.regression.problem import Description, Problem
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.streaming import census, fingerprint
from expfam_jax.regression.streaming.anchor import one_run
from expfam_jax.regression.streaming.passes import Job, OnHost, Passes
from expfam_jax.regression.streaming.search import search


def _deviance(block: Block, data: Data, given: Given, point: Array) -> Float[Array, ""]:
    return 2 * errors.half_deviance(block, point)


def _deviance_about(block: Block, data: Data, given: Given, mean: Array) -> Float[Array, ""]:
    return measures.deviance_about(block, mean)


class Rereading:
    """What is computed on first use. It is compared by identity, and so can be a static field."""

    def __init__(
        self, passes: Passes, about: Description, solution: OnHost, counted: census.Census
    ) -> None:
        self._passes: Passes | None = passes
        self.about, self.solution = about, solution
        self.mean, self.has_constant = counted.mean, counted.has_constant
        self.fingerprint = counted.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        """A source may be a lambda, or a huge file. So it is read now, if it is still there."""
        with contextlib.suppress(OSError, ValueError):
            _ = self.measures, self.null_deviance
        return vars(self) | {"_passes": None}

    @contextlib.contextmanager
    def passes(self) -> Any:
        if self._passes is None:
            raise ValueError("This needs the stream, which a pickled result does not keep.")
        with self._passes.stream.enter():
            yield self._passes

    def _as_fitted(self, totals: PyTree) -> PyTree:
        return jax.tree.map(self.solution.n.dtype.type, totals)

    @functools.cached_property
    def measures(self) -> Measures:
        s, options = self.solution, self.about.options
        if np.isnan(s.point).any():
            return self._as_fitted(Measures(np.nan, np.nan, np.nan))  # type: ignore[arg-type]
        with self.passes() as passes:
            if options.dispersion and measures.has_dispersion(passes.given):
                # The likelihood is taken at deviance / n, which no one piece knows.
                phi = passes.total(Job(_deviance, (), (s.point,))) / s.n
                s = s._replace(dispersion=np.asarray(phi, s.n.dtype))
                options = options._replace(dispersion=None)
            return self._as_fitted(passes.total(Job(measures.of_fit, (options,), (s,))))

    @functools.cached_property
    def null_deviance(self) -> Any:
        s, about = self.solution, self.about
        if np.isnan(s.point).any():
            return self._as_fitted(np.nan)
        with self.passes() as passes:
            given = passes.given._replace(l2=None, columns=np.ones(1, bool))
            bare = dataclasses.replace(passes, given=given, span=None, bare=True)
            point, found = np.zeros(bare.predictors, s.n.dtype), np.nan
            if "Intercept" in about.names if about.coding else self.has_constant:
                if not about.has_offset:
                    found = bare.total(Job(_deviance_about, (), (self.mean.astype(s.n.dtype),)))
                if np.isnan(found):
                    null, _, bare = search(bare, census.take_census(bare))
                    point = null.point + (np.nan if null.status == Status.MAX_ITER else 0)
            if np.isnan(found):
                found = bare.total(Job(_deviance, (), (point,)))
            return self._as_fitted(found)

    def by_row(self, kind: str) -> Float[np.ndarray, "n _"]:
        with self.passes() as passes:
            found = passes.map(Job(measures.of_rows, (kind,), (self.solution,)))
            return np.concatenate([part[: piece.rows] for piece, _, [part] in found])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StreamedResult(GLMResult):
    """Its problem holds no responses, and of the design only rows that went to infinity."""

    _rereading: Rereading = dataclasses.field(metadata={"static": True})

    def _require_rows(self, purpose: str) -> None:
        raise ValueError(
            f"{purpose} needs the rows in memory, and this fit was streamed. Fit arrays that are "
            "in memory: np.array(X) loads a memory-mapped one."
        )

    def _measures(self, mode: Mode) -> Measures:
        return self._rereading.measures

    def _null_deviance(self, mode: Mode) -> Any:
        return self._rereading.null_deviance

    def _rows_of_kind(self, mode: Mode, kind: str) -> Any:
        return self._rereading.by_row(kind)

    def _part(self, key: Any) -> "StreamedResult":
        self._labels.choose(key, ())  # one fit has no parts, which this says
        return self


def _in_brief(result: GLMResult) -> Problem:
    problem = result._problem
    if isinstance(result, StreamedResult):
        sums = result._rereading.fingerprint
    elif result.status.ndim:
        raise ValueError("A streamed fit can be tested against one fit, but not against a batch.")
    else:
        data = jax.device_get(problem.data)
        sums = fingerprint.fingerprint(data, fingerprint.draws().random(len(data.x)))
    about = problem.about._replace(arrangement=one_run(2, result._labels))
    return Problem(fingerprint.as_table(*sums), problem.given, about)


def comparable(first: GLMResult, second: GLMResult) -> tuple[Problem, Problem]:
    """Problems whose columns and responses are equal where those of the two fits are."""
    if isinstance(first, StreamedResult) or isinstance(second, StreamedResult):
        return _in_brief(first), _in_brief(second)
    return first._problem, second._problem

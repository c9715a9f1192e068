"""One regression over a stream, from its first pass to its result."""

import jax
import numpy as np
from jaxtyping import Array, PyTree

from expfam_jax.regression import errors
from expfam_jax.regression.block import Block, Data, Given
from expfam_jax.regression.errors import Options
from expfam_jax.regression.problem import Description, Problem
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.solution import Solution, silence
from expfam_jax.regression.solving import solve
from expfam_jax.regression.streaming.anchor import one_run
from expfam_jax.regression.streaming.census import pick, take_census
from expfam_jax.regression.streaming.passes import Job, Passes
from expfam_jax.regression.streaming.result import Rereading, StreamedResult
from expfam_jax.regression.streaming.search import search


def _estimates(options: Options, block: Block, data: Data, given: Given, s: Solution) -> PyTree:
    return errors.estimates(options, block, data, s)


@jax.jit
def _conclude(estimates: PyTree, tol: Array, solution: Solution) -> Solution:
    with jax.default_matmul_precision("highest"):
        return silence(errors.with_estimates(*estimates, tol, solution))  # type: ignore[call-arg]


def fit_stream(passes: Passes, about: Description) -> GLMResult:
    """It raises for bad data, and does not warn. A stream no longer than a sample is loaded."""

    def problem(data: Data) -> Problem:
        arrangement = one_run(len(data.x), about.labels)
        return Problem(data, passes.given, about._replace(arrangement=arrangement))

    census = take_census(passes)
    if census.whole is not None:
        return GLMResult(*solve(passes.mode, problem(census.whole), ()))
    solution, anchor, passes = search(passes, census)
    if about.options != (None, "model") and np.isfinite(solution.point).all():
        estimates = passes.total(Job(_estimates, (about.options,), (solution,)))
        solution = _conclude(passes.mode.floats(estimates), passes.given.tol, solution)
        solution = jax.device_get(solution)
    # These bound the cone, by which `predict` finds the limits at new rows.
    escaped = np.zeros(0, int) if anchor.limit is None else anchor.limit.any(1)
    kept = pick(Data(anchor.data.x, None, limit=anchor.limit), escaped)
    return StreamedResult(solution, problem(kept), Rereading(passes, about, solution, census))

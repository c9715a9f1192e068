"""Checking that two sides of a job agree, and timing them in turn."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Contest(NamedTuple):
    """Both sides return the same array of estimates first; anything after it is only waited for."""

    ours: Callable[[], tuple[Any, ...]]
    peer: Callable[[], tuple[Any, ...]]
    offset: float = 0  # added before comparing: a relative error in η = shape − 1 means little
    rtol: float = 1e-6
    compared: slice | np.ndarray = slice(None)  # the fits on which the sides must agree
    peer_share: float = 1  # a slow peer does only this part of the fits, and its time is scaled up
    rounds: int = 5
    # For sides that need not agree: in place of the check, it describes what the two returned.
    note: Callable[[tuple[Any, ...], tuple[Any, ...]], str] | None = None


class Job(NamedTuple):
    name: str
    peer: str
    floor: float | None  # the least ratio that the project accepts
    prepare: Callable[[], Contest]
    needs: str = "scipy"  # the job is skipped where this module is not installed
    double: bool = True  # whether JAX arrays are float64


class Timing(NamedTuple):
    job: Job
    ours: float
    peer: float
    difference: float | None
    note: str | None

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


def _best(call: Callable[[], Any], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def best_times(
    calls: list[Callable[[], Any]], rounds: int = 5, seconds: float = 0.4
) -> list[float]:
    """The best warm time of each. They alternate, so a busy spell slows them all."""
    return np.min([[_best(call, seconds) for call in calls] for _ in range(rounds)], 0).tolist()


def measure(job: Job) -> Timing:
    contest = job.prepare()
    sides = [contest.ours, contest.peer]
    answers = [side() for side in sides]
    difference = note = None
    if contest.note:
        note = f"{job.name}, beside {job.peer}: {contest.note(*answers)}."
    else:
        ours, theirs = (
            np.asarray(found[0])[contest.compared] + contest.offset for found in answers
        )
        np.testing.assert_allclose(ours, theirs, rtol=contest.rtol, err_msg=job.name)
        difference = np.nanmax(np.abs(ours / theirs - 1))
    our_time, peer_time = best_times(sides, contest.rounds)
    return Timing(job, our_time, peer_time / contest.peer_share, difference, note)
